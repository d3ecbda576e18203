"""Models that are made of other models."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.ml.importing.registry import check, class_key, convert, converts, transform, transforms
from basalt_compile.ml.importing.table import Table
from basalt_compile.ml.predictions import Methods

_WRAPPERS = "FrozenEstimator GridSearchCV RandomizedSearchCV HalvingGridSearchCV HalvingRandomSearchCV"


def _passes_through(step: Any) -> bool:
    return step is None or (isinstance(step, str) and step == "passthrough")


def _wrapped(model: Any) -> Any:
    """The model for which a search or a frozen estimator stands, or None."""
    return model.estimator if class_key(model)[1] == "FrozenEstimator" else getattr(model, "best_estimator_", None)


def first_step(model: Any) -> Any:
    """The model that a pipeline or a search gives its features to."""
    check(model)
    if class_key(model) == ("sklearn", "CalibratedClassifierCV"):
        return first_step(model.calibrated_classifiers_[0].estimator)
    if class_key(model) != ("sklearn", "Pipeline"):
        return model if (inner := _wrapped(model)) is None else first_step(inner)
    for name, step in model.steps:
        if not _passes_through(step):
            with _naming(name):
                return first_step(step)
    return model


def last_step(model: Any) -> Any:
    """The model whose results a pipeline or a search gives."""
    if class_key(model) == ("sklearn", "Pipeline"):
        return model if _passes_through(last := model.steps[-1][1]) else last_step(last)
    return model if (inner := _wrapped(model)) is None else last_step(inner)


def fitted_columns(model: Any) -> tuple[int, Sequence[str] | None]:
    """How many columns a first step takes, and their names if it was given any."""
    if class_key(model)[0] == "lightgbm":
        names = getattr(model, "booster_", model).feature_name()
        return len(names), None if names == [f"Column_{index}" for index in range(len(names))] else names
    if class_key(model) == ("xgboost", "Booster"):
        return model.num_features(), model.feature_names
    if class_key(model) == ("sklearn", "FeatureUnion"):
        parts = [step for _, step in model.transformer_list if not isinstance(step, str)]
        return fitted_columns(first_step(parts[0]) if parts else None)
    if not hasattr(model, "n_features_in_"):
        raise ParameterError(f"this {type(model).__name__} does not know its number of features: call fit first")
    return int(model.n_features_in_), getattr(model, "feature_names_in_", None)


@contextlib.contextmanager
def _naming(step: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"step {step!r}: {error}") from error


def _through(steps: Iterable[tuple[str, Any]], table: Table) -> Table:
    for name, step in steps:
        with _naming(name):
            table = table if _passes_through(step) else transform(step, table)
    return table


@transforms("Pipeline")
def _pipeline_as_step(model: Any, table: Table) -> Table:
    return _through(model.steps, table)


@converts("Pipeline")
def _pipeline(model: Any, table: Table) -> Methods:
    *earlier, (name, last) = model.steps
    table = _through(earlier, table)
    with _naming(name):
        return {"transform": table.result} if _passes_through(last) else convert(last, table)


def _side_by_side(model: Any, parts: Iterable[tuple[str, Any, Table]]) -> Table:
    results = []
    for name, step, table in parts:
        result = _through([(name, step)], table)
        if (weight := (model.transformer_weights or {}).get(name)) is not None:
            result = result.with_number(weight)
            result = result.computed(result.real * result.number(weight))
            result = replace(result, stores_zeros=result.stores_zeros or not weight)
        results.append(result)
    if not results:
        raise UnsupportedError(f"this {type(model).__name__} drops every column")
    return Table(
        fn.concatenate([result.stored for result in results], 1),
        results[0].source,
        [kind for result in results for kind in result.kinds],
        [origin for result in results for origin in result.origins],
        sparse=any(result.sparse for result in results),
        stores_zeros=any(result.sparse and result.stores_zeros for result in results),
    ).merged(model)


@transforms("ColumnTransformer")
def _column_transformer(model: Any, table: Table) -> Table:
    chosen = model._transformer_to_input_indices  # names, slices, masks and callables, all resolved by the fit
    kept = [(name, step) for name, step, _ in model.transformers_ if step != "drop" and len(chosen[name])]
    result = _side_by_side(model, [(name, step, table.select(np.asarray(chosen[name]))) for name, step in kept])
    return replace(result, sparse=model.sparse_output_)


@transforms("FeatureUnion")
def _feature_union(model: Any, table: Table) -> Table:
    return _side_by_side(model, [(name, step, table) for name, step in model.transformer_list if step != "drop"])


@transforms(_WRAPPERS)
def _wrapper_as_step(model: Any, table: Table) -> Table:
    return transform(_wrapped(model), table)


@converts(_WRAPPERS)
def _wrapper(model: Any, table: Table) -> Methods:
    return convert(_wrapped(model), table)
