"""Activations and the softmax family. At a kink, each takes the side that PyTorch's own backward takes."""

from __future__ import annotations

import math
from typing import Any

from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.converters.elementwise import operand
from basalt_compile.importers.torch.converters.reductions import axes_of
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import activations, views
from basalt_compile.ops.arithmetic import absolute, clip, isnan, rint, where
from basalt_compile.ops.custom_gradients import with_gradient
from basalt_compile.ops.effects import stop_gradient
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import tanh


@converter("relu", "sigmoid", "silu")
def _native(call: Call, x: Node) -> Node:
    return getattr(activations, call.name)(call.working(x))


@converter("gelu")
def _gelu(call: Call, x: Node, approximate: str = "none") -> Node:
    return activations.gelu(x, approximate)


@converter("leaky_relu")
def _leaky_relu(call: Call, x: Node, slope: Any = 0.01) -> Node:
    return activations.leaky_relu(call.working(x), call.working(slope))


@converter("threshold")
def _threshold(call: Call, x: Node, threshold: Any, value: Any) -> Node:
    return where(x <= operand(threshold, x.dtype), operand(value, x.dtype), x)


def _between(x: Node, low: Any, high: Any) -> Node:
    """Unlike `clamp`, it has no gradient on a bound."""
    return where(x <= low, low, where(x >= high, high, x))


@converter("hardtanh")
def _hardtanh(call: Call, x: Node, low: Any = -1, high: Any = 1) -> Node:
    return _between(x, operand(low, x.dtype), operand(high, x.dtype))


@converter("hardsigmoid")
def _hardsigmoid(call: Call, x: Node) -> Node:
    return (_between(call.working(x), -3, 3) + 3) / 6


@converter("hardswish")
def _hardswish(call: Call, x: Node) -> Node:
    return call.working(x) * _hardsigmoid(call, x)


@converter("hardshrink")
def _hardshrink(call: Call, x: Node, width: Any = 0.5) -> Node:
    return where(absolute(x) <= width, 0, x)


@converter("softshrink")
def _softshrink(call: Call, x: Node, width: Any = 0.5) -> Node:
    return where(x > width, x - width, where((x < -width) | isnan(x), x + width, 0))


@converter("elu")
def _elu(call: Call, x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Node:
    return activations.elu(call.working(x), alpha, input_scale) * scale


@converter("celu")
def _celu(call: Call, x: Node, alpha: Any = 1.0) -> Node:
    return _elu(call, x, alpha, 1, 1 / alpha)


@converter("softplus")
def _softplus(call: Call, x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    x = call.working(x)
    return where(x * beta > threshold, x, activations.softplus(x * beta) / beta)


@converter("mish")
def _mish(call: Call, x: Node) -> Node:
    return call.working(x) * tanh(activations.softplus(call.working(x)))


@converter("log_sigmoid", "log_sigmoid_forward")
def _log_sigmoid(call: Call, x: Node) -> list[Node | None]:
    return [-activations.softplus(-call.working(x)), None][: len(call.results)]


@converter("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine")
def _fake_quantize(call: Call, x: Node, scale: Any, zero: Any, *settings: int) -> Node:
    """The gradient passes straight through the rounding, but not through the limits."""
    *axis, low, high = settings
    shape = (-1, *[1] * (x.rank - 1 - axis[0] % x.rank)) if axis else ()
    scale, zero = (stop_gradient(views.reshape(call.working(each), shape)) for each in (scale, zero))
    steps = rint(call.working(x) * (1 / scale)) + zero
    value = cast(stop_gradient((clip(steps, low, high) - zero) * scale), x.dtype)
    return with_gradient(value, x, lambda g: where((steps >= low) & (steps <= high), g, 0))


@converter("softmax.int", "_softmax", "_safe_softmax")
def _softmax(call: Call, x: Node, dim: int, dtype: Any = None) -> Node:
    x = call.working(x if x.rank else views.reshape(x, 1))
    return activations.SOFTMAX.make(x, axes=(dim % x.rank,), masked=call.name == "_safe_softmax")


@converter("log_softmax.int", "_log_softmax")
def _log_softmax(call: Call, x: Node, dim: int, dtype: Any = None) -> Node:
    return activations.log_softmax(call.working(x if x.rank else views.reshape(x, 1)), dim)


@converter("logsumexp")
def _logsumexp(call: Call, x: Node, dim: Any, keepdim: bool = False) -> Node:
    if x.count == 0 or not x.rank:
        return x if not x.rank else views.full(call.shape, -math.inf, call.dtype)
    return activations.logsumexp(call.working(x), axes_of(x, dim), keepdims=keepdim)
