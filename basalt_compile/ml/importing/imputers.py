"""scikit-learn's imputers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import categories
from basalt_compile.ml.importing.registry import transforms
from basalt_compile.ml.importing.table import Table, columns, floating, has, kind_of, rounded
from basalt_compile.ml.predictions import fitted
from basalt_compile.ops import schemas
from basalt_compile.ops.given import FLOATS


def _coded(table: Table, as_text: Sequence[bool]) -> list[bool]:
    """Which columns hold codes, now that a step has text for some."""
    for column in np.flatnonzero(as_text).tolist():
        categories.coding(table, column)
    return [bool(usage and usage.coded) for usage in table.origins]


def _missing(model: Any, table: Table, coded: Sequence[bool]) -> Tensor:
    """Where a table has the model's `missing_values`. Among numbers, None and pandas' NA have become NaN."""
    marker, x = categories.plain(model.missing_values), table.stored
    is_number = isinstance(marker, int | float) and not categories.is_nan(marker)
    for usage in filter(None, table.origins):
        usage.uses.add(schemas.PRESENCE if usage.coded or categories.is_nan(marker) else schemas.NUMBER)
    if categories.is_nan(marker):
        return fn.isnan(x)
    missing = x == table.number(model.missing_values) if is_number else fn.isnan(x) & (marker is None)
    if not any(coded):
        return missing
    codes = [categories.coding(table, column).code(marker) if each else math.nan for column, each in enumerate(coded)]
    marked = x == fitted(codes, "imputer.markers")
    if marker is None and model.missing_values is not None:  # pandas' NA stands for NaN too
        marked = marked | fn.isnan(x)
    return fn.where(fitted(coded, "imputer.coded", bool), marked, missing)


def _indicated(model: Any, missing: Tensor) -> Tensor:
    if model.error_on_new and model.features == "missing-only":
        expected = fitted(np.isin(np.arange(model.n_features_in_), model.features_), "may_be_missing", bool)
        message = "a feature has missing values, but had none when its MissingIndicator was fitted"
        missing = predictions.guard(missing, fn.all(expected | ~missing), message)
    return columns(missing.astype("float64"), model.features_)


@transforms("MissingIndicator")
def _missing_indicator(model: Any, table: Table) -> Table:
    coded = _coded(table, [isinstance(model.missing_values, str)] * model.n_features_in_)
    result = table.holding(_indicated(model, _missing(model, table, coded)), kind_of(bool))
    return replace(result, sparse=table.sparse if model.sparse == "auto" else model.sparse)


@transforms("SimpleImputer")
def _simple_imputer(model: Any, table: Table) -> Table:
    statistics: list[Any] = [categories.plain(value) for value in model.statistics_]
    hints = (model.missing_values if categories.is_nan(value) else value for value in statistics)
    coded = _coded(
        table, [value is None or isinstance(hint, str) for value, hint in zip(statistics, hints, strict=True)]
    )
    missing = _missing(model, table, coded)
    # A column that had no values at all is dropped, unless the imputer was told to keep it.
    kept = np.flatnonzero([model.keep_empty_features or not categories.is_nan(value) for value in statistics])
    kind = table.kind if model.strategy in ("most_frequent", "constant") else floating(table.kind)
    kind = kind_of(object) if model._fit_dtype.kind == "O" else kind
    for column in kept.tolist():
        if (usage := table.origins[column]) and not usage.coded:
            usage.uses.add(schemas.NUMBER)
        elif usage and not categories.is_nan(statistics[column]):
            statistics[column] = usage.code(statistics[column])
    # The fills pass through the dtype of the fit, and then that of the table.
    numbers = np.nan_to_num(np.array(statistics, float)).astype(getattr(model, "_fill_dtype", float)).astype(float)
    fills = fitted(numbers, "imputer.fills")
    fills = fn.where(has(kind, FLOATS), rounded(fills, kind), fn.sign(fills) * fn.floor(fn.abs(fills)))
    values, origins = (
        columns(fn.where(missing, fills, table.stored), kept),
        [table.origins[index] for index in kept.tolist()],
    )
    if model.add_indicator and len(flagged := model.indicator_.features_):
        values = fn.concatenate([values, _indicated(model.indicator_, missing)], 1)
        origins += [None] * len(flagged)
    stores_zeros = table.sparse and (table.stores_zeros or not numbers[kept].all())
    return replace(table.holding(values, kind), origins=origins, stores_zeros=stores_zeros)
