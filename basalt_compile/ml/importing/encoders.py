"""scikit-learn's encoders of categories. Each finds a value's place among them, and looks its result up by that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import categories
from basalt_compile.ml.importing.registry import transforms
from basalt_compile.ml.importing.table import Table, kind_of
from basalt_compile.ml.predictions import fitted


def input_dtype(first: Any) -> DType:
    """The dtype of the input to a first step: float64, unless it encodes only integers, some too large for that."""
    listed = getattr(first, "categories_", ())
    is_large = any(categories.beyond_float64(each.tolist()) for each in listed)
    return common if is_large and (common := np.result_type(*listed)).kind in "iu" else dtypes.FLOAT64


def _places(model: Any, table: Table) -> Iterator[Tensor]:
    """For each column, each row's place in `categories_`. The place after the last is for unknown values."""
    closed = getattr(model, "handle_unknown", None) == "error"
    for column, listed in enumerate(model.categories_):
        places = categories.find(table, column, listed, closed=closed)
        if closed:
            name = getattr(model, "feature_names_in_", range(model.n_features_in_))[column]
            message = f"column {name!r} of a {type(model).__name__} has an unknown category, or a missing value"
            places = predictions.guard(places, fn.all(places < len(listed)), message)
        yield places


def _groups(model: Any, column: int) -> tuple[Array, int | None]:
    """The number of each category once the rare ones share the last, and that last number if there are any."""
    groups = np.arange(len(model.categories_[column]))
    if not model._infrequent_enabled or (mapping := model._default_to_infrequent_mappings[column]) is None:
        return groups, None
    groups[: len(mapping)] = mapping  # OrdinalEncoder leaves NaN out of it
    return groups, int(mapping.max())


@transforms("OneHotEncoder")
def _one_hot_encoder(model: Any, table: Table) -> Table:
    parts, dropped = [], model._drop_idx_after_grouping
    for column, places in enumerate(_places(model, table)):
        groups, rare = _groups(model, column)
        kept = [group for group in range(groups.max() + 1) if dropped is None or group != dropped[column]]
        if rare is not None:
            unknown = -1 if model.handle_unknown == "ignore" else rare
            places = fn.take(fitted(np.append(groups, unknown), "groups", np.int64), places, 0)
        parts.append((places[:, None] == fitted(np.array(kept, np.int64), "kept", np.int64)).astype("float64"))
    return replace(table.holding(fn.concatenate(parts, 1), kind_of(model.dtype)), sparse=model.sparse_output)


@transforms("OrdinalEncoder")
def _ordinal_encoder(model: Any, table: Table) -> Table:
    parts = []
    for column, places in enumerate(_places(model, table)):
        codes = np.append(_groups(model, column)[0], model.unknown_value or 0).astype(np.float64)
        if column in model._missing_indices:
            codes[model._missing_indices[column]] = model.encoded_missing_value
        parts.append(fn.take(fitted(codes.astype(model.dtype).astype(np.float64), "codes"), places, 0))
    return table.holding(fn.stack(parts, 1), kind_of(model.dtype))


@transforms("TargetEncoder")
def _target_encoder(model: Any, table: Table) -> Table:
    parts, means = [], np.atleast_1d(model.target_mean_)  # a column gives a result for each mean
    for column, places in enumerate(_places(model, table)):
        encodings = np.transpose(model.encodings_[column * len(means) : (column + 1) * len(means)])
        parts.append(fn.take(fitted(np.vstack([encodings, means]), "encodings"), places, 0))
    return table.holding(fn.concatenate(parts, 1), kind_of("float64"))
