"""Reading an ONNX model and its external data, with a plain message for each way in which a download goes wrong."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import external_data_helper

from basalt_compile.errors import ParameterError

LFS_POINTER = b"version https://git-lfs"
IR_VERSION_TAG = b"\x08"  # field 1, with which every writer starts a model


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs among a node's attributes."""
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that a model stores, wherever it is. A sparse one is two."""
    nodes = list(all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]))
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    sparse: list[onnx.SparseTensorProto] = []
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _refuse_pointer(start: bytes, what: str) -> None:
    if start.startswith(LFS_POINTER):
        raise ParameterError(f"{what} is a Git LFS pointer, not the file itself: fetch it with `git lfs pull`")


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    _refuse_pointer(data, what)
    if not data.startswith(IR_VERSION_TAG):
        raise ParameterError(f"{what} is not an ONNX model: it {f'starts with {data[:16]!r}' if data else 'is empty'}")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ParameterError(
            f"{what} is truncated or damaged: its {len(data)} bytes are not a whole ONNX model"
        ) from error


def _external_file(location: str, model_path: Path) -> Path:
    """Where a tensor's data is. It must be in the model's folder, or a model could copy any file into its weights."""
    path = model_path.parent / location
    # A download cache links the model and its data into one store, so the folder of the model's target counts too.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if Path(location).is_absolute() or not any(path.resolve().is_relative_to(folder) for folder in folders):
        raise ParameterError(f"the external data {location!r} is outside the model's folder, so it is refused")
    if not path.is_file():
        raise ParameterError(f"the external data {location!r} is missing: put it beside the model, at {path}")
    return path


def _read_external(tensor: onnx.TensorProto, model_path: Path | None) -> None:
    try:
        info = external_data_helper.ExternalDataInfo(tensor)
    except ValueError as error:
        raise ParameterError(f"the place of the external data of {tensor.name!r} is damaged: {error}") from error
    if model_path is None:
        raise ParameterError(f"the external data {info.location!r} is missing from the model: give the model's path")
    with _external_file(info.location, model_path).open("rb") as file:
        _refuse_pointer(file.read(len(LFS_POINTER)), f"the external data {info.location!r}")
        if (info.offset or 0) + (info.length or 0) > os.fstat(file.fileno()).st_size:
            raise ParameterError(f"the external data {info.location!r} is truncated: it ends within {tensor.name!r}")
        file.seek(info.offset or 0)
        tensor.raw_data = file.read(info.length)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def load(source: Any) -> onnx.ModelProto:
    """A model with all of its data, from a path, a `ModelProto` or its bytes."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    what = str(path or "the model")
    if path is not None:
        try:
            model = _parse(path.read_bytes(), what)
        except OSError as error:
            raise ParameterError(f"cannot read {path}: {error.strerror}") from error
    elif isinstance(source, bytes):
        model = _parse(source, what)
    elif isinstance(source, onnx.ModelProto):
        model = source
    else:
        raise ParameterError(f"an ONNX model is a path, a ModelProto or its bytes, not {type(source).__name__}")
    if not model.HasField("graph") or not model.opset_import:
        raise ParameterError(f"{what} is truncated, or is not an ONNX model: it lacks a graph or an opset")
    for tensor in filter(external_data_helper.uses_external_data, _tensors(model)):
        _read_external(tensor, path)
    return model
