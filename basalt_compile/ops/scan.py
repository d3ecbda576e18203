"""A loop over a length that may be known only at run time.

The body is not a graph apart. It is ordinary nodes, which start from step variables and may use any other node, and
which the loop's node has as operands. So every walk, pass and file format reaches it without knowing of loops, and
whatever depends on no step variable is outside the loop by construction.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, rules, shapes, walk
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Requirement, Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import effects, views

Body = Callable[[Sequence[Node], Sequence[Node]], tuple[Sequence[Node], Sequence[Node]]]


def _valid_step_variable(*, shape: Shape, dtype: DType) -> None:
    """Its types are all that there is to check."""


def _valid_loop(*operands: Node, carries: int, sequences: int, length: Size, reverse: bool) -> None:
    rules.check_shape((length,))
    rules.expect(
        min(carries, sequences) >= 0 and 0 < 3 * carries + 2 * sequences <= len(operands), "operands are missing"
    )
    loop = Loop.of(LOOP.make(*operands, carries=carries, sequences=sequences, length=length, reverse=reverse))
    rules.expect(all(x.op is STEP_VARIABLE for x in (*loop.carries, *loop.items)), "a step variable is something else")
    rules.expect(len(loop.variables) == carries + sequences, "a step variable is there twice")
    for x in (*loop.initial, *loop.sequences):
        rules.expect(loop.variables.isdisjoint(free_variables(x)), "a loop starts from its own step variable")
    for initial, carry, following in zip(loop.initial, loop.carries, loop.following, strict=True):
        rules.check_alike(carry, initial)
        rules.check_alike(carry, following)
    for sequence, item in zip(loop.sequences, loop.items, strict=True):
        rules.expect(
            (sequence.shape, sequence.dtype) == ((length, *item.shape), item.dtype), f"{item} is not of {sequence}"
        )


def _valid_final(loop: Node, *, index: int) -> None:
    rules.expect(loop.op is LOOP and 0 <= index < loop.attrs["carries"], f"{loop} has no carry {index}")


def _valid_stacked(loop: Node, value: Node) -> None:
    rules.expect(loop.op is LOOP, f"{loop} is not a loop")
    rules.expect(value in walk.ordered(loop.inputs, Invariants(loop)), f"{value} is not of the loop's body")
    scope = free_variables(loop) | Loop.of(loop).variables
    rules.expect(free_variables(value) <= scope, f"{value} is of another loop")


# A carry's value as a step begins, or a sequence's item for that step.
STEP_VARIABLE = Op(
    "step_variable", Family.LEAF, infer=lambda shape, dtype: (shape, dtype), unique=True, valid=_valid_step_variable
)
# Its operands are the fields of `Loop`. Its own value means nothing; it is a float so that gradients reach it.
LOOP = Op(
    "loop",
    Family.STANDALONE,
    infer=lambda *operands, carries, sequences, length, reverse: ((), dtypes.FLOAT32),
    requires=lambda node: [Requirement(node.attrs["length"], ">=", 0, "a loop's length must not be negative")],
    valid=_valid_loop,
)
# A carry after the last step.
FINAL = Op(
    "final",
    Family.STANDALONE,
    lambda loop, index: (loop.inputs[index].shape, loop.inputs[index].dtype),
    valid=_valid_final,
)
# The value that a node of the body has at each step, in the order of the sequences.
STACKED = Op(
    "stacked",
    Family.STANDALONE,
    lambda loop, value: ((loop.attrs["length"], *value.shape), value.dtype),
    valid=_valid_stacked,
)


@dataclass(frozen=True)
class Loop:
    """The parts of a `LOOP` node."""

    initial: Sequence[Node]
    carries: Sequence[Node]  # step variables
    following: Sequence[Node]  # the carries of the next step
    sequences: Sequence[Node]
    items: Sequence[Node]  # step variables
    outputs: Sequence[Node]  # all that is stacked is among these and `following`, or goes into them
    length: Size
    reverse: bool

    @staticmethod
    def of(node: Node) -> Loop:
        """Take a node apart."""
        counts = [node.attrs["carries"]] * 3 + [node.attrs["sequences"]] * 2
        rest = iter(node.inputs)
        initial, carries, following, sequences, items = ([next(rest) for _ in range(count)] for count in counts)
        return Loop(
            initial, carries, following, sequences, items, list(rest), node.attrs["length"], node.attrs["reverse"]
        )

    @property
    def node(self) -> Node:
        """The parts, put together."""
        return LOOP.make(
            *self.initial,
            *self.carries,
            *self.following,
            *self.sequences,
            *self.items,
            *self.outputs,
            carries=len(self.carries),
            sequences=len(self.items),
            length=self.length,
            reverse=self.reverse,
        )

    @property
    def variables(self) -> frozenset[int]:
        """The serial numbers of the step variables that it binds."""
        return frozenset(variable.serial for variable in (*self.carries, *self.items))


_FREE: weakref.WeakKeyDictionary[Node, frozenset[int]] = weakref.WeakKeyDictionary()


def free_variables(root: Node) -> frozenset[int]:
    """The serial numbers of the step variables on which a node depends, but for those that a loop beneath it binds."""
    for node in walk.ordered([root], stop_at=_FREE):
        if node not in _FREE:
            free = frozenset([node.serial] if node.op is STEP_VARIABLE else ()).union(*(_FREE[x] for x in node.inputs))
            if node.op in (LOOP, STACKED):
                free -= Loop.of(node if node.op is LOOP else node.inputs[0]).variables
            _FREE[node] = free
    return _FREE[root]


class Invariants:
    """The nodes whose values are the same at every step of a loop."""

    def __init__(self, loop: Node) -> None:
        self._enclosing = free_variables(loop)

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.op is not LOOP and free_variables(node) <= self._enclosing

    def split(self, roots: Iterable[Node]) -> tuple[list[Node], list[Node]]:
        """What each step computes for these roots, and the invariants that it reads."""
        nodes = walk.ordered(roots, stop_at=self)
        return [node for node in nodes if node not in self], [node for node in nodes if node in self]


def variable_like(x: Node, skipped_axes: int = 0) -> Node:
    """A new step variable for a carry, or with one axis skipped, for a sequence."""
    return STEP_VARIABLE.make(shape=x.shape[skipped_axes:], dtype=x.dtype)


def scan(
    body: Body, initial: Sequence[Node], sequences: Sequence[Node], *, length: Size | None = None, reverse: bool = False
) -> tuple[list[Node], list[Node]]:
    """The last carries, and each output stacked, of `carries, outputs = body(carries, items)` along the first axes.

    `body` is called once, to build one step. With `reverse` the steps run from the last item to the first, and each
    output stays beside its item.
    """
    if any(x.rank == 0 for x in sequences):
        raise ShapeError("scan: a sequence needs an axis to step along")
    lengths = [x.shape[0] for x in sequences] + ([] if length is None else [length])
    if not lengths:
        raise ParameterError("scan needs a sequence or a length")
    if (steps := shapes.unify(lengths)) is None:
        raise ShapeError(f"scan: the sequences must have one length, but have {lengths}")
    sequences = [views.assume_shape(x, (steps, *x.shape[1:]), "scan: a sequence") for x in sequences]
    carries, items = [variable_like(x) for x in initial], [variable_like(x, 1) for x in sequences]
    following, outputs = body(carries, items)
    if (given := [str(x.dtype) for x in following]) != (wanted := [str(x.dtype) for x in initial]):
        raise ParameterError(f"scan: the carries start as {wanted}, but a step makes them {given}")
    if not carries and not items:
        return [], [views.broadcast_to(y, (steps, *y.shape)) for y in outputs]
    following = [
        views.assume_shape(new, old.shape, "scan: a carry's next value")
        for old, new in zip(initial, following, strict=True)
    ]
    loop = Loop(initial, carries, following, sequences, items, outputs, steps, reverse).node
    for node in Invariants(loop).split([*following, *outputs])[0]:
        if node.op is effects.WITH_UPDATE and free_variables(node.inputs[2]):
            raise UnsupportedError(f"{node.inputs[1].name or 'a state'} cannot update by itself at each step of a loop")
    for node in walk.ordered([*following, *outputs], stop_at={*initial, *sequences}):
        if any(map(free_variables, node.counts)):
            raise UnsupportedError("a size cannot depend on the data of a loop's step: keep the shape, and use where")
    return [FINAL.make(loop, index=index) for index in range(len(initial))], [STACKED.make(loop, y) for y in outputs]
