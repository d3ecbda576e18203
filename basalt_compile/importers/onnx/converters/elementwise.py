"""Arithmetic, logic, functions of one value, and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import broadcasting
from basalt_compile.importers.common.division import quotient
from basalt_compile.importers.onnx import small, tensors
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import activations, arithmetic, bits, leaves, transcendental, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast, in_floats

# Operators with no attributes, whose inputs are the function's arguments.
DIRECT: dict[str, Callable[..., Node]] = {
    "Abs": arithmetic.absolute,
    "Acos": transcendental.arccos,
    "Acosh": transcendental.arccosh,
    "Add": arithmetic.add,
    "And": arithmetic.logical_and,
    "Asin": transcendental.arcsin,
    "Asinh": transcendental.arcsinh,
    "Atan": transcendental.arctan,
    "Atanh": transcendental.arctanh,
    "BitwiseAnd": arithmetic.bitwise_and,
    "BitwiseNot": arithmetic.invert,
    "BitwiseOr": arithmetic.bitwise_or,
    "BitwiseXor": arithmetic.bitwise_xor,
    "Ceil": arithmetic.ceil,
    "Cos": transcendental.cos,
    "Cosh": transcendental.cosh,
    "Equal": equal,
    "Erf": lambda x: cast(transcendental.erf(x), x.dtype),
    "Exp": transcendental.exp,
    "Expm1": transcendental.expm1,
    "Floor": arithmetic.floor,
    "Greater": arithmetic.greater,
    "GreaterOrEqual": arithmetic.greater_equal,
    "IsNaN": arithmetic.isnan,
    "Less": arithmetic.less,
    "LessOrEqual": arithmetic.less_equal,
    "Log": transcendental.log,
    "Log1p": transcendental.log1p,
    "Max": lambda *terms: functools.reduce(arithmetic.maximum, terms),
    "Mean": lambda *terms: arithmetic.add_all(list(terms)) / len(terms),
    "Min": lambda *terms: functools.reduce(arithmetic.minimum, terms),
    "Mul": arithmetic.multiply,
    "Neg": arithmetic.negative,
    "Not": arithmetic.logical_not,
    "Or": arithmetic.logical_or,
    "PRelu": activations.leaky_relu,
    "Reciprocal": arithmetic.reciprocal,
    "Relu": activations.relu,
    "Round": arithmetic.rint,
    "Sigmoid": activations.sigmoid,
    "Sign": arithmetic.sign,
    "Sin": transcendental.sin,
    "Sinh": transcendental.sinh,
    "Softplus": activations.softplus,
    "Sqrt": transcendental.sqrt,
    "Sub": arithmetic.subtract,
    "Sum": lambda *terms: arithmetic.add_all(list(terms)),
    "Tan": transcendental.tan,
    "Tanh": transcendental.tanh,
    "Where": where,
    "Xor": arithmetic.logical_xor,
}


def _together(call: Call, *inputs: Node) -> list[Node]:
    return broadcasting.together(inputs, call.operator)[0]


@converter(*DIRECT)
def _direct(call: Call, *inputs: Node) -> Node:
    return DIRECT[call.operator](*_together(call, *inputs))


@converter("Div")
def _divide(call: Call, a: Node, b: Node) -> Node:
    return quotient(*_together(call, a, b))


@converter("Mod")
def _modulo(call: Call, a: Node, b: Node) -> Node:
    a, b = _together(call, a, b)
    return arithmetic.fmod(a, b) if call["fmod"] else arithmetic.remainder(a, b)


@converter("Pow")
def _power(call: Call, base: Node, exponent: Node) -> Node:
    number = leaves.constant_value(exponent)
    if number is not None and number.size == 1 and number.item() == 2 and exponent.rank <= base.rank:
        return base * base
    base, exponent = _together(call, base, exponent)
    if dtypes.is_float(base.dtype):
        working = dtypes.computing(dtypes.promote(base.dtype, exponent.dtype))
    else:
        working = dtypes.FLOAT64 if dtypes.is_float(exponent.dtype) else dtypes.INT64
    return cast(transcendental.power(cast(base, working), cast(exponent, working)), base.dtype)


@converter("BitShift")
def _shift(call: Call, x: Node, places: Node) -> Node:
    if call["direction"] not in ("LEFT", "RIGHT"):
        raise ParameterError(f"the direction must be LEFT or RIGHT, not {call['direction']!r}")
    return (arithmetic.left_shift if call["direction"] == "LEFT" else arithmetic.right_shift)(
        *_together(call, x, places)
    )


@converter("IsInf")
def _is_infinite(call: Call, x: Node) -> Node:
    found = [equal(x, sign * math.inf) for sign, side in ((1, "positive"), (-1, "negative")) if call[f"detect_{side}"]]
    return functools.reduce(arithmetic.bitwise_or, found) if found else views.full(x.shape, False)


@converter("Clip")
def _clip(call: Call, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    if call.opset < 11:
        return arithmetic.clip(x, call["min"], call["max"])
    return arithmetic.clip(x, *(bound and views.reshape(bound, ()) for bound in (low, high)))


@converter("Cast")
def _cast(call: Call, x: Node) -> Node | small.Small:
    if call["to"] in small.TYPES:
        return small.converted(x, call["to"], bool(call["saturate"]), call.opset)
    return cast(x, tensors.dtype_of(call["to"]))


@converter("CastLike")
def _cast_like(call: Call, x: Node, like: Node) -> Node | small.Small:
    code = call.small_type(1)
    return small.converted(x, code, bool(call["saturate"]), call.opset) if code else cast(x, like.dtype)


@converter("BitCast")
def _bit_cast(call: Call, x: Node) -> Node:
    return bits.bitcast(x, tensors.dtype_of(call["to"]))


@converter("Gelu")
def _gelu(call: Call, x: Node) -> Node:
    return activations.gelu(x, call["approximate"])


@converter("LeakyRelu")
def _leaky_relu(call: Call, x: Node) -> Node:
    return activations.leaky_relu(x, call["alpha"])


@converter("Elu", "Selu")
def _elu(call: Call, x: Node) -> Node:
    return in_floats(x, lambda x: activations.elu(x, call["alpha"]) * call.get("gamma", 1.0))


@converter("HardSigmoid", "HardSwish")
def _hard_sigmoid(call: Call, x: Node) -> Node:
    def gate(x: Node) -> Node:
        return arithmetic.clip(x * call.get("alpha", 1 / 6) + call.get("beta", 0.5), 0, 1)

    return in_floats(x, gate if call.operator == "HardSigmoid" else lambda x: x * gate(x))
