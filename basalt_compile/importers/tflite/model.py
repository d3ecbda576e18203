"""A whole TensorFlow Lite model as a graph: its inputs, its weights, its variables and its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.tflite import registry
from basalt_compile.importers.tflite.reading import Subgraph, Tensor, pick
from basalt_compile.importers.tflite.scope import Conversion, Scope, describe
from basalt_compile.ops import leaves

BATCH = "batch"


def _check_operators(subgraphs: Sequence[Subgraph]) -> None:
    """One error for all the operators that have no converter."""
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    if missing := {each.name: each for each in reversed(operators) if each.name not in registry.table()}:
        lines = "".join(f"\n  {describe(operator)}: it is not supported" for operator in reversed(missing.values()))
        raise UnsupportedError(f"the model cannot be imported:{lines}")


def _placeholders(tensors: Sequence[Tensor], dims: Mapping[str, int]) -> list[Node]:
    given = [tensor.name for tensor in tensors]
    names = [name if name and given.count(name) == 1 else f"{name or 'input'}_{at}" for at, name in enumerate(given)]
    free = [
        {axis: f"{name}_{axis}" if axis else BATCH for axis in tensor.free_axes}
        for name, tensor in zip(names, tensors, strict=True)
    ]
    dims = {name: shapes.as_integer(size, f"the dimension {name!r}") for name, size in dims.items()}
    allowed = list(dict.fromkeys(name for axes in free for name in axes.values()))
    for name, size in dims.items():
        own = name == BATCH and (size == 1 or all(tensor.shape[:1] == (size,) for tensor in tensors))
        if name not in allowed and not own:
            raise ParameterError(f"the model has no dimension named {name!r}: its free ones are {allowed}")
    inputs = []
    for name, tensor, axes in zip(names, tensors, free, strict=True):
        shape = [dims.get(axes[axis], axes[axis]) if axis in axes else size for axis, size in enumerate(tensor.shape)]
        inputs.append(leaves.placeholder(name, shape, tensor.dtype))
    return inputs


def _parameters(subgraphs: Sequence[Subgraph], trainable: bool | Sequence[str]) -> dict[Tensor, Node]:
    return {}


def convert(subgraphs: Sequence[Subgraph], dims: Mapping[str, int], trainable: bool | Sequence[str]) -> Graph:
    """The graph of a model that has been read; see `from_tflite`."""
    _check_operators(subgraphs)
    main: Subgraph = pick(subgraphs, 0, "subgraph")
    conversion = Conversion(subgraphs, _parameters(subgraphs, trainable) if trainable else {})
    inputs = _placeholders(main.inputs, dims)
    outputs = Scope(conversion).run(main, inputs)
    return Graph([derived(node) for node in inputs], [derived(node) for node in outputs])
