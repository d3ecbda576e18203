"""A whole TensorFlow Lite model as a graph: its inputs, its weights, its variables and its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.leaves import parameter
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common.names import check_names
from basalt_compile.importers.common.trainable import is_mask
from basalt_compile.importers.tflite import coding, registry
from basalt_compile.importers.tflite.reading import Subgraph, Tensor, pick
from basalt_compile.importers.tflite.scope import Conversion, Scope, describe
from basalt_compile.ops import effects, leaves
from basalt_compile.ops.resetting import starts_at
from basalt_compile.ops.scales import WITH_SCALE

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
    fixed_already = dims.get(BATCH) == 1 or all(tensor.shape[:1] == (dims.get(BATCH),) for tensor in tensors)
    check_names([name for name in dims if name != BATCH or not fixed_already], allowed, "free dimension")
    inputs = []
    for name, tensor, axes in zip(names, tensors, free, strict=True):
        shape = [dims.get(axes[axis], axes[axis]) if axis in axes else size for axis, size in enumerate(tensor.shape)]
        inputs.append(leaves.placeholder(name, shape, tensor.dtype))
    return inputs


def _parameters(subgraphs: Sequence[Subgraph], trainable: bool | Sequence[str]) -> dict[Tensor, Node]:
    """Parameters for the named weights; or for all float tensors but single numbers and masks."""
    read = (tensor for subgraph in subgraphs for operator in subgraph.operators for tensor in operator.inputs)
    stored = [x for x in dict.fromkeys(read) if x and "float" in x.kind and x.data and not x.is_variable]
    if isinstance(trainable, bool):
        chosen = [x for x in stored if x.shape and not is_mask(x.array())]
        if not chosen:
            raise ParameterError("the model has no floating-point weights to train: import its float version")
    else:
        check_names(trainable, [tensor.name for tensor in stored], "floating-point weight")
        chosen = [tensor for tensor in stored if tensor.name in trainable]
    return {tensor: parameter(tensor.array(), tensor.name, dtypes.computing(tensor.dtype))._node for tensor in chosen}


def _with_effects(y: Node, conversion: Conversion, scaled: Sequence[tuple[Node, Tensor]]) -> Node:
    for key, value in conversion.updates().items():
        variable = conversion.variables[key]
        y = starts_at(effects.with_update(y, variable.state, value), variable.state, variable.start)
    for codes, tensor in scaled:
        if tensor.is_quantized and len(tensor.scales) == 1:
            y = WITH_SCALE.make(y, codes, *coding.parameters(tensor))
    return y


def convert(subgraphs: Sequence[Subgraph], dims: Mapping[str, int], trainable: bool | Sequence[str]) -> Graph:
    """The graph of a model that has been read; see `from_tflite`."""
    _check_operators(subgraphs)
    main: Subgraph = pick(subgraphs, 0, "subgraph")
    conversion = Conversion(subgraphs, _parameters(subgraphs, trainable) if trainable else {})
    inputs = _placeholders(main.inputs, dims)
    outputs = Scope(conversion).run(main, inputs)
    if not outputs:
        raise UnsupportedError("the model has no outputs")
    fed, results = list(zip(inputs, main.inputs, strict=True)), zip(outputs, main.outputs, strict=True)
    outputs = [_with_effects(y, conversion, [(y, tensor), *fed]) for y, tensor in results]
    return Graph([derived(node) for node in inputs], [derived(node) for node in outputs])
