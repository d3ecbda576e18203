"""What PyTorch's tensors hold as a program runs. They share storage and change in place, and nodes do neither."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.symbols import array_of
from basalt_compile.ops import effects, leaves, views
from basalt_compile.ops.custom_gradients import with_gradient
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.updating import written


@dataclass(frozen=True)
class Missing:
    """Stands for a value that cannot be imported. It is an error only if a result needs it."""

    problems: tuple[str, ...]


Value: TypeAlias = Node | Missing
View: TypeAlias = Callable[[Node], Node]


@dataclass
class Storage:
    """Memory, as the present value of the tensor for which it was allocated."""

    value: Value
    owner: torch.Tensor
    sealed: bool = False  # it holds complex numbers, whose views are copies, so a write would not reach them


@dataclass
class _Place:
    tensor: torch.Tensor  # kept, so that its id is not reused
    storage: Storage
    view: View = lambda node: node
    seen: tuple[Node, Node] | None = None  # a value of the storage, and the view of it


def _is_detached(view: View, base: Node) -> bool:
    root = leaves.placeholder("storage", base.shape, base.dtype)
    return any(node.op is effects.STOP_GRADIENT for node in walk.ordered([view(root)]))


class Memory:
    """The value of each fake tensor: a view of a storage."""

    def __init__(self) -> None:
        self._places: dict[int, _Place] = {}

    def _place(self, tensor: torch.Tensor) -> _Place:
        if id(tensor) not in self._places:  # a literal, which torch.tensor makes outside the dispatcher
            with torch.utils._python_dispatch._disable_current_modes():
                array = array_of(tensor)
            self.allocate(tensor, leaves.constant(array, array.dtype))
        return self._places[id(tensor)]

    def allocate(self, tensor: torch.Tensor, value: Value) -> None:
        """Give a tensor storage of its own."""
        self._places[id(tensor)] = _Place(tensor, Storage(value, tensor))

    def share(self, tensor: torch.Tensor, source: torch.Tensor, view: View, *, of_storage: bool = False) -> None:
        """Make a tensor a view of another, or of the whole of that one's storage."""
        place = self._place(source)
        inner = place.view

        def whole(node: Node) -> Node:
            if not of_storage:
                return view(inner(node))
            return view(effects.stop_gradient(node) if _is_detached(inner, node) else node)

        self._places[id(tensor)] = _Place(tensor, place.storage, whole)

    def storage(self, tensor: torch.Tensor) -> Storage:
        """The storage of which a tensor is a view."""
        return self._place(tensor).storage

    def is_detached(self, tensor: torch.Tensor) -> bool:
        """Whether a view passes no gradient to its storage."""
        place = self._place(tensor)
        return isinstance(place.storage.value, Node) and _is_detached(place.view, place.storage.value)

    def read(self, tensor: torch.Tensor) -> Value:
        """A tensor's present value."""
        place = self._place(tensor)
        if isinstance(base := place.storage.value, Missing):
            return base
        if place.seen is None or place.seen[0] is not base:
            place.seen = base, place.view(base)
        return place.seen[1]

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        """Change a tensor, and so all that share its storage."""
        place, old = self._place(tensor), self.read(tensor)
        if place.storage.sealed or tensor.is_complex():
            raise UnsupportedError("complex numbers cannot be changed in place")
        if isinstance(value, Missing) or isinstance(old, Missing):
            place.storage.value = value if isinstance(value, Missing) else old
            return
        if old.count == 0:
            return
        base = place.storage.value
        assert isinstance(base, Node)
        new = written(base, place.view, views.assume_shape(cast(value, old.dtype), old.shape, "a write in place"))
        if dtypes.is_float(base.dtype) and (not torch.is_grad_enabled() or self.is_detached(tensor)):
            # Autograd does not see such a write, so the gradient flows as if the old value were still there.
            new = with_gradient(effects.stop_gradient(new), base, lambda g: g)
        place.storage.value = new
