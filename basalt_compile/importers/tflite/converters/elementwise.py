"""Functions of single elements, and changes of type."""

from __future__ import annotations

import math
from collections.abc import Callable

import tflite

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph.node import Node
from basalt_compile.importers.common.division import quotient
from basalt_compile.importers.tflite import coding
from basalt_compile.importers.tflite.registry import converter
from basalt_compile.importers.tflite.scope import Call
from basalt_compile.ops import activations, arithmetic, transcendental, views
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.elementwise import cast

BOUNDS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}


UNARY: dict[str, Callable[[Node], Node]] = {
    "ABS": arithmetic.absolute,
    "CEIL": arithmetic.ceil,
    "COS": transcendental.cos,
    "DEQUANTIZE": lambda x: x,
    "ELU": activations.elu,
    "EXP": transcendental.exp,
    "FLOOR": arithmetic.floor,
    "HARD_SWISH": lambda x: x * arithmetic.clip(x + 3, 0, 6) / 6,
    "LOG": transcendental.log,
    "LOGICAL_NOT": arithmetic.logical_not,
    "LOGISTIC": activations.sigmoid,
    "NEG": arithmetic.negative,
    "QUANTIZE": lambda x: x,
    "ROUND": arithmetic.rint,
    "RSQRT": lambda x: 1 / transcendental.sqrt(x),
    "SIGN": arithmetic.sign,
    "SIN": transcendental.sin,
    "SQRT": transcendental.sqrt,
    "SQUARE": arithmetic.square,
    "TANH": transcendental.tanh,
    "ZEROS_LIKE": views.zeros_like,
}
BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "ADD": arithmetic.add,
    "ATAN2": transcendental.arctan2,
    "BITWISE_XOR": lambda a, b: a ^ b,
    "DIV": quotient,
    "EQUAL": arithmetic.equal,
    "FLOOR_DIV": arithmetic.floor_divide,
    "FLOOR_MOD": arithmetic.remainder,
    "GREATER": arithmetic.greater,
    "GREATER_EQUAL": arithmetic.greater_equal,
    "LESS": arithmetic.less,
    "LESS_EQUAL": arithmetic.less_equal,
    "LOGICAL_AND": arithmetic.logical_and,
    "LOGICAL_OR": arithmetic.logical_or,
    "MAXIMUM": arithmetic.maximum,
    "MINIMUM": arithmetic.minimum,
    "MUL": arithmetic.multiply,
    "NOT_EQUAL": arithmetic.not_equal,
    "POW": transcendental.power,
    "PRELU": lambda x, slope: where(x < 0, x * slope, x),
    "RIGHT_SHIFT": arithmetic.right_shift,
    "SQUARED_DIFFERENCE": lambda a, b: arithmetic.square(a - b),
    "SUB": arithmetic.subtract,
}


def activation(call: Call) -> str:
    """The name of the operator's fused activation function."""
    return call.choice("FusedActivationFunction", tflite.ActivationFunctionType)


def activation_function(call: Call, name: str | None = None) -> Callable[[Node], Node]:
    """A recurrent layer's fused activation function, or the one named."""
    if (name := name or activation(call)) == "TANH":
        return transcendental.tanh
    return lambda y: arithmetic.clip(y, *(None if math.isinf(bound) else bound for bound in _bounds(name)))


def _bounds(name: str) -> tuple[float, float]:
    if name not in BOUNDS:
        raise UnsupportedError(f"the fused activation {name} is not supported")
    return BOUNDS[name]


def activated(call: Call, y: Node) -> Node:
    """An operator's result after its fused activation function."""
    return coding.clipped(y, *_bounds(activation(call)), call.output)


@converter(*UNARY)
def _unary(call: Call, x: Node) -> Node:
    return UNARY[call.operator.name](x)


@converter(*BINARY)
def _binary(call: Call, a: Node, b: Node) -> Node:
    return activated(call, BINARY[call.operator.name](a, b))


@converter(*list(BOUNDS)[1:])
def _rectify(call: Call, x: Node) -> Node:
    return coding.clipped(x, *BOUNDS[call.operator.name], call.output)


@converter("LEAKY_RELU")
def _leaky_relu(call: Call, x: Node) -> Node:
    return activations.leaky_relu(x, call["Alpha"])


@converter("GELU")
def _gelu(call: Call, x: Node) -> Node:
    return activations.gelu(x, "tanh" if call["Approximate"] else "none")


@converter("ADD_N")
def _add_all(call: Call, first: Node, *others: Node) -> Node:
    return arithmetic.add_all([first, *others])


@converter("CAST", on_codes=True)
def _cast(call: Call, x: Node) -> Node:
    return cast(x, call.output.dtype)


@converter("SELECT", "SELECT_V2", on_codes=True)
def _select(call: Call, condition: Node, a: Node, b: Node) -> Node:
    if call.operator.name == "SELECT" and condition.rank == 1:  # it chooses whole rows
        condition = views.expand_dims(condition, range(1, a.rank))
    return where(condition, *(coding.recoded(x, call.input(at), call.output) for at, x in ((1, a), (2, b))))
