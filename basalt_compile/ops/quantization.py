"""Numbers stored as small integers. passes/integers.py takes products of these to the integer kernels.

A scale or a zero point has its tensor's rank. Along each axis it has one value, or one for each position, or one for
each of some equal groups of adjacent positions.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, rules, sizes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.ops import arithmetic, leaves, reductions, slicing, views
from basalt_compile.ops.bits import bitcast
from basalt_compile.ops.composite import composite
from basalt_compile.ops.elementwise import CAST, cast

LARGEST_WEIGHT = 128  # in magnitude


def _fits(values: Node, shape: Shape) -> bool:
    pairs = zip(values.shape, shape, strict=False)
    return values.rank == len(shape) and all(
        had in (1, size) or (isinstance(had, int) and isinstance(sizes.exact_quotient(size, had), int))
        for had, size in pairs
    )


def spread(values: Node, shape: Shape) -> Node:
    """Scales or zero points in a form that broadcasts to their tensor's shape."""
    for axis, (had, size) in enumerate(zip(values.shape, shape, strict=True)):
        values = values if had in (1, size) else slicing.repeat(values, sizes.estimate(size // had), axis)
    return values


def _spread_reference(values: Array, like: Array) -> Array:
    for axis, (had, size) in enumerate(zip(values.shape, like.shape, strict=True)):
        values = values if had in (1, size) else np.repeat(values, size // had, axis)
    return values


def _quantize_reference(x: Array, scale: Array, zero: Array) -> Any:
    steps = np.rint(x / _spread_reference(scale, x))
    return CAST.reference(np.where(np.isnan(steps), -np.inf, steps) + _spread_reference(zero, x), zero.dtype)  # type: ignore[misc]


def _quantize(x: Node, scale: Node, zero: Node) -> Node:
    steps = arithmetic.rint(x / spread(scale, x.shape)) + cast(spread(zero, x.shape), x.dtype)
    return cast(arithmetic.where(arithmetic.isnan(steps), -np.inf, steps), zero.dtype)


def _centred_reference(codes: Array, zero: Array) -> Any:
    return codes.astype(np.int32) - _spread_reference(zero, codes).astype(np.int32)


def _centred(codes: Node, zero: Node) -> Node:
    return cast(codes, dtypes.INT32) - cast(spread(zero, codes.shape), dtypes.INT32)


def _valid_centred(codes: Node, zero: Node) -> None:
    rules.expect(codes.dtype == zero.dtype and zero.dtype.kind in "iu", "the codes and zero points must be integers")
    rules.expect(_fits(zero, codes.shape), "the zero points do not fit")


def _valid_scaled(x: Node, scale: Node, zero: Node) -> None:
    rules.expect(scale.dtype == dtypes.FLOAT32 and zero.dtype.kind in "iu", "the operands' dtypes do not suit it")
    rules.expect(_fits(scale, x.shape) and _fits(zero, x.shape), "the scales or zero points do not fit")


def _valid_quantize(x: Node, scale: Node, zero: Node) -> None:
    rules.check_computable(x, scale)
    _valid_scaled(x, scale, zero)


def _valid_dequantize(codes: Node, scale: Node, zero: Node) -> None:
    _valid_centred(codes, zero)
    _valid_scaled(codes, scale, zero)


def _nibbles(packed: Node) -> Node:
    shifts = leaves.constant([0, 4], dtypes.UINT8)
    return views.reshape(arithmetic.right_shift(views.expand_dims(packed, -1), shifts) & 15, _doubled(packed.shape))


def _doubled(shape: Shape) -> Shape:
    return (*shape[:-1], 2 * shape[-1])


def _valid_nibbles(packed: Node) -> None:
    rules.expect(packed.dtype == dtypes.UINT8 and packed.rank > 0, "it takes rows of uint8")


def row_steps(x: Node, levels: int) -> Node:
    """The step by which `ROUND_ROWS` rounds each row. It is never 0, and is NaN if the row is not finite."""
    largest = reductions.MAX.make(arithmetic.absolute(x), axes=(x.rank - 1,))
    return arithmetic.maximum(largest / levels + (largest - largest), float(np.finfo(np.float32).tiny))


def _round_rows_reference(x: Array, levels: int) -> Any:
    largest = np.abs(x).max(-1, keepdims=True, initial=0)
    step = np.maximum(largest / np.float32(levels) + (largest - largest), np.finfo(np.float32).tiny)
    return np.rint(x * (1 / step)) * step


def _valid_round_rows(x: Node, *, levels: int) -> None:
    rules.expect(x.dtype == dtypes.FLOAT32 and x.rank > 0 and 0 < levels < 2**15, "it takes rows of float32")


# rint(x / scale) + zero, saturated to the zero point's dtype. NaN gives the lowest code.
QUANTIZE = composite(
    "quantize",
    _quantize,
    reference=_quantize_reference,
    gradient=None,
    infer=lambda x, scale, zero: (x.shape, zero.dtype),
    valid=_valid_quantize,
)
# codes - zero, in int32: the operand of an exact integer product.
CENTRED = composite(
    "centred",
    _centred,
    reference=_centred_reference,
    gradient=None,
    infer=lambda codes, zero: (codes.shape, dtypes.INT32),
    valid=_valid_centred,
)
# (codes - zero) * scale, in float32.
DEQUANTIZE = composite(
    "dequantize",
    lambda codes, scale, zero: cast(_centred(codes, zero), dtypes.FLOAT32) * spread(scale, codes.shape),
    reference=lambda codes, scale, zero: _centred_reference(codes, zero).astype("f") * _spread_reference(scale, codes),
    gradient=None,
    infer=lambda codes, scale, zero: (codes.shape, dtypes.FLOAT32),
    valid=_valid_dequantize,
)
# Each byte of the last axis as two codes from 0 to 15, the low half first.
NIBBLES = composite(
    "nibbles",
    _nibbles,
    reference=lambda packed: np.stack([packed & 15, packed >> 4], -1).reshape(_doubled(packed.shape)),
    gradient=None,
    infer=lambda packed: (_doubled(packed.shape), dtypes.UINT8),
    valid=_valid_nibbles,
)
# Each row rounded to multiples of its largest magnitude over `levels`. The gradient goes straight through.
ROUND_ROWS = composite(
    "round_rows",
    lambda x, levels: arithmetic.rint(x * (1 / row_steps(x, levels))) * row_steps(x, levels),
    reference=_round_rows_reference,
    gradient=lambda g, y, x: g,
    valid=_valid_round_rows,
)


def _fitted(values: Node, x: Node, what: str) -> Node:
    """Scales or zero points with their tensor's rank. Constant ones that are all equal become one number."""
    array = leaves.constant_value(views.unviewed(values))
    if array is not None and array.size > 1 and (array == array.flat[0]).all():
        values = leaves.constant(array.flat[0], values.dtype)
    shape = (1,) * x.rank if values.count == 1 else (1,) * (x.rank - values.rank) + values.shape
    if not _fits(fitted := views.reshape(values, shape), x.shape):
        if len(shape) != x.rank:
            raise ShapeError(f"{values.describe(what)}, which has more axes than its tensor, {x.shape}")
        return views.fit_to(fitted, x.shape, f"{what} must broadcast to its tensor, or divide it into equal groups")
    return fitted


def _zero_of(codes: Node, zero: Node | None) -> Node:
    return _fitted(leaves.scalar(0, codes.dtype) if zero is None else cast(zero, codes.dtype), codes, "the zero point")


def quantize(x: Node, scale: Node, zero: Node) -> Node:
    """`x` as codes in the dtype of `zero`."""
    x, scale = (cast(each, dtypes.FLOAT32) for each in (x, scale))
    return QUANTIZE.make(x, _fitted(scale, x, "the scale"), _fitted(zero, x, "the zero point"))


def dequantize(codes: Node, scale: Node, zero: Node | None = None) -> Node:
    """The float32 values of integer codes."""
    return DEQUANTIZE.make(codes, _fitted(cast(scale, dtypes.FLOAT32), codes, "the scale"), _zero_of(codes, zero))


def centred(codes: Node, zero: Node | None = None) -> Node:
    """Integer codes less their zero point, in int32."""
    return CENTRED.make(codes, _zero_of(codes, zero))


def from_upper_halves(halves: Node) -> Node:
    """The float32 values whose upper 16 bits these are. Scales in this form can be packed beside codes of 4 bits."""
    return bitcast(cast(halves, dtypes.UINT32) * 2**16, dtypes.FLOAT32)


def has_upper_halves(scales: Node) -> bool:
    """Whether `from_upper_halves` made these."""
    halves = [x for x in walk.ordered([scales]) if x.dtype.name == "uint16"]
    return any(scales is from_upper_halves(x) for x in halves)


def round_rows(x: Node) -> Node:
    """`x` in as many of 16 bits as let a row's product with int8 weights fit in int32. Its last axis is fixed."""
    return ROUND_ROWS.make(
        x, levels=max(min(2**15, 2**31 // (LARGEST_WEIGHT * sizes.estimate(x.shape[-1] or 1))) - 1, 1)
    )
