"""How a chain's tasks find their work. A task's number counts slices, then a slice's lines, then a line's tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels.spelling import Sizes
from basalt_compile.schedule.chains import Chain, Link
from basalt_compile.schedule.homes import Slotted


@dataclass(frozen=True)
class Sliced:
    """A step of a chain: it works out `constants` and, if `test` holds, gives its kernel the task `task`."""

    tasks: Size  # for one slice
    constants: list[tuple[str, str]]
    test: str
    task: str
    moves: list[
        tuple[str, str, str]
    ]  # before a slice's first task: where a window is, and the start and size of what it keeps


def slice_step(chain: Chain, link: Link, tasks: Size, size: Sizes, address: Callable[[Node], str]) -> Sliced:
    """The step for a link whose kernel has so many tasks. `address` gives that of a window's buffer."""
    span, height, cut = link.span, chain.band, link.cut
    each, count = tasks // cut.parts, span.length(height)
    item, band, line, part = size.digits("task", (cut.items, chain.bands, count, each))
    constants = [("item", item), ("band", f"{band} - {chain.lead}" if chain.lead else band)]
    constants.append(("line", size.index([("band", span.scale * height), (line, 1)], span.low)))
    beyond = (chain.bands - chain.lead) * span.scale * height + span.high - cut.lines
    tests = ["line >= 0"] * (span.low < chain.lead * span.scale * height) + [f"line < {size(cut.lines)}"] * (
        not sizes.never_negative(-beyond)
    )
    task = size.index([("item", cut.lines * each), ("line", each), (part, 1)])
    moves = [
        (address(node), size(window.span.scale * height * window.row_bytes), size(chain.kept_bytes(window)))
        for node, window in chain.windows.items()
        if chain.kept_bytes(window) != 0 and link is next(x for x in chain.links if node in x.group.touched())
    ]
    constants += [("turn", size.digits("task", (chain.slices, count * each))[1])] * bool(moves)
    return Sliced(count * each, constants, " && ".join(tests), task, moves)


def window_offset(chain: Chain, home: Slotted, size: Sizes) -> str:
    """Where a tensor would begin, in bytes after its buffer, for the rows of this slice to fall in this slot."""
    window = home.window
    band = window.span.scale * chain.band * window.row_bytes
    first = size.index([("item", window.item_bytes), ("band", band)], window.span.low * window.row_bytes)
    return f"slot * (isize){size(home.slot_bytes)} - ({first})"
