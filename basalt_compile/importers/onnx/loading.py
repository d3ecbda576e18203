"""Reading an ONNX model and its external data, with a plain message for each way in which a download goes wrong."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote_to_bytes

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import external_data_helper

from basalt_compile.errors import ParameterError
from basalt_compile.graph.dtypes import Array
from basalt_compile.importers.onnx import skimming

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


def _parse(file: BinaryIO, what: str, location: str | None = None) -> onnx.ModelProto:
    """Given the file's location, it leaves large tensors there."""
    _refuse_pointer(start := file.read(len(LFS_POINTER)), what)
    if not start.startswith(IR_VERSION_TAG):
        found = f"starts with {start[:16]!r}" if start else "is empty"
        raise ParameterError(f"{what} is not an ONNX model: it {found}")
    model, size = onnx.ModelProto(), file.seek(0, os.SEEK_END)
    try:
        if location:
            skimming.merge(model, file, 0, size, location)
        else:
            file.seek(0)
            model.ParseFromString(file.read())
    except DecodeError as error:
        raise ParameterError(f"{what} is truncated or damaged: its {size} bytes are not a whole ONNX model") from error
    return model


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


def _location(path: Path) -> str:
    """A checked file, as the tensors of a loaded model name it. Protobuf's strings cannot hold every path."""
    return quote(os.fsencode(path.absolute()))


def _locate_external(model: onnx.ModelProto, model_path: Path | None) -> Iterator[onnx.TensorProto]:
    """Check where each external tensor is, and give it that file's `_location`."""
    files = {_location(model_path): model_path} if model_path else {}
    for tensor in filter(external_data_helper.uses_external_data, _tensors(model)):
        try:
            info = external_data_helper.ExternalDataInfo(tensor)
        except ValueError as error:
            raise ParameterError(f"the place of the external data of {tensor.name!r} is damaged: {error}") from error
        what = f"the external data {info.location!r}"
        if model_path is None:
            raise ParameterError(f"{what} is missing from the model: give the model's path")
        if info.location not in files:
            files[info.location] = _external_file(info.location, model_path)
            with files[info.location].open("rb") as file:
                _refuse_pointer(file.read(len(LFS_POINTER)), what)
        if (info.offset or 0) + (info.length or 0) > files[info.location].stat().st_size:
            raise ParameterError(f"{what} is truncated: it ends within {tensor.name!r}")
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = _location(files[info.location])
        yield tensor


def external_bytes(tensor: onnx.TensorProto) -> Array:
    """The data of a loaded model's tensor that is still in its file."""
    info = external_data_helper.ExternalDataInfo(tensor)
    path = os.fsdecode(unquote_to_bytes(info.location))
    try:
        return np.fromfile(path, np.uint8, -1 if info.length is None else info.length, offset=info.offset or 0)
    except OSError as error:
        raise ParameterError(f"cannot read {path}: {error.strerror}") from error


def take_in(tensor: onnx.TensorProto) -> None:
    """Read such a tensor's data into it."""
    tensor.raw_data = external_bytes(tensor).tobytes()
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def load(source: Any, *, whole: bool = False) -> onnx.ModelProto:
    """A model from a path, a `ModelProto` or its bytes. Unless `whole`, large tensors stay in their files for now."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    what = str(path or "the model")
    if path is not None:
        try:
            with path.open("rb") as file:
                if file.seekable():
                    model = _parse(file, what, _location(path))
                else:  # a pipe
                    model = _parse(io.BytesIO(file.read()), what)
        except OSError as error:
            raise ParameterError(f"cannot read {path}: {error.strerror}") from error
    elif isinstance(source, bytes):
        model = _parse(io.BytesIO(source), what)
    elif isinstance(source, onnx.ModelProto):
        model = source
    else:
        raise ParameterError(f"an ONNX model is a path, a ModelProto or its bytes, not {type(source).__name__}")
    if not model.HasField("graph") or not model.opset_import:
        raise ParameterError(f"{what} is truncated, or is not an ONNX model: it lacks a graph or an opset")
    for tensor in _locate_external(model, path):
        if whole:
            take_in(tensor)
    return model
