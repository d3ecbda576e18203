"""A module's parameters and buffers as nodes, and their values on the way back."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.leaves import parameter
from basalt_compile.graph.node import Node
from basalt_compile.importers.common.names import check_names
from basalt_compile.importers.torch.memory import Missing, Value
from basalt_compile.importers.torch.symbols import array_of, shared_tensor
from basalt_compile.native.variable import read_all
from basalt_compile.ops import leaves

STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def stored_in(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """A program's parameters, buffers and other tensors, in the module's order."""
    values = {**program.state_dict, **program.constants}
    return {str(s.target): values[str(s.target)] for s in program.graph_signature.input_specs if s.kind in STORED}


def _memory(tensor: torch.Tensor) -> Any:
    """Tied weights have the same."""
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Weights:
    """One node for each stored tensor, under its first name: a parameter if it is trained, and otherwise a constant."""

    def __init__(self, program: ExportedProgram, trainable: bool | Sequence[str]) -> None:
        stored = stored_in(program)
        self._all = trainable is True
        if isinstance(trainable, bool):
            names = [name for name in program.graph_signature.parameters if trainable and stored[name].requires_grad]
        else:
            names = list(trainable)
        check_names(names, [name for name, x in stored.items() if x.is_floating_point()], "floating-point weight")
        self._trained = {_memory(stored[name]) for name in names}
        self._found: dict[Any, tuple[torch.Tensor, Value]] = {}

    def leaf(self, name: str, tensor: torch.Tensor) -> Value:
        """The node that holds a copy of a tensor."""
        if (key := _memory(tensor)) not in self._found:
            value: Value
            try:
                array = array_of(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
                trained = key in self._trained
                value = (
                    parameter(array, name, array.dtype)._node
                    if trained
                    else leaves.constant(array, array.dtype, name=name)
                )
            except UnsupportedError as error:
                value = Missing((f"a weight: {error}",))
            self._found[key] = tensor, value
        return self._found[key][1]

    def is_detached(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor shows a trained parameter's values, but passes it no gradient."""
        return self._all and not tensor.requires_grad and _memory(tensor) in self._trained

    def check_apart(self, written: Collection[Node]) -> None:
        """Refuse weights that change and share memory in part, as a matrix and its transpose do."""
        spans = sorted(
            ((*_span(tensor), node) for key, (tensor, node) in self._found.items() if isinstance(key, tuple)),
            key=lambda item: item[:2],
        )
        for index, (_, end, node) in enumerate(spans):
            for start, _, other in spans[index + 1 :]:
                if start >= end:
                    break
                pair = [each for each in (node, other) if isinstance(each, Node)]
                if len(pair) == 2 and any(each in written or each.op is leaves.PARAMETER for each in pair):
                    raise UnsupportedError(
                        f"{pair[0].name} and {pair[1].name} share memory in different layouts, so they cannot change "
                        "together: keep one, and take the view of it in forward"
                    )


def _attribute(module: torch.nn.Module, name: str) -> Any:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def copy_back(graph: Graph, module: torch.nn.Module) -> None:
    """See `copy_to_torch`."""
    if not isinstance(graph, Graph) or not isinstance(module, torch.nn.Module):
        kinds = f"{type(graph).__name__} and {type(module).__name__}"
        raise ParameterError(f"copy_to_torch takes a Graph from from_torch and a torch.nn.Module, not {kinds}")
    variables = {name: x for name, x in graph._named_variables.items() if x._node not in graph._random_keys}
    targets = {name: _attribute(module, name) for name in variables}
    if missing := [name for name, target in targets.items() if not isinstance(target, torch.Tensor)]:
        raise ParameterError(f"{type(module).__name__} has no {', '.join(missing)}, so nothing was copied")
    for name, target in targets.items():
        if (shape := tuple(target.shape)) != variables[name].shape:
            raise ShapeError(f"{name} is {variables[name].shape}, but {shape} in the module, so nothing was copied")
    with torch.no_grad():
        for target, array in zip(targets.values(), read_all([x._variable for x in variables.values()]), strict=True):
            target.copy_(shared_tensor(array))
