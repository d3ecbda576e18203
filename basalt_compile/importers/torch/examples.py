"""Example inputs, and the names of the axes whose sizes may change."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ShapesCollection
from torch.export.dynamic_shapes import _tree_map_with_path
from torch.utils import _pytree as pytree

from basalt_compile.errors import ParameterError
from basalt_compile.importers.torch.symbols import shared_tensor
from basalt_compile.importers.torch.translation import first_line, tensors_in


def _own_tensor(value: Any) -> Any:
    """A tensor that is given twice would otherwise become one input."""
    if isinstance(value, torch.Tensor):
        return value.clone() if value.is_inference() else value.detach()
    return shared_tensor(np.array(value)) if hasattr(value, "__array_interface__") else value


def _axes(tensor: torch.Tensor, given: Any) -> dict[int, Any]:
    if not isinstance(given, Mapping | list | tuple):
        raise ParameterError(f'dynamic_shapes must describe a tensor as in {{0: "batch"}}, not as {given!r}')
    pairs = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
    if wrong := [axis for axis in pairs if not isinstance(axis, int) or not -tensor.ndim <= axis < tensor.ndim]:
        raise ParameterError(f"dynamic_shapes: there is no axis {wrong[0]!r} in an example of {tuple(tensor.shape)}")
    fixed = (None, Dim.STATIC)
    return {axis % tensor.ndim: dim for axis, dim in pairs.items() if dim not in fixed and not isinstance(dim, int)}


def _name(dim: Any) -> str | None:
    return dim if isinstance(dim, str) else dim.__name__ if type(dim) is Dim else None


def _hint(dim: Any) -> Any:
    """PyTorch wants a `Dim`'s range to hold all that the model needs; given a hint, it reports that instead."""
    if isinstance(dim, Dim):
        return Dim.DYNAMIC(min=dim.min or None, max=dim.max if isinstance(dim.max, int) else None)
    return Dim.DYNAMIC if isinstance(dim, str) else dim


@dataclass(frozen=True)
class Example:
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    free: Sequence[Mapping[int, Any]]  # for each tensor in order, what `dynamic_shapes` says of its free axes

    @staticmethod
    def of(module: torch.nn.Module, inputs: Any, dynamic_shapes: Any) -> Example:
        """Read the arguments of `from_torch`."""
        named = dict(inputs) if isinstance(inputs, Mapping) else {}
        listed = () if isinstance(inputs, Mapping) else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        try:
            bound = inspect.signature(module.forward).bind(*listed, **named).arguments
        except TypeError as error:
            raise ParameterError(f"the example inputs do not suit {type(module).__name__}.forward: {error}") from None
        if isinstance(dynamic_shapes, ShapesCollection):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, listed, named)
        args, kwargs = pytree.tree_map(_own_tensor, (listed, named))
        free: dict[int, dict[int, Any]] = {}

        def note(path: Any, value: Any, given: Any) -> None:
            if given is not None and isinstance(value, torch.Tensor):
                free[id(value)] = _axes(value, given)

        if dynamic_shapes is not None:
            bound = inspect.signature(module.forward).bind(*args, **kwargs).arguments
            tree: Any = list(bound.values())
            if isinstance(dynamic_shapes, Mapping):
                tree = (
                    dict(zip(bound, args, strict=False))
                    | kwargs
                    | {k: v for k, v in bound.items() if k in dynamic_shapes}
                )
                if unknown := [name for name in dynamic_shapes if name not in tree]:
                    raise ParameterError(f"dynamic_shapes names {unknown[0]!r}, but the inputs are {list(tree)}")
                tree, dynamic_shapes = [tree[name] for name in dynamic_shapes], list(dynamic_shapes.values())
            elif len(dynamic_shapes) == len(args) + len(kwargs) and not (
                len(bound) == 1 and _is_nested(dynamic_shapes, tree)
            ):
                tree = [*args, *kwargs.values()]
            try:
                _tree_map_with_path(note, tree, list(dynamic_shapes), tree_name="inputs")
            except (RuntimeError, ValueError) as error:
                raise ParameterError(f"dynamic_shapes does not match the inputs: {first_line(error)}") from None
        example = Example(args, kwargs, [free.get(id(tensor), {}) for tensor in tensors_in((args, kwargs))])
        example._check_names()
        # PyTorch takes a size of 0 or 1 to be fixed.
        return example.resized(lambda index, axis, size: max(size, 2))

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The tensors among the arguments, in order."""
        return tensors_in((self.args, self.kwargs))

    @property
    def names(self) -> list[dict[int, str]]:
        """For each tensor, the names that were given to its axes."""
        return [{axis: name for axis, dim in axes.items() if (name := _name(dim))} for axes in self.free]

    def _check_names(self) -> None:
        seen: dict[str, int] = {}
        for tensor, names in zip(self.tensors, self.names, strict=True):
            for axis, name in names.items():
                if seen.setdefault(name, tensor.shape[axis]) != tensor.shape[axis]:
                    raise ParameterError(
                        f"the dimension {name!r} is both {seen[name]} and {tensor.shape[axis]} in the examples"
                    )

    def mapped(self, change: Callable[[int, torch.Tensor], torch.Tensor]) -> Example:
        """The example with each tensor changed, given its position among them."""
        count = iter(range(len(self.free)))
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: change(next(count), x), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def resized(self, size_of: Callable[[int, int, int], int]) -> Example:
        """The example with free axes cut or repeated to `size_of(the tensor's position, axis, size)`."""

        def change(index: int, x: torch.Tensor) -> torch.Tensor:
            for axis in self.free[index]:
                if (size := size_of(index, axis, x.shape[axis])) != x.shape[axis]:
                    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
                    x = x.index_select(axis, torch.arange(size) % x.shape[axis]) if x.numel() else x.new_zeros(shape)
                x = x.contiguous()
            return x

        return self.mapped(change)

    def dynamic_shapes(self, module: torch.nn.Module) -> Any:
        """The free axes, as `torch.export` takes them."""
        collection = ShapesCollection()
        for tensor, axes in zip(self.tensors, self.free, strict=True):
            collection[tensor] = {axis: _hint(dim) for axis, dim in axes.items()}
        return collection.dynamic_shapes(module, self.args, self.kwargs) if any(self.free) else None


def _is_nested(dynamic_shapes: Sequence[Any], tree: Sequence[Any]) -> bool:
    """Whether the shapes of `*args` are given as one group, as `torch.export` wants them."""
    group = dynamic_shapes[0]
    return isinstance(tree[0], tuple) and isinstance(group, tuple | list) and any(isinstance(x, Mapping) for x in group)
