"""The two ways to import an ATen operator: a converter builds nodes, and a decomposition calls other operators."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.torch import converters
from basalt_compile.importers.torch.memory import Memory
from basalt_compile.importers.torch.symbols import Symbols, dtype_of
from basalt_compile.ops import random
from basalt_compile.ops.elementwise import as_node

Operator: TypeAlias = Any  # an overload, such as aten.add.Tensor
Rule: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Rule)

_CONVERTERS: dict[str, Rule] = {}
_DECOMPOSITIONS: dict[str, Rule] = {}


@dataclass(frozen=True)
class Call:
    """One use of an operator. PyTorch has already worked out its results' shapes and dtypes, on fake tensors."""

    operator: Operator
    arguments: Sequence[Any]  # as PyTorch gave them
    results: Sequence[torch.Tensor]
    symbols: Symbols
    memory: Memory
    new_key: Callable[[], Node]  # a state to draw random numbers from

    @property
    def name(self) -> str:
        """The operator's name, without its namespace and overload."""
        return str(self.operator.overloadpacket.__name__)

    @property
    def shape(self) -> Shape:
        """The first result's shape."""
        return self.symbols.shape(self.results[0])

    @property
    def dtype(self) -> DType:
        """The first result's dtype."""
        return dtype_of(self.results[0].dtype)

    def working(self, value: Any) -> Node:
        """A tensor or a number in the dtype in which the first result is computed."""
        return as_node(value, dtypes.computing(self.dtype))

    def uniform(self, shape: Shape) -> Node:
        """New random draws in [0, 1)."""
        return random.uniform(self.new_key(), shape)


def _declaring(table: dict[str, Rule], names: Sequence[str]) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for name in names:
            assert name not in _CONVERTERS.keys() | _DECOMPOSITIONS.keys(), f"{name} has two rules"
            table[name] = function
        return function

    return register


def converter(*names: str) -> Callable[[_Function], _Function]:
    """Declare `function(call, *arguments)`, on nodes and sizes, for operators ("add") or overloads ("max.dim").

    It returns a node, or one for each result, with None for a result that it cannot give. They are cast to the dtypes
    of PyTorch's results, and checked against their shapes. Outside ATen, a name has its namespace: "prims::iota".
    """
    return _declaring(_CONVERTERS, names)


def decomposition(*names: str) -> Callable[[_Function], _Function]:
    """Declare a function in PyTorch that stands for operators. It may return NotImplemented, to use PyTorch's own."""
    return _declaring(_DECOMPOSITIONS, names)


@functools.cache
def _load() -> None:
    for module in pkgutil.iter_modules(converters.__path__):
        importlib.import_module(f"{converters.__name__}.{module.name}")


@functools.cache
def rules_for(operator: Operator) -> tuple[Rule | None, Rule | None]:
    """The operator's converter and its decomposition; it has one at most."""
    _load()
    name = operator._schema.name.removeprefix("aten::")
    for key in (f"{name}.{operator._overloadname}", name):
        if key in _CONVERTERS or key in _DECOMPOSITIONS:
            return _CONVERTERS.get(key), _DECOMPOSITIONS.get(key)
    return None, None
