"""Operators that ONNX Runtime adds to the standard. The onnx package has no schemas for them: each states its own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.importers.onnx.registry import Converter, converter
from basalt_compile.importers.onnx.scope import Call, Value

MICROSOFT = "com.microsoft"
REQUIRED = object()


def extension(
    *operators: str, domain: str = MICROSOFT, only: Mapping[str, Any] | None = None, **defaults: Any
) -> Callable[[Converter], Converter]:
    """Declare a converter, with the default of each attribute that it implements.

    `only` has the attributes that it implements at one value. Any other attribute is refused, since a newer release
    may give it a meaning. The converter's parameters are the inputs, and those that cannot be None must be there.
    """
    fixed = only or {}

    def declare(function: Converter) -> Converter:
        _, *formals = inspect.signature(function).parameters.values()

        def checked(call: Call, *inputs: Value) -> Any:
            for name in call.given:
                if name not in defaults and (name not in fixed or call[name] != fixed[name]):
                    raise UnsupportedError(f"its attribute {name}={call[name]!r} is not supported")
            if missing := [name for name, value in defaults.items() if value is REQUIRED and name not in call.given]:
                raise ParameterError(f"its attribute {missing[0]!r} is missing")
            if any(value is not None for value in inputs[len(formals) :]):
                raise UnsupportedError(f"only its first {len(formals)} inputs are supported")
            inputs = (*inputs, *[None] * len(formals))[: len(formals)]
            for formal, value in zip(formals, inputs, strict=True):
                if value is None and formal.annotation == "Node":
                    raise ParameterError(f"its input {formal.name} is missing")
            call.defaults = defaults
            return function(call, *inputs)

        converter(*operators, domain=domain)(checked)
        return function

    return declare


def refuse_inputs(**inputs: Value) -> None:
    """Refuse, by name, any of these optional inputs that a node has."""
    for name, value in inputs.items():
        if value is not None:
            raise UnsupportedError(f"its input {name} is not supported")
