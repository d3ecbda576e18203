"""scikit-learn's imputers and encoders, which look for particular values."""

from __future__ import annotations

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.ml import predictions
from basalt_compile.ml.importing.registry import transforms
from basalt_compile.ml.importing.table import Table, columns, floating, has, kind_of, rounded
from basalt_compile.ml.predictions import fitted
from basalt_compile.ops.given import FLOATS


def _as_numbers(values: Any, model: Any) -> Array:
    """What a model compares with, or fills in; missing values are NaN."""
    items = [np.nan if item is None or type(item).__name__ == "NAType" else item for item in values]
    if texts := [item for item in items if not isinstance(item, numbers.Real | np.bool_)]:
        raise UnsupportedError(
            f"this {type(model).__name__} was fitted on {texts[0]!r}, but a graph takes only numbers: encode it first"
        )
    return np.array(items, np.float64)


def _missing(model: Any, table: Table) -> Tensor:
    if np.isnan(_as_numbers([model.missing_values], model)[0]):
        return fn.isnan(table.real)
    return table.real == table.number(model.missing_values)


def _indicated(model: Any, missing: Tensor) -> Tensor:
    if model.error_on_new and model.features == "missing-only":
        expected = fitted(np.isin(np.arange(model.n_features_in_), model.features_), "may_be_missing", bool)
        message = "a feature has missing values, but had none when its MissingIndicator was fitted"
        missing = predictions.guard(missing, fn.all(expected | ~missing), message)
    return columns(missing.astype("float64"), model.features_)


@transforms("MissingIndicator")
def _missing_indicator(model: Any, table: Table) -> Table:
    result = table.holding(_indicated(model, _missing(model, table)), kind_of(bool))
    return replace(result, sparse=table.sparse if model.sparse == "auto" else model.sparse)


@transforms("SimpleImputer")
def _simple_imputer(model: Any, table: Table) -> Table:
    statistics, missing = _as_numbers(model.statistics_, model), _missing(model, table)
    # A column that had no values at all is dropped, unless the imputer was told to keep it.
    kept = np.flatnonzero(~np.isnan(statistics) | model.keep_empty_features)
    kind = table.kind if model.strategy in ("most_frequent", "constant") else floating(table.kind)
    kind = kind_of(object) if model._fit_dtype.kind == "O" else kind
    # The fills pass through the dtype of the fit, and then that of the table.
    fills = fitted(
        np.nan_to_num(statistics).astype(getattr(model, "_fill_dtype", float)).astype(float), "imputer.fills"
    )
    fills = fn.where(has(kind, FLOATS), rounded(fills, kind), fn.sign(fills) * fn.floor(fn.abs(fills)))
    values = columns(fn.where(missing, fills, table.real), kept)
    if model.add_indicator and len(model.indicator_.features_):
        values = fn.concatenate([values, _indicated(model.indicator_, missing)], 1)
    return table.holding(values, kind)


def _beyond_float64(categories: Array) -> list[int]:
    """The categories that float64 would confuse with their neighbours."""
    return [each for each in categories.tolist() if isinstance(each, int) and float(each) != each]


def input_dtype(first: Any) -> DType:
    """The dtype of the input to a first step: float64, unless it encodes only integers, some too large for that."""
    listed = getattr(first, "categories_", ())
    if any(map(_beyond_float64, listed)) and (common := np.result_type(*listed)).kind in "iu":
        return common
    return dtypes.FLOAT64


def _matches(model: Any, x: Tensor, listed: Array, name: Any) -> Tensor:
    """Which of the categories each value of a column is, with NaN equal to NaN."""
    if x.dtype.kind in "iu" and listed.dtype.kind in "iu" and np.can_cast(listed.dtype, x.dtype):
        return x == fitted(listed, "categories", x.dtype)
    if large := _beyond_float64(listed):
        raise UnsupportedError(
            f"column {name!r} of a {type(model).__name__} has the category {large[0]}, which float64 cannot hold: "
            f"number the categories from 0, or if all features are integers, import with dtype='{listed.dtype}'"
        )
    x, expected = x.astype("float64"), fitted(_as_numbers(listed, model), "categories")
    return (x == expected) | (fn.isnan(x) & fn.isnan(expected))


def _categories(model: Any, table: Table) -> list[Tensor]:
    """For each column, which of its categories each row has."""
    if model.min_frequency is not None or model.max_categories is not None:
        raise UnsupportedError(f"a {type(model).__name__} that groups infrequent categories cannot be imported")
    found = []
    for column, listed in enumerate(model.categories_):
        name = getattr(model, "feature_names_in_", range(model.n_features_in_))[column]
        matches = _matches(model, table.values[:, column : column + 1], listed, name)
        if model.handle_unknown == "error":
            message = f"column {name!r} of a {type(model).__name__} has an unknown category"
            matches = predictions.guard(matches, fn.all(matches.any(1)), message)
        found.append(matches)
    return found


@transforms("OneHotEncoder")
def _one_hot_encoder(model: Any, table: Table) -> Table:
    parts = []
    for column, matches in enumerate(_categories(model, table)):
        dropped = None if model.drop_idx_ is None else model.drop_idx_[column]
        kept = np.array([index for index in range(len(model.categories_[column])) if index != dropped], np.int64)
        parts.append(columns(matches.astype("float64"), kept))
    return replace(table.holding(fn.concatenate(parts, 1), kind_of(model.dtype)), sparse=model.sparse_output)


@transforms("OrdinalEncoder")
def _ordinal_encoder(model: Any, table: Table) -> Table:
    parts = []
    unknown = np.nan if model.unknown_value is None else float(np.array(model.unknown_value).astype(model.dtype))
    for listed, matches in zip(model.categories_, _categories(model, table), strict=True):
        codes = np.where(np.isnan(_as_numbers(listed, model)), model.encoded_missing_value, np.arange(len(listed)))
        found = fn.where(matches, fitted(codes.astype(model.dtype), "codes"), 0).sum(1)
        parts.append(fn.where(matches.any(1), found, unknown))
    return table.holding(fn.stack(parts, 1), kind_of(model.dtype))
