"""Primitives with no operands."""

from __future__ import annotations

import hashlib
import numbers
from typing import Any, Protocol, runtime_checkable

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes, rules, shapes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size, Symbolic


class Data:
    """A constant's read-only array, compared by dtype, shape and bits. The array may be replaced by an equal one."""

    __slots__ = ("_digest", "_hash", "array")

    def __init__(self, array: Array) -> None:
        array.flags.writeable = False
        self.array = array
        flat = array.reshape(-1)
        self._hash = hash((array.dtype, array.shape, flat[:: flat.size // 256 + 1].tobytes()))
        self._digest: bytes | None = None

    @property
    def memory(self) -> memoryview:
        """The array's bytes, not copied."""
        return self.array.reshape(-1).view(np.uint8).data

    def digest(self) -> bytes:
        """What tells it from every other, in any process."""
        if self._digest is None:
            self._digest = f"{self.array.dtype}{self.array.shape}".encode() + hashlib.sha256(self.memory).digest()
        return self._digest

    def __reduce__(self) -> tuple[Any, ...]:
        return Data, (self.array,)  # the hash of bytes differs between processes

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Data) or self._hash != other._hash or self.array.dtype != other.array.dtype:
            return False
        bits = f"u{self.array.itemsize}"
        return self.array is other.array or np.array_equal(self.array.view(bits), other.array.view(bits))


@runtime_checkable
class Stored(Protocol):
    """What a graph knows of the memory behind a parameter or a state."""

    shape: tuple[int, ...]
    dtype: DType
    frozen: bool


def _valid_variable(*, variable: Stored) -> None:
    """Its types are all that there is to check."""


def _variable(name: str) -> Op:
    return Op(
        name,
        Family.LEAF,
        infer=lambda variable: (variable.shape, variable.dtype),
        reference=lambda variable: variable.read(),
        valid=_valid_variable,
    )


def _valid_input(*, name: str, shape: Shape, dtype: DType) -> None:
    rules.expect(name, "the name is empty")


def _valid_constant(*, data: Data, name: str | None) -> None:
    """Its types are all that there is to check."""


def _valid_iota(*, length: Size, dtype: DType) -> None:
    """Its types are all that there is to check."""


def _valid_size(*, size: Size, dtype: DType) -> None:
    """Its types are all that there is to check."""


INPUT = Op("input", Family.LEAF, infer=lambda name, shape, dtype: (shape, dtype), unique=True, valid=_valid_input)
PARAMETER = _variable("parameter")
STATE = _variable("state")
CONSTANT = Op(
    "constant",
    Family.LEAF,
    infer=lambda data, name: (data.array.shape, data.array.dtype),
    reference=lambda data, name: data.array,
    valid=_valid_constant,
)
IOTA = Op(
    "iota",
    Family.VIRTUAL,
    infer=lambda length, dtype: ((length,), dtype),
    reference=lambda length, dtype: np.arange(length).astype(dtype),
    valid=_valid_iota,
)
SIZE = Op(
    "size",
    Family.VIRTUAL,
    infer=lambda size, dtype: ((), dtype),
    reference=lambda size, dtype: np.array(size).astype(dtype),
    valid=_valid_size,
)


def placeholder(name: str, shape: Any, dtype: Any = "float32") -> Node:
    """An input: a value that each call supplies."""
    if not isinstance(name, str) or not name:
        raise ParameterError(f"an input's name must be a string that is not empty, not {name!r}")
    return INPUT.make(name=name, shape=shapes.as_shape(shape), dtype=dtypes.as_dtype(dtype))


def constant(data: Any, dtype: Any = None, *, name: str | None = None, copy: bool = True) -> Node:
    """A fixed value. With `copy=False` the caller gives the array up, and must never change it."""
    array = dtypes.to_array(data, dtype, what="a constant")
    return CONSTANT.make(data=Data(array.copy() if copy else array), name=name)


def scalar(value: Any, dtype: DType) -> Node:
    """A Python number or a size as a rank-0 node of the given dtype."""
    if isinstance(value, Symbolic):
        return SIZE.make(size=value, dtype=dtype)
    if not dtypes.is_real(np.asarray(value).dtype) and not isinstance(value, numbers.Real):
        raise ParameterError(f"a value of {dtype} must be a real number, not {value!r}")
    if dtypes.is_float(dtype):
        return constant(float(value), dtype)
    lowest, highest = dtypes.extremes(dtype)
    if not lowest <= value <= highest or value != int(value):
        raise ParameterError(f"{dtype} cannot hold {value}: convert the tensor with astype first")
    return constant(np.array(value, dtype))


def iota(length: Size, dtype: DType = dtypes.INT64) -> Node:
    """0, 1, ..., length - 1."""
    return IOTA.make(length=length, dtype=dtype)


def constant_value(node: Node) -> Array | None:
    """The array of a constant, or None for any other node."""
    return node.attrs["data"].array if node.op is CONSTANT else None


def is_variable(node: Node) -> bool:
    """Whether the node is a parameter or a state."""
    return node.op is PARAMETER or node.op is STATE
