"""Looking for a column's values among the categories that a step knows."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.columns import is_missing
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml.importing.source import Usage
from basalt_compile.ml.importing.table import Table
from basalt_compile.ml.predictions import fitted
from basalt_compile.ops.schemas import Category


def plain(value: Any) -> Category:
    """A category as one of Python's own values. pandas' NA is None."""
    if isinstance(value, str):
        return "".join(value)  # whatever subclass it is of
    if isinstance(value, numbers.Real | np.bool_):
        return value.item() if isinstance(value, np.generic) else value if isinstance(value, int) else float(value)
    if is_missing(value):
        return None
    raise UnsupportedError(
        f"the category {value!r} is a {type(value).__name__}, but only text and numbers can be imported: "
        "convert its column with .astype(str) before the fit"
    )


def is_nan(category: Category) -> bool:
    """Whether a category is the one for missing values."""
    return category != category


def coding(table: Table, column: int) -> Usage:
    """The column of the input whose codes a column of the table is to hold."""
    if (usage := table.origins[column]) is None:
        raise UnsupportedError("its categories are made by an earlier step, but only the table's own can be imported")
    usage.coded = True
    return usage


def beyond_float64(categories: Sequence[Category]) -> list[int]:
    """The categories that float64 would confuse with their neighbours."""
    return [each for each in categories if isinstance(each, int) and float(each) != each]


def _among_codes(table: Table, column: int, listed: Sequence[Category]) -> Tensor:
    usage, x = coding(table, column), table.stored[:, column]
    codes = {place: usage.code(category) for place, category in enumerate(listed) if not is_nan(category)}
    count = len(usage.codes)
    places = np.full(count + 2, len(listed))  # by code; then for what is no code, and for NaN
    places[list(codes.values())] = list(codes)
    places[-1] = next((place for place in range(len(listed)) if place not in codes), len(listed))
    entries = fn.where((x >= 0) & (x < count) & (x == fn.floor(x)), x, fn.where(fn.isnan(x), count + 1, count))
    return fn.take(fitted(places, "places", np.int64), entries.astype("int64"), 0)


def _among_numbers(table: Table, column: int, listed: Sequence[Any]) -> Tensor:
    part = table.select(np.array([column]))
    x, real = part.values, part.real
    limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
    if limits and all(isinstance(each, int) and limits.min <= each <= limits.max for each in listed):
        matches = x == fitted(np.array(listed, x.dtype), "categories", x.dtype)
    elif large := beyond_float64(listed):
        raise UnsupportedError(
            f"float64 cannot hold the category {large[0]}: number the categories from 0, or if all features are "
            f"integers, import with dtype='{np.array(large).dtype}'"
        )
    else:
        expected = fitted(np.array(listed, np.float64), "categories")  # an array of numbers has NaN for None
        matches = (real == expected) | (fn.isnan(real) & fn.isnan(expected))
    return fn.where(matches, fn.arange(len(listed)), len(listed)).min(1)


def find(table: Table, column: int, categories: Any, *, closed: bool, coded: bool = False) -> Tensor:
    """Each row's place among the categories, or their number if it has another. NaN equals NaN.

    Numbers are compared as they are, unless they are to be `coded` as text is. `closed` says that the step refuses
    other categories.
    """
    listed, usage = [plain(category) for category in categories], table.origins[column]
    if usage:
        usage.expect((category for category in listed if not is_nan(category)), closed=closed)
    coded |= any(isinstance(each, str) for each in listed) or (None in listed and any(map(is_nan, listed)))
    return (_among_codes if coded or (usage and usage.coded) else _among_numbers)(table, column, listed)
