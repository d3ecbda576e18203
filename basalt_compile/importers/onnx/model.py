"""A whole ONNX model as a graph: its inputs, its weights, and one error for all that cannot be imported."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from basalt_compile.errors import BasaltError, ShapeError, UnsupportedError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.leaves import parameter
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.importers.common.known import NotKnownError
from basalt_compile.importers.common.names import check_names
from basalt_compile.importers.common.trainable import is_mask
from basalt_compile.importers.onnx import labels, loading, operators, small, tensors
from basalt_compile.importers.onnx.scope import Scope, describe, initializers, needed
from basalt_compile.ops import leaves, schemas

TRIALS = (1, 64, 0)  # sizes and values that stand in for those which the user has yet to give
# Float inputs that are statistics or settings, and so no weights, by operator and position.
NOT_LEARNED = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "DequantizeLinear": (1,),
    "Dropout": (1,),
    "DynamicQuantizeLSTM": (8, 10),
    "DynamicQuantizeMatMul": (2,),
    "GatherBlockQuantized": (2,),
    "GroupQueryAttention": (7, 8),
    "MatMulBnb4": (2,),
    "MatMulIntegerToFloat": (2, 3),
    "MatMulNBits": (2, 3),
    "NonMaxSuppression": (3, 4),
    "OneHot": (1, 2),
    "Pad": (2,),
    "QAttention": (3, 4),
    "QGemm": (1, 4, 7),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "QuantizeLinear": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2, 3),
    "Upsample": (1,),
}


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a call supplies. Old files list their weights as inputs too."""
    stored = initializers(graph)
    return [value for value in graph.input if value.name not in stored]


def declared_dtype(value: onnx.ValueInfoProto) -> DType:
    """The dtype of one of the model's inputs."""
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"the input {value.name!r} is not a tensor, but of {value.type.WhichOneof('value')}")
    try:
        return tensors.holder_of(value.type.tensor_type.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"the input {value.name!r}: {error}") from None


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    """The shape of one of the model's inputs. A free size with no name is called after its input and axis."""

    def size(axis: int, dim: Any) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return dim.dim_param if dim.dim_param not in ("", "?") else f"{value.name}_{axis}"

    return [size(axis, dim) for axis, dim in enumerate(value.type.tensor_type.shape.dim)]


def _bound(value: onnx.ValueInfoProto, data: Any) -> Node:
    array = dtypes.to_array(data, declared_dtype(value), what=f"the constant {value.name!r}")
    shape = declared_shape(value)
    fits = array.ndim == len(shape) and all(
        isinstance(a, str) or a == b for a, b in zip(shape, array.shape, strict=True)
    )
    if value.type.tensor_type.HasField("shape") and not fits:
        raise ShapeError(f"the input {value.name!r} is {tuple(shape)}, but its constant is {array.shape}")
    return leaves.constant(array, array.dtype, name=value.name)


def _placeholder(value: onnx.ValueInfoProto, dims: Mapping[str, int]) -> Node:
    dtype = declared_dtype(value)
    if not value.type.tensor_type.HasField("shape"):
        raise UnsupportedError(f"the model does not say how many axes its input {value.name!r} has")
    shape = [dims.get(size, size) if isinstance(size, str) else size for size in declared_shape(value)]
    return leaves.placeholder(value.name, shape, dtype)


def _as_declared(node: Node, value: onnx.ValueInfoProto) -> Node | small.Small:
    code = value.type.tensor_type.elem_type
    return small.converted(node, code, saturate=False) if code in small.TYPES else node


def _parameters(graph: onnx.GraphProto, trainable: bool | Sequence[str]) -> Iterator[tuple[str, Node]]:
    """Parameters for the named weights; or for all float tensors but single numbers, masks and statistics."""
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    stored = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type in floats}
    if isinstance(trainable, bool):
        nodes = list(loading.all_nodes(graph.node))
        fixed = {name for n in nodes for at, name in enumerate(n.input) if at in NOT_LEARNED.get(n.op_type, ())}
        fixed.update(n.input[0] for n in nodes if n.op_type == "Identity" and n.output[0] in fixed)
        names = [name for name, tensor in stored.items() if tensor.dims and name not in fixed]
    else:
        names = list(trainable)
        check_names(names, list(stored), "floating-point weight")
    for name in names:
        array = tensors.to_array(stored[name])
        if trainable is not True or not is_mask(array):
            yield name, parameter(array, name, array.dtype)._node


def _missing(scope: Scope, nodes: Sequence[onnx.NodeProto], seen: set[Any]) -> Iterator[str]:
    """A line for each operator that has no converter, with the first node that uses it."""
    for node in loading.all_nodes(nodes):
        if (key := (node.domain, node.op_type, node.overload)) not in seen:
            seen.add(key)
            if function := scope.function_for(node):
                opsets = {**scope.opsets, **operators.opsets_of(function.opset_import)}
                yield from _missing(replace(scope, opsets=opsets), function.node, seen)
            elif reason := scope.obstacle(node):
                yield f"{describe(node)}: {reason}"


def _convert_nodes(scope: Scope, nodes: Sequence[onnx.NodeProto], problems: list[UnsupportedError]) -> None:
    """Convert all that can be, so that one error can tell of everything that cannot."""
    for node in nodes:
        try:
            if not problems or scope.can_read(node):
                scope.convert(node)
        except UnsupportedError as error:
            problems.append(error)
    if not problems:
        return
    missing = list(_missing(scope, nodes, set()))
    by_cause: dict[tuple[str, str], str] = {}
    for line in (*missing, *map(str, problems)):
        by_cause.setdefault((line.partition(" (node ")[0], line.rpartition("): ")[2]), line)
    message = "the model cannot be imported:" + "".join(f"\n  {line}" for line in by_cause.values())
    unknown = [problem for problem in problems if isinstance(problem, NotKnownError)]
    if len(unknown) < len(problems):
        raise UnsupportedError(message)
    inputs, dims = ([name for error in unknown for name in getattr(error, kind)] for kind in ("inputs", "dims"))
    raise NotKnownError(message, inputs, dims)


def _graph(
    model: onnx.ModelProto, dims: Mapping[str, int], constants: Mapping[str, Any], trainable: bool | Sequence[str]
) -> Graph:
    graph, opsets = model.graph, operators.opsets_of(model.opset_import)
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"the model has opset {opsets['']}, but the onnx package knows {newest}: upgrade it")
    declared = {value.name: value for value in graph.input}
    names = [size for value in fed_inputs(graph) for size in declared_shape(value) if isinstance(size, str)]
    check_names(dims, list(dict.fromkeys(names)), "dimension")
    check_names(constants, list(declared), "input")
    dims = {name: shapes.as_integer(size, f"the dimension {name!r}") for name, size in dims.items()}

    values = initializers(graph) | dict(_parameters(graph, trainable) if trainable else ())
    values |= {name: _as_declared(_bound(declared[name], data), declared[name]) for name, data in constants.items()}
    lookups = labels.find(graph)
    values |= {name: leaves.constant(np.arange(len(texts)), dtypes.INT64) for name, texts in lookups.lists.items()}
    inputs, problems = {}, []
    for value in fed_inputs(graph):
        try:
            if value.name not in constants:
                inputs[value.name] = _placeholder(value, dims)
                values[value.name] = _as_declared(inputs[value.name], value)
        except UnsupportedError as error:
            problems.append(error)
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    stated = {value.name: declared_shape(value) for value in (*graph.input, *graph.output)}
    scope = Scope(ChainMap(values), opsets, functions, declared=stated)
    _convert_nodes(scope, needed(lookups.nodes, [value.name for value in graph.output]), problems)

    outputs = [scope.read(value.name, widened=True) for value in graph.output]
    for value, output in zip(graph.output, outputs, strict=True):
        if not isinstance(output, Node):
            raise UnsupportedError(f"the output {value.name!r} is a sequence, a map or an optional, not a tensor")
    for place, value in enumerate(graph.output):
        if (texts := lookups.outputs.get(value.name)) and outputs[place].rank == 1:
            outputs[place] = schemas.explained(outputs[place], schemas.Meaning("a classifier", "predict", texts))
    return Graph([derived(node) for node in inputs.values()], [derived(node) for node in outputs])


def _hidden_behind(
    model: onnx.ModelProto, dims: Mapping[str, int], constants: Mapping[str, Any], errors: Sequence[NotKnownError]
) -> NotKnownError | None:
    """What else would have to be bound, if what these errors ask for were."""
    declared = {value.name: value for value in model.graph.input}
    for trial in TRIALS:
        sized = {**dims, **{name: trial or 1 for error in errors for name in error.dims}}
        bound = dict(constants)
        for value in (declared[name] for error in errors for name in error.inputs):
            shape = [sized.get(size, 1) if isinstance(size, str) else size for size in declared_shape(value)]
            bound[value.name] = np.full(shape, trial, declared_dtype(value))
        try:
            _graph(model, sized, bound, False)
        except NotKnownError as further:
            return further if set(further.inputs) - set(bound) or set(further.dims) - set(sized) else None
        except BasaltError:  # the model does not make sense with this trial
            continue
        break
    return None


def convert(
    model: onnx.ModelProto, dims: Mapping[str, int], constants: Mapping[str, Any], trainable: bool | Sequence[str]
) -> Graph:
    """The graph of a loaded model; see `from_onnx`. One error lists all the sizes and inputs that must be bound."""
    try:
        return _graph(model, dims, constants, trainable)
    except NotKnownError as first:
        errors = [first]
    while further := _hidden_behind(model, dims, constants, errors):
        errors.append(further)
    lines = dict.fromkeys(line for error in errors for line in str(error).splitlines())
    inputs, names = ([name for error in errors for name in getattr(error, kind)] for kind in ("inputs", "dims"))
    raise NotKnownError("\n".join(lines), inputs, names)
