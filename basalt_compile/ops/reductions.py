"""Reductions. The primitives keep the reduced axes, with length 1."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, rules, shapes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Axes, Requirement, Shape
from basalt_compile.ops import arithmetic, transcendental, views
from basalt_compile.ops.arithmetic import equal, isnan, where
from basalt_compile.ops.effects import stop_gradient
from basalt_compile.ops.elementwise import Elementwise, cast, in_floats


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reduction(Op):
    """A fold of `combine` over the attribute `axes`, starting from `identity(dtype)`."""

    combine: Elementwise
    identity: Callable[[DType], Any]


def _reduced(x: Node, axes: tuple[int, ...]) -> tuple[Shape, DType]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype


def _not_empty(node: Node) -> Iterator[Requirement]:
    x = node.inputs[0]
    if x.dtype != dtypes.BOOL:
        for axis in node.attrs["axes"]:
            yield Requirement(
                x.shape[axis], ">=", 1, (f"{node.op.name}: axis {axis} of ", x.shape, " must not be empty")
            )


def _extreme_gradient(g: Node, y: Node, x: Node) -> Node:
    """Ties share the gradient equally."""
    chosen = equal(x, y) | isnan(x)
    return where(chosen, g / SUM.make(cast(chosen, g.dtype), **y.attrs), 0)


def _product_gradient(g: Node, y: Node, x: Node) -> Node:
    """The product of the other elements, which y / x would not give where x is 0."""
    zero = equal(x, 0)
    zeros = SUM.make(cast(zero, g.dtype), **y.attrs)
    # A lone zero stays in the others' product, so that the second derivative is right too.
    lone = where(equal(zeros, 0), 1, where(equal(zeros, 1), SUM.make(where(zero, x, 0), **y.attrs), 0))
    safe = where(zero, 1, x)
    return g * (PROD.make(safe, **y.attrs) / safe) * where(zero, cast(equal(zeros, 1), g.dtype), lone)


def _reduction(name: str, combine: Elementwise, identity: Callable[[DType], Any], **others: Any) -> Reduction:
    ufunc: Any = combine.reference

    def reference(x: Any, axes: tuple[int, ...]) -> Any:
        wide = np.float64 if dtypes.is_float(x.dtype) else x.dtype
        return ufunc.reduce(x, axes, wide, keepdims=True, initial=identity(x.dtype))

    return Reduction(
        name,
        Family.REDUCTION,
        _reduced,
        reference,
        combine=combine,
        identity=identity,
        valid=rules.check_reduction,
        **others,
    )


SUM = _reduction("sum", arithmetic.add, lambda dtype: 0, gradient=lambda g, y, x: views.broadcast_to(g, x.shape))
PROD = _reduction("prod", arithmetic.multiply, lambda dtype: 1, gradient=_product_gradient)
MAX = _reduction(
    "max", arithmetic.maximum, lambda dtype: dtypes.extremes(dtype)[0], gradient=_extreme_gradient, requires=_not_empty
)
MIN = _reduction(
    "min", arithmetic.minimum, lambda dtype: dtypes.extremes(dtype)[1], gradient=_extreme_gradient, requires=_not_empty
)


def reduce(op: Reduction, x: Node, axis: Axes = None, keepdims: bool = False) -> Node:
    """Apply a reduction, in the dtype of `x`."""
    axes = tuple(sorted(shapes.as_axes(axis, x.rank, op.name)))
    if op.requires and x.dtype != dtypes.BOOL and builtins.any(x.shape[index] == 0 for index in axes):
        raise ShapeError(f"{op.name}: {x.describe('the tensor')}, and an empty axis has no extreme")
    if not axes:
        return x
    result = cast(op.make(cast(x, dtypes.computing(x.dtype)), axes=axes), x.dtype)
    return result if keepdims else views.squeeze(result, axes)


def widened(x: Node) -> Node:
    """`x` in the dtype in which NumPy adds it up: integers and bools take 64 bits."""
    return x if dtypes.is_float(x.dtype) else cast(x, dtypes.UINT64 if x.dtype.kind == "u" else dtypes.INT64)


def in_dtype(x: Node, dtype: Any, compute: Callable[[Node], Node]) -> Node:
    """`compute(x)`, with NumPy's `dtype` argument: if there is one, both `x` and the result are converted to it."""
    return compute(x) if dtype is None else cast(compute(cast(x, dtype)), dtype)


def sum(x: Node, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    """The sum over some axes; by default, over all."""
    return in_dtype(x, dtype, lambda x: reduce(SUM, widened(x), axis, keepdims))


def prod(x: Node, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    """The product over some axes; by default, over all."""
    return in_dtype(x, dtype, lambda x: reduce(PROD, widened(x), axis, keepdims))


def max(x: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The largest value over some axes, or NaN if there is one."""
    return reduce(MAX, x, axis, keepdims)


def min(x: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The smallest value over some axes, or NaN if there is one."""
    return reduce(MIN, x, axis, keepdims)


def any(x: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """Whether any value is not zero."""
    return reduce(MAX, cast(x, dtypes.BOOL), axis, keepdims)


def all(x: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """Whether no value is zero."""
    return reduce(MIN, cast(x, dtypes.BOOL), axis, keepdims)


def _count(x: Node, axis: Axes, op: str) -> sizes.Size:
    return sizes.product(x.shape[index] for index in shapes.as_axes(axis, x.rank, op))


def mean(x: Node, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    """The average over some axes; by default, over all."""

    def average(x: Node) -> Node:
        return sum(x, axis, keepdims=keepdims) / _count(x, axis, "mean")

    return in_dtype(x, dtype, lambda x: in_floats(x, average))


def var(x: Node, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Node:
    """The variance over some axes, taken about the mean so that a large mean costs no precision."""

    def variance(x: Node) -> Node:
        count, centred = _count(x, axis, "var"), x - mean(x, axis, keepdims=True)
        rest = stop_gradient(sum(centred, axis, keepdims=keepdims))  # 0, but for the rounding of the mean
        squares = sum(centred * centred, axis, keepdims=keepdims) - rest * (rest / count)
        return where(squares < 0, 0, squares) / sizes.maximum(count - shapes.as_integer(ddof, "ddof"), 0)

    return in_floats(x, variance)


def std(x: Node, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Node:
    """The standard deviation over some axes."""
    return transcendental.sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


def _position_of(op: Reduction, x: Node, axis: int | None, keepdims: bool) -> Node:
    if axis is None:
        flat = _position_of(op, views.reshape(x, (x.count,)), 0, False)
        return views.reshape(flat, (1,) * x.rank) if keepdims else flat
    axis = shapes.as_axis(axis, x.rank, f"arg{op.name}")
    x = stop_gradient(x)
    found = equal(x, reduce(op, x, axis, True)) | isnan(x)
    length = x.shape[axis]
    # Positions that float32 holds exactly are compared as floats, which keeps the kernel in vectors.
    exact = x.dtype == dtypes.FLOAT32 and isinstance(length, int) and length <= 2**24
    positions = views.positions(x.shape, axis, dtypes.FLOAT32 if exact else dtypes.INT64)
    return cast(min(where(found, positions, length - 1), axis, keepdims=keepdims), dtypes.INT64)


def argmax(x: Node, axis: int | None = None, *, keepdims: bool = False) -> Node:
    """The index of the first largest value, or of the first NaN."""
    return _position_of(MAX, x, axis, keepdims)


def argmin(x: Node, axis: int | None = None, *, keepdims: bool = False) -> Node:
    """The index of the first smallest value, or of the first NaN."""
    return _position_of(MIN, x, axis, keepdims)


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo a broadcast from `shape` by summing."""
    aligned = (1,) * (x.rank - len(shape)) + shape
    axes = [axis for axis, size in enumerate(aligned) if size == 1 and x.shape[axis] != 1]
    return views.reshape(reduce(SUM, x, axes, True), shape)
