"""The gradient of a loop: a loop in the other direction, over values that the first one stacked."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import arithmetic, reductions, views
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.scan import FINAL, LOOP, STACKED, Invariants, Loop, free_variables, variable_like

# The driver in `autodiff`: seeds, the nodes whose gradients are wanted, and the nodes not to look beneath.
PullBack = Callable[[Mapping[Node, Node], Sequence[Node], Container[Node]], list[Node | None]]


@dataclass(frozen=True)
class _Term:
    """One addend of a step's share of an invariant's gradient: `core`, seen through `views`, the outermost first."""

    core: Node
    views: tuple[Node, ...]

    @property
    def is_deferred(self) -> bool:
        """Whether it is a sum already, which can take in the steps as one more axis after the loop."""
        return self.core.op in (CONTRACT, reductions.SUM)


def _terms(share: Node) -> Iterator[_Term]:
    stack = [_Term(share, ())]
    while stack:
        term = stack.pop()
        node = term.core
        if node.op.family is Family.VIEW:
            stack.append(_Term(node.inputs[0], (*term.views, node)))
        elif node.op is arithmetic.add and all(x.shape == node.shape for x in node.inputs):
            stack += [_Term(x, term.views) for x in node.inputs if x.op in (CONTRACT, reductions.SUM)]
            rest = [x for x in node.inputs if x.op not in (CONTRACT, reductions.SUM)]
            # Of a long chain of sums only one side is followed, so that shared addends cannot multiply.
            if len(rest) == 2:
                yield term
            else:
                stack += [_Term(x, term.views) for x in rest]
        else:
            yield term


def _untransposed(x: Node) -> Node:
    return x.inputs[0] if x.op is views.TRANSPOSE else x


def _over_all_steps(core: Node, stacked: Callable[[Node], Node]) -> Node:
    """The total over the steps of a sum or a product. A weight's gradient is thus one large product."""
    operands = [
        views.transpose(stacked(x.inputs[0]), [0, *(axis + 1 for axis in x.attrs["axes"])])
        if x.op is views.TRANSPOSE
        else stacked(x)
        for x in core.inputs
    ]
    if core.op is reductions.SUM:
        total = reductions.SUM.make(*operands, axes=(0, *(axis + 1 for axis in core.attrs["axes"])))
        return views.reshape(total, core.shape)
    (a, b), batch, depth = operands, core.attrs["batch"], core.attrs["depth"]
    a, b = views.moveaxis(a, 0, a.rank - 1 - depth), views.moveaxis(b, 0, batch)
    return CONTRACT.make(a, b, batch=batch, depth=depth + 1)


class _Backward:
    """Builds the backward loop."""

    def __init__(self, node: Node, arrived: Mapping[Node, Node], active: Container[Node], pull_back: PullBack) -> None:
        self.node, self.forward, self.invariants = node, Loop.of(node), Invariants(node)
        self.active, self.pull_back = active, pull_back
        self.last = {y.attrs["index"]: g for y, g in arrived.items() if y.op is FINAL}
        self.stacks = {y.inputs[1]: g for y, g in arrived.items() if y.op is STACKED}
        self.inside, self.captured = self.invariants.split([*self.forward.following, *self.stacks])
        self.sequences: dict[Node, Node] = {}  # by their step variables

    def item_of(self, sequence: Node) -> Node:
        item = variable_like(sequence, 1)
        self.sequences[item] = sequence
        return item

    def varying_carries(self) -> set[int]:
        """The carries that depend, at some step, on something whose gradient is wanted."""
        forward = self.forward
        starts = zip((*forward.carries, *forward.items), (*forward.initial, *forward.sequences), strict=True)
        varying = {variable for variable, x in starts if x in self.active}
        varying.update(x for x in self.captured if x in self.active)
        count = -1
        while count != len(varying):
            count = len(varying)
            varying.update(x for x in self.inside if dtypes.is_float(x.dtype) and not varying.isdisjoint(x.inputs))
            varying.update(old for old, new in zip(forward.carries, forward.following, strict=True) if new in varying)
        return {index for index, carry in enumerate(forward.carries) if carry in varying}

    def step_gradients(self) -> tuple[dict[int, Node], dict[Node, Node]]:
        """A step variable for the gradient of each carry that has one, and from those, one step's gradients."""
        forward, varying = self.forward, self.varying_carries()
        wanted = [forward.carries[index] for index in sorted(varying)]
        wanted += [item for item, x in zip(forward.items, forward.sequences, strict=True) if x in self.active]
        wanted += [x for x in self.captured if x in self.active]
        stacks = {value: self.item_of(g) for value, g in self.stacks.items()}
        carried: dict[int, Node] = {}
        reached = varying & self.last.keys()
        while True:
            carried |= {index: variable_like(forward.carries[index]) for index in sorted(reached - carried.keys())}
            seeds = dict(stacks)
            for index, g in carried.items():
                value = forward.following[index]
                seeds[value] = seeds[value] + g if value in seeds else g
            results = self.pull_back(seeds, wanted, self.invariants)
            found = {x: g for x, g in zip(wanted, results, strict=True) if g is not None}
            reached = {index for index in varying if forward.carries[index] in found}
            if reached <= carried.keys():
                return carried, found

    def with_saved_values(self, roots: Sequence[Node]) -> list[Node]:
        """The roots, reading each value of the forward step from its stack. Views and inner loops are made again."""
        forward, scope = self.forward, self.forward.variables | free_variables(self.node)
        given = dict(zip(forward.items, forward.sequences, strict=True))
        saved = {x for x in self.inside if x.op.family is not Family.VIEW and x.op is not LOOP}
        saved = {x for x in saved if free_variables(x) <= scope}
        invariant = self.invariants.split(roots)[1]
        replacements = {x: x for x in invariant}
        for x in walk.ordered(roots, stop_at={*saved, *invariant}):
            if x in saved:
                replacements[x] = self.item_of(given.get(x) or STACKED.make(self.node, x))
        return walk.substitute(roots, replacements)

    def shares(self) -> Iterator[tuple[Node, Node]]:
        forward = self.forward
        carried, found = self.step_gradients()
        found = dict(zip(found, self.with_saved_values(list(found.values())), strict=True))
        terms = {x: list(_terms(found[x])) for x in self.captured if x in found}
        every = [term for each in terms.values() for term in each]
        totals = {term.core: variable_like(term.core) for term in every if not term.is_deferred}
        outputs = [found[item] for item in forward.items if item in found]
        outputs += [_untransposed(x) for term in every if term.is_deferred for x in term.core.inputs]
        starts = [self.last.get(index) or views.zeros_like(g) for index, g in carried.items()]
        following = [found.get(forward.carries[index]) or views.zeros_like(g) for index, g in carried.items()]
        loop = Loop(
            initial=[*starts, *map(views.zeros_like, totals)],
            carries=[*carried.values(), *totals.values()],
            following=[*following, *(total + core for core, total in totals.items())],
            sequences=list(self.sequences.values()),
            items=list(self.sequences),
            outputs=outputs,
            length=forward.length,
            reverse=not forward.reverse,
        ).node
        places = {key: place for place, key in enumerate([*carried, *totals])}

        def stacked(x: Node) -> Node:
            return self.sequences.get(x) or STACKED.make(loop, x)

        for index in carried:
            yield forward.initial[index], FINAL.make(loop, index=places[index])
        for item, sequence in zip(forward.items, forward.sequences, strict=True):
            if item in found:
                yield sequence, stacked(found[item])
        for x, each in terms.items():
            for term in each:
                core = term.core
                total = _over_all_steps(core, stacked) if term.is_deferred else FINAL.make(loop, index=places[core])
                for view in reversed(term.views):
                    total = view.with_inputs([total])
                yield x, total


def loop_gradient(
    loop: Node, arrived: Mapping[Node, Node], active: Container[Node], pull_back: PullBack
) -> list[tuple[Node, Node]]:
    """Shares of the gradients of what a loop starts from, steps along and reads, given those of its results."""
    return list(_Backward(loop, arrived, active, pull_back).shares())
