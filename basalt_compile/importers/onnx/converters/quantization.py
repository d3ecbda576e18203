"""Quantised operators. Sums are exact, in int32, by the general kernels."""

from __future__ import annotations

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.importers.onnx import tensors
from basalt_compile.importers.onnx.converters.windows import convolve
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, contraction, slicing, views
from basalt_compile.ops.elementwise import cast


def _along(values: Node, rank: int, axis: int) -> Node:
    """One value for all, or a vector with one for each position along an axis, in a form that broadcasts."""
    if values.count == 1:
        return views.reshape(values, ())
    if values.rank > 1:
        return values
    return views.reshape(values, (values.count, *[1] * (rank - 1 - shapes.as_axis(axis, rank, "quantisation"))))


def _spread(call: Call, values: Node, x: Node) -> Node:
    if not call["block_size"]:
        return _along(values, x.rank, call.get("axis", 1))
    axis = shapes.as_axis(call["axis"], x.rank, call.operator)
    return views.slice_axis(slicing.repeat(values, call["block_size"], axis), axis, 0, x.shape[axis])


def _rounded(x: Node, zero: Node | None, dtype: DType) -> Node:
    """To the nearest even integer, moved by the zero point. The cast saturates."""
    whole = arithmetic.rint(cast(x, dtypes.computing(x.dtype)))
    return cast(whole if zero is None else whole + zero, dtype)


def _centred(x: Node, zero: Node | None, axis: int) -> Node:
    x = cast(x, dtypes.INT32)
    return x if zero is None else x - _along(cast(zero, dtypes.INT32), x.rank, axis)


@converter("QuantizeLinear")
def _quantize(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    dtype = zero.dtype if zero else tensors.dtype_of(call["output_dtype"]) if call["output_dtype"] else "uint8"
    precision = tensors.dtype_of(call["precision"]) if call["precision"] else dtypes.floating(scale.dtype)
    steps = cast(x, precision) / _spread(call, cast(scale, precision), x)
    return _rounded(steps, zero and _spread(call, zero, x), dtypes.as_dtype(dtype))


@converter("DequantizeLinear")
def _dequantize(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    steps = cast(x, dtypes.FLOAT32)
    steps = steps if zero is None else steps - _spread(call, zero, x)
    dtype = tensors.dtype_of(call["output_dtype"]) if call["output_dtype"] else scale.dtype
    return cast(steps * _spread(call, scale, x), dtype)


@converter("MatMulInteger")
def _integer_matmul(call: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    return contraction.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@converter("ConvInteger")
def _integer_convolution(call: Call, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None) -> Node:
    return convolve(call, _centred(x, x_zero, 1), _centred(w, w_zero, 0))


def _requantized(total: Node, left: Node, right: Node, scale: Node, zero: Node) -> Node:
    factor = cast(left, dtypes.FLOAT32) * right / _along(scale, total.rank, -2)
    return _rounded(total * factor, _along(zero, total.rank, -2), zero.dtype)


@converter("QLinearMatMul")
def _quantized_matmul(call: Call, *inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = _integer_matmul(call, a, b, a_zero, b_zero)
    return _requantized(total, _along(a_scale, total.rank, -2), _along(b_scale, total.rank, -1), scale, zero)


@converter("QLinearConv")
def _quantized_convolution(call: Call, *inputs: Node) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = convolve(call, _centred(x, x_zero, 1), _centred(w, w_zero, 0), *bias)
    return _requantized(total, _along(x_scale, total.rank, 1), _along(w_scale, total.rank, 1), scale, zero)
