"""A .tflite file as plain records. The flatbuffer is read only here, so every offset and index is checked once."""

from __future__ import annotations

import functools
import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import MAX_TENSOR_BYTES

SCHEMA_VERSION = 3
ABSENT = -1  # in place of an optional input's index
_HELD_AS = {"int4": "int8", "resource": "int32"}


def names_of(enumeration: type) -> dict[int, str]:
    """The members of one of the schema's enumerations, by number."""
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS, _TYPES, _OPTIONS = map(names_of, (tflite.BuiltinOperator, tflite.TensorType, tflite.BuiltinOptions))


@dataclass(frozen=True, eq=False)
class Tensor:
    """An integer tensor with scales stands for `(code - zero) * scale`. Several scales lie along `axis`."""

    name: str
    kind: str  # the schema's name for its type, in lower case
    shape: tuple[int, ...]
    free_axes: tuple[int, ...]
    data: memoryview
    scales: Array
    zeros: Array
    axis: int
    is_variable: bool
    obstacle: str | None  # a way of storing it that is not supported

    @property
    def dtype(self) -> DType:
        """The dtype of its elements. Codes of 4 bits are widened, and a variable's handle is a number."""
        if self.obstacle or (name := _HELD_AS.get(self.kind, self.kind)) not in dtypes.SUPPORTED:
            raise UnsupportedError(f"the tensor {self.name!r} is {self.obstacle or f'of type {self.kind}'}")
        return dtypes.SUPPORTED[name]

    @property
    def is_quantized(self) -> bool:
        """Whether its elements are codes."""
        return "int" in self.kind and bool(
            np.count_nonzero(self.scales.view(np.uint8))
        )  # a NaN may be a signalling one

    @property
    def is_stored(self) -> bool:
        """Whether the file has its value."""
        return bool(self.data) or 0 in self.shape

    def array(self) -> Array:
        """The value that the file has for it."""
        dtype, count = self.dtype, math.prod(self.shape)
        if math.prod(max(side, 1) for side in self.shape) > MAX_TENSOR_BYTES:
            raise damaged(f"the tensor {self.name!r} of {self.shape} is too large")
        if len(self.data) < (needed := (count + 1) // 2 if self.kind == "int4" else count * dtype.itemsize):
            raise damaged(f"the tensor {self.name!r} of {self.shape} needs {needed} bytes, but has {len(self.data)}")
        if self.kind == "int4":
            pairs = np.frombuffer(self.data, np.int8, needed)
            return (np.stack([pairs << 4, pairs], -1) >> 4).reshape(-1)[:count].reshape(self.shape)
        stored = np.uint8 if dtype == dtypes.BOOL else dtype.newbyteorder("<")
        return np.frombuffer(self.data, stored, count).astype(dtype).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Operator:
    """One step of a subgraph. Its options have the schema's names, as in `StrideW`."""

    name: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    intermediates: Sequence[Tensor]
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Operators in the order in which they run. A model's first subgraph is its main one."""

    tensors: Sequence[Tensor]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]


def damaged(cause: str) -> ParameterError:
    """The error for a file that breaks the format's rules."""
    return ParameterError(f"the TensorFlow Lite model is damaged: {cause}")


def pick(items: Sequence[Any], index: int, what: str) -> Any:
    """The item that the file refers to."""
    if not 0 <= index < len(items):
        raise damaged(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


@functools.cache
def _fields(options: type) -> list[str]:
    names = [
        name for name in vars(options) if name[0].isupper() and name != "Init" and not name.startswith("GetRootAs")
    ]
    return [name for name in names if not name.endswith(("AsNumpy", "Length", "IsNone", "BufferHasIdentifier"))]


class _Reader:
    def __init__(self, content: bytes) -> None:
        # Tables may share their vectors, so a small file could ask for any amount of work. No honest one has more
        # elements, weights apart, than bytes.
        self.content, self.allowance = content, 2 * len(content)
        self.model = tflite.Model.GetRootAs(content)

    def spend(self, count: int) -> int:
        self.allowance -= count
        if self.allowance < 0:
            raise damaged("its lists are longer than the file")
        return count

    def text(self, encoded: bytes | None) -> str:
        self.spend(len(encoded or b""))
        return (encoded or b"").decode(errors="replace")

    def vector(self, table: Any, field: str) -> Array:
        length = 0 if table is None else self.spend(getattr(table, f"{field}Length")())
        return getattr(table, f"{field}AsNumpy")() if length else np.zeros(0, int)

    def tables(self, table: Any, field: str, read: Callable[[Any], Any]) -> list[Any]:
        return [read(getattr(table, field)(index)) for index in range(self.spend(getattr(table, f"{field}Length")()))]

    def buffer(self, buffer: Any) -> memoryview:
        if buffer.Offset() > 1:  # a large model's weights follow the flatbuffer
            return memoryview(self.content)[buffer.Offset() : buffer.Offset() + buffer.Size()]
        return memoryview(buffer.DataAsNumpy() if buffer.DataLength() else b"")

    def operator_name(self, code: Any) -> str:
        number = code.BuiltinCode()
        if number == tflite.BuiltinOperator.CUSTOM:
            return f"the custom operator {self.text(code.CustomCode())!r}"
        return _OPERATORS.get(number, f"the operator with code {number}")

    def tensor(self, tensor: Any, buffers: Sequence[memoryview]) -> Tensor:
        name, shape, coding = self.text(tensor.Name()), self.vector(tensor, "Shape"), tensor.Quantization()
        signature = self.vector(tensor, "ShapeSignature")
        if (shape < 0).any() or len(signature) not in (0, len(shape)):
            raise damaged(f"the tensor {name!r} has the shape {shape.tolist()}, with signature {signature.tolist()}")
        custom = coding is not None and coding.DetailsType()
        return Tensor(
            name,
            _TYPES.get(tensor.Type(), str(tensor.Type())).lower(),
            tuple(shape.tolist()),
            tuple(np.flatnonzero(signature < 0).tolist()),
            pick(buffers, tensor.Buffer(), "buffer") if tensor.Buffer() else memoryview(b""),
            self.vector(coding, "Scale"),
            self.vector(coding, "ZeroPoint"),
            coding.QuantizedDimension() if coding else 0,
            tensor.IsVariable(),
            "sparse" if tensor.Sparsity() else "quantised in blocks, or by a custom scheme" if custom else None,
        )

    def options(self, operator: Any) -> dict[str, Any]:
        kind, table = getattr(tflite, _OPTIONS.get(operator.BuiltinOptionsType(), ""), None), operator.BuiltinOptions()
        if kind is None or table is None:
            return {}
        (options := kind()).Init(table.Bytes, table.Pos)
        return {
            field: self.vector(options, field).tolist()
            if hasattr(kind, f"{field}Length")
            else getattr(options, field)()
            for field in _fields(kind)
        }

    def subgraph(self, subgraph: Any, buffers: Sequence[memoryview], names: Sequence[str]) -> Subgraph:
        tensors = self.tables(subgraph, "Tensors", lambda tensor: self.tensor(tensor, buffers))

        def listed(table: Any, field: str) -> list[Tensor]:
            return [pick(tensors, index, "tensor") for index in self.vector(table, field).tolist()]

        def operator(table: Any) -> Operator:
            indices = self.vector(table, "Inputs").tolist()
            inputs = [None if index == ABSENT else pick(tensors, index, "tensor") for index in indices]
            name = pick(names, table.OpcodeIndex(), "operator code")
            return Operator(name, inputs, listed(table, "Outputs"), listed(table, "Intermediates"), self.options(table))

        operators = self.tables(subgraph, "Operators", operator)
        return Subgraph(tensors, listed(subgraph, "Inputs"), listed(subgraph, "Outputs"), operators)

    def subgraphs(self) -> list[Subgraph]:
        if (version := self.model.Version()) != SCHEMA_VERSION:
            raise damaged(f"its schema's version is {version}, and not {SCHEMA_VERSION}")
        buffers = self.tables(self.model, "Buffers", self.buffer)
        names = self.tables(self.model, "OperatorCodes", self.operator_name)
        return self.tables(self.model, "Subgraphs", lambda subgraph: self.subgraph(subgraph, buffers, names))


def read(source: Any) -> list[Subgraph]:
    """The subgraphs of a model, given as a path or as the file's bytes."""
    if isinstance(source, bytes | bytearray | memoryview):
        content, what = bytes(source), "the bytes are"
    elif isinstance(source, str | os.PathLike):
        content, what = Path(source).read_bytes(), f"{source} is"
    else:
        raise ParameterError(f"a TensorFlow Lite model is a path or bytes, not a {type(source).__name__}")
    if content[4:8] != b"TFL3":
        raise ParameterError(f"{what} not a TensorFlow Lite model, which has 'TFL3' after its first four bytes")
    try:
        return _Reader(content).subgraphs()
    except ParameterError:
        raise
    except (struct.error, TypeError, ValueError) as error:  # what flatbuffers and NumPy raise for a bad offset
        raise damaged(f"it points outside its {len(content)} bytes, so it may have been cut short") from error
