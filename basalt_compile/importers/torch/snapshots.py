"""Leaving a module as it was, whatever its `forward` does to it."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

MAX_DEPTH = 5  # of lists, dicts and helper objects inside a module's attribute
_REGISTERED = ("._parameters", "._buffers")
_CONTAINERS = (dict, list, deque)


def _is_helper(value: Any) -> bool:
    """Whether it is an object, such as a cache, in which a model may keep things. A logger or a queue is not."""
    if isinstance(value, (type, torch.Tensor, torch.nn.Module)) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, SimpleNamespace) or package == "__main__" or package not in sys.stdlib_module_names


def _items(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _containers(module: torch.nn.Module) -> dict[str, Any]:
    """By dotted path: each submodule's attributes, and the containers and helpers' attributes that those hold."""
    found, seen = {}, set()
    waiting: deque[tuple[str, Any, int]] = deque((path, vars(part), 0) for path, part in module.named_modules())
    while waiting:
        path, value, depth = waiting.popleft()
        if not isinstance(value, (*_CONTAINERS, tuple)):
            value = vars(value) if _is_helper(value) else None
        if isinstance(value, (*_CONTAINERS, tuple)) and id(value) not in seen and depth <= MAX_DEPTH:
            seen.add(id(value))
            found[path] = value
            waiting.extend((f"{path}.{key}", item, depth + 1) for key, item in _items(value).items())
    return found


def _differing(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    absent = object()
    return [key for key in before | after if before.get(key, absent) is not after.get(key, absent)]


class Snapshot:
    """What a module holds, and the values of the tensors that are neither parameters nor buffers.

    With `weights`, it has their values too, which tracing cannot change but a real call can.
    """

    def __init__(self, module: torch.nn.Module, *, weights: bool = False, values: bool = True) -> None:
        self._held = {path: (container, _items(container)) for path, container in _containers(module).items()}
        kept = [items for path, (_, items) in self._held.items() if weights or not path.endswith(_REGISTERED)]
        tensors = {id(x): x for items in kept for x in items.values() if isinstance(x, torch.Tensor)} if values else {}
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        for tensor in tensors.values():
            self.keep(tensor)

    def keep(self, tensor: torch.Tensor) -> None:
        """Add a tensor's value."""
        if tensor.layout == torch.strided and not tensor.is_meta:
            self._tensors.append((tensor, tensor.data, tensor.detach().clone()))

    def assigned(self) -> list[str]:
        """What has been set since, other than a buffer that had a value: PyTorch traces only that."""
        return [
            f"{path.removesuffix('._buffers')}.{key}".lstrip(".")
            for path, (container, items) in self._held.items()
            for key in _differing(items, _items(container))
            if not path.endswith(_REGISTERED) or items.get(key) is None
        ]

    def restore_tensors(self) -> None:
        """Put back the parameters, the buffers, and the values of all tensors."""
        for path, (container, items) in self._held.items():
            if path.endswith(_REGISTERED):
                container.update({key: x for key, x in items.items() if x is not None})
        for tensor, memory, saved in reversed(self._tensors):
            if not tensor.is_set_to(memory):
                tensor.data = memory
            if not ((memory == saved) | (memory != memory) & (saved != saved)).all():
                memory.copy_(saved)

    def restore(self) -> None:
        """Put back everything."""
        for container, items in self._held.values():
            if _differing(items, _items(container)):
                container.clear()
                container.update(items) if isinstance(container, dict) else container.extend(items.values())
        self.restore_tensors()


@contextlib.contextmanager
def preserved(module: torch.nn.Module, *, weights: bool = False) -> Iterator[Snapshot]:
    """A block that may change a module."""
    snapshot = Snapshot(module, weights=weights)
    try:
        yield snapshot
    finally:
        snapshot.restore()
