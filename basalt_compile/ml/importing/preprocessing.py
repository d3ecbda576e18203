"""scikit-learn's scalers, imputers and encoders.

Each does its arithmetic in scikit-learn's order, so that a tree after it sees the same bits at its thresholds.
"""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend import leaves
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import predictions
from basalt_compile.ml.importing.registry import convert, converts
from basalt_compile.ml.predictions import Methods, fitted

_FUNCTIONS = {np.abs: fn.abs, np.exp: fn.exp, np.log: fn.log, np.log1p: fn.log1p, np.sqrt: fn.sqrt}


def columns(x: Tensor, indices: Array) -> Tensor:
    """Some columns, in the given order."""
    if len(indices) and indices[0] >= 0 and (np.diff(indices) == 1).all():
        return x[:, int(indices[0]) : int(indices[-1]) + 1]
    return fn.take(x, leaves.constant(indices, "int64"), 1)


def _shifted_and_scaled(x: Tensor, center: Array | None, scale: Array | None) -> Tensor:
    x = x if center is None else x - fitted(center, "scaler.center")
    return x if scale is None else x / fitted(scale, "scaler.scale")


@converts("StandardScaler")
def _standard_scaler(model: Any, x: Tensor) -> Methods:
    return {"transform": _shifted_and_scaled(x, model.mean_ if model.with_mean else None, model.scale_)}


@converts("RobustScaler")
def _robust_scaler(model: Any, x: Tensor) -> Methods:
    return {"transform": _shifted_and_scaled(x, model.center_, model.scale_)}


@converts("MaxAbsScaler")
def _max_abs_scaler(model: Any, x: Tensor) -> Methods:
    x = _shifted_and_scaled(x, None, model.scale_)
    return {"transform": fn.clip(x, -1, 1) if getattr(model, "clip", False) else x}


@converts("MinMaxScaler")
def _min_max_scaler(model: Any, x: Tensor) -> Methods:
    x = x * fitted(model.scale_, "scaler.scale") + fitted(model.min_, "scaler.min")
    return {"transform": fn.clip(x, *map(float, model.feature_range)) if model.clip else x}


@converts("Normalizer")
def _normalizer(model: Any, x: Tensor) -> Methods:
    sizes = fn.abs(predictions.finite(x, model))
    norms = {"l1": sizes.sum(1), "l2": fn.sqrt(fn.square(sizes).sum(1)), "max": sizes.max(1)}[model.norm][:, None]
    return {"transform": x / fn.where(norms < 10 * float(np.finfo(np.float64).eps), 1, norms)}


@converts("Binarizer")
def _binarizer(model: Any, x: Tensor) -> Methods:
    return {"transform": (predictions.finite(x, model) > float(model.threshold)).astype("float64")}


@converts("FunctionTransformer")
def _function_transformer(model: Any, x: Tensor) -> Methods:
    if model.func is not None and (model.func not in _FUNCTIONS or model.kw_args):
        known = ", ".join(f"np.{function.__name__}" for function in _FUNCTIONS)
        raise UnsupportedError(f"a FunctionTransformer can be imported only with one of {known}, not {model.func!r}")
    return {"transform": _FUNCTIONS[model.func](x) if model.func else x}


@converts("VarianceThreshold SelectKBest SelectPercentile SelectFromModel RFE RFECV SequentialFeatureSelector")
def _selector(model: Any, x: Tensor) -> Methods:
    return {"transform": columns(x, model.get_support(indices=True))}


@converts("PolynomialFeatures")
def _polynomial(model: Any, x: Tensor) -> Methods:
    count, degree = model.n_features_in_, max(model.powers_.sum(1).max(), 1)
    factors = np.full((degree, len(model.powers_)), count)  # the column after the features is all ones
    for term, powers in enumerate(model.powers_):
        factors[: powers.sum(), term] = np.repeat(np.arange(count), powers)[::-1]
    padded = fn.pad(predictions.finite(x, model), ((0, 0), (0, 1)), constant_values=1)
    result = columns(padded, factors[0])
    for factor in factors[1:]:
        result = result * columns(padded, factor)
    return {"transform": result}


def _as_numbers(values: Any, model: Any) -> Array:
    """What a model compares with, or fills in; missing values are NaN."""
    items = [np.nan if item is None or type(item).__name__ == "NAType" else item for item in values]
    if texts := [item for item in items if not isinstance(item, numbers.Real | np.bool_)]:
        raise UnsupportedError(
            f"this {type(model).__name__} was fitted on {texts[0]!r}, but a graph takes only numbers: encode it first"
        )
    return np.array(items, np.float64)


def _matches(x: Tensor, values: Array) -> Tensor:
    """Whether each column equals its value, with NaN equal to NaN."""
    expected = fitted(values, "categories")
    return (x == expected) | (fn.isnan(x) & fn.isnan(expected))


@converts("MissingIndicator")
def _missing_indicator(model: Any, x: Tensor) -> Methods:
    missing = _matches(x, _as_numbers([model.missing_values], model))
    if model.error_on_new and model.features == "missing-only":
        expected = fitted(np.isin(np.arange(model.n_features_in_), model.features_), "may_be_missing", bool)
        message = "a feature has missing values, but had none when its MissingIndicator was fitted"
        missing = predictions.guard(missing, fn.all(expected | ~missing), message)
    return {"transform": columns(missing.astype("float64"), model.features_)}


@converts("SimpleImputer")
def _simple_imputer(model: Any, x: Tensor) -> Methods:
    fills, marker = _as_numbers(model.statistics_, model), _as_numbers([model.missing_values], model)
    filled = fn.where(_matches(x, marker), fitted(fills, "imputer.fills"), x)
    # A column that had no values at all is dropped, unless the imputer was told to keep it.
    kept = columns(filled, np.flatnonzero(~np.isnan(fills) | model.keep_empty_features))
    if model.add_indicator and len(model.indicator_.features_):
        kept = fn.concatenate([kept, convert(model.indicator_, x)["transform"]], 1)
    return {"transform": kept}


def _categories(model: Any, x: Tensor) -> list[tuple[Array, Tensor, Tensor]]:
    """For each column: its categories, which of them each row has, and whether it has any."""
    if model.min_frequency is not None or model.max_categories is not None:
        raise UnsupportedError(f"a {type(model).__name__} that groups infrequent categories cannot be imported")
    found = []
    for column, listed in enumerate(model.categories_):
        categories = _as_numbers(listed, model)
        matches = _matches(x[:, column : column + 1], categories)
        if model.handle_unknown == "error":
            name = getattr(model, "feature_names_in_", range(model.n_features_in_))[column]
            message = f"column {name!r} of a {type(model).__name__} has an unknown category"
            matches = predictions.guard(matches, fn.all(matches.any(1)), message)
        found.append((categories, matches, matches.any(1)))
    return found


@converts("OneHotEncoder")
def _one_hot_encoder(model: Any, x: Tensor) -> Methods:
    parts = []
    for column, (categories, matches, _) in enumerate(_categories(model, x)):
        dropped = None if model.drop_idx_ is None else model.drop_idx_[column]
        kept = np.array([index for index in range(len(categories)) if index != dropped], np.int64)
        parts.append(columns(matches.astype("float64"), kept))
    return {"transform": fn.concatenate(parts, 1)}


@converts("OrdinalEncoder")
def _ordinal_encoder(model: Any, x: Tensor) -> Methods:
    parts, unknown = [], np.nan if model.unknown_value is None else float(model.unknown_value)
    for categories, matches, known in _categories(model, x):
        codes = np.where(np.isnan(categories), model.encoded_missing_value, np.arange(len(categories)))
        parts.append(fn.where(known, fn.where(matches, fitted(codes, "codes"), 0).sum(1), unknown))
    return {"transform": fn.stack(parts, 1)}
