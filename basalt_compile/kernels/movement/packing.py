"""The kernel that packs a product's right operand into panels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.kernels.plan import Buffers, Nest, Plan
from basalt_compile.kernels.site import SCALAR_WORK, Site

Moves = Literal["rows", "transposes", "elements"]


@dataclass(frozen=True)
class Pack(Plan):
    """Each step of the nest fills a vector's worth of the rows of one panel."""

    template = "movement/pack"
    buffers: Buffers
    nest: Nest
    moves: Moves
    width: int
    panels: str
    depth: str
    columns: str
    start: str  # of a panel's columns in the operand
    at_depth: str
    step: str  # between columns


def plan_pack(site: Site, node: Node) -> Pack:
    """The kernel of `PACK`."""
    layout, batch, width = site.group.members[0].operands[0].layout, node.attrs["batch"], node.attrs["width"]
    stack, depth, size = layout.select(range(batch)), layout.select(range(batch, len(layout.shape) - 1)), site.size
    moves: Moves = "elements"
    if node.dtype == dtypes.FLOAT32:
        moves = "rows" if layout.strides[-1] == 1 else "transposes" if depth.coalesced().strides == (1,) else moves
    work = 4 if moves == "rows" else SCALAR_WORK
    # In the order in which the operand lies.
    inner = [("part", sizes.ceil_divide(depth.count, site.target.lanes)), ("panel", node.shape[batch])]
    axes = {"matrix": stack.count, **dict(reversed(inner) if moves == "transposes" else inner)}
    nest = site.nest(axes, site.target.lanes * width * work)
    return Pack(
        site.buffers(node),
        nest,
        moves,
        width,
        panels=size(node.shape[batch]),
        depth=size(depth.count),
        columns=size(layout.shape[-1]),
        start=size.index([*size.terms("matrix", stack), ("panel", layout.strides[-1] * width)]),
        at_depth=size.index(size.terms("k", depth)),
        step=size(layout.strides[-1]),
        tasks=nest.tasks,
        work=node.count * work,
    )
