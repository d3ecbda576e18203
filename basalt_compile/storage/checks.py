"""How a file's contents are checked against annotations, and its nodes against their primitives' rules."""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from basalt_compile.graph.node import Node, Op
from basalt_compile.graph.rules import DamageError, check_shape, expect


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


def check_application(op: Op, operands: Sequence[Node], attrs: Mapping[str, Any]) -> None:
    """Refuse a node that Basalt's own functions would not have built."""
    if op.valid is None:
        raise DamageError("this primitive is not one that a file may hold")
    checked_call(op.valid, operands, attrs)
    check_shape(op.infer(*operands, **attrs)[0])
