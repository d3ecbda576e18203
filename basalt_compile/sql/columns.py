"""From a column's values to one array. NULL and ragged rows are dealt with here, for every database."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType


@dataclass(frozen=True)
class Column:
    """A column of a result, and how to read what the driver gives for it."""

    name: str
    dtype: DType | None = None  # None where the database has no fixed types, and the values decide
    has_arrays: bool = False  # known to hold arrays, even if every value is NULL
    decode: Callable[[Any], Any] = lambda value: value  # into a number, nested lists or an array; or ValueError
    decode_all: Callable[[Sequence[Any]], Array | None] = lambda values: None  # None unless they are whole and alike


def _is_rounded(item: Any) -> bool:
    """Whether this is an integer of up to 64 bits that no float64 equals."""
    is_exact_type = isinstance(item, int) or (isinstance(item, Decimal) and item.is_finite())
    return is_exact_type and abs(item) < 2**64 and item == int(item) != float(item)


class Stacker:
    """Stacks a column's values batch by batch, and holds all rows to one shape."""

    def __init__(self, column: Column, fill: Any, find_value: Callable[[], Any]) -> None:
        self._column, self._fill, self._find_value = column, fill, find_value
        self._shape: tuple[int, ...] | None = None
        self._done = 0

    def _place(self, index: int) -> str:
        return f"row {self._done + index + 1} of the column {self._column.name!r}"

    def _filler(self, index: int, problem: str) -> Any:
        if self._fill is None:
            raise ParameterError(f"{self._place(index)} {problem}: pass fill=, or leave such rows out in the query")
        if self._column.dtype is None:
            return self._fill
        return dtypes.to_array(self._fill, self._column.dtype, what=f"the fill for {self._place(index)}").item()

    def _check_exact(self, values: Sequence[Any], batch: Array) -> None:
        """Refuse an integer that became a float and changed, as a large id does beside a fraction or a fill."""
        if batch.dtype != dtypes.FLOAT64:
            return
        for index in np.flatnonzero((np.abs(batch) >= 2**53).any(tuple(range(1, batch.ndim)))).tolist():
            items = () if values[index] is None else np.array(self._column.decode(values[index]), object).flat
            if rounded := next(filter(_is_rounded, items), None):
                raise ParameterError(
                    f"{self._place(index)} has {rounded}, which float64 would round: cast the column to an integer or "
                    "to a real type in the query, and give an integer column an integer as its fill"
                )

    def _cell(self, value: Any, index: int) -> Array:
        try:
            cell = np.asarray(self._column.decode(value))
        except (ValueError, EOFError) as error:
            raise ParameterError(f"{self._place(index)} is not a number or a rectangular array: {error}") from error
        if cell.dtype == object:
            items = [self._filler(index, "has NULL inside its array") if x is None else x for x in cell.flat]
            cell = np.array(items, self._column.dtype).reshape(cell.shape)
        if cell.dtype.kind not in "biuf":
            raise ParameterError(
                f"{self._place(index)} is {value!r:.60}, but only numbers and their arrays can be read"
            )
        return cell

    def _shape_of_null(self) -> tuple[int, ...]:
        if self._shape is None:  # the first batch has only NULL here, so a later row must tell
            value = self._find_value()
            if value is None and self._column.has_arrays:
                raise ShapeError(f"the column {self._column.name!r} is NULL in every row, so its width is unknown")
            self._shape = () if value is None else np.shape(self._column.decode(value))
        return self._shape

    def _check_shape(self, shape: tuple[int, ...], index: int) -> None:
        if self._shape is None:
            self._shape = shape
        if shape != self._shape:
            raise ShapeError(
                f"{self._place(index)} has the shape {shape}, but earlier rows have {self._shape}: "
                "a column's arrays cannot be ragged"
            )

    def _one_by_one(self, values: Sequence[Any]) -> Array:
        cells = []
        for index, value in enumerate(values):
            if value is None:
                cells.append(self._filler(index, "is NULL"))
            else:
                cells.append(self._cell(value, index))
                self._check_shape(cells[-1].shape, index)
        shape = self._shape_of_null()
        batch = np.empty((len(cells), *shape), self._column.dtype or np.result_type(*cells))
        for index, cell in enumerate(cells):
            batch[index] = cell
        return batch

    def stack(self, values: Sequence[Any]) -> Array:
        """The next batch."""
        batch: Array | None
        if set(map(type, values)) <= {bool, int, float}:
            batch = np.array(values, self._column.dtype)
        elif (batch := self._column.decode_all(values)) is None:
            batch = self._one_by_one(values)
        self._check_shape(batch.shape[1:], 0)
        self._check_exact(values, batch)
        self._done += len(values)
        return batch
