"""Choosing layouts, by moving transposes down the graph until they cancel.

A convolution works channels-last between two transposes. Whatever follows is computed in the order in which its
operands lie in memory, so the next convolution finds its input channels-last already.
"""

from __future__ import annotations

from basalt_compile.graph import shapes
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import assembly, views
from basalt_compile.ops.windows import WINDOWS
from basalt_compile.passes.access import Accesses
from basalt_compile.passes.computation import Computation, Options


def _aligned(x: Node, rank: int) -> Node:
    return x if x.rank == rank else views.reshape(x, (1,) * (rank - x.rank) + x.shape)


def _best_order(operands: list[Node], accesses: Accesses) -> tuple[int, ...] | None:
    """The order in memory that the operands share. Where they differ, channels-last wins, as the likeliest to last."""
    orders = set()
    for x in operands:
        if x.op is WINDOWS:  # its taps must stay side by side, to be reduced in one kernel
            return None
        layout = accesses[x].layout
        if 0 not in layout.coalesced().strides:
            orders.add(layout.memory_order())
    if len(orders) < 2:
        return next(iter(orders), None)
    shape = operands[0].shape
    slots = [axis for axis, size in enumerate(shape) if size != 1]
    moved = iter(sorted(slots, key=lambda axis: axis == 1))
    channels_last = tuple(next(moved) if axis in slots else axis for axis in range(len(shape)))
    return channels_last if len(shape) > 2 and channels_last in orders and None not in orders else None


def _pads_pixels(node: Node) -> bool:
    """Whether this pads an image of a few colours. Copied pixel by pixel, it gives each row of a window in one run."""
    return (
        node.op is assembly.PAD
        and node.rank >= 4
        and node.shape[-1] in (2, 3, 4)
        and node.attrs["widths"][-1] == (0, 0)
    )


def choose_layouts(computation: Computation, options: Options) -> Computation:
    """Compute elementwise ops, reductions, padding and concatenation in their operands' order in memory."""
    accesses = Accesses()

    def rule(node: Node) -> Node:
        if node.op.family is Family.ELEMENTWISE:
            deciding = [_aligned(x, node.rank) for x in node.inputs if x.count == node.count]
        elif node.op.family is Family.REDUCTION or node.op in (assembly.PAD, assembly.CONCATENATE):
            deciding = list(node.inputs[:1])
        else:
            return node
        order = _best_order(deciding, accesses)
        if order is None or order == tuple(range(node.rank)) or _pads_pixels(node):
            return node
        attrs = dict(node.attrs)
        if "axes" in attrs:
            attrs["axes"] = tuple(sorted(map(order.index, attrs["axes"])))
        if "axis" in attrs:
            attrs["axis"] = order.index(attrs["axis"])
        if "widths" in attrs:
            attrs["widths"] = tuple(attrs["widths"][axis] for axis in order)
        operands = [views.transpose(_aligned(x, node.rank), order) if x.rank else x for x in node.inputs]
        return views.transpose(node.op.make(*operands, **attrs), shapes.inverse(order))

    return computation.rewritten(rule)
