"""Dense layers, convolutions and pooling. Images are [batch, height, width, channels]."""

from __future__ import annotations

import numpy as np
import tflite

from basalt_compile.errors import ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.common import known
from basalt_compile.importers.tflite import coding
from basalt_compile.importers.tflite.converters.elementwise import activated
from basalt_compile.importers.tflite.reading import damaged
from basalt_compile.importers.tflite.registry import converter
from basalt_compile.importers.tflite.scope import Call
from basalt_compile.ops import contraction, convolution, leaves, pooling, views, windows
from basalt_compile.ops.quantization import dequantize, quantize
from basalt_compile.ops.transcendental import sqrt
from basalt_compile.ops.windows import channels_first, channels_last

# A mean of codes is often a tie, which goes away from zero. This moves ties, and nothing else, that way.
JUST_UNDER_ONE = 1 - 2.0**-20


def of_rank(x: Node, rank: int, what: str) -> Node:
    """`x`, if it has floats along this many axes, as a layer's operands must."""
    if x.rank != rank:
        raise ShapeError(f"{what} must have {rank} axes, but is {x.shape}")
    if not dtypes.is_float(x.dtype):
        raise damaged(f"{what} is {x.dtype}, but has no scale")
    return x


def layer_input(call: Call, x: Node, weights: int, axes: range, asymmetric: bool) -> Node:
    """What a layer multiplies by the input at `weights`. Floats are rounded if those are codes, unless it trains."""
    dynamic = call.input(weights).is_quantized and not call.input(0 if weights else 1).is_quantized
    return coding.rounded_rows(x, axes, asymmetric) if dynamic and not call.conversion.parameters else x


def _finished(call: Call, y: Node, bias: Node | None, at: int = 2, source: int = 0) -> Node:
    """An integer bias counts in the unit of the product's sums, whatever scale the file gives it."""
    if bias is not None:
        if not dtypes.is_float((stored := call.stored(at)).dtype):
            unit = call.input(source).scales.astype(np.float64)[:1] * call.input(1).scales[:None]
            if stored.count != y.shape[-1] or len(unit) not in (1, stored.count):
                raise ShapeError(f"a bias of {stored.shape} with {len(unit)} scales does not fit {y.shape}")
            bias = leaves.constant(known.array(stored, "an integer bias").reshape(-1) * unit, dtypes.FLOAT32)
        y = y + views.reshape(bias, y.shape[-1:])
    return activated(call, y)


@converter("FULLY_CONNECTED")
def _dense(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    if call["WeightsFormat"]:
        raise UnsupportedError("shuffled weights are not supported")
    outputs, depth = of_rank(weight, 2, "the weight").shape
    rows = of_rank(views.reshape(x, (-1, depth)), 2, "the input")
    rows = layer_input(call, rows, 1, range(1, 2), call["AsymmetricQuantizeInputs"])
    y = _finished(call, contraction.matmul(rows, views.transpose(weight)), bias)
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


def _convolved(call: Call, x: Node, weight: Node, bias: Node | None, asymmetric: bool) -> Node:
    """The weight is [outputs, inputs of a group, height, width]."""
    x = layer_input(call, x, 1, range(1, 4), asymmetric)
    groups = sizes.floor_divide(known.fixed(x.shape[-1], "the number of channels"), weight.shape[1])
    moves = {"stride": _pair(call, "Stride{}"), "dilation": _pair(call, "Dilation{}Factor", 1)}
    y = convolution.conv(channels_first(x), weight, padding=_padding(call), groups=sizes.estimate(groups), **moves)
    return _finished(call, channels_last(y), bias)


@converter("CONV_2D")
def _convolution(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    weight, by_channel = channels_first(of_rank(weight, 4, "the filter")), len(call.input(1).scales) > 1
    return _convolved(call, of_rank(x, 4, "the input"), weight, bias, by_channel)


@converter("DEPTHWISE_CONV_2D")
def _depthwise(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    weight = views.moveaxis(of_rank(weight, 4, "the filter"), 3, 0)
    return _convolved(call, of_rank(x, 4, "the input"), weight, bias, True)


@converter("TRANSPOSE_CONV")
def _transposed_convolution(call: Call, shape: Node, weight: Node, x: Node, bias: Node | None = None) -> Node:
    weight, x = views.moveaxis(of_rank(weight, 4, "the filter"), 3, 0), of_rank(x, 4, "the input")
    sides: Shape = tuple(known.size_list(views.reshape(shape, (4,)), "the output's shape")[1:3])
    window = windows.as_window(call.operator.name, 2, weight.shape[2:], _pair(call, "Stride{}"), 1)
    padding = windows.as_padding(call.operator.name, _padding(call), window, sides)
    if call.input(1).is_quantized and not call.input(2).is_quantized and not call.conversion.parameters:
        x = coding.rounded_rows(x, range(1, 4), True)
    whole = channels_last(convolution.conv_transpose(channels_first(x), weight, stride=window.stride))
    moves = zip(padding, sides, whole.shape[1:3], strict=True)
    widths = [(-before, side + before - reach) for (before, _), side, reach in moves]
    fixed = tuple((known.fixed(a, "the padding"), known.fixed(b, "the padding")) for a, b in widths)
    return _finished(call, windows.pad_sides(whole, fixed), bias, at=3, source=2)


def _pooled(call: Call, pool: str, x: Node) -> Node:
    images, kernel = channels_first(of_rank(x, 4, "the input")), (call["FilterHeight"], call["FilterWidth"])
    moves = {"stride": _pair(call, "Stride{}"), "padding": _padding(call)}
    if pool == "max":
        return channels_last(pooling.max_pool(images, kernel, **moves))
    return channels_last(pooling.avg_pool(images, kernel, count_include_pad=False, **moves))


@converter("MAX_POOL_2D")
def _max_pool(call: Call, x: Node) -> Node:
    return activated(call, _pooled(call, "max", x))


@converter("AVERAGE_POOL_2D", on_codes=True)
def _average_pool(call: Call, x: Node) -> Node:
    if not call.input(0).is_quantized:
        return activated(call, _pooled(call, "average", x))
    one, nearly_one = (leaves.scalar(scale, dtypes.FLOAT32) for scale in (1, JUST_UNDER_ONE))
    codes = quantize(_pooled(call, "average", dequantize(x, one)), nearly_one, leaves.scalar(0, x.dtype))
    value = coding.decoded(codes, call.output)
    return codes if (bounded := activated(call, value)) is value else coding.encoded(bounded, call.output)


@converter("L2_POOL_2D")
def _l2_pool(call: Call, x: Node) -> Node:
    return activated(call, sqrt(_pooled(call, "average", x * x)))
