"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

from basalt_compile.errors import ParameterError
from basalt_compile.nn.module import Module


class Sequential(Module):
    """Layers applied in turn. They are named by position: 0, 1, and so on."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self._count = 0
        for layer in layers:
            self.add(layer)

    def add(self, layer: Callable[..., Any]) -> Self:
        """Append a layer."""
        if not callable(layer) or isinstance(layer, type):
            raise ParameterError(f"Sequential takes layers, such as nn.ReLU(), not {layer!r}")
        setattr(self, str(self._count), layer)
        self._count += 1
        return self

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(index)) for index in range(self._count))

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part, layers = Sequential(), list(self)[index]
        # Adding them would rename their weights after their new positions.
        vars(part).update({str(place): layer for place, layer in enumerate(layers)}, _count=len(layers))
        return part

    def forward(self, x: Any) -> Any:
        """Apply each layer to the last one's result."""
        for layer in self:
            x = layer(x)
        return x
