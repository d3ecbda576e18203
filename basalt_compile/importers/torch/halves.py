"""A graph cut into a forward and a backward function, with the values that the first saves for the second."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from basalt_compile import autodiff
from basalt_compile.graph import shapes, sizes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import effects, leaves, scan, views
from basalt_compile.ops.composite import Composite


def _orders(nodes: Sequence[Node]) -> dict[Node, tuple[int, ...]]:
    """For each node, its axes from outermost in memory, if it stays in the layout of what it is computed from.

    A convolutional network works channels-last. To save its values channels-first would cost two transposes each.
    """
    orders: dict[Node, tuple[int, ...]] = {}
    for node in nodes:
        order = tuple(range(node.rank))
        if node.op is views.TRANSPOSE:
            order = tuple(node.attrs["axes"].index(axis) for axis in orders[node.inputs[0]])
        elif node.op.family in (Family.ELEMENTWISE, Family.EFFECT) or (
            isinstance(node.op, Composite) and len(node.inputs) == 1
        ):
            order = next((orders[x] for x in node.inputs if x.shape == node.shape), order)
        orders[node] = order
    return orders


def _costly(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that are worth saving: those that kernels compute from the inputs, outside any loop's step."""
    varying = {node for node in nodes if node.op is leaves.INPUT}
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
    free = (Family.LEAF, Family.VIEW, Family.EFFECT)
    return {x for x in varying if x.op.family not in free and x.op is not scan.LOOP and not scan.free_variables(x)}


def _unguarded(node: Node) -> Node:
    """The forward function has made the checks."""
    return node.inputs[0] if node.op is effects.GUARD else node


class Halves:
    """The gradients of some sources, from the inputs, the values that are `saved`, and a seed for each output."""

    def __init__(self, outputs: Sequence[Node], sources: Sequence[Node]) -> None:
        self._outputs, self._sources = outputs, sources
        forward = walk.ordered(outputs)
        # What the forward function finds out, the backward one is told, as the length of an array with no elements.
        found = walk.found_sizes(forward)
        self._dims: dict[str, sizes.Size] = {name: sizes.named(f"found_{index}") for index, name in enumerate(found)}
        self._counts = {name.source for name in found}
        self._seeds = [leaves.placeholder("seed", y.shape, y.dtype) for y in outputs]
        self.seeds = [self._stand_in(f"gradient_{index}", y) for index, y in enumerate(outputs)]
        costly, orders = _costly(forward), _orders(forward)
        roots = walk.rewrite(
            [g for g in self._pulled(range(len(outputs))) if g], _unguarded, stop_at=costly | self._counts
        )
        nodes = walk.ordered(roots, stop_at=costly)
        self.reads = {node for node in nodes if node.op is leaves.INPUT}
        needed = [node for node in nodes if node in costly]
        self.saved = [views.transpose(node, orders[node]) for node in needed]
        self.saved += [views.full((sizes.named(name), 0), 0.0) for name in found]
        self.stand_ins = [self._stand_in(f"saved_{index}", x) for index, x in enumerate(self.saved)]
        self.lengths = self.stand_ins[len(needed) :]
        pairs = zip(needed, self.stand_ins, strict=False)
        self._restored = {node: views.transpose(x, shapes.inverse(orders[node])) for node, x in pairs}

    def _stand_in(self, name: str, like: Node) -> Node:
        return leaves.placeholder(name, walk.resized(like.shape, self._dims), like.dtype)

    def _pulled(self, live: Iterable[int]) -> list[Node | None]:
        totals: dict[Node, Node] = {}
        for y, seed in ((self._outputs[index], self._seeds[index]) for index in live):
            totals[y] = totals[y] + seed if y in totals else seed
        return autodiff.pull_back(totals, self._sources)

    def gradients(self, live: Iterable[int]) -> dict[int, Node]:
        """By position, the gradient of each source that gets one from the outputs at these positions."""
        found = {index: g for index, g in enumerate(self._pulled(live)) if g is not None}
        roots = walk.rewrite(list(found.values()), _unguarded, stop_at={*self._restored, *self._counts})
        given = self._restored | dict(zip(self._seeds, self.seeds, strict=True))
        return dict(zip(found, walk.substitute(roots, given, self._dims), strict=True))
