"""What a graph holds that is the same in every call: weights, and whatever is computed from them alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node
from basalt_compile.native.variable import Variable
from basalt_compile.ops import effects, leaves, reference, scan, views
from basalt_compile.ops.elementwise import CAST

_MOVES = (Family.LEAF, Family.VIEW, Family.ASSEMBLY)


def written_in(roots: Iterable[Node]) -> set[Node]:
    """The variables that a graph updates by itself."""
    return {node.inputs[1] for node in walk.ordered(roots) if node.op is effects.WITH_UPDATE}


class Fixed(dict[Node, bool]):
    """Whether each node is fixed. Of states, only running statistics are: `compile(updates=...)` may write the rest."""

    def __init__(self, original: Sequence[Node], inference: Sequence[Node]) -> None:
        self.written = written_in(inference)
        self._statistics = written_in(original) - self.written

    def __missing__(self, root: Node) -> bool:
        for node in walk.ordered([root], stop_at=self):
            if node not in self:
                self[node] = self._is_fixed(node)
        return self[root]

    def _is_fixed(self, node: Node) -> bool:
        if node.op is leaves.STATE:
            return node in self._statistics
        if node.op in (leaves.INPUT, scan.STEP_VARIABLE) or node in self.written or walk.dimension_names([node]):
            return False
        return all(self[x] for x in node.inputs)


def stored_in(roots: Iterable[Node]) -> list[Node]:
    """The constants and variables beneath some nodes."""
    return [node for node in walk.ordered(roots) if node.op is leaves.CONSTANT or leaves.is_variable(node)]


def elements(node: Node) -> int:
    """The count of a node whose sizes are all known."""
    assert isinstance(node.count, int)
    return node.count


def stored_bytes(roots: Iterable[Node]) -> int:
    """The size of the constants and parameters beneath some nodes."""
    return sum(elements(node) * node.dtype.itemsize for node in stored_in(roots) if node.op is not leaves.STATE)


def copy_of(node: Node) -> Node:
    """A new variable that starts with this one's value."""
    old = node.attrs["variable"]
    new = Variable.holding(old.context, old.read(), old.name)
    new.frozen, new.role = old.frozen, old.role
    return node.op.make(variable=new)


def beneath_views(node: Node) -> tuple[Node, list[Node]]:
    """The tensor whose elements a node only rearranges, and the views that do so, from the first to the last."""
    chain = []
    while node.op in (views.TRANSPOSE, views.RESHAPE, views.ASSUME):
        chain.append(node)
        node = node.inputs[0]
    return node, chain[::-1]


def with_views(x: Node, chain: Sequence[Node]) -> Node:
    """`x` rearranged as by these views."""
    for view in chain:
        x = views.transpose(x, view.attrs["axes"]) if view.op is views.TRANSPOSE else view.with_inputs([x])
    return x


class Values:
    """The arrays of some fixed nodes. Arithmetic is compiled, all at once; the rest is read only when it is wanted."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        computed = [
            node
            for node in dict.fromkeys(nodes)
            if any(x.op.family not in _MOVES and x.op is not CAST for x in walk.ordered([node]))
        ]
        outputs = {str(index): derived(node) for index, node in enumerate(computed)}
        self._computed = dict(zip(computed, Function(Graph([], outputs))().values(), strict=True)) if computed else {}

    def __getitem__(self, node: Node) -> Array:
        return np.asarray(self._computed[node] if node in self._computed else reference.evaluate([node], {})[0])
