"""Reading floats that come from codes as a sum of integers times known factors, which fixed point can compute."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.dtypes import FLOAT64, INT32, INT64, Array
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import arithmetic, leaves, reference, views
from basalt_compile.ops.activations import SOFTMAX, relu
from basalt_compile.ops.elementwise import CAST, cast
from basalt_compile.ops.lowered import LOOK_UP, WIDENING, multiply_add, multiply_high, widening_multiply
from basalt_compile.ops.pooling import FIRST_MAX
from basalt_compile.ops.reductions import MAX, MIN, SUM
from basalt_compile.passes.codes import following

DEEPEST = 16  # operations between codes and the next rounding
LONGEST_SOFTMAX = 1 << 14  # its exponentials then have 15 bits


def known(x: Node) -> Array | None:
    """The value of a node that comes from constants alone, with no axis that a broadcast has added."""
    x = unbroadcast(x)
    nodes = walk.ordered([x])
    if any(not node.inputs and node.op is not leaves.CONSTANT for node in nodes) or walk.dimension_names(nodes):
        return None
    return None if any(node.op.reference is None for node in nodes) else reference.evaluate([x], {})[0]


def unbroadcast(x: Node) -> Node:
    """A node of the same rank that broadcasts to this one."""
    inner = x.inputs[0] if x.op is views.BROADCAST else x
    return views.reshape(inner, (1,) * (x.rank - inner.rank) + inner.shape)


def _terms_of(x: Node) -> float:
    """How many terms each element of a sum or a product has."""
    shape = x.inputs[0].shape
    axes = range(len(shape) - x.attrs["depth"], len(shape)) if x.op is WIDENING else x.attrs["axes"]
    count = sizes.product(shape[axis] for axis in axes)
    return count if isinstance(count, int) else math.inf


def largest(x: Node) -> float:
    """A bound on the magnitude of integers."""
    if x.dtype.itemsize <= 2:
        return max(abs(int(limit)) for limit in dtypes.extremes(x.dtype))
    if x.dtype != INT32:
        return math.inf
    if x.op is leaves.CONSTANT:
        return float(np.abs(x.attrs["data"].array.astype(float)).max(initial=0))
    if x.op.family is Family.VIEW or (x.op is CAST and x.inputs[0].dtype.kind in "iu"):
        return largest(x.inputs[0])
    if x.op in (arithmetic.add, arithmetic.subtract):
        return sum(map(largest, x.inputs))
    if x.op in (arithmetic.multiply, widening_multiply, WIDENING, SUM):
        return math.prod(map(largest, x.inputs)) * (_terms_of(x) if x.op in (WIDENING, SUM) else 1)
    return math.inf


class Term(NamedTuple):
    """Integers of at most `bound` in magnitude, times a factor that comes from constants."""

    whole: Node
    bound: float
    factor: Node


@dataclass(frozen=True)
class Linear:
    """The sum of terms and of an offset that is the same in every call, held between two numbers.

    Factors and the offset are float64. They and the integers all have one rank, and broadcast.
    """

    terms: tuple[Term, ...]
    offset: Node
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_bounded(self) -> bool:
        """Whether it is held at either end."""
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def step(self) -> float:
        """The factor, if there is a single one and a single offset; or else 0."""
        single = len(self.terms) == 1 and self.terms[0].factor.count == self.offset.count == 1 and not self.is_bounded
        factor = known(self.terms[0].factor) if single else None
        return 0 if factor is None else factor.item()

    def times(self, factor: Node) -> Linear | None:
        """The multiple, if its bounds can follow."""
        values = known(factor)
        if values is None or (self.is_bounded and not (values.size == 1 and values.item() > 0)):
            return None
        terms = tuple(term._replace(factor=term.factor * factor) for term in self.terms)
        low, high = (limit * values.item() if self.is_bounded else limit for limit in (self.low, self.high))
        return Linear(terms, self.offset * factor, low, high)

    def centred(self) -> Term | None:
        """The same as one term, if the offset is a whole number of steps, as that of a zero point is."""
        if not self.step or (offset := known(self.offset)) is None or not (steps := offset.item() / self.step) < 1e6:
            return None
        ((whole, bound, factor),), zero = self.terms, round(max(steps, -1e6))
        return Term(cast(whole, INT32) + zero, bound + abs(zero), factor) if abs(steps - zero) < 1e-9 else None


def _filled(value: float, rank: int) -> Node:
    return views.reshape(leaves.scalar(value, FLOAT64), (1,) * rank)


def _alone(term: Term) -> Linear:
    return Linear((term,), _filled(0, term.whole.rank))


def _moved(x: Linear, view: Node) -> Linear | None:
    shape = view.inputs[0].shape
    offset, *factors = (following(each, shape, view) for each in (x.offset, *(term.factor for term in x.terms)))
    terms = [
        Term(view.with_inputs([views.broadcast_to(term.whole, shape)]), term.bound, factor)
        for term, factor in zip(x.terms, factors, strict=True)
        if factor is not None
    ]
    return replace(x, terms=tuple(terms), offset=offset) if offset and len(terms) == len(factors) else None


def _softmax(codes: Node, step: float, axes: tuple[int, ...]) -> Term | None:
    """A table gives each exponential, in as many bits as let their total fit 30. The result has 28."""
    length = sizes.product(codes.shape[axis] for axis in axes)
    if codes.dtype.itemsize != 1 or not isinstance(length, int) or length > LONGEST_SOFTMAX:
        return None
    spare, wide = length.bit_length(), cast(codes, INT32)
    table = tuple(round(math.exp(-step * gap) * 2 ** (30 - spare)) for gap in range(256))
    table = table[: table.index(0) + 1] if 0 in table else table
    gaps = arithmetic.minimum(MAX.make(wide, axes=axes) - wide, len(table) - 1)
    powers = LOOK_UP.make(gaps, table=table, first=0, dtype=INT32)
    reciprocal = cast(arithmetic.floor_divide(1 << 60 - spare, cast(SUM.make(powers, axes=axes), INT64)), INT32)
    return Term(multiply_high(powers * (1 << spare), reciprocal, 0), 1 << 28, _filled(2.0**-28, codes.rank))


def _reduced(x: Linear, node: Node) -> Linear | None:
    if x.step <= 0:
        return None
    ((whole, bound, factor),), axes = x.terms, node.attrs["axes"]
    whole = views.broadcast_to(whole, node.inputs[0].shape)
    if node.op is SOFTMAX:
        term = _softmax(whole, x.step, axes) if known(x.offset) is not None else None
        return term and _alone(term)
    if node.op is not SUM:
        return replace(x, terms=(Term((MIN if node.op is MIN else MAX).make(whole, axes=axes), bound, factor),))
    count = _terms_of(node)
    return Linear((Term(SUM.make(cast(whole, INT32), axes=axes), bound * count, factor),), x.offset * count)


def _product(a: Linear, b: Linear) -> Linear | None:
    if not a.terms or not b.terms:
        return a.times(b.offset) if a.terms else b.times(a.offset)
    p, q = a.centred(), b.centred()
    return p and q and _alone(Term(p.whole * q.whole, p.bound * q.bound, p.factor * q.factor))


def _sum(a: Linear | None, b: Linear | None) -> Linear | None:
    return Linear(a.terms + b.terms, a.offset + b.offset) if a and b and not (a.is_bounded or b.is_bounded) else None


def _held(op: object, x: Linear, limit: Linear) -> Linear | None:
    value = None if limit.terms or limit.offset.count != 1 else known(limit.offset)
    if value is None or np.isnan(value):
        return None
    choose = max if op is arithmetic.maximum else min
    return replace(x, low=choose(x.low, value.item()), high=choose(x.high, value.item()))


def _combined(node: Node, a: Linear, *others: Linear) -> Linear | None:
    op, b = node.op, others[0] if others else Linear((), _filled(0, node.rank))
    if op.family is Family.VIEW:
        return _moved(a, node)
    if op in (SUM, MAX, MIN, FIRST_MAX, SOFTMAX):
        return _reduced(a, node)
    if op in (arithmetic.maximum, arithmetic.minimum, relu):
        return _held(arithmetic.maximum if op is relu else op, *((a, b) if a.terms else (b, a)))
    if op in (arithmetic.add, arithmetic.subtract):
        return _sum(a, b if op is arithmetic.add else b.times(_filled(-1, node.rank)))
    if op is arithmetic.divide:
        return None if b.terms else a.times(1 / b.offset)
    product = _product(a, b)
    return _sum(product, others[1]) if op is multiply_add else product


def _as_extreme(x: Node) -> Node:
    """`clip` chooses between the two sides of a comparison, and also takes a bound that is NaN."""
    test, *choices = x.inputs
    if test.op is arithmetic.bitwise_or and (also := known(test.inputs[1])) is not None and not also.any():
        test = test.inputs[0]
    if test.op is not arithmetic.less or set(test.inputs) != set(choices):
        return x
    return (arithmetic.minimum if test.inputs[0] is choices[0] else arithmetic.maximum).make(*choices)


_OPS = (
    *(arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.divide, multiply_add),
    *(arithmetic.maximum, arithmetic.minimum, relu, SUM, MAX, MIN, FIRST_MAX, SOFTMAX),
)


class Reader:
    """Finds linear forms. `steady` tells whether a node is the same in every call."""

    def __init__(self, steady: Callable[[Node], bool]) -> None:
        self.steady = steady
        self.found: dict[tuple[Node, int], Linear | None] = {}

    def read(self, x: Node, rank: int, steps: int = DEEPEST) -> Linear | None:
        """The form of a node, as an operand of one that has this rank."""
        if (x, rank) not in self.found:
            self.found[x, rank] = self._read(views.reshape(x, (1,) * (rank - x.rank) + x.shape), steps)
        return self.found[x, rank]

    def _read(self, x: Node, steps: int) -> Linear | None:
        if self.steady(small := unbroadcast(x)):
            return Linear((), cast(small, FLOAT64))
        if x.dtype.kind in "iu":
            return self._integers(x)
        if x.op is CAST:
            return self.read(x.inputs[0], x.rank, steps) if x.inputs[0].dtype.kind in "iu" else None
        x = _as_extreme(x) if x.op is arithmetic.where else x
        if not steps or x.dtype != dtypes.FLOAT32 or not (x.op in _OPS or x.op.family is Family.VIEW):
            return None
        ranks = (x.rank if x.op.family is Family.ELEMENTWISE else each.rank for each in x.inputs)
        operands = [self.read(each, rank, steps - 1) for each, rank in zip(x.inputs, ranks, strict=True)]
        forms = [each for each in operands if each is not None]
        return _combined(x, *forms) if len(forms) == len(operands) and any(each.terms for each in forms) else None

    def _integers(self, x: Node) -> Linear | None:
        """What is steady moves to the offset, unless the sum could wrap."""
        if not largest(x) < 1 << 31:
            return None
        if x.dtype == INT32 and x.op in (arithmetic.add, arithmetic.subtract) and self.steady(unbroadcast(x.inputs[1])):
            a, b = (self.read(each, x.rank) for each in x.inputs)
            return a and b and _combined(x, a, b)
        return _alone(Term(x, largest(x), _filled(1, x.rank)))
