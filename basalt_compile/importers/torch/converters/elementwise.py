"""Arithmetic, comparisons, and functions of one element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.importers.common.division import quotient
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.importers.torch.symbols import dtype_of
from basalt_compile.ops import activations, arithmetic, bits, effects, leaves, reductions, transcendental
from basalt_compile.ops.arithmetic import absolute, equal, isinf, isnan, not_equal, where
from basalt_compile.ops.custom_gradients import with_gradient
from basalt_compile.ops.effects import stop_gradient
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.transcendental import exp, log, log1p, power, sin, sqrt


def _signbit(x: Node) -> Node:
    return (
        bits.bitcast(stop_gradient(x), dtypes.as_dtype(f"i{x.dtype.itemsize}")) < 0
        if dtypes.is_float(x.dtype)
        else x < 0
    )


def _sign(x: Node) -> Node:
    """0 for NaN."""
    return x if x.dtype == dtypes.BOOL else where(isnan(x), 0, arithmetic.sign(x))


def _hypot(a: Node, b: Node) -> Node:
    """Both are scaled first, so that their squares do not overflow."""
    scale = stop_gradient(arithmetic.maximum(absolute(a), absolute(b)))
    scale = where((scale > 0) & (scale < math.inf), scale, 1)
    return where(
        isinf(a) | isinf(b), math.inf, sqrt(arithmetic.square(a / scale) + arithmetic.square(b / scale)) * scale
    )


def log_add_exp(a: Node, b: Node) -> Node:
    """log(exp(a) + exp(b)), without overflow."""
    gap = where(equal(a, b), 0, a - b)  # two equal infinities have no difference
    value = stop_gradient(arithmetic.maximum(a, b) + log1p(exp(-absolute(gap))))
    value = with_gradient(value, a, lambda g: g * activations.sigmoid(gap))
    return with_gradient(value, b, lambda g: g * activations.sigmoid(-gap))


def _times_log(x: Node, y: Node, logarithm: Callable[[Node], Node], shift: int) -> Node:
    """x·log(y + shift), which is 0 where x is."""
    factor = logarithm(y)
    value = stop_gradient(where(equal(x, 0) & ~isnan(y), 0, x * factor))
    value = with_gradient(value, x, lambda g: where(equal(x, 0) & (y <= -shift), 0, g * factor))
    return with_gradient(value, y, lambda g: g * x / (y + shift))


def _sinc(x: Node) -> Node:
    turn = where(equal(x, 0), 1, x) * math.pi
    return where(equal(x, 0), 1, sin(turn) / turn)


def _arctan2(a: Node, b: Node) -> Node:
    origin = equal(a, 0) & equal(b, 0)
    return transcendental.arctan2(*(where(origin, stop_gradient(x), x) for x in (a, b)))


# Functions whose operands all take the dtype of the result.
_PLAIN: dict[str, Callable[..., Node]] = {
    **{name: getattr(arithmetic, name) for name in ("ceil", "floor", "trunc", "maximum", "minimum", "reciprocal")},
    **{name: getattr(arithmetic, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{
        name: getattr(transcendental, name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf")
    },
    **{name: getattr(transcendental, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(transcendental, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), arithmetic.left_shift),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), arithmetic.right_shift),
    **dict.fromkeys(("sign", "sgn"), _sign),
    "abs": absolute,
    "angle": lambda x: where(isnan(x), x, cast(x < 0, x.dtype) * math.pi),
    "atan2": _arctan2,
    "bitwise_not": arithmetic.invert,
    "copysign": lambda a, b: where(_signbit(b), -absolute(a), absolute(a)),
    "erfc": lambda x: 2 * activations.normal_cdf(x * -math.sqrt(2)),
    "exp2": lambda x: power(2.0, x),
    "fmax": lambda a, b: where((a >= b) | isnan(b), a, b),
    "fmin": lambda a, b: where((a <= b) | isnan(b), a, b),
    "frac": lambda x: x - arithmetic.trunc(x),
    "hypot": _hypot,
    "logaddexp": log_add_exp,
    "logaddexp2": lambda a, b: log_add_exp(a * math.log(2), b * math.log(2)) / math.log(2),
    "mul": arithmetic.multiply,
    "neg": arithmetic.negative,
    "pow": power,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sinc": _sinc,
    "special_ndtr": activations.normal_cdf,
    "special_xlog1py": lambda x, y: _times_log(x, y, log1p, 1),
    "xlogy": lambda x, y: _times_log(x, y, log, 0),
}
_COMPARISONS: dict[str, Callable[..., Node]] = {
    "eq": equal,
    "ne": not_equal,
    "lt": arithmetic.less,
    "le": arithmetic.less_equal,
    "gt": arithmetic.greater,
    "ge": arithmetic.greater_equal,
}
_TESTS: dict[str, Callable[..., Node]] = {
    **{
        name: getattr(arithmetic, name) for name in ("logical_and", "logical_or", "logical_xor", "logical_not", "isnan")
    },
    "isinf": lambda x: isinf(cast(x, dtypes.floating(x.dtype))),
    "signbit": lambda x: _signbit(cast(x, dtypes.computing(x.dtype))),
}


def operand(value: Any, dtype: DType) -> Node:
    """A tensor or a number in a dtype. As in PyTorch, a whole number that is too large for it wraps."""
    if isinstance(value, int) and not dtypes.is_float(dtype):
        return cast(leaves.scalar(value, dtypes.INT64 if value < 2**63 else dtypes.UINT64), dtype)
    if isinstance(value, float) and not dtypes.is_float(dtype):
        return cast(leaves.scalar(value, dtypes.FLOAT64), dtype)
    return as_node(value, dtype)


def _operands(call: Call, *values: Any) -> list[Node]:
    return [operand(value, dtypes.computing(call.dtype)) for value in values]


@converter(*_PLAIN)
def _plain(call: Call, *operands: Any) -> Node:
    if (
        call.name == "pow"
        and dtypes.is_float(call.dtype)
        and isinstance(operands[1], float)
        and abs(operands[1]) == 0.5
    ):
        root = sqrt(call.working(operands[0]))
        return root if operands[1] > 0 else 1 / root
    return _PLAIN[call.name](*_operands(call, *operands))


@converter(*_COMPARISONS)
def _compare(call: Call, a: Any, b: Any) -> Node:
    dtype = dtype_of(torch.result_type(*call.arguments))
    return _COMPARISONS[call.name](operand(a, dtype), operand(b, dtype))


@converter(*_TESTS)
def _test(call: Call, *operands: Node) -> Node:
    return _TESTS[call.name](*operands)


@converter("add", "sub", "rsub")
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Node:
    first, second = _operands(call, *((b, a) if call.name == "rsub" else (a, b)))
    if isinstance(alpha, Node) or alpha != 1:
        second = second * operand(alpha, second.dtype)
    return first + second if call.name == "add" else first - second


@converter("div", "floor_divide", "remainder", "fmod")
def _divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Node:
    x, y = _operands(call, a, b)
    if not dtypes.is_float(x.dtype) and not (isinstance(b, int) and b):
        y = effects.guard(y, reductions.all(y), f"{call.name}: an integer is divided by zero")
    if call.name in ("remainder", "fmod"):
        return arithmetic.remainder(x, y) if call.name == "remainder" else arithmetic.fmod(x, y)
    if call.name == "floor_divide" or rounding_mode == "floor":
        return arithmetic.floor_divide(x, y)
    if rounding_mode is None:
        return x / y
    return arithmetic.trunc(x / y) if dtypes.is_float(x.dtype) else quotient(x, y)


@converter("round")
def _round(call: Call, x: Node, decimals: int = 0) -> Node:
    x, scale = call.working(x), 10.0 ** abs(decimals)
    if decimals == 0:
        return arithmetic.rint(x)
    return arithmetic.rint(x * scale) / scale if decimals > 0 else arithmetic.rint(x / scale) * scale


@converter("clamp", "clamp_min", "clamp_max")
def _clamp(call: Call, x: Node, low: Any = None, high: Any = None) -> Node:
    if isinstance(low, Node) and isinstance(high, Node):  # where the bounds meet, PyTorch gives the lower no gradient
        low = where(equal(low, high), stop_gradient(low), low)
    bounds = (None, low) if call.name == "clamp_max" else (low, high)
    return arithmetic.clip(call.working(x), *(None if each is None else _operands(call, each)[0] for each in bounds))


@converter("where.self")
def _where(call: Call, condition: Node, a: Node, b: Node) -> Node:
    return where(condition, cast(a, call.dtype), cast(b, call.dtype))


@converter("masked_fill")
def _masked_fill(call: Call, x: Node, mask: Node, value: Any) -> Node:
    return where(mask, operand(value, call.dtype), x)


@converter("logit")
def _logit(call: Call, x: Node, eps: float | None = None) -> Node:
    x = call.working(x)
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return log(x / (1 - x))


@converter("nan_to_num")
def _nan_to_num(call: Call, x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    if not dtypes.is_float(x.dtype):
        return x
    limits = torch.finfo(call.results[0].dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return where(isnan(x), nan or 0, where(equal(x, math.inf), high, where(equal(x, -math.inf), low, x)))


@converter("nextafter")
def _nextafter(call: Call, a: Node, b: Node) -> Node:
    if call.dtype in dtypes.NARROW_FLOATS:
        raise UnsupportedError(f"it is not supported in {call.dtype}")
    given, target = _operands(call, a, b)
    a, b = stop_gradient(given), stop_gradient(target)
    size = bits.bitcast(absolute(a), dtypes.as_dtype(f"i{a.dtype.itemsize}"))
    moved = bits.bitcast(where(equal(a, 0) | equal(a < b, a > 0), size + 1, size - 1), a.dtype)
    moved = where(_signbit(where(equal(a, 0), b, a)), -moved, moved)
    moved = stop_gradient(where(isnan(a) | isnan(b), math.nan, where(equal(a, b), b, moved)))
    return with_gradient(moved, given, lambda g: where(equal(a, b), 0, g))


@converter("frexp")
def _frexp(call: Call, x: Node) -> list[Node]:
    """In float64, where every smaller float is normal, the exponent is a field of the bits."""
    if x.dtype == dtypes.FLOAT64:
        raise UnsupportedError("it is not supported in float64")
    wide = cast(x, dtypes.FLOAT64)
    field = arithmetic.right_shift(bits.bitcast(stop_gradient(absolute(wide)), dtypes.INT64), 52)
    exponent = where(arithmetic.isfinite(wide) & not_equal(wide, 0), field - 1022, 0)
    return [wide * power(2.0, cast(-exponent, dtypes.FLOAT64)), exponent]


@decomposition("equal")
def _equal(a: torch.Tensor, b: torch.Tensor) -> Any:
    return a.shape == b.shape and (a == b).all().item()


@decomposition("allclose")
def _allclose(a: torch.Tensor, b: torch.Tensor, *tolerances: Any) -> Any:
    return torch.isclose(a, b, *tolerances).all().item()


@decomposition("is_nonzero")
def _is_nonzero(x: torch.Tensor) -> Any:
    return (x != 0).item()
