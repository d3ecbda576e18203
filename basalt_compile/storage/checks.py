"""How a file's contents are checked. `Op.make` trusts its caller, and sizes end up in C, so nothing is taken as read.

A primitive can be saved only if it has a rule. Those that only the compiler makes have none.
"""

from __future__ import annotations

import functools
import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from basalt_compile.graph.node import MAX_RANK, MAX_TENSOR_BYTES, Node, Op
from basalt_compile.graph.sizes import Symbolic

MAX_TERMS = 4096  # of a size, and of the product of a shape's sizes

Rule = TypeVar("Rule", bound=Callable[..., None])
RULES: dict[Op, Callable[..., None]] = {}
RECORDS: dict[str, type] = {}


class DamageError(Exception):
    """Something in a file is not as `save` would have written it."""


def expect(condition: object, problem: str) -> None:
    """Refuse the file unless the condition holds."""
    if not condition:
        raise DamageError(problem)


def rule(*ops: Op) -> Callable[[Rule], Rule]:
    """Declare what must hold of a primitive's operands and attributes.

    The rule is called as the primitive is made. Its parameters say which attributes there are, and their annotations
    give the types. What the primitive's own `requires` lists is checked by the compiler, and need not be repeated.
    """

    def declare(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return declare


def record(kind: type) -> None:
    """Declare a frozen dataclass that attributes may hold. Its fields are checked against their annotations."""
    RECORDS[kind.__name__] = kind


def conforms(value: Any, hint: Any) -> bool:
    """Whether a value has the type that an annotation gives. A bool is not an int."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(conforms(value, choice) for choice in arguments)
    if origin is tuple and arguments[-1] is not Ellipsis:
        return isinstance(value, tuple) and len(value) == len(arguments) and all(map(conforms, value, arguments))
    if origin in (tuple, list):
        return isinstance(value, origin) and all(conforms(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(conforms(item, arguments[1]) for item in value.values())
    return hint is Any or (isinstance(value, origin or hint) and not (hint is int and isinstance(value, bool)))


def field(holder: Any, key: str, hint: Any) -> Any:
    """A member of a JSON object, which must have this type."""
    expect(isinstance(holder, dict) and key in holder, f"{key!r} is missing")
    expect(conforms(holder[key], hint), f"{key!r} has the wrong type")
    return holder[key]


@functools.cache
def _declaration(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    return inspect.signature(function), typing.get_type_hints(function)


def checked_call(function: Callable[..., Any], operands: Sequence[Node], values: Mapping[str, Any]) -> Any:
    """Call a rule or a record's class, if the values are exactly those that it declares."""
    signature, hints = _declaration(function)
    try:
        bound = signature.bind(*operands, **values)
    except TypeError as error:
        raise DamageError(str(error)) from error
    for name, value in bound.arguments.items():
        several = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        expect(several or conforms(value, hints[name]), f"{name} has the wrong type")
        expect(hints[name] is not Node or name not in values or isinstance(function, type), f"{name} is an operand")
    return function(*operands, **values)


def check_shape(shape: Sequence[Any]) -> None:
    """Refuse sizes that are negative, that C could not multiply, or that would take too long to multiply here."""
    numbers = [size for size in shape if not isinstance(size, Symbolic)]
    expect(len(shape) <= MAX_RANK, f"a shape has over {MAX_RANK} axes")
    expect(all(size >= 0 for size in numbers), "a size is negative")
    expect(math.prod(filter(None, numbers)) <= MAX_TENSOR_BYTES, "a shape is too large")
    terms = math.prod(len(size.terms) for size in shape if isinstance(size, Symbolic))
    expect(terms <= MAX_TERMS, f"the sizes of a shape multiply to over {MAX_TERMS} terms")


def check_application(op: Op, operands: Sequence[Node], attrs: Mapping[str, Any]) -> None:
    """Refuse a node that Basalt's own functions would not have built."""
    expect(op in RULES, "this primitive is not one that a file may hold")
    checked_call(RULES[op], operands, attrs)
    check_shape(op.infer(*operands, **attrs)[0])
