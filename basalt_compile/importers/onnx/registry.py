"""The converters, by domain, operator and opset. Every module of `converters` adds its own."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from basalt_compile.importers.onnx import converters

Converter: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Converter)

_CONVERTERS: dict[tuple[str, str], dict[int, Converter]] = {}


def converter(*operators: str, domain: str = "", since: int = 1) -> Callable[[_Function], _Function]:
    """Declare `function(call, *inputs)` as the converter of these operators, from an opset until the next one's.

    An input that is left out is None. The function returns a value, or a list with one for each output.
    """

    def register(function: _Function) -> _Function:
        for operator in operators:
            versions = _CONVERTERS.setdefault((domain, operator), {})
            assert since not in versions, f"{operator} has two converters"
            versions[since] = function
        return function

    return register


@functools.cache
def table() -> dict[tuple[str, str], dict[int, Converter]]:
    """For each (domain, operator), its converters by their first opset."""
    for module in pkgutil.iter_modules(converters.__path__):
        importlib.import_module(f"{converters.__name__}.{module.name}")
    return _CONVERTERS


def find(domain: str, operator: str, opset: int) -> Converter | None:
    """The converter that reads an operator as this opset defines it."""
    versions = table().get((domain, operator), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
