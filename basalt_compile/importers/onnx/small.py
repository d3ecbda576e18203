"""Integers of 2 or 4 bits, and floats of 4 or 8. Their values are held in a wider dtype, and rounded as theirs are."""

from __future__ import annotations

import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.ops.arithmetic import absolute, clip, equal, isinf, isnan, rint, where
from basalt_compile.ops.elementwise import cast

TYPES: dict[int, DType] = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code)
    for name, code in onnx.TensorProto.DataType.items()
    if re.fullmatch("U?INT[24]|FLOAT[468]E.*", name)
}
SATURATES_INFINITY = 24  # the first opset in which the floats with no negative zero do


@dataclass(frozen=True)
class Small:
    """A tensor of one of `TYPES`. Only casts and quantisation take one."""

    values: Node
    code: int


def is_integer(code: int) -> bool:
    """Whether one of `TYPES` is of integers."""
    return "INT" in onnx.TensorProto.DataType.Name(code)


def holder(code: int) -> DType:
    """The dtype that holds its values."""
    signed = not onnx.TensorProto.DataType.Name(code).startswith("U")
    return dtypes.FLOAT32 if not is_integer(code) else np.dtype(np.int8 if signed else np.uint8)


def clipped(codes: Node, code: int) -> Node:
    """Integers, saturated."""
    limits = ml_dtypes.iinfo(TYPES[code])
    return clip(codes, int(limits.min), int(limits.max))


def _rounded(x: Node, dtype: DType, saturate: bool, opset: int) -> Node:
    limits = ml_dtypes.finfo(dtype)
    if float(limits.min) > 0:
        raise UnsupportedError(f"the element type {dtype} is supported only for stored tensors")
    most, least = float(limits.max), float(limits.smallest_subnormal)
    beyond, missing, zero = np.array([np.inf, np.nan, -0.0]).astype(dtype).astype(float).tolist()
    bound = most if saturate or np.isfinite(beyond) else 2 * most
    near = clip(x, -bound, bound)
    # Veltkamp's splitting rounds to so many digits, ties to even.
    spread = near * float(2 ** (np.finfo(x.dtype).nmant - limits.nmant) + 1)
    y = where(absolute(near) < float(limits.smallest_normal), rint(near / least) * least, spread - (spread - near))
    y = where(absolute(y) > most, y * beyond, y) if bound > most else y
    if not np.signbit(zero):
        y = where(equal(y, 0), 0, y if opset >= SATURATES_INFINITY else where(isinf(x), np.nan, y))
    return y if np.isnan(missing) else where(isnan(x), missing, y)


def converted(x: Node, code: int, saturate: bool = True, opset: int = SATURATES_INFINITY) -> Small:
    """A cast: integers wrap, and floats are rounded to the nearest."""
    if is_integer(code):
        if dtypes.is_float(x.dtype):  # nearly all floats are out of range, where the standard defines no result
            raise UnsupportedError(f"floats cannot be cast to {TYPES[code]}: use QuantizeLinear")
        limits = ml_dtypes.iinfo(TYPES[code])
        wrapped = ((cast(x, dtypes.INT64) - int(limits.min)) & (2**limits.bits - 1)) + int(limits.min)
        return Small(cast(wrapped, holder(code)), code)
    wide = x if x.dtype == dtypes.FLOAT64 else cast(x, dtypes.FLOAT32)
    return Small(cast(_rounded(wide, TYPES[code], saturate, opset), dtypes.FLOAT32), code)
