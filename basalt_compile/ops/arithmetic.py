"""Arithmetic, comparisons and bit operations. Integers wrap, and dividing one by 0 gives 0, as in NumPy."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.ops import views
from basalt_compile.ops.elementwise import Elementwise, Operand, cast, elementwise


def _wrapping(operator: str) -> str:
    """Signed overflow is undefined in C, so integers are combined as unsigned ones."""
    return f"({{t}})(({{u}}){{0}} {operator} ({{u}}){{1}})"


def _on_vectors(function: str, *, masks: str | None = None) -> dict[str, str]:
    forms = {"float32": f"vec_{function}({{0}}, {{1}})", "int32 uint32": f"ivec_{function}({{0}}, {{1}})"}
    return forms | ({"bool": f"ivec_{masks}({{0}}, {{1}})"} if masks else {})


add = elementwise(
    "add",
    np.add,
    c={"f": "{0} + {1}", "iu": _wrapping("+"), "b": "{0} | {1}"},
    vector=_on_vectors("add", masks="or"),
    gradient=lambda g, y, a, b: (g, g),
)
subtract = elementwise(
    "subtract",
    np.subtract,
    c={"f": "{0} - {1}", "iu": _wrapping("-")},
    vector=_on_vectors("subtract"),
    gradient=lambda g, y, a, b: (g, -g),
)
multiply = elementwise(
    "multiply",
    np.multiply,
    c={"f": "{0} * {1}", "iu": _wrapping("*"), "b": "{0} & {1}"},
    vector=_on_vectors("multiply", masks="and"),
    gradient=lambda g, y, a, b: (g * b, g * a),
)
divide = elementwise(
    "divide",
    np.divide,
    c="{0} / {1}",
    vector="vec_divide({0}, {1})",
    gradient=lambda g, y, a, b: (g / b, -(g / b) * y),
    cost=4,
)
negative = elementwise(
    "negative",
    np.negative,
    c={"f": "-{0}", "iu": "({t})(0 - ({u}){0})"},
    vector="vec_negate({0})",
    gradient=lambda g, y, x: -g,
)
floor_divide = elementwise(
    "floor_divide",
    np.floor_divide,
    c={"f": "real_floor_divide{f}({0}, {1})", "i": "({t})int_floor_divide({0}, {1})", "u": "{1} ? {0} / {1} : 0"},
    gradient=lambda g, y, a, b: (None, None),
    cost=80,
)
remainder = elementwise(
    "remainder",
    np.remainder,
    c={"f": "real_remainder{f}({0}, {1})", "i": "({t})int_remainder({0}, {1})", "u": "{1} ? {0} % {1} : 0"},
    gradient=lambda g, y, a, b: (g, -g * floor_divide(a, b)),
    cost=80,
)
fmod = elementwise(
    "fmod",
    np.fmod,
    c={"f": "fmod{f}({0}, {1})", "i": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}", "u": "{1} ? {0} % {1} : 0"},
    gradient=lambda g, y, a, b: (g, -g * rint((a - y) / b)),
    cost=80,
)


def _share(g: Node, wins: Node, ties: Node) -> Node:
    return where(wins, g, where(ties, g * 0.5, 0))


maximum = elementwise(
    "maximum",
    np.maximum,
    c={"f": "{0} > {1} || {0} != {0} ? {0} : {1}", "biu": "{0} > {1} ? {0} : {1}"},
    vector="vec_maximum({0}, {1})",
    gradient=lambda g, y, a, b: (_share(g, a > b, equal(a, b)), _share(g, b > a, equal(a, b))),
)
minimum = elementwise(
    "minimum",
    np.minimum,
    c={"f": "{0} < {1} || {0} != {0} ? {0} : {1}", "biu": "{0} < {1} ? {0} : {1}"},
    vector="vec_minimum({0}, {1})",
    gradient=lambda g, y, a, b: (_share(g, a < b, equal(a, b)), _share(g, b < a, equal(a, b))),
)
absolute = elementwise(
    "abs",
    np.abs,
    c={"f": "fabs{f}({0})", "i": "{0} < 0 ? ({t})(0 - ({u}){0}) : {0}", "bu": "{0}"},
    vector="vec_abs({0})",
    gradient=lambda g, y, x: g * sign(x),
)
sign: Elementwise = elementwise(
    "sign",
    np.sign,
    c={"f": "{0} != {0} ? {0} : ({t})(({0} > 0) - ({0} < 0))", "i": "({0} > 0) - ({0} < 0)", "u": "{0} > 0"},
    vector="vec_sign({0})",
    gradient=lambda g, y, x: None,
)


def _rounding(name: str) -> Elementwise:
    def reference(x: Array) -> Any:
        return getattr(np, name)(x) if dtypes.is_float(x.dtype) else x

    c = {"f": name + "{f}({0})", "biu": "{0}"}
    return elementwise(name, reference, c=c, vector=f"vec_{name}({{0}})", gradient=lambda g, y, x: None, cost=4)


floor, ceil, trunc = map(_rounding, ("floor", "ceil", "trunc"))
rint: Elementwise = _rounding("rint")


def _comparison(name: str, operator: str, integers: str) -> Elementwise:
    vector = {"float32": f"vec_{name}({{0}}, {{1}})", integers: f"ivec_{name}({{0}}, {{1}})"}
    return elementwise(
        name, getattr(np, name), c={"biuf": f"{{0}} {operator} {{1}}"}, vector=vector, result=dtypes.BOOL
    )


less = _comparison("less", "<", "int32")
less_equal = _comparison("less_equal", "<=", "int32")
equal: Elementwise = _comparison("equal", "==", "bool int32 uint32")


def _bitwise(name: str, operator: str) -> Elementwise:
    vector = {"bool int32 uint32": f"ivec_{name}({{0}}, {{1}})"}
    reference = getattr(np, f"bitwise_{name}")
    return elementwise(f"bitwise_{name}", reference, c={"biu": f"{{0}} {operator} {{1}}"}, vector=vector)


bitwise_and, bitwise_or, bitwise_xor = _bitwise("and", "&"), _bitwise("or", "|"), _bitwise("xor", "^")
invert = elementwise(
    "invert", np.invert, c={"b": "!{0}", "iu": "({t})~{0}"}, vector={"bool int32 uint32": "ivec_not({0})"}
)
left_shift = elementwise("left_shift", np.left_shift, c={"iu": "({u}){1} < {bits} ? ({t})(({u}){0} << {1}) : 0"})
right_shift = elementwise(
    "right_shift",
    np.right_shift,
    c={"i": "{0} >> (({u}){1} < {bits} ? {1} : {bits} - 1)", "u": "{1} < {bits} ? {0} >> {1} : 0"},
)
where: Elementwise = elementwise(
    "where",
    np.where,
    c={"biuf": "{0} ? {1} : {2}"},
    vector={"float32": "vec_select({0}, {1}, {2})", "bool int32 uint32": "ivec_select({0}, {1}, {2})"},
    gradient=lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    conditions=1,
)


def not_equal(a: Operand, b: Operand) -> Node:
    """Whether a != b."""
    return ~equal(a, b)


def greater(a: Operand, b: Operand) -> Node:
    """Whether a > b."""
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> Node:
    """Whether a >= b."""
    return less_equal(b, a)


def _truth(value: Any) -> Any:
    return cast(value, dtypes.BOOL) if isinstance(value, Node) else bool(value)


def logical_and(a: Operand, b: Operand) -> Node:
    """Whether both are not zero."""
    return bitwise_and(_truth(a), _truth(b))


def logical_or(a: Operand, b: Operand) -> Node:
    """Whether either is not zero."""
    return bitwise_or(_truth(a), _truth(b))


def logical_xor(a: Operand, b: Operand) -> Node:
    """Whether exactly one is not zero."""
    return bitwise_xor(_truth(a), _truth(b))


def logical_not(x: Operand) -> Node:
    """Whether `x` is zero."""
    return invert(_truth(x))


def isnan(x: Node) -> Node:
    """Whether `x` is NaN."""
    return not_equal(x, x) if dtypes.is_float(x.dtype) else views.full(x.shape, False)


def isinf(x: Node) -> Node:
    """Whether `x` is infinite."""
    return equal(absolute(x), np.inf)


def isfinite(x: Node) -> Node:
    """Whether `x` is neither infinite nor NaN."""
    return absolute(x) < np.inf


def square(x: Node) -> Node:
    """x²."""
    return x * x


def reciprocal(x: Node) -> Node:
    """1 / x."""
    return 1 / x


def clip(x: Node, min: Operand = None, max: Operand = None) -> Node:
    """`x` limited to [min, max]; either may be None. On a bound the gradient goes to `x`, as in PyTorch."""
    for bound, beyond in ((min, less), (max, greater)):
        if isinstance(bound, Node):
            x = where(beyond(x, bound) | isnan(bound), bound, x)
        elif bound is not None:
            x = where(beyond(x, bound) if bound == bound else True, bound, x)
    return x


def add_all(terms: list[Node]) -> Node:
    """The sum of one node or more."""
    return functools.reduce(add, terms)
