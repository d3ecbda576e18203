"""From a caller's table, with names, text and gaps, to the numbers of an input. It imports no library of tables."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.ops import schemas
from basalt_compile.ops.schemas import Column, Schema


class NotNumericError(ParameterError, TypeError):
    """Data holds something other than numbers."""


def is_missing(value: Any) -> bool:
    """Whether a value is None, NaN, or one of pandas' NA and NaT."""
    return value is None or type(value).__name__ == "NAType" or bool(np.any(value != value))


def labels_of(table: Any) -> list[Any]:
    """The labels of a DataFrame's columns, or none for an array."""
    return list(getattr(table, "column_names" if hasattr(table, "num_rows") else "columns", ()))


def as_array(data: Any, what: str) -> Array:
    """Data as an array in which numbers beside text are still numbers."""
    if hasattr(data, "toarray"):
        raise NotNumericError(f"{what} is a sparse matrix, which is not supported: make it dense with .toarray()")
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"the rows of {what} differ in length") from error
    return np.asarray(data, object) if array.dtype.kind in "UT" else array


def as_numbers(data: Any, what: str) -> Array:
    """Data as contiguous float64, with NaN for whatever is missing."""
    array = as_array(data, what)
    if array.dtype.kind == "c":
        raise ParameterError(f"Complex data not supported: {what} must hold real numbers")
    if array.dtype.kind in "mM":
        raise NotNumericError(f"{what} holds dates or durations: convert them to numbers")
    if dtypes.is_real(array.dtype):
        result = np.asarray(array, np.float64, order="C")
    else:
        result = np.empty(array.shape)
        for place, value in np.ndenumerate(array):
            try:
                result[place] = math.nan if is_missing(value) else float(value)
            except (TypeError, ValueError) as error:
                where = f" in column {(labels_of(data) or range(array.shape[1]))[place[1]]!r}" if place[1:] else ""
                raise NotNumericError(f"{what} must hold numbers, but has {value!r}{where} ({error})") from error
    return np.where(np.ma.getmaskarray(data), np.nan, result) if isinstance(data, np.ma.MaskedArray) else result


def places_of(labels: Sequence[Any], schema: Schema) -> list[int | None]:
    """Where each of the model's columns is among a table's. One that the model does not read may be absent."""
    names, texts = schema.names, [str(label) for label in labels]
    if names is None or not (any(isinstance(label, str) for label in labels) or set(names) <= set(texts)):
        if len(labels) != len(schema.columns):  # columns that are merely numbered have no names
            raise ShapeError(f"the model takes {len(schema.columns)} columns in order, but the table has {len(labels)}")
        return list(range(len(labels)))
    known, found = set(names), dict[str, list[int]]()
    for place, text in enumerate(texts):  # LightGBM keeps a name with underscores for its spaces
        found.setdefault(text if text in known else text.replace(" ", "_"), []).append(place)
    needed = [name for name, column in zip(names, schema.columns, strict=True) if column.use != schemas.NOTHING]
    if missing := [name for name in needed if name not in found]:
        others = [texts[places[0]] for name, places in found.items() if name not in known]
        new = f", and {others[:20]} are new" if others else ""
        raise ParameterError(f"the columns are not those that the model was fitted on: {missing[:20]} are missing{new}")
    if repeated := [name for name in needed if len(found[name]) > 1]:
        raise ParameterError(f"the table has several columns named {repeated[0]!r}: keep one")
    return [found[name][0] if name in found else None for name in names]


def _codes(values: Array, column: Column, title: str) -> Array:
    """The place of each value among the categories. As in scikit-learn, None is a category, and NaN is missing."""
    listed = column.categories
    is_text = listed and not any(isinstance(category, numbers.Real) for category in listed)
    if is_text and dtypes.is_real(values.dtype) and not np.isnan(values).all():
        raise ParameterError(f"{title} holds numbers, but its categories are text, such as {listed[0]!r}: give text")
    items, known = values.tolist(), {category: float(code) for code, category in enumerate(listed)}
    try:
        others = set(items).difference(known)
    except TypeError as error:
        raise ParameterError(f"{title} holds something that cannot be a category: {error}") from error
    for value in others:
        if not is_missing(value):
            known[value] = schemas.UNKNOWN
        elif not isinstance(value, numbers.Real):
            known[value] = known.get(None, schemas.UNKNOWN)
    codes = np.array([known.get(value, math.nan) for value in items])
    if column.closed and len(rows := np.flatnonzero(codes == schemas.UNKNOWN)):
        raise ParameterError(f"{title} has the unknown category {items[rows[0]]!r} in row {rows[0]}")
    return codes


def _numbers(values: Array, column: Column, title: str, dtype: DType) -> Array:
    if column.use == schemas.CODE:
        return _codes(values, column, title)
    if dtypes.is_real(values.dtype):
        return values
    if column.use == schemas.PRESENCE:
        return _codes(values, column, title)
    if dtype.kind in "iu" and values.dtype == object and all(isinstance(value, numbers.Integral) for value in values):
        return np.array(values.tolist())  # which float64 may not hold
    return as_numbers(values, title)


def check_integers(values: Array, what: str) -> None:
    """Refuse floats for an input of integers, where they may have been rounded."""
    if dtypes.is_float(values.dtype) and (np.abs(values) >= 2.0**53).any():
        raise ParameterError(f"{what} takes integers, but some columns are floats: convert them")


def encode(table: Any, schema: Schema, dtype: DType, what: str) -> Any:
    """A table as the numbers of an input. An array of numbers is that already, with codes for categories."""
    if labels := labels_of(table):
        places = places_of(labels, schema)
        if places == list(range(len(labels))) and _is_plain(table, schema, dtype):
            return table.to_numpy(dtype)
        read = table.iloc.__getitem__ if hasattr(table, "iloc") else lambda key: table[labels[key[1]]]
    else:
        array = as_array(table, what)
        if array.dtype != object or array.shape[1:] != (len(schema.columns),) or np.ma.is_masked(table):
            return as_numbers(table, what) if array.dtype == object else table
        places, read = list(range(array.shape[1])), array.__getitem__
    result = np.zeros((len(table), len(places)), dtype)
    for index, (place, column) in enumerate(zip(places, schema.columns, strict=True)):
        if column.use != schemas.NOTHING:
            title = schema.title(index)
            values = _numbers(np.asarray(read((slice(None), place))), column, title, dtype)
            if not dtypes.is_float(dtype):
                check_integers(values, what)
            result[:, index] = dtypes.to_array(values, dtype, what=title)
    return result


def _is_plain(table: Any, schema: Schema, dtype: DType) -> bool:
    """Whether pandas can convert a table as a whole, which is much faster than taking each of many columns."""
    if not hasattr(table, "iloc") or not dtypes.is_float(dtype) or any(c.use == schemas.CODE for c in schema.columns):
        return False
    return all(isinstance(each, np.dtype) and each.kind in "biuf" for each in table.dtypes)
