"""Activations, and the softmax family."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph import rules, shapes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Axes
from basalt_compile.ops import arithmetic, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.composite import composite
from basalt_compile.ops.elementwise import elementwise, in_floats
from basalt_compile.ops.reductions import MAX, SUM
from basalt_compile.ops.transcendental import exp, expm1, log, log1p, tanh

GELU_FLAT = 40.0  # beyond ±40 the normal density is 0 even in float64; clamping there keeps inf * 0 out


def _gelu_reference(x: Array) -> Any:
    clamped = np.maximum(x.astype(np.float64), -GELU_FLAT)
    return clamped * _normal_cdf_reference(clamped)


def _normal_cdf_reference(x: Array) -> Any:
    return np.vectorize(math.erfc, otypes=[np.float64])(x.astype(np.float64) / -math.sqrt(2)) / 2


def _gelu_slope_reference(x: Array) -> Any:
    clamped = np.clip(x.astype(np.float64), -GELU_FLAT, GELU_FLAT)
    return _normal_cdf_reference(clamped) + clamped * np.exp(clamped * clamped / -2) / math.sqrt(2 * math.pi)


def _normal_density(x: Node) -> Node:
    return exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


relu = elementwise(
    "relu",
    lambda x: np.where(x < 0, 0, x),
    c={"if": "{0} < 0 ? 0 : {0}", "bu": "{0}"},
    vector="vec_relu({0})",
    gradient=lambda g, y, x: where(y <= 0, 0, g),
)
sigmoid = elementwise(
    "sigmoid",
    lambda x: np.exp(-np.logaddexp(0, -x.astype(np.float64))),
    c="real_sigmoid{f}({0})",
    vector="vec_sigmoid({0})",
    gradient=lambda g, y, x: g * y * (1 - y),
    cost=14,
)
normal_cdf = elementwise(
    "normal_cdf",
    _normal_cdf_reference,
    c="real_normal_cdf{f}({0})",
    vector="vec_normal_cdf({0})",
    gradient=lambda g, y, x: g * _normal_density(x),
    cost=16,
)
gelu_slope = elementwise(
    "gelu_slope",
    _gelu_slope_reference,
    c="real_gelu_slope{f}({0})",
    vector="vec_gelu_slope({0})",
    gradient=lambda g, y, x: g * _normal_density(x) * (2 - x * x),
    cost=20,
)
exact_gelu = elementwise(
    "gelu",
    _gelu_reference,
    c="({0} < -40 ? -40 : {0}) * real_normal_cdf{f}({0})",
    vector="vec_gelu({0})",
    gradient=lambda g, y, x: g * gelu_slope(x),
    cost=18,
)
SOFTPLUS = composite(
    "softplus",
    lambda x: relu(x) + log1p(exp(-arithmetic.absolute(x))),
    reference=lambda x: np.logaddexp(0, x),
    gradient=lambda g, y, x: g * sigmoid(x),
    valid=rules.check_floats,
)


def gelu(x: Node, approximate: str = "none") -> Node:
    """x·Φ(x), where Φ is the normal distribution function; `approximate="tanh"` gives the tanh form."""
    if approximate == "none":
        return exact_gelu(x)
    if approximate != "tanh":
        raise ParameterError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return in_floats(x, lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


def silu(x: Node) -> Node:
    """x·sigmoid(x)."""
    return in_floats(x, lambda x: x * sigmoid(x))


def softplus(x: Node) -> Node:
    """log(1 + exp(x)), without overflow."""
    return in_floats(x, SOFTPLUS.make)


def elu(x: Node, alpha: Any = 1.0, input_scale: Any = 1.0) -> Node:
    """`x` where it is positive, and elsewhere `alpha * (exp(x * input_scale) - 1)`."""
    # The exponential never sees a large value, whose overflow would make the gradient NaN.
    return where(x > 0, x, expm1(where(x > 0, 0, x) * input_scale) * alpha)


def leaky_relu(x: Node, negative_slope: Any = 0.01) -> Node:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return where(x > 0, x, x * negative_slope)


def _softmax(x: Node, axes: tuple[int, ...], masked: bool) -> Node:
    peak = MAX.make(x, axes=axes)
    powers = exp(x - (where(equal(peak, -np.inf), 0, peak) if masked else peak))
    total = SUM.make(powers, axes=axes)
    return powers * (where(equal(total, 0), 0, 1 / total) if masked else 1 / total)


def _log_softmax(x: Node, axes: tuple[int, ...]) -> Node:
    shifted = x - MAX.make(x, axes=axes)
    return shifted - log(SUM.make(exp(shifted), axes=axes))


def _logsumexp(x: Node, axes: tuple[int, ...]) -> Node:
    peak = MAX.make(x, axes=axes)
    shift = where(arithmetic.isfinite(peak), peak, 0)
    return log(SUM.make(exp(x - shift), axes=axes)) + shift


def _log_softmax_reference(x: Array, axes: tuple[int, ...]) -> Any:
    shifted = x.astype(np.float64) - x.max(axes, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def _softmax_reference(x: Array, axes: tuple[int, ...], masked: bool) -> Any:
    return np.where(masked & np.isneginf(x).all(axes, keepdims=True), 0, np.exp(_log_softmax_reference(x, axes)))


def _valid_softmax(x: Node, *, axes: tuple[int, ...], masked: bool) -> None:
    rules.check_float_reduction(x, axes=axes)


# With `masked`, a row that is all -inf gives zeros instead of NaN.
SOFTMAX = composite(
    "softmax",
    _softmax,
    reference=_softmax_reference,
    gradient=lambda g, y, x: y * (g - SUM.make(g * y, axes=y.attrs["axes"])),
    valid=_valid_softmax,
)
LOG_SOFTMAX = composite(
    "log_softmax",
    _log_softmax,
    reference=_log_softmax_reference,
    gradient=lambda g, y, x: g - exp(y) * SUM.make(g, axes=y.attrs["axes"]),
    valid=rules.check_float_reduction,
)
LOGSUMEXP = composite(
    "logsumexp",
    _logsumexp,
    reference=lambda x, axes: np.logaddexp.reduce(x.astype(np.float64), axes, keepdims=True),
    gradient=lambda g, y, x: g * SOFTMAX.make(x, axes=y.attrs["axes"], masked=True),
    infer=SUM.infer,
    valid=rules.check_float_reduction,
)


def _sorted_axes(x: Node, axis: Axes, op: str) -> tuple[int, ...]:
    return tuple(sorted(shapes.as_axes(axis, x.rank, op)))


def softmax(x: Node, axis: Axes = -1) -> Node:
    """exp(x), scaled to sum to 1 along an axis."""
    return in_floats(x, lambda x: SOFTMAX.make(x, axes=_sorted_axes(x, axis, "softmax"), masked=False))


def log_softmax(x: Node, axis: Axes = -1) -> Node:
    """The logarithm of the softmax, without overflow or underflow."""
    return in_floats(x, lambda x: LOG_SOFTMAX.make(x, axes=_sorted_axes(x, axis, "log_softmax")))


def logsumexp(x: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """log(sum(exp(x))) over some axes, without overflow; by default, over all."""
    axes = _sorted_axes(x, axis, "logsumexp")
    result = in_floats(x, lambda x: LOGSUMEXP.make(x, axes=axes))
    return result if keepdims else views.squeeze(result, axes)
