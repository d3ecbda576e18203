"""Which activations are held in 8 bits: those that a layer reads, and those that are joined or pooled on the way."""

from __future__ import annotations

from collections.abc import Sequence

from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import leaves, scan, views
from basalt_compile.ops.arithmetic import add
from basalt_compile.ops.assembly import CONCATENATE
from basalt_compile.ops.pooling import FIRST_MAX
from basalt_compile.ops.reductions import MAX, SUM
from basalt_compile.ops.windows import WINDOWS
from basalt_compile.quantizing.fixed import Fixed, beneath_views


def pooled(node: Node) -> Node | None:
    """If a node pools windows, or whole images, the tensor that it pools."""
    if node.op not in (FIRST_MAX, MAX, SUM):
        return None
    (x,) = node.inputs
    if x.op is WINDOWS:
        x = x.inputs[0]
        return beneath_views(x.inputs[0] if x.op is views.PAD else x)[0]
    return beneath_views(x)[0] if x.rank >= 4 and len(node.attrs["axes"]) == x.rank - 2 else None


class Activations:
    """The tensors of a graph that can take a fixed scale."""

    def __init__(self, roots: Sequence[Node], fixed: Fixed) -> None:
        self._varying: set[Node] = set()  # with the data, and not only with its sizes
        self._unseen: set[Node] = set()  # from a state that only `compile(updates=...)` would advance
        for node in walk.ordered(roots):
            if (node.op.family is Family.LEAF and not fixed[node]) or not self._varying.isdisjoint(node.inputs):
                self._varying.add(node)
            idle = node.op is leaves.STATE and not fixed[node] and node not in fixed.written
            if idle or not self._unseen.isdisjoint(node.inputs):
                self._unseen.add(node)

    def _can_measure(self, x: Node) -> bool:
        """A loop's steps are left out, since their rounding errors would add up from one step to the next."""
        known = x in self._varying and x not in self._unseen and not scan.free_variables(x)
        return known and x.dtype == dtypes.FLOAT32 and x.count != 0

    def _operands(self, node: Node) -> list[Node]:
        return [x for x in dict.fromkeys(node.inputs) if x in self._varying and dtypes.is_float(x.dtype)]

    def _joined(self, node: Node) -> list[Node]:
        """What is added, concatenated or pooled to make a tensor, before any activation function."""
        node = beneath_views(node)[0]
        while node.op.family is Family.ELEMENTWISE and len(self._operands(node)) == 1:
            node = beneath_views(self._operands(node)[0])[0]
        if node.op is CONCATENATE or (node.op is add and all(x.shape == node.shape for x in node.inputs)):
            return [beneath_views(x)[0] for x in node.inputs]
        return [source] if (source := pooled(node)) else []

    def leading_to(self, operands: Sequence[Node]) -> list[Node]:
        """The tensors to round for layers with these operands.

        The search goes back from the layers, so a sum that only a norm reads, as in a transformer, stays in float.
        """
        found: dict[Node, None] = {}
        waiting = [beneath_views(x)[0] for x in operands]
        while waiting:
            if (x := waiting.pop()) not in found and self._can_measure(x):
                found[x] = None
                waiting += [part for part in self._joined(x) if part.op.family is not Family.LEAF]
        return list(found)[::-1]


def maxima_among(points: Sequence[Node]) -> dict[Node, Node]:
    """Those that pool another's largest values, and that other. With its scale, they need no rounding of their own."""
    among = set(points)
    return {x: source for x in points if x.op is not SUM and (source := pooled(x)) and source in among}
