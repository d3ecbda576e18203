"""ONNX Runtime's operators on 8-bit codes. Products are exact; the rest dequantise, compute and quantise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.onnx.converters.fused import EPSILON, embed_layer_norm
from basalt_compile.importers.onnx.converters.fused_attention import MASK_FILTER, self_attention
from basalt_compile.importers.onnx.converters.quantization import (
    along,
    dynamically_quantized,
    integer_product,
    product_scale,
    quantized_convolution,
    requantized,
)
from basalt_compile.importers.onnx.extensions import MICROSOFT, REQUIRED, extension
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import activations, arithmetic, assembly, contraction, leaves, views, windows
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.quantization import centred, dequantize, quantize

_WINDOW: dict[str, Any] = {"auto_pad": "NOTSET", "pads": None, "strides": None}
_SOFTMAX_ALONG_ONE_AXIS = 13  # before this opset, it is over that axis and all later ones


def _like(codes: Node, values: Node, scale: Node, zero: Node | None) -> Node:
    """Values as codes of the same dtype as others."""
    return quantize(values, scale, zero or leaves.scalar(0, codes.dtype))


def _in_layout(channels_last: bool, x: Node, compute: Callable[[Node], Node]) -> Node:
    return windows.channels_last(compute(windows.channels_first(x))) if channels_last else compute(x)


def _standard(call: Call, operator: str, x: Node) -> Node:
    """The standard's operator, with those of the node's attributes that it shares."""
    y: Node = call.standard(operator, x, {name: call[name] for name in call.given if name != "channels_last"})
    return y


@extension("QLinearAdd", "QLinearMul")
def _binary(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Node | None,
    b: Node,
    b_scale: Node,
    b_zero: Node | None,
    scale: Node,
    zero: Node | None,
) -> Node:
    combine = arithmetic.add if call.operator == "QLinearAdd" else arithmetic.multiply
    return _like(a, combine(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero)


@extension("QLinearSigmoid")
@extension("QLinearLeakyRelu", alpha=None)
@extension("QLinearGlobalAveragePool", channels_last=0)
@extension("QLinearAveragePool", channels_last=0, kernel_shape=REQUIRED, ceil_mode=0, count_include_pad=0, **_WINDOW)
def _unary(call: Call, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None) -> Node:
    def compute(x: Node) -> Node:
        y = _standard(call, call.operator.removeprefix("QLinear"), dequantize(x, x_scale, x_zero))
        return _like(x, y, scale, zero)

    return _in_layout(call["channels_last"], x, compute)


@extension("QLinearSoftmax", axis=-1, opset=REQUIRED)
def _softmax(call: Call, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node) -> Node:
    values, axis = dequantize(x, x_scale, x_zero), shapes.as_axis(call["axis"], x.rank, call.operator)
    if call["opset"] < _SOFTMAX_ALONG_ONE_AXIS:
        values = views.reshape(values, (*x.shape[:axis], sizes.product(x.shape[axis:])))
    return quantize(views.reshape(activations.softmax(values, axis), x.shape), scale, zero)


@extension("QLinearWhere")
def _where(
    call: Call,
    condition: Node,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    y: Node,
    y_scale: Node,
    y_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    chosen = arithmetic.where(condition, dequantize(x, x_scale, x_zero), dequantize(y, y_scale, y_zero))
    return quantize(chosen, scale, zero)


@converter("QLinearConcat", domain=MICROSOFT)
def _concatenate(call: Call, *inputs: Node) -> Node:
    if len(inputs) < 5 or len(inputs) % 3 != 2 or not all(inputs) or call["axis"] is None:
        raise ParameterError("it needs an axis, a scale and a zero point, and those two with the codes of each part")
    scale, zero, *parts = inputs
    triples = (parts[start : start + 3] for start in range(0, len(parts), 3))
    return assembly.concatenate([quantize(dequantize(*triple), scale, zero) for triple in triples], call["axis"])


@extension("NhwcMaxPool", kernel_shape=REQUIRED, ceil_mode=0, dilations=None, **_WINDOW)
def _max_pool(call: Call, x: Node) -> Node:
    return _in_layout(True, x, lambda x: _standard(call, "MaxPool", x))


@extension("QLinearConv", channels_last=0, kernel_shape=None, dilations=None, group=1, **_WINDOW)
def _convolution(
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
    others = (x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias)
    return _in_layout(call["channels_last"], x, lambda x: quantized_convolution(call, x, *others))


@extension("QGemm", alpha=1, transA=0, transB=0)
def _gemm(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    c: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
) -> Node:
    """`c` counts in the product's unit. With no scale of its own, the result is float32."""
    if (a.rank, b.rank) != (2, 2):
        raise ShapeError(f"both operands must be matrices, but they are {a.shape} and {b.shape}")
    left, right = centred(a, a_zero), centred(b, along(b_zero, 2, 0 if call["transB"] else 1))
    operands = (views.transpose(x) if call[f"trans{side}"] else x for x, side in ((left, "A"), (right, "B")))
    total = cast(contraction.matmul(*operands), dtypes.FLOAT32)
    total, unit = total + c if c else total, product_scale(a_scale * call["alpha"], b_scale, 2)
    return requantized(total, unit, scale, zero or leaves.scalar(0, a.dtype)) if scale else total * unit


@extension("MatMulIntegerToFloat")
def _float_product(
    call: Call,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    total = integer_product(a, b, a_zero, b_zero)
    y = cast(total, dtypes.FLOAT32) * product_scale(a_scale, b_scale, total.rank)
    return cast(y + bias if bias else y, a_scale.dtype)


@extension("DynamicQuantizeMatMul")
def _dynamic_product(
    call: Call, a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    codes, a_scale, a_zero = dynamically_quantized(a)
    y: Node = _float_product(call, codes, b, a_scale, b_scale, a_zero, b_zero, bias)
    return y


@extension(
    "QAttention",
    only={"do_rotary": 0, "past_present_share_buffer": 0},
    num_heads=REQUIRED,
    unidirectional=0,
    scale=0,
    mask_filter_value=MASK_FILTER,
)
def _attention(
    call: Call,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask_index: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
) -> list[Node]:
    projected = _float_product(call, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(call, projected, mask_index, past, None)


@extension("QEmbedLayerNormalization", epsilon=EPSILON)
def _embed_layer_norm(
    call: Call,
    input_ids: Node,
    segment_ids: Node | None,
    words: Node,
    positions: Node,
    segments: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None,
    word_scale: Node,
    position_scale: Node,
    segment_scale: Node | None,
    gamma_scale: Node,
    beta_scale: Node,
    word_zero: Node,
    position_zero: Node,
    segment_zero: Node | None,
    gamma_zero: Node,
    beta_zero: Node,
) -> list[Node]:
    outputs: list[Node] = embed_layer_norm(
        call,
        input_ids,
        segment_ids,
        dequantize(words, word_scale, word_zero),
        dequantize(positions, position_scale, position_zero),
        segments and segment_scale and dequantize(segments, segment_scale, segment_zero),
        dequantize(gamma, gamma_scale, gamma_zero),
        dequantize(beta, beta_scale, beta_zero),
        mask,
    )
    return outputs[:2]
