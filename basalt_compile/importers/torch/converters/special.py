"""The gamma family, inverse and scaled error functions, and Bessel's I0 and I1. All are computed in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import leaves, reductions, views
from basalt_compile.ops.activations import normal_cdf
from basalt_compile.ops.arithmetic import absolute, equal, floor, isinf, minimum, remainder, rint, sign, where
from basalt_compile.ops.custom_gradients import with_gradient
from basalt_compile.ops.effects import stop_gradient
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.transcendental import cos, exp, expm1, log, log1p, power, sin, sqrt, tan

SHIFT = 10  # a recurrence takes x this far up, where the asymptotic series are exact to rounding
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
ROOT_TWO, ROOT_PI = math.sqrt(2), math.sqrt(math.pi)
ANGLES, FAR = 64, 200  # so many points give Bessel's integral up to this argument


def _series(x: Node, coefficients: Sequence[float]) -> Node:
    total = as_node(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _over_shift(x: Node, term: Callable[[Node], Node]) -> Node:
    """term(x) + term(x + 1) + ..., up to the shift."""
    return reductions.sum(term(views.expand_dims(x, -1) + leaves.iota(SHIFT, x.dtype)), -1)


def _is_pole(x: Node) -> Node:
    return (x <= 0) & equal(x, floor(x))


def _with_slope(value: Node, x: Node, slope: Node) -> Node:
    return with_gradient(stop_gradient(value), x, lambda g: g * slope)


def _zeta(s: Node, q: Node) -> Node:
    """Hurwitz's, by the Euler-Maclaurin formula. For a whole s, a negative q is reflected."""

    def positive(q: Node) -> Node:
        far = q + SHIFT
        tail, term = far / (s - 1) + 0.5, s / far
        for k, number in enumerate(BERNOULLI, 1):
            tail, term = (
                tail + term * (number / math.factorial(2 * k)),
                term * (s + 2 * k - 1) * (s + 2 * k) / (far * far),
            )
        return _over_shift(q, lambda x: power(x, -views.expand_dims(s, -1))) + tail * power(far, -s)

    part = q - floor(q)
    reflected = positive(part) + (1 - 2 * remainder(s, 2)) * (positive(1 - part) - positive(1 - q))
    value = where(_is_pole(q), math.inf, where(q > 0, positive(q), where(equal(s, floor(s)), reflected, math.nan)))
    return where(equal(s, 1), math.inf, where(s < 1, math.nan, value))


def _polygamma(order: int, x: Node, *, sloped: bool = True) -> Node:
    if order:
        value = _zeta(as_node(order + 1, x.dtype), x) * float((-1) ** (order + 1) * math.factorial(order))
    else:
        near = where(x > 0, x, 1 - x)
        far, terms = near + SHIFT, [number / (2 * k) for k, number in enumerate(BERNOULLI, 1)]
        value = log(far) - 0.5 / far - _series(1 / (far * far), [0, *terms]) - _over_shift(near, lambda x: 1 / x)
        value = where(x > 0, value, value - math.pi / tan(math.pi * (x - rint(x))))
        value = where(equal(x, 0), -1 / x, where(_is_pole(x), math.nan, value))
    return _with_slope(value, x, _polygamma(order + 1, x, sloped=False)) if sloped else value


def _lgamma(x: Node) -> Node:
    """Stirling's series, and Euler's reflection for what is not positive."""
    near = where(x > 0, x, 1 - x)
    far, terms = near + SHIFT, [number / (2 * k * (2 * k - 1)) for k, number in enumerate(BERNOULLI, 1)]
    value = (far - 0.5) * log(far) - far + math.log(2 * math.pi) / 2 + _series(1 / (far * far), terms) / far
    value = where(equal(near, 1) | equal(near, 2), 0, value - _over_shift(near, log))
    value = where(x > 0, value, log(math.pi / absolute(sin(math.pi * (x - rint(x))))) - value)
    return _with_slope(where(isinf(x), math.inf, value), x, _polygamma(0, x))


def _tail_quantile(tail: Node) -> Node:
    """How far out the normal tail of this weight starts: Abramowitz and Stegun's 26.2.22, then Halley's method."""
    t = sqrt(-2 * log(tail))
    x = _series(t, [2.30753, 0.27061]) / _series(t, [1, 0.99229, 0.04481]) - t
    for _ in range(2):
        step = (normal_cdf(x) - tail) * exp(x * x / 2) * (ROOT_TWO * ROOT_PI)
        x = x - step / (1 + x * step / 2)
    return where(equal(tail, 0), math.inf, -x)


def _ndtri(p: Node) -> Node:
    value = sign(p - 0.5) * _tail_quantile(minimum(p, 1 - p))
    return _with_slope(value, p, exp(value * value / 2) * (ROOT_TWO * ROOT_PI))


def _erfinv(x: Node) -> Node:
    small = x * (ROOT_PI / 2) * (1 + x * x * (math.pi / 12))  # where 1 - |x| has lost the digits of x
    value = where(absolute(x) < 1e-4, small, sign(x) * _tail_quantile((1 - absolute(x)) / 2) / ROOT_TWO)
    return _with_slope(value, x, exp(value * value) * (ROOT_PI / 2))


def _erfcx(x: Node) -> Node:
    asymptotic = _series(-0.5 / (x * x), [1, 1, 3, 15, 105, 945, 10395]) / (x * ROOT_PI)
    value = where(x > 25, asymptotic, exp(x * x) * 2 * normal_cdf(x * -ROOT_TWO))
    return _with_slope(value, x, 2 * x * value - 2 / ROOT_PI)


def _log_ndtr(x: Node) -> Node:
    value = where(x < -1, log(_erfcx(x / -ROOT_TWO) / 2) - x * x / 2, log1p(-normal_cdf(-x)))
    return _with_slope(value, x, exp(-value - x * x / 2) / (ROOT_TWO * ROOT_PI))


def _scaled_bessel(order: int, x: Node) -> Node:
    """exp(-|x|)·I(x), which is the mean of exp(x·cos θ - |x|)·cos(order·θ)."""
    beyond = absolute(x) > FAR
    near, far = views.expand_dims(where(beyond, 0, x), -1), where(beyond, absolute(x), FAR)
    angles = (leaves.iota(ANGLES, x.dtype) + 0.5) * (math.pi / ANGLES)
    terms = [math.prod(((2 * j + 1) ** 2 - 4 * order**2) / (8 * j + 8) for j in range(k)) for k in range(7)]
    asymptotic = _series(1 / far, terms) / sqrt(2 * math.pi * far) * (sign(x) if order else 1)
    # The constant that expm1 leaves out adds up to 0 for order 1, and would drown a small x.
    waves = expm1(near * cos(angles)) * cos(angles) if order else exp(near * cos(angles))
    return where(beyond, asymptotic, reductions.mean(waves * exp(-absolute(near)), -1))


def _bessel(order: int, x: Node) -> Node:
    slope = (
        _scaled_bessel(1, x) if order == 0 else where(equal(x, 0), 0.5, _scaled_bessel(0, x) - _scaled_bessel(1, x) / x)
    )
    return _with_slope(_scaled_bessel(order, x) * exp(absolute(x)), x, slope * exp(absolute(x)))


_FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    "lgamma": _lgamma,
    "digamma": lambda x: _polygamma(0, x),
    "erfinv": _erfinv,
    "special_ndtri": _ndtri,
    "special_erfcx": _erfcx,
    "special_log_ndtr": _log_ndtr,
    "special_i0e": lambda x: _scaled_bessel(0, x),
    "special_i1e": lambda x: _scaled_bessel(1, x),
    **dict.fromkeys(("i0", "special_modified_bessel_i0"), lambda x: _bessel(0, x)),
    **dict.fromkeys(("special_i1", "special_modified_bessel_i1"), lambda x: _bessel(1, x)),
}


@converter(*_FUNCTIONS)
def _function(call: Call, x: Node) -> Node:
    return _FUNCTIONS[call.name](cast(x, dtypes.FLOAT64))


@converter("polygamma")
def _derivative(call: Call, order: int, x: Node) -> Node:
    return _polygamma(order, cast(x, dtypes.FLOAT64))


@converter("special_zeta")
def _hurwitz(call: Call, s: Any, q: Any) -> Node:
    s, q = (views.broadcast_to(as_node(each, dtypes.FLOAT64), call.shape) for each in (s, q))
    value = _zeta(s, q)
    return _with_slope(value, q, -s * _zeta(s + 1, q))
