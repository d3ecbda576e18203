"""Leaving a module as it was, whatever its `forward` does to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_REGISTERED = ("_parameters", "_buffers")


def _contents(value: Any) -> list[Any]:
    return (
        list(value.values()) if isinstance(value, dict) else list(value) if isinstance(value, list | tuple) else [value]
    )


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(saved)


class Snapshot:
    """The attributes of a module and its submodules, and the values of the tensors that are not registered.

    With `weights`, it has those of parameters and buffers too, which tracing cannot change but a real call can.
    """

    def __init__(self, module: torch.nn.Module, weights: bool) -> None:
        self._attributes = [(part, dict(vars(part))) for part in module.modules()]
        held = [pair for _, attributes in self._attributes for pair in attributes.items()]
        self._containers: list[tuple[str, Any, Any]] = [
            (name, value, value.copy()) for name, value in held if isinstance(value, list | dict)
        ]
        items = [item for name, value in held if weights or name not in _REGISTERED for item in _contents(value)]
        tensors = {
            id(x): x for x in items if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_meta
        }
        self._tensors = [(x, x.data, x.detach().clone()) for x in tensors.values()]

    def restore_tensors(self) -> None:
        """Put back the parameters, the buffers, and the values of all tensors."""
        for name, container, saved in self._containers:
            if name in _REGISTERED:
                container.update({key: x for key, x in saved.items() if x is not None})
        for tensor, memory, saved in self._tensors:
            if not tensor.is_set_to(memory):
                tensor.data = memory
            if not ((memory == saved) | (memory != memory) & (saved != saved)).all():
                memory.copy_(saved)

    def restore(self) -> None:
        """Put back everything."""
        for part, attributes in self._attributes:
            _refill(vars(part), attributes)
        for _, container, saved in self._containers:
            _refill(container, saved)
        self.restore_tensors()


@contextlib.contextmanager
def preserved(module: torch.nn.Module, *, weights: bool = False) -> Iterator[Snapshot]:
    """A block that may change a module."""
    snapshot = Snapshot(module, weights)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def plain_attributes(module: torch.nn.Module) -> dict[str, list[Any]]:
    """What each attribute holds that is neither a parameter nor a buffer, by its dotted name."""
    # A buffer that starts as None is not traced either, so it is noted which exist.
    return {name: [] for name, _ in module.named_buffers(remove_duplicate=False)} | {
        f"{path}.{name}".lstrip("."): _contents(value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _REGISTERED
    }


def changed(before: dict[str, list[Any]], after: dict[str, list[Any]]) -> list[str]:
    """The attributes that hold other objects than they did."""
    return [
        name for name, items in after.items() if name not in before or [*map(id, items)] != [*map(id, before[name])]
    ]
