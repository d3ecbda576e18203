"""From an array for each column of a query to an array for each input of a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array

Input: TypeAlias = str | Sequence[str] | EllipsisType


def checked(inputs: Any) -> list[Input]:
    """The inputs as plain lists, whichever iterables of names they were."""
    try:
        listed: list[Input] = [each if each is ... or isinstance(each, str) else list(each) for each in inputs]
    except TypeError:
        listed = []
    if isinstance(inputs, str) or not listed or [] in listed or listed.count(...) > 1:
        raise ParameterError(
            "inputs must list a column's name, a list of names, or once ... for each array, as in [..., 'target'], "
            f"not {inputs!r:.60}"
        )
    return listed


def _side_by_side(names: Sequence[str], arrays: Sequence[Array]) -> Array:
    dtype = np.result_type(*arrays)
    for name, array in zip(names, arrays, strict=True):
        if array.ndim > 2:
            raise ShapeError(f"the column {name!r} holds arrays of {array.shape[1:]}: make it an input of its own")
        if dtypes.is_float(dtype) and array.dtype.kind in "iu":
            for value in array[(array > 2**53) | (array < -(2**53))].tolist():
                if float(value) != value:
                    raise ParameterError(
                        f"the column {name!r} has {value}, which would be rounded beside floats: make it an input of "
                        "its own, or cast it to a real type in the query"
                    )
    return np.column_stack(arrays)


def grouper(inputs: Sequence[Input], names: Sequence[str]) -> Callable[[Sequence[Array]], tuple[Array, ...]]:
    """The function that groups a batch of these columns."""

    def place(name: str) -> int:
        if names.count(name) != 1:
            raise ParameterError(f"inputs needs one column named {name!r}, but the query gives {names}")
        return names.index(name)

    groups = [[] if each is ... else [*map(place, [each] if isinstance(each, str) else each)] for each in inputs]
    others = sorted(set(range(len(names))).difference(*groups))
    if ... in inputs and not others:
        raise ParameterError(f"inputs names every column of the query, {names}, so none is left for ...")

    def grouped(each: Input, places: Sequence[int], arrays: Sequence[Array]) -> Array:
        if isinstance(each, str):
            return arrays[places[0]]
        return _side_by_side([names[place] for place in places], [arrays[place] for place in places])

    return lambda arrays: tuple(
        grouped(each, places or others, arrays) for each, places in zip(inputs, groups, strict=True)
    )
