"""The memory of a chain's windows. A window takes over the buffer of one whose last reader has run."""

from __future__ import annotations

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.schedule.chains import Chain
from basalt_compile.schedule.homes import Slotted
from basalt_compile.schedule.memory import ALIGNMENT, Temporary


def place_windows(chain: Chain, phase: int, slots: int) -> dict[Node, Slotted]:
    """A home for each window, in a buffer with room for so many slices at once."""
    first: dict[Node, int] = {}
    last: dict[Node, int] = {}
    for index, link in enumerate(chain.links):
        for node in filter(chain.windows.__contains__, link.group.touched()):
            first.setdefault(node, index)
            last[node] = index
    for node in (node for node, window in chain.windows.items() if chain.kept_bytes(window) != 0):
        first[node], last[node] = 0, len(chain.links)
    buffers: list[tuple[Size, list[Node]]] = []  # the bytes of a slot, and its tenants in turn
    for node, born in sorted(first.items(), key=lambda pair: pair[1]):
        window = chain.windows[node]
        size = sizes.ceil_divide(window.span.length(chain.band) * window.row_bytes, ALIGNMENT) * ALIGNMENT
        vacant = [each for each in buffers if last[each[1][-1]] < born and isinstance(each[0] - size, int)]
        if old := min(vacant, key=lambda each: abs(sizes.estimate(each[0] - size)), default=None):
            buffers.remove(old)
        buffers.append((sizes.maximum(old[0], size), [*old[1], node]) if old else (size, [node]))
    homes: dict[Node, Slotted] = {}
    for size, tenants in buffers:
        base = Temporary(sizes.minimum(chain.slices, slots) * size, phase, phase)
        homes |= {node: Slotted(base, size, chain.windows[node]) for node in tenants}
    return homes
