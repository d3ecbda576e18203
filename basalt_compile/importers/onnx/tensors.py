"""ONNX's element types, tensors and attributes, as NumPy's and Python's."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.importers.onnx import loading, small
from basalt_compile.ops import arithmetic, leaves
from basalt_compile.ops.elementwise import CAST, cast
from basalt_compile.ops.quantization import NIBBLES

NIBBLE_OFFSET = 8  # what makes a signed number of 4 bits unsigned

_DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in dtypes.SUPPORTED.values()}


def dtype_of(code: int) -> DType:
    """The dtype for one of ONNX's element types."""
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise UnsupportedError(f"the element type {name} is not supported")
    return _DTYPES[code]


def holder_of(code: int) -> DType:
    """The same, or for one of the small types the dtype that holds its values."""
    return small.holder(code) if code in small.TYPES else dtype_of(code)


def _dense(tensor: onnx.SparseTensorProto) -> Array:
    """Its indices are either flat, or a row of coordinates for each value."""
    values, indices = to_array(tensor.values), to_array(tensor.indices)
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        flat = indices.ndim == 1
        places = np.ravel_multi_index((indices,) if flat else tuple(indices.T), (dense.size,) if flat else dense.shape)
        dense.flat[places] = values.reshape(places.shape)
    except (ValueError, TypeError) as error:
        raise ParameterError(f"the sparse tensor {tensor.values.name!r} is damaged: {error}") from error
    return dense


def _read(tensor: onnx.TensorProto) -> Array:
    """A tensor that is still in its file. Elements of whole bytes go straight into their array."""
    if tensor.data_type not in _DTYPES:
        loading.take_in(whole := copy.copy(tensor))
        return numpy_helper.to_array(whole)
    elements = loading.external_bytes(tensor).view(_DTYPES[tensor.data_type])
    if elements.size != math.prod(tensor.dims):
        raise ValueError(f"its shape is {tuple(tensor.dims)}, but it has {elements.size} elements")
    return elements.reshape(tensor.dims)


def to_array(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    """A tensor's values, dense."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor)
    try:
        return _read(tensor) if external_data_helper.uses_external_data(tensor) else numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ParameterError(f"the tensor {tensor.name!r} is truncated or damaged: {error}") from error


def constant(array: Array, name: str | None = None) -> Node:
    """An array that came from a model, as a constant of its own dtype. It is not copied."""
    if array.dtype.name not in dtypes.SUPPORTED:
        raise UnsupportedError(
            f"the element type {'string' if array.dtype.kind in 'OUS' else array.dtype} is not supported"
        )
    return leaves.constant(array, array.dtype, name=name, copy=False)


def codes(array: Array, name: str) -> Node:
    """Elements of 2 or 4 bits, or small floats, in a dtype that holds their values. Integers stay two to a byte."""
    if "int" not in array.dtype.name:
        return constant(array.astype(np.float32), name)
    signed = not array.dtype.name.startswith("u")
    numbers = array.astype(np.int8 if signed else np.uint8)
    if not array.ndim or array.shape[-1] % 2:
        return constant(numbers, name)
    halves = (numbers + NIBBLE_OFFSET * signed).astype(np.uint8)
    nibbles = NIBBLES.make(constant(halves[..., ::2] | halves[..., 1::2] << 4, name))
    return cast(nibbles, numbers.dtype) - NIBBLE_OFFSET if signed else nibbles


def offset_nibbles(x: Node) -> Node | None:
    """The unsigned nibbles behind signed `codes`, each greater by `NIBBLE_OFFSET`."""
    if x.op is not arithmetic.subtract or x.inputs[0].op is not CAST:
        return None
    (nibbles,) = x.inputs[0].inputs
    return nibbles if nibbles.op is NIBBLES and x.inputs[1] is leaves.scalar(NIBBLE_OFFSET, x.dtype) else None


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    """An attribute as a number, a string, an array, a graph, or a list of those."""

    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    value = helper.get_attribute_value(attribute)
    return [plain(item) for item in value] if isinstance(value, list) else plain(value)
