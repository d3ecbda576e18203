"""The converters, by operator. Every module of `converters` adds its own."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from basalt_compile.importers.tflite import converters

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """`function(call, *inputs)` returns a node, or a list with one for each output."""

    function: Callable[..., Any]
    on_codes: bool

    def accepts(self, given: list[bool]) -> bool:
        """Whether an operator may have these inputs, each there or left out. Annotations say which are optional."""
        _, *formal = inspect.signature(self.function).parameters.values()
        if formal and formal[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            formal = formal[:-1] + formal[-1:] * (len(given) - len(formal) + 1)
        present = given + [False] * (len(formal) - len(given))
        return len(given) <= len(formal) and all(
            there or "None" in parameter.annotation for there, parameter in zip(present, formal, strict=True)
        )


_CONVERTERS: dict[str, Converter] = {}


def converter(*operators: str, on_codes: bool = False) -> Callable[[_Function], _Function]:
    """Declare the converter of these operators.

    It is given the values that quantised inputs stand for, and its results are rounded to the outputs' scales. With
    `on_codes`, it takes and returns tensors as they are stored.
    """

    def register(function: _Function) -> _Function:
        _CONVERTERS.update(dict.fromkeys(operators, Converter(function, on_codes)))
        return function

    return register


@functools.cache
def table() -> dict[str, Converter]:
    """Each supported operator's converter."""
    for module in pkgutil.iter_modules(converters.__path__):
        importlib.import_module(f"{converters.__name__}.{module.name}")
    return _CONVERTERS
