"""Between a tensor's codes and the values that they stand for, in the primitives that reach the integer kernels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.importers.tflite.reading import Tensor, damaged
from basalt_compile.ops import arithmetic, leaves, reductions
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.quantization import dequantize, quantize

# A mean of codes is often a tie, which LiteRT rounds away from zero. This scale moves ties, and no other means, so.
JUST_UNDER_ONE = 1 - 2.0**-20


def parameters(tensor: Tensor) -> tuple[Node, Node]:
    """A quantised tensor's scales and zero points, in a form that broadcasts to it."""
    scales, (lowest, highest) = tensor.scales, dtypes.extremes(tensor.dtype)
    zeros = tensor.zeros if len(tensor.zeros) else np.zeros(1, int)
    # Old files give a bias the axis of its filter.
    shape = tensor.shape[tensor.axis :] if len(tensor.shape) > 1 and tensor.axis >= 0 else tensor.shape
    if len(zeros) not in (1, len(scales)) or (len(scales) > 1 and shape[:1] != scales.shape):
        found = f"{len(scales)} scales and {len(zeros)} zero points along axis {tensor.axis}"
        raise damaged(f"the tensor {tensor.name!r} of {tensor.shape} has {found}")
    if not (np.isfinite(scales) & (scales >= 0)).all() or zeros.min() < lowest or zeros.max() > highest:
        raise damaged(f"a scale or a zero point of the {tensor.dtype} tensor {tensor.name!r} is out of range")
    scale, zero = (x.reshape((-1, *[1] * (len(shape) - 1)) if len(x) > 1 else ()) for x in (scales, zeros))
    return leaves.constant(scale, dtypes.FLOAT32), leaves.constant(zero, tensor.dtype)


def decoded(stored: Node, tensor: Tensor) -> Node:
    """The value that a tensor stands for."""
    return dequantize(stored, *parameters(tensor)) if tensor.is_quantized else stored


def encoded(value: Node, tensor: Tensor) -> Node:
    """A value as a tensor stores it."""
    return quantize(value, *parameters(tensor)) if tensor.is_quantized else cast(value, tensor.dtype)


def recoded(stored: Node, source: Tensor, destination: Tensor) -> Node:
    """What one tensor stores, as another would."""
    if not (source.is_quantized and destination.is_quantized) or parameters(source) == parameters(destination):
        return stored
    return encoded(decoded(stored, source), destination)


def averaged(stored: Node, mean: Callable[[Node], Node]) -> Node:
    """Weighted means of floats; or of codes, as codes with the same scale."""
    if dtypes.is_float(stored.dtype):
        return mean(stored)
    one, nearly_one = (leaves.scalar(scale, dtypes.FLOAT32) for scale in (1, JUST_UNDER_ONE))
    return quantize(mean(dequantize(stored, one)), nearly_one, leaves.scalar(0, stored.dtype))


def clipped(value: Node, low: float, high: float, tensor: Tensor) -> Node:
    """`value` within bounds, but for those that storing it in the tensor enforces anyway."""
    if tensor.is_quantized and len(tensor.scales) == 1:
        scale, zero = (x.attrs["data"].array.item() for x in parameters(tensor))
        lowest, highest = (int(code) - zero for code in dtypes.extremes(tensor.dtype))
        low, high = -np.inf if low / scale < lowest + 0.5 else low, np.inf if high / scale > highest - 0.5 else high
    value = value if low == -np.inf else arithmetic.maximum(value, low)
    return value if high == np.inf else arithmetic.minimum(value, high)


def rounded_rows(x: Node, axes: range, asymmetric: bool) -> Node:
    """`x` in 8 bits, with a scale for each run along these axes: what a dynamic-range layer makes of its input."""
    if asymmetric:
        low = arithmetic.minimum(reductions.min(x, axes, keepdims=True), 0)
        span, steps = arithmetic.maximum(reductions.max(x, axes, keepdims=True), 0) - low, 255
    else:
        span, steps = reductions.max(arithmetic.absolute(x), axes, keepdims=True), 127
    scale, zero = arithmetic.maximum(span / steps, float(np.finfo(np.float32).tiny)), leaves.scalar(0, dtypes.INT8)
    zero = quantize(-low, scale, leaves.scalar(-128, dtypes.INT8)) if asymmetric else zero
    return dequantize(quantize(x, scale, zero), scale, zero)
