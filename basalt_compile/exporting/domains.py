"""Which values a model means its inputs to have, as far as the comparisons in its graph tell.

An index is compared with its table's length, and a category with those that are known. Each comparison with a fixed
value is followed back, through whatever only moves or shifts elements, to the elements of the inputs that it reads.
A table's schema says which columns hold codes. The rest are guesses, which a call must then accept.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from basalt_compile.errors import ErrorCode
from basalt_compile.graph import sizes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import arithmetic, indexing, leaves, reference, scan, schemas
from basalt_compile.ops.composite import Composite
from basalt_compile.ops.elementwise import CAST
from basalt_compile.passes.computation import Computation

MAX_PAIRS = 1 << 22  # of an element and a value, in one comparison; a larger one is passed over
_ORDERS = (arithmetic.less, arithmetic.less_equal)


@dataclass(frozen=True)
class Domain:
    """For each element of an input, flattened: the integers that it may be, or one of its categories."""

    first: Array
    count: Array  # 0 where no bound is known
    category: Array
    categories: Array  # how many comparisons for equality read it


class _Origin(NamedTuple):
    """Each element of a value is an element of the inputs, numbered from 1 through all of them, plus a shift."""

    elements: Array  # 0 for one that is not
    shifts: Array


def _carriers(node: Node, fixed: set[Node]) -> tuple[Node, ...]:
    """The operands whose elements a node passes on."""
    if node.op.family in (Family.VIEW, Family.ASSEMBLY) or node.op is CAST:
        return node.inputs
    if node.op is arithmetic.where:
        return node.inputs[1:]
    if node.op in (indexing.GATHER, arithmetic.add, arithmetic.subtract) and node.inputs[1] in fixed:
        return node.inputs[:1]
    return node.inputs[1:] if node.op is arithmetic.add and node.inputs[0] in fixed else ()


def _opened(node: Node) -> Node:
    """A composite that reads an input, as its parts: it may only pass the input on, or give a fact about it."""
    if isinstance(node.op, Composite) and node.inputs[0].op is leaves.INPUT:
        return node.op.expand(*node.inputs, **node.attrs)
    return node


class _Tracer:
    def __init__(self, computation: Computation, dims: Mapping[str, int]) -> None:
        self._dims = dims
        self._zeros = {x: np.broadcast_to(np.zeros((), x.dtype), self.shape(x)) for x in computation.inputs}
        self.starts = [*itertools.accumulate((x.size for x in self._zeros.values()), initial=1)]
        self.fixed: set[Node] = set()
        self.traced = set(computation.inputs)
        found = {finding.name for finding in computation.found}
        for node in walk.ordered(computation.roots):
            if found and not found.isdisjoint(walk.dimension_names([node])):
                continue
            if node.op not in (leaves.INPUT, scan.STEP_VARIABLE) and self.fixed.issuperset(node.inputs):
                self.fixed.add(node)
            elif not self.traced.isdisjoint(_carriers(node, self.fixed)):
                self.traced.add(node)
        self._origins: dict[Node, _Origin] = {}

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, self._dims) for size in node.shape)

    def value(self, node: Node) -> Array:
        return reference.evaluate([node], self._zeros)[0]

    def origin(self, root: Node) -> _Origin:
        for node in walk.ordered([root], stop_at=self._origins):
            if node in self.traced and node not in self._origins:
                self._origins[node] = _Origin(*(np.broadcast_to(x, self.shape(node)) for x in self._follow(node)))
        return self._origins[root]

    def _follow(self, node: Node) -> tuple[Any, ...]:
        if node.op is leaves.INPUT:
            start = self.starts[list(self._zeros).index(node)]
            return (start + np.arange(self._zeros[node].size)).reshape(self.shape(node)), 0
        carried = [x for x in _carriers(node, self.fixed) if x in self.traced]
        elements, shifts = self._origins[carried[-1]]
        if node.op is CAST or node.op is arithmetic.where:
            return elements, shifts
        if node.op in (arithmetic.add, arithmetic.subtract):
            (shift,) = (self.value(x).astype(np.float64) for x in node.inputs if x in self.fixed)
            return elements, shifts + (shift if node.op is arithmetic.add else -shift)
        if node.op is indexing.GATHER:
            indices = self.value(node.inputs[1])
            return tuple(np.take(x, indices, node.attrs["axis"], mode="wrap") for x in (elements, shifts))
        assert node.op.reference is not None
        attrs = {key: walk.resized(value, self._dims) for key, value in node.attrs.items()}
        origins = [self._origins.get(x) or [np.zeros(self.shape(x), np.int64)] * 2 for x in node.inputs]
        return tuple(node.op.reference(*parts, **attrs) for parts in zip(*origins, strict=True))

    def comparisons(self, nodes: list[Node]) -> Iterator[tuple[Node, int, Array, Array]]:
        """Each comparison with a fixed value: which side is traced, and pairs of an element and what it meets."""
        for node, side in itertools.product(nodes, (0, 1)):
            ours, other = node.inputs[side], node.inputs[1 - side]
            if ours in self.traced and other in self.fixed and math.prod(self.shape(node)) <= MAX_PAIRS:
                elements, shifts, values = map(np.ravel, np.broadcast_arrays(*self.origin(ours), self.value(other)))
                values = values - shifts if shifts.any() else values
                kept = (elements > 0) & np.isfinite(values)
                yield node, side, elements[kept], values[kept]


def domains(computation: Computation, dims: Mapping[str, int]) -> list[Domain]:
    """The domain of each input of a computation whose checks are listed."""
    tables = schemas.schemas_of(computation.inputs, computation.roots)
    computation = computation.rewritten(_opened)
    tracer, random = _Tracer(computation, dims), np.random.default_rng(0)
    total = tracer.starts[-1]
    low, high = np.full(total, -np.inf), np.full(total, np.inf)
    guards = walk.ordered(check.holds for check in computation.checks if check.code != ErrorCode.GRAPH_ERROR)
    orders = [node for node in guards if node.op in _ORDERS and node.inputs[0].dtype.kind in "iu"]
    for node, side, elements, values in tracer.comparisons(orders):
        strict = int(node.op is arithmetic.less)
        if side == 0:
            np.minimum.at(high, elements, values.astype(np.float64) - strict)
        else:
            np.maximum.at(low, elements, values.astype(np.float64) + strict)
    first = np.where(high >= 0, np.maximum(low, 0), np.maximum(low, high - 1))  # an index may also count from the end
    count = np.where(np.isfinite(high), np.clip(high - first + 1, 0, 2**31), 0)

    spans = list(zip(computation.inputs, tracer.starts, tracer.starts[1:], strict=False))
    for x, start, end in spans:
        for schema in tables.get(x, ()):
            for index, column in enumerate(schema.columns):
                if column.use == schemas.CODE:
                    elements = np.arange(start + index, end, len(schema.columns))
                    first[elements], count[elements] = 0, len(column.categories)
    chosen, categories = {x: np.zeros(end - start, x.dtype) for x, start, end in spans}, np.zeros(total, np.int64)
    equalities = [node for node in walk.ordered(computation.roots) if node.op is arithmetic.equal]
    lots = np.zeros(total)
    for _, _, elements, values in tracer.comparisons(equalities):
        np.add.at(categories, elements, 1)
        drawn = random.random(len(elements))  # each element takes the value with the highest lot
        np.maximum.at(lots, elements, drawn)
        for x, start, end in spans:
            won = (drawn == lots[elements]) & (start <= elements) & (elements < end)
            with np.errstate(all="ignore"):
                chosen[x][elements[won] - start] = values[won]
    return [Domain(first[a:b], count[a:b].astype(np.int64), chosen[x], categories[a:b]) for x, a, b in spans]
