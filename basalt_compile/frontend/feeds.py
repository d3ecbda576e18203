"""Checking the arrays of a call against the inputs and outputs that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Symbolic


def as_arrays(inputs: Sequence[Node], values: Sequence[Any]) -> list[Array]:
    """Each value as a contiguous array of its input's dtype."""
    for node, value in zip(inputs, values, strict=True):
        if isinstance(value, Tensor):
            raise ParameterError(
                f"the input {node.name!r} needs an array, but was given a tensor: read it with .numpy()"
            )
    return [
        dtypes.to_array(value, node.dtype, what=f"the input {node.name!r}")
        for node, value in zip(inputs, values, strict=True)
    ]


def read_dimensions(inputs: Sequence[Node], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The named dimensions that these shapes give the inputs."""
    dims: dict[str, int] = {}
    given_by: dict[str, str | None] = {}
    for node, shape in zip(inputs, shapes, strict=True):
        if len(shape) != node.rank:
            raise ShapeError(f"the input {node.name!r} is {node.shape}, but was given {shape}")
        for size, length in zip(node.shape, shape, strict=True):
            if isinstance(size, Symbolic) and size.name:
                first = given_by.setdefault(size.name, node.name)
                if dims.setdefault(size.name, length) != length:
                    raise ShapeError(
                        f"the dimension {size.name!r} is {dims[size.name]} in the input {first!r} but {length} in the "
                        f"input {node.name!r}: they must be equal"
                    )
    for node, shape in zip(inputs, shapes, strict=True):
        if walk.resized(node.shape, dims) != shape:
            raise ShapeError(f"the input {node.name!r} is {node.shape}, but was given {shape}")
    return dims


def position_of_rows(inputs: Sequence[Node]) -> int | None:
    """The input whose first axis counts a batch's rows: the first where that has a name, or else that has an axis."""
    with_axes = [position for position, node in enumerate(inputs) if node.rank]
    named = [position for position in with_axes if not isinstance(inputs[position].shape[0], int)]
    return next(iter(named or with_axes), None)


def check_outputs(arrays: Sequence[Any], wanted: Sequence[tuple[tuple[int, ...], DType]]) -> None:
    """Refuse arrays that cannot take a call's results."""
    if len(arrays) != len(wanted):
        raise ParameterError(f"out has {len(arrays)} arrays, but the function has {len(wanted)} outputs")
    for index, (array, (shape, dtype)) in enumerate(zip(arrays, wanted, strict=True)):
        if not isinstance(array, np.ndarray) or array.dtype != dtype or not array.flags.writeable:
            raise ParameterError(f"out: output {index} needs a writable NumPy array of {dtype}")
        if array.shape != shape:
            raise ShapeError(f"out: output {index} is {shape}, but its array is {array.shape}")
        if any(np.shares_memory(array, other) for other in arrays[:index]):
            raise ParameterError(f"out: the array for output {index} overlaps another output's")


def takes_result_directly(array: Array, inputs: Sequence[Array]) -> bool:
    """Whether C may write into the caller's array while it reads the inputs."""
    return array.flags.carray and not any(np.may_share_memory(array, other) for other in inputs)
