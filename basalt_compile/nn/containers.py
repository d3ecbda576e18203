"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from basalt_compile.errors import ParameterError
from basalt_compile.nn.module import Module


class Identity(Module):
    """Its input, unchanged. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        """Return `x`."""
        return x


class _Container(Module):
    def _checked(self, layer: Any) -> Any:
        if not callable(layer) or isinstance(layer, type):
            raise ParameterError(f"{type(self).__name__} takes layers, such as nn.ReLU(), not {layer!r}")
        return layer

    def _placed(self, path: str) -> None:
        """What is added later is named as if it had been there."""
        self._path_prefix = f"{path}."


class _Numbered(_Container):
    """Layers that are named by position: 0, 1, and so on."""

    _count = 0

    def append(self, layer: Callable[..., Any]) -> Self:
        """Add a layer at the end."""
        setattr(self, str(self._count), self._checked(layer))
        self._count += 1
        return self

    def extend(self, layers: Iterable[Callable[..., Any]]) -> Self:
        """Add layers at the end."""
        if not isinstance(layers, Iterable):
            raise ParameterError(f"{type(self).__name__} takes a list of layers, not {type(layers).__name__}")
        for layer in list(layers):
            self.append(layer)
        return self

    def insert(self, index: int, layer: Callable[..., Any]) -> Self:
        """Add a layer before this position."""
        layers = list(self)
        layers.insert(index, self._checked(layer))
        self._count = 0
        return self.extend(layers)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(index)) for index in range(self._count))

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part, layers = Sequential() if isinstance(self, Sequential) else ModuleList(), list(self)[index]
        # Adding them would rename their weights after their new positions.
        vars(part).update({str(place): layer for place, layer in enumerate(layers)}, _count=len(layers))
        return part

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        setattr(self, str(range(self._count)[index]), self._checked(layer))


class ModuleList(_Numbered):
    """A list of layers."""

    def __init__(self, modules: Iterable[Callable[..., Any]] | None = None) -> None:
        self.extend(() if modules is None else modules)


class Sequential(_Numbered):
    """Layers applied in turn. They are named by position: 0, 1, and so on."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self.extend(layers)

    def add(self, layer: Callable[..., Any]) -> Self:
        """Append a layer."""
        return self.append(layer)

    def _placed(self, path: str) -> None:
        """The state of an export knows a layer that was added late by its position alone."""

    def forward(self, x: Any) -> Any:
        """Apply each layer to the last one's result."""
        for layer in self:
            x = layer(x)
        return x


class ModuleDict(_Container, MutableMapping[str, Any]):
    """Layers by name, as items or as attributes."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        self.update(modules or {})

    def __getitem__(self, name: str) -> Any:
        if name not in iter(self):
            raise KeyError(name)
        return vars(self)[name]

    def __setitem__(self, name: str, layer: Any) -> None:
        if not isinstance(name, str) or not name or "." in name or name[0] == "_" or hasattr(type(self), name):
            raise ParameterError(f"{name!r} cannot name a layer: use a string with no dot that names no method")
        setattr(self, name, self._checked(layer))

    def __delitem__(self, name: str) -> None:
        del vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in vars(self) if not name.startswith("_")])

    def __len__(self) -> int:
        return len(list(iter(self)))
