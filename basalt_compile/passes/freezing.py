"""Computing once what depends only on frozen values: packed weights, folded batch norms, tables."""

from __future__ import annotations

from collections.abc import Callable

from basalt_compile.graph import walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import leaves, views
from basalt_compile.ops.elementwise import CAST
from basalt_compile.ops.lowered import PREPARED, results_of
from basalt_compile.passes.computation import Computation, Options

MAX_GROWTH = 16  # a kept result has at most this many times the elements of its sources; packing pads that much
WIDENED = 1 << 14  # elements: larger weights of 8 or 16 bits stay narrow, and each call widens what it needs


class _Sources(dict[Node, int | None]):
    """For each node, how many frozen elements it comes from; None if it may differ between calls."""

    def __init__(self, written: set[Node]) -> None:
        self.written = written

    def __missing__(self, root: Node) -> int | None:
        for node in walk.ordered([root], stop_at=self):
            if node not in self:
                self[node] = self._count(node)
        return self[root]

    def _count(self, node: Node) -> int | None:
        if node.op is leaves.INPUT or node in self.written or walk.dimension_names([node]) or results_of(node):
            return None
        assert isinstance(node.count, int)
        if node.op.family is Family.LEAF:
            # A single number, such as a learning rate, may change at every step, and is cheap to work with anyway.
            return node.count if node.count > 1 else 0 if node.op is leaves.CONSTANT else None
        if node.op is CAST and node.dtype.kind == "f" and node.inputs[0].dtype.itemsize <= 2 and node.count > WIDENED:
            return None
        counts = [count for operand in node.inputs if (count := self[operand]) is not None]
        if len(counts) < len(node.inputs):
            return None
        total = min(sum(counts), 1 << 48)
        return total if node.op.family is Family.VIEW or node.count <= MAX_GROWTH * total + 4096 else None


def frozen_nodes(computation: Computation, options: Options) -> Callable[[Node], bool]:
    """A test of whether a node comes from stored tensors that the computation never changes."""
    if "freeze" in options.skipped:
        return lambda node: False
    sources = _Sources({*options.volatile, *(variable for variable, _ in computation.updates)})
    return lambda node: bool(sources[node])


def split_frozen(computation: Computation, options: Options) -> tuple[Computation, Computation]:
    """What to prepare whenever a frozen variable has changed, and what is left for each call."""
    frozen, roots = frozen_nodes(computation, options), computation.roots
    used = [*roots, *(x for node in walk.ordered(roots) if not frozen(node) for x in node.inputs)]
    prepared: dict[Node, Node] = {}
    for node in map(views.unviewed, filter(frozen, used)):
        if node.op.family is not Family.LEAF and node not in prepared:
            name = next((leaf.name for leaf in walk.ordered([node], stop_at=prepared) if leaf.name), None)
            prepared[node] = PREPARED.make(name=name, shape=node.shape, dtype=node.dtype)
    preparation = Computation((), (), tuple((leaf, node) for node, leaf in prepared.items()))
    return preparation, computation.with_roots(walk.substitute(roots, prepared))
