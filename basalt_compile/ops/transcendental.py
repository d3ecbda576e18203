"""Powers, exponentials and trigonometry. Those with a vector form use runtime_c/basalt_math.h; the rest use libm."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import Elementwise, elementwise

LIBM_COST = 160  # a call for each lane


def _power_reference(base: Array, exponent: Array) -> Any:
    if base.dtype.kind != "i":
        # With a lone exponent of 0.5, NumPy would take a square root, which differs at -0 and -inf.
        return np.power(base, np.broadcast_to(exponent, np.broadcast(base, exponent).shape).copy())
    # NumPy refuses negative exponents: here the result is truncated, which leaves 0 unless the base is ±1.
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


def _power_gradient(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    # The selections keep 0 * inf out of the gradients of x**0 and 0**x.
    lowered = where(equal(exponent, 0), 1, exponent - 1)
    return g * exponent * power(base, lowered), g * y * log(where(equal(base, 0), 1, base))


power = elementwise(
    "power",
    _power_reference,
    c={"f": "pow{f}({0}, {1})", "i": "({t})int_power({0}, {1})", "u": "({t})uint_power({0}, {1})"},
    gradient=_power_gradient,
    cost=LIBM_COST,
)


def _erf_reference(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _function(
    name: str, gradient: Callable[..., Any], *, libm: str | None = None, cost: int | None = None
) -> Elementwise:
    """A function of one float. With a `cost`, it has a vector form."""
    return elementwise(
        name,
        _erf_reference if name == "erf" else getattr(np, name),
        c=f"{libm or name}{{f}}({{0}})",
        vector=f"vec_{name}({{0}})" if cost else None,
        gradient=gradient,
        cost=cost or LIBM_COST,
    )


sqrt = _function("sqrt", lambda g, y, x: g * 0.5 / y, cost=5)
exp = _function("exp", lambda g, y, x: g * y, cost=10)
log = _function("log", lambda g, y, x: g / x, cost=14)
log1p = _function("log1p", lambda g, y, x: g / (1 + x), cost=20)
tanh = _function("tanh", lambda g, y, x: g * (1 - y * y), cost=18)
erf = _function("erf", lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x)), cost=20)
expm1 = _function("expm1", lambda g, y, x: g * exp(x))
log2 = _function("log2", lambda g, y, x: g / (x * math.log(2)))
log10 = _function("log10", lambda g, y, x: g / (x * math.log(10)))
sin = _function("sin", lambda g, y, x: g * cos(x), cost=14)
cos: Elementwise = _function("cos", lambda g, y, x: -g * sin(x), cost=14)
tan = _function("tan", lambda g, y, x: g * (1 + y * y))
sinh = _function("sinh", lambda g, y, x: g * cosh(x))
cosh: Elementwise = _function("cosh", lambda g, y, x: g * sinh(x))
arcsin = _function("arcsin", lambda g, y, x: g / sqrt(1 - x * x), libm="asin")
arccos = _function("arccos", lambda g, y, x: -g / sqrt(1 - x * x), libm="acos")
arctan = _function("arctan", lambda g, y, x: g / (1 + x * x), libm="atan")
arcsinh = _function("arcsinh", lambda g, y, x: g / sqrt(x * x + 1), libm="asinh")
arccosh = _function("arccosh", lambda g, y, x: g / sqrt(x * x - 1), libm="acosh")
arctanh = _function("arctanh", lambda g, y, x: g / (1 - x * x), libm="atanh")
arctan2 = elementwise(
    "arctan2",
    np.arctan2,
    c="atan2{f}({0}, {1})",
    gradient=lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    cost=LIBM_COST,
)
