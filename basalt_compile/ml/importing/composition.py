"""Models that are made of other models."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml.importing.preprocessing import columns
from basalt_compile.ml.importing.registry import class_key, convert, converts
from basalt_compile.ml.predictions import Methods


def last_step(model: Any) -> Any:
    """The model whose results a pipeline or a search gives."""
    if class_key(model) == ("sklearn", "Pipeline"):
        return last_step(model.steps[-1][1])
    return last_step(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def _step(name: str, model: Any, x: Tensor) -> Methods:
    if model in (None, "passthrough"):
        return {"transform": x}
    try:
        return convert(model, x)
    except UnsupportedError as error:
        raise UnsupportedError(f"step {name!r}: {error}") from error


def _transformed(name: str, model: Any, x: Tensor) -> Tensor:
    methods = _step(name, model, x)
    if "transform" not in methods:
        raise UnsupportedError(f"step {name!r}: {type(model).__name__} cannot be imported as a transformer")
    return methods["transform"]


def _side_by_side(model: Any, parts: Iterable[tuple[str, Any, Tensor]]) -> Methods:
    weights = model.transformer_weights or {}
    results = [_transformed(name, step, x) * float(weights.get(name, 1)) for name, step, x in parts]
    if not results:
        raise UnsupportedError(f"this {type(model).__name__} drops every column")
    return {"transform": fn.concatenate(results, 1)}


@converts("Pipeline")
def _pipeline(model: Any, x: Tensor) -> Methods:
    *earlier, last = model.steps
    for name, step in earlier:
        x = _transformed(name, step, x)
    if class_key(last_step(model))[0] == "xgboost" and any(map(_is_sparse, dict(earlier).values())):
        raise UnsupportedError(
            f"step {last[0]!r} was fitted on a sparse matrix, whose zeros XGBoost takes as missing: fit it with "
            "sparse_output=False in OneHotEncoder, or sparse_threshold=0 in ColumnTransformer"
        )
    return _step(last[0], last[1], x)


def _is_sparse(step: Any) -> bool:
    step = getattr(step, "best_estimator_", step)
    if class_key(step) == ("sklearn", "FeatureUnion"):
        return any(_is_sparse(part) for _, part in step.transformer_list)
    if class_key(step) == ("sklearn", "Pipeline"):
        return any(_is_sparse(part) for _, part in step.steps)
    return bool(getattr(step, "sparse_output_", False) or getattr(step, "sparse_output", False))


@converts("ColumnTransformer")
def _column_transformer(model: Any, x: Tensor) -> Methods:
    chosen = model._transformer_to_input_indices  # names, slices, masks and callables, all resolved by the fit
    kept = [(name, step) for name, step, _ in model.transformers_ if step != "drop" and len(chosen[name])]
    return _side_by_side(model, [(name, step, columns(x, np.asarray(chosen[name]))) for name, step in kept])


@converts("FeatureUnion")
def _feature_union(model: Any, x: Tensor) -> Methods:
    return _side_by_side(model, [(name, step, x) for name, step in model.transformer_list if step != "drop"])


@converts("GridSearchCV RandomizedSearchCV HalvingGridSearchCV HalvingRandomSearchCV")
def _search(model: Any, x: Tensor) -> Methods:
    return convert(model.best_estimator_, x)
