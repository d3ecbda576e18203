"""Dense layers, convolutions and pooling. Images are [batch, height, width, channels]."""

from __future__ import annotations

from typing import Any

import tflite

from basalt_compile.errors import ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.common import known
from basalt_compile.importers.tflite import coding
from basalt_compile.importers.tflite.converters.elementwise import activated
from basalt_compile.importers.tflite.reading import Tensor, damaged
from basalt_compile.importers.tflite.registry import converter
from basalt_compile.importers.tflite.scope import Call
from basalt_compile.ops import contraction, convolution, leaves, pooling, views, windows
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.quantization import DEQUANTIZE
from basalt_compile.ops.transcendental import sqrt
from basalt_compile.ops.windows import channels_first, channels_last


def of_rank(x: Node, rank: int, what: str) -> Node:
    """`x`, if it has floats along this many axes, as a layer's operands must."""
    if x.rank != rank:
        raise ShapeError(f"{what} must have {rank} axes, but is {x.shape}")
    if not dtypes.is_float(x.dtype):
        raise damaged(f"{what} is {x.dtype}, but has no scale")
    return x


def layer_input(call: Call, x: Node, weights: int, axes: range, asymmetric: bool) -> Node:
    """What a layer multiplies by the input at `weights`. Floats are rounded if those are codes, unless it trains."""
    if not call.input(weights).is_quantized or not dtypes.is_float(call.output.dtype) or x.op is DEQUANTIZE:
        return x
    if call.input(weights).kind == "uint8":  # whose bytes are int8 in some releases of TensorFlow
        raise UnsupportedError("floats with uint8 weights are not supported: convert the model again")
    return x if call.conversion.parameters else coding.rounded_rows(x, axes, asymmetric)


def bias_of(call: Call, index: int, source: Tensor, weights: int) -> Node:
    """An integer bias counts in the unit of its product's sums, whatever scale the file gives it."""
    if dtypes.is_float((stored := call.stored(index)).dtype):
        return stored
    if len(source.scales) != 1 or len(scales := call.input(weights).scales) not in (1, stored.count):
        raise damaged(f"the scales of its input and its weights do not suit an integer bias of {stored.shape}")
    unit = leaves.constant(source.scales * scales, dtypes.FLOAT32)
    bias = cast(views.reshape(stored, (stored.count,)), dtypes.FLOAT32) * unit
    return bias if (array := known.value(bias)) is None else leaves.constant(array, bias.dtype)


def _finished(call: Call, y: Node, bias: int = 2, source: int = 0) -> Node:
    if call.has(bias):
        y = y + views.reshape(bias_of(call, bias, call.input(source), 1), y.shape[-1:])
    return activated(call, y)


@converter("FULLY_CONNECTED")
def _dense(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    if call["WeightsFormat"]:
        raise UnsupportedError("shuffled weights are not supported")
    outputs, depth = of_rank(weight, 2, "the weight").shape
    rows = of_rank(views.reshape(x, (-1, depth)), 2, "the input")
    rows = layer_input(call, rows, 1, range(1, 2), call["AsymmetricQuantizeInputs"])
    y = _finished(call, contraction.matmul(rows, views.transpose(weight)))
    return views.reshape(y, (*x.shape[:-1], outputs)) if call["KeepNumDims"] else y


@converter("BATCH_MATMUL")
def _batch_matmul(call: Call, a: Node, b: Node) -> Node:
    a, b = (views.swapaxes(x, -1, -2) if call[option] else x for x, option in ((a, "AdjX"), (b, "AdjY")))
    return contraction.matmul(layer_input(call, a, 1, range(a.rank - 1, a.rank), call["AsymmetricQuantizeInputs"]), b)


def _pair(call: Call, option: str, default: int = 0) -> tuple[int, int]:
    height, width = (call.operator.options.get(option.format(side), default) for side in "HW")
    return height, width


def _padding(call: Call) -> str:
    return call.choice("Padding", tflite.Padding).lower()


def _convolved(call: Call, x: Node, weight: Node, asymmetric: bool) -> Node:
    """The weight is [outputs, inputs of a group, height, width]."""
    x = layer_input(call, x, 1, range(1, 4), asymmetric)
    groups = sizes.floor_divide(known.fixed(x.shape[-1], "the number of channels"), weight.shape[1])
    moves: dict[str, Any] = {"stride": _pair(call, "Stride{}"), "dilation": _pair(call, "Dilation{}Factor", 1)}
    y = convolution.conv(channels_first(x), weight, padding=_padding(call), groups=sizes.estimate(groups), **moves)
    return _finished(call, channels_last(y))


@converter("CONV_2D")
def _convolution(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    weight, by_channel = channels_first(of_rank(weight, 4, "the filter")), len(call.input(1).scales) > 1
    return _convolved(call, of_rank(x, 4, "the input"), weight, by_channel)


@converter("DEPTHWISE_CONV_2D")
def _depthwise(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    weight = views.moveaxis(of_rank(weight, 4, "the filter"), 3, 0)
    return _convolved(call, of_rank(x, 4, "the input"), weight, True)


@converter("TRANSPOSE_CONV")
def _transposed_convolution(call: Call, shape: Node, weight: Node, x: Node, bias: Node | None = None) -> Node:
    weight, x = views.moveaxis(of_rank(weight, 4, "the filter"), 3, 0), of_rank(x, 4, "the input")
    sides: Shape = tuple(known.size_list(views.reshape(shape, (4,)), "the output's shape")[1:3])
    window = windows.as_window(call.operator.name, 2, weight.shape[2:], _pair(call, "Stride{}"), 1)
    padding = windows.as_padding(call.operator.name, _padding(call), window, sides)
    x = layer_input(call, x, 1, range(1, 4), True)
    whole = channels_last(convolution.conv_transpose(channels_first(x), weight, stride=window.stride))
    moves = zip(padding, sides, whole.shape[1:3], strict=True)
    widths = [(-before, side + before - reach) for (before, _), side, reach in moves]
    fixed = tuple((known.fixed(a, "the padding"), known.fixed(b, "the padding")) for a, b in widths)
    return _finished(call, windows.pad_sides(whole, fixed), bias=3, source=2)


def _pooled(call: Call, pool: str, x: Node) -> Node:
    images, kernel = channels_first(of_rank(x, 4, "the input")), (call["FilterHeight"], call["FilterWidth"])
    moves: dict[str, Any] = {"stride": _pair(call, "Stride{}"), "padding": _padding(call)}
    if pool == "max":
        return channels_last(pooling.max_pool(images, kernel, **moves))
    return channels_last(pooling.avg_pool(images, kernel, count_include_pad=False, **moves))


@converter("MAX_POOL_2D")
def _max_pool(call: Call, x: Node) -> Node:
    return activated(call, _pooled(call, "max", x))


@converter("AVERAGE_POOL_2D", on_codes=True)
def _average_pool(call: Call, x: Node) -> Node:
    codes = coding.averaged(x, lambda x: _pooled(call, "average", x))
    value = coding.decoded(codes, call.output)
    return codes if (bounded := activated(call, value)) is value else coding.encoded(bounded, call.output)


@converter("L2_POOL_2D")
def _l2_pool(call: Call, x: Node) -> Node:
    return activated(call, sqrt(_pooled(call, "average", x * x)))
