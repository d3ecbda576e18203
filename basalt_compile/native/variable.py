"""Arrays in a context's memory: the values of parameters and states."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.native.context import Context, common_context
from basalt_compile.native.library import ffi, runtime


class Variable:
    """A buffer with a shape. Its memory is freed when it is dropped, or when its context closes."""

    def __init__(self, context: Context, shape: tuple[int, ...], dtype: DType, name: str | None = None) -> None:
        self.context, self.shape, self.dtype, self.name = context, shape, dtype, name
        self.frozen = False  # optimizers leave it alone
        self.role: str | None = None  # "dense" for a weight of [in, out], which PyTorch transposes; "table" for rows
        result = ffi.new("struct buffer **")
        if status := runtime().basalt_buffer_new(context.handle, self.bytes, result):
            raise context.error(status, f"{name or 'a tensor'} of shape {shape} ({self.bytes} bytes)")
        self.handle = ffi.gc(result[0], runtime().basalt_buffer_release)

    @staticmethod
    def holding(context: Context, array: Array, name: str | None = None) -> Variable:
        """A new variable with a copy of an array."""
        variable = Variable(context, array.shape, array.dtype, name)
        variable.write(array)
        return variable

    @property
    def bytes(self) -> int:
        """Its size."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def version(self) -> int:
        """How many times it has been written."""
        return int(runtime().basalt_buffer_version(self.handle))

    def read(self) -> Array:
        """A copy of the value."""
        return read_all([self])[0]

    def write(self, data: Any) -> None:
        """Replace the value."""
        write_all({self: data})


def _copy(variables: Sequence[Variable], arrays: Sequence[Array], into_variables: bool) -> None:
    if context := common_context(variable.context for variable in variables):
        handles, memory = [variable.handle for variable in variables], [ffi.from_buffer(array) for array in arrays]
        if status := runtime().basalt_buffers_copy(context.handle, handles, memory, len(handles), into_variables):
            raise context.error(status, "a copy")


def read_all(variables: Sequence[Variable]) -> list[Array]:
    """Copies of several values, as they were at one moment."""
    arrays = [np.empty(variable.shape, variable.dtype) for variable in variables]
    _copy(variables, arrays, False)
    return arrays


def write_all(values: Mapping[Variable, Any]) -> None:
    """Replace several values at one moment, or none of them if any does not fit."""
    arrays = []
    for variable, data in values.items():
        name = variable.name or "the tensor"
        arrays.append(dtypes.to_array(data, variable.dtype, what=f"the new value of {name}"))
        if arrays[-1].shape != variable.shape:
            raise ShapeError(f"{name} is {variable.shape}, but its new value is {arrays[-1].shape}")
    _copy(list(values), arrays, True)
