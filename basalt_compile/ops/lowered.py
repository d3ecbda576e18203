"""Primitives that only the compiler's passes make."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops.elementwise import elementwise


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Standalone(Op):
    """A standalone primitive that takes any strides after its first `dense` operands, or has several `results`."""

    dense: int | None = None  # None for all
    results: Callable[[Node], Sequence[tuple[Shape, DType]]] | None = None


def with_results(name: str, results: Callable[[Node], Sequence[tuple[Shape, DType]]], dense: int | None) -> Standalone:
    """Declare a primitive that has no value of its own, but a `RESULT` for each shape and dtype that it lists."""
    return Standalone(name, Family.STANDALONE, lambda *_, **__: ((), dtypes.BOOL), dense=dense, results=results)


RESULT = Op("result", Family.STANDALONE, infer=lambda node, index: node.op.results(node)[index])


def results_of(node: Node) -> list[Node]:
    """The results of a node, if it has several; or else none."""
    listed = node.op.results(node) if isinstance(node.op, Standalone) and node.op.results else ()
    return [RESULT.make(node, index=index) for index in range(len(listed))]


def producer(node: Node) -> Node:
    """The node of which this is a result; or else itself."""
    return node.inputs[0] if node.op is RESULT else node


def _packed(b: Node, batch: int, depth: int, width: int) -> tuple[Shape, DType]:
    panels = sizes.ceil_divide(sizes.product(b.shape[batch + depth :]), width)
    return (*b.shape[:batch], panels, *b.shape[batch : batch + depth], width), b.dtype


# [batch, depth, columns] as [batch, panels, depth, width], the last panel padded with zeros.
PACK = Standalone("pack", Family.STANDALONE, _packed, dense=0)
# A contraction with its `method` chosen. The right operand is packed, or else [batch, depth, consecutive columns].
PRODUCT = Op(
    "tiled_matmul",
    Family.CONTRACTION,
    infer=lambda a, *_, batch, depth, columns, method, dtype: (a.shape[: a.rank - depth] + columns, dtype),
)
# A contraction of narrow integers into int32. Its depth's last axis is whole steps, unless its microkernel widens.
WIDENING = Op(
    "integer_matmul",
    Family.CONTRACTION,
    infer=lambda a, b, batch, depth: (a.shape[: a.rank - depth] + b.shape[batch + depth :], dtypes.INT32),
)
# Floats times the codes of one matrix, in a `format` of targets/microkernels.py. Then come any scales, as [groups of
# the depth, columns], and zero points in the same shape, unless `zero` is the one for all.
EXPANDING = Op(
    "narrow_matmul",
    Family.CONTRACTION,
    infer=lambda a, b, *_, batch, depth, format, zero: (a.shape[: a.rank - depth] + b.shape[batch + depth :], a.dtype),
)
# Integers of 16 bits times one matrix of codes from 0 to 15, less 8, and its scales, as [groups of the depth, columns].
GROUPED = Op(
    "grouped_matmul",
    Family.CONTRACTION,
    infer=lambda a, b, scales, batch, depth: (a.shape[:-1] + b.shape[1:], dtypes.FLOAT32),
)
# A cast of int32 to a dtype that is known to hold it.
NARROW = Op(
    "narrow",
    Family.ELEMENTWISE,
    infer=lambda x, dtype: (x.shape, dtype),
    reference=lambda x, dtype: x.astype(dtype),
)
multiply_add = elementwise(
    "multiply_add", lambda x, y, z: x * y + z, c="{0} * {1} + {2}", vector="vec_fma({0}, {1}, {2})"
)
# Of integers of 8 or 16 bits. Casts would not do, since that of a frozen operand would be stored.
widening_multiply = elementwise(
    "widening_multiply", lambda x, y: x.astype(np.int32) * y, c={"iu": "(int32_t){0} * {1}"}, result=dtypes.INT32
)
# The upper half of a product of 64 bits, plus a third operand.
multiply_high = elementwise(
    "multiply_high",
    lambda x, y, z: (x.astype(np.int64) * y >> 32) + z,
    c={"i": "multiply_high({0}, {1}, {2})"},
    only=dtypes.INT32,
)
# An int32 between two numbers that a byte can hold.
saturate = elementwise("saturate", np.clip, c={"i": "saturate({0}, {1}, {2})"}, only=dtypes.INT32)
# The entry of a `table` that an integer selects, counting from `first`.
LOOK_UP = Op(
    "look_up",
    Family.ELEMENTWISE,
    infer=lambda x, table, first, dtype: (x.shape, dtype),
    reference=lambda x, table, first, dtype: np.array(table, dtype)[x.astype(int) - first],
)
round_between = elementwise(
    "round_between",
    lambda x, low, high: np.rint(np.fmin(np.fmax(x, low), high)),
    c="round_between({0}, {1}, {2})",
    vector="vec_round_between({0}, {1}, {2})",
    result=dtypes.INT32,
    only=dtypes.FLOAT32,
    cost=2,
)
# A scatter on the way from a variable to its next value, which may write into the variable. One that `undoes` the
# others is in effect only if a check has failed.
UPDATE = Standalone("update", Family.STANDALONE, lambda base, *_, axis, combine, undoes: (base.shape, base.dtype))
# What a program computes from frozen values ahead of its calls.
PREPARED = Op("prepared", Family.LEAF, infer=lambda name, shape, dtype: (shape, dtype), unique=True)


class Winograd(NamedTuple):
    """Along one axis, results = output · ((filter · taps) × (input · values)); see Lavin and Gray (2016)."""

    input: tuple[tuple[float, ...], ...]
    filter: tuple[tuple[float, ...], ...]
    output: tuple[tuple[float, ...], ...]
    gain: int = 1  # the results are so many times too large


def _toom_cook(*points: float) -> Winograd:
    """The matrices that come from evaluating polynomials at these points and at infinity."""
    others = [np.poly([other for other in points if other != point]) for point in points]
    scales = [float(np.polyval(polynomial, point)) for polynomial, point in zip(others, points, strict=True)]
    rows = [*((*polynomial[::-1], 0) for polynomial in others), np.poly(points)[::-1]]
    taps = [tuple(point**power / scale for power in range(3)) for point, scale in zip(points, scales, strict=True)]
    side = len(points) - 1
    results = [(*(point**power for point in points), float(power == side - 1)) for power in range(side)]
    return Winograd(tuple(tuple(map(float, row)) for row in rows), (*taps, (0, 0, 1)), tuple(results))


# By the side of a tile of results. These points are exact in binary, and round less than the usual ±1 and ±2.
WINOGRAD = {2: _toom_cook(0, 1, -1), 4: _toom_cook(0, 0.75, -0.75, 1.5, -1.5)}


def _in_integers(*points: int) -> Winograd:
    """The same in whole numbers: the filter's denominators move to the output, which grows by their multiple."""
    real = _toom_cook(*points)
    scales = [round(1 / next(filter(None, row))) for row in real.filter]
    taps = tuple(tuple(round(x * scale) for x in row) for row, scale in zip(real.filter, scales, strict=True))
    outputs = tuple(
        tuple(x * math.lcm(*scales) // scale for x, scale in zip(row, scales, strict=True)) for row in real.output
    )
    return Winograd(real.input, taps, outputs, math.lcm(*scales) ** 2)


# Both transforms of 9-bit integers fit in int16: they grow by at most 100 and 49 times.
INTEGER_WINOGRAD = {2: _in_integers(0, 1, -1), 4: _in_integers(0, 1, -1, 2, -2)}


def _transformed(node: Node) -> list[tuple[Shape, DType]]:
    (x,), side = node.inputs, node.attrs["side"]
    tiles = (x.shape[0], *((length - 2) // side for length in x.shape[1:3]))
    return [(((side + 2) ** 2, *tiles, x.shape[3]), x.dtype)] + [(tiles, dtypes.BOOL)] * (x.dtype.kind == "f")


# From [batch, height, width, channels] to [places, batch, tiles down, tiles across, channels], and whether each tile is
# fit for the method; see runtime_c/basalt_winograd.h. The convolution's result has the sides `lengths`.
# Integers are exact, and have no such flags.
TO_WINOGRAD = with_results("to_winograd", _transformed, dense=None)
# And back. It also takes any flags, and for the tiles that are not fit, the image and the filter.
FROM_WINOGRAD = Standalone(
    "from_winograd",
    Family.STANDALONE,
    infer=lambda x, *_, side: ((x.shape[1], x.shape[2] * side, x.shape[3] * side, x.shape[4]), x.dtype),
    dense=3,
)


def _heads_inside(x: Node, width: Size) -> Shape:
    """[..., heads, positions, _] as [..., positions, heads, width], which is how the layers around attention lie."""
    return (*x.shape[:-3], x.shape[-2], x.shape[-3], width)


def _attended(node: Node) -> list[tuple[Shape, DType]]:
    q, _, v, *_ = node.inputs
    return [(_heads_inside(q, v.shape[-1]), q.dtype), ((*q.shape[:-1], 2), q.dtype)]


def _attention_gradients(node: Node) -> list[tuple[Shape, DType]]:
    q, k, v = (_heads_inside(x, x.shape[-1]) for x in node.inputs[3:6])
    return [(shape, node.inputs[0].dtype) for shape in (q, (node.attrs["parts"], *k), (node.attrs["parts"], *v))]


# `ATTENTION` as a kernel. It also gives each query's largest score, and what its exponentials are multiplied by.
# A further operand may count the keys up to the last that the mask shows to each query.
ATTEND = with_results("attend", _attended, dense=0)
# From a gradient, those two results and the same operands: the gradient of q, and `parts` terms of those of k and v.
ATTEND_BACKWARD = with_results("attend_backward", _attention_gradients, dense=0)
