"""The standard's quantised operators, in the primitives of ops/quantization.py, which reach the integer kernels."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx import small, tensors
from basalt_compile.importers.onnx.converters.windows import convolve
from basalt_compile.importers.onnx.extensions import extension
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, contraction, leaves, reductions, slicing, views
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.quantization import NIBBLES, centred, dequantize, quantize, spread

_ONE = leaves.scalar(1, dtypes.FLOAT32)


def settled(x: Node) -> Node:
    """`x` as a constant, if it is computed from constants alone."""
    return x if not x.inputs or (array := known.value(x)) is None else leaves.constant(array, x.dtype, copy=False)


def along(values: Node, rank: int, axis: int) -> Node:
    """One value for all, or a vector with one for each position along an axis, in a form that broadcasts."""
    if values.count == 1:
        return views.reshape(values, ())
    if values.rank > 1:
        return values
    return views.reshape(values, (values.count, *[1] * (rank - 1 - shapes.as_axis(axis, rank, "quantisation"))))


def in_blocks(values: Node, x: Node, axis: int, block: int) -> Node:
    """One value for each block along an axis. The primitives' groups are equal, so a short last block spreads them."""
    if values.count == 1:
        return views.reshape(values, ())
    length = x.shape[axis]
    count = sizes.ceil_divide(length, block)
    if values.rank != x.rank or (isinstance(count, int) and values.shape[axis] != count):
        raise ShapeError(f"{x.shape} has {count} blocks along axis {axis}, which {values.shape} does not fit")
    if count == 1 or (isinstance(count, int) and count * block == length):
        return values
    return views.slice_axis(slicing.repeat(values, block, axis), axis, 0, length)


def dequantized(codes: Node, scale: Node, zero: Node | None = None) -> Node:
    """The float32 values of codes, which may be signed nibbles or small floats."""
    if dtypes.is_float(codes.dtype):
        steps = codes if zero is None else codes - _spread(zero, codes)
        return cast(steps, dtypes.FLOAT32) * _spread(scale, codes)
    if (nibbles := tensors.offset_nibbles(codes)) is not None:
        codes, zero = nibbles, (zero or leaves.scalar(0, codes.dtype)) + tensors.NIBBLE_OFFSET
    if zero and codes.op is NIBBLES:
        zero = settled(cast(zero, codes.dtype))
    return dequantize(codes, scale, zero)


def _spread(values: Node, x: Node) -> Node:
    return spread(values, x.shape) if values.rank == x.rank else values


def _laid_out(call: Call, values: Node, x: Node) -> Node:
    if call["block_size"]:
        return in_blocks(values, x, shapes.as_axis(call["axis"], x.rank, call.operator), call["block_size"])
    laid = along(values, x.rank, 1 if call["axis"] is None else call["axis"])
    return laid if laid.count == 1 else _broadcasting(laid, x)


def _broadcasting(values: Node, x: Node) -> Node:
    """Too few values must not pass for groups."""
    if shapes.is_static(values.shape + x.shape) and shapes.broadcast(values.shape, x.shape) != x.shape:
        raise ShapeError(f"scales or zero points of shape {values.shape} do not fit a tensor of shape {x.shape}")
    return values


@extension("QuantizeLinear", axis=None)
@converter("QuantizeLinear")
def _quantize(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node | small.Small:
    code = call.small_type(2) if zero else call["output_dtype"]
    zero = zero or leaves.scalar(0, tensors.holder_of(code) if code else dtypes.UINT8)
    precision = tensors.dtype_of(call["precision"]) if call["precision"] else dtypes.floating(scale.dtype)
    scale = _laid_out(call, scale, x)
    if precision != dtypes.FLOAT32:
        x, scale = cast(x, precision) / _spread(cast(scale, precision), x), _ONE
    zero = _laid_out(call, zero, x)
    if code in small.TYPES and not small.is_integer(code):
        steps = cast(x, dtypes.FLOAT32) / _spread(scale, x) + _spread(zero, x)
        return small.converted(steps, code, bool(call["saturate"]), call.opset)
    codes = quantize(x, scale, zero)
    codes = small.clipped(codes, code) if code in small.TYPES else codes
    # Quantisation-aware training leaves its weights as floats, to be quantised like this.
    codes = settled(codes) if x.op is leaves.CONSTANT else codes
    return small.Small(codes, code) if code in small.TYPES else codes


@extension("DequantizeLinear", axis=None)
@converter("DequantizeLinear")
def _dequantize(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    dtype = tensors.dtype_of(call["output_dtype"]) if call["output_dtype"] else scale.dtype
    return cast(dequantized(x, _laid_out(call, scale, x), zero and _laid_out(call, zero, x)), dtype)


def dynamically_quantized(x: Node) -> list[Node]:
    """Codes of uint8, with the scale and the zero point that span the tensor's values and 0."""
    low, high = arithmetic.minimum(reductions.min(x), 0), arithmetic.maximum(reductions.max(x), 0)
    scale = arithmetic.where(arithmetic.equal(low, high), 1, (high - low) / np.iinfo(np.uint8).max)
    zero = quantize(-low, scale, leaves.scalar(0, dtypes.UINT8))
    return [quantize(x, scale, zero), scale, zero]


@converter("DynamicQuantizeLinear")
def _quantize_dynamically(call: Call, x: Node) -> list[Node]:
    return dynamically_quantized(x)


def _centred(x: Node, zero: Node | None, axis: int) -> Node:
    return centred(x, zero and _broadcasting(along(zero, x.rank, axis), x))


def integer_product(a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    """The exact product of codes, with a zero point for all, or for each row of `a` and each column of `b`."""
    return contraction.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@converter("MatMulInteger")
def _integer_matmul(call: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    return integer_product(a, b, a_zero, b_zero)


@converter("ConvInteger")
def _integer_convolution(call: Call, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None) -> Node:
    return convolve(call, _centred(x, x_zero, 1), _centred(w, w_zero, 0))


def product_scale(a_scale: Node, b_scale: Node, rank: int) -> Node:
    """The float32 value of one unit of an `integer_product` with this many axes."""
    return cast(along(a_scale, rank, -2), dtypes.FLOAT32) * along(b_scale, rank, -1)


def requantized(total: Node, unit: Node, scale: Node, zero: Node) -> Node:
    """Sums of this unit as codes. One factor does both steps, so that ties fall as in other runtimes."""
    factor = unit / along(scale, total.rank, -2)
    return quantize(cast(total, dtypes.FLOAT32) * factor, _ONE, along(zero, total.rank, -2))


@converter("QLinearMatMul")
def _quantized_matmul(call: Call, *inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = integer_product(a, b, a_zero, b_zero)
    return requantized(total, product_scale(a_scale, b_scale, total.rank), scale, zero)


@converter("QLinearConv")
def quantized_convolution(
    call: Call,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
) -> Node:
    """A convolution from codes to codes, with the node's attributes."""
    total = cast(_integer_convolution(call, x, w, x_zero, w_zero), dtypes.FLOAT32)
    total = total + along(bias, total.rank, 1) if bias else total
    return requantized(total, along(x_scale, total.rank, 1) * along(w_scale, total.rank, 1), scale, zero)
