"""scikit-learn's scalers and other arithmetic on features.

Each works in scikit-learn's order and dtype, so that a tree after it sees the same bits at its thresholds.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError, import_extra
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import predictions
from basalt_compile.ml.importing.registry import transforms
from basalt_compile.ml.importing.table import Table, columns, floating, has, kind_of, rounded
from basalt_compile.ml.predictions import fitted
from basalt_compile.ops.given import Kind

_FUNCTIONS = {np.abs: fn.abs, np.exp: fn.exp, np.log: fn.log, np.log1p: fn.log1p, np.sqrt: fn.sqrt}


def _standardised(table: Table, center: Array | None, scale: Array | None, *, rounds_first: bool = False) -> Table:
    def operand(values: Array, name: str) -> Tensor:
        return rounded(fitted(values, name), table.kind) if rounds_first else fitted(values, name)

    table = table.computed(table.real if center is None else table.real - operand(center, "scaler.center"))
    if scale is None:
        return table
    if table.sparse:
        return table.computed(table.real * fitted(1 / scale, "scaler.scale"))
    return table.computed(table.real / operand(scale, "scaler.scale"))


@transforms("StandardScaler")
def _standard_scaler(model: Any, table: Table) -> Table:
    release = tuple(map(int, import_extra("sklearn", "sklearn").__version__.split(".")[:2]))
    return _standardised(table, model.mean_ if model.with_mean else None, model.scale_, rounds_first=release >= (1, 8))


@transforms("RobustScaler")
def _robust_scaler(model: Any, table: Table) -> Table:
    return _standardised(table, model.center_, model.scale_)


@transforms("MaxAbsScaler")
def _max_abs_scaler(model: Any, table: Table) -> Table:
    table = _standardised(table, None, model.scale_)
    return replace(table, values=fn.clip(table.real, -1, 1)) if getattr(model, "clip", False) else table


@transforms("MinMaxScaler")
def _min_max_scaler(model: Any, table: Table) -> Table:
    table = table.computed(table.real * fitted(model.scale_, "scaler.scale"))
    shifted = table.real + fitted(model.min_, "scaler.min")
    return table.computed(fn.clip(shifted, *map(float, model.feature_range)) if model.clip else shifted)


@transforms("Normalizer")
def _normalizer(model: Any, table: Table) -> Table:
    x, kind = predictions.finite(table.real, model), floating(table.kind)
    if model.norm == "l2":
        squares = fn.square(x)  # NumPy keeps the products of float16 in float32
        squares = fn.where(has(kind, Kind.FLOAT16), squares, rounded(squares, kind))
        norms = fn.sqrt(rounded(squares.sum(1), kind))
    else:
        norms = fn.abs(x).sum(1) if model.norm == "l1" else fn.abs(x).max(1)
    norms = rounded(norms, kind)[:, None]
    negligible = norms == 0
    for dtype in () if table.sparse else (np.float16, np.float32, np.float64):
        negligible = fn.where(kind == kind_of(dtype), norms < 10 * float(np.finfo(dtype).eps), negligible)
    return table.computed(x / fn.where(negligible, 1, norms))


@transforms("Binarizer")
def _binarizer(model: Any, table: Table) -> Table:
    above = predictions.finite(table.real, model) > table.number(model.threshold)
    return replace(table.holding(above.astype("float64"), table.kind), stores_zeros=False)


@transforms("FunctionTransformer")
def _function_transformer(model: Any, table: Table) -> Table:
    if model.func is not None and (model.func not in _FUNCTIONS or model.kw_args):
        known = ", ".join(f"np.{function.__name__}" for function in _FUNCTIONS)
        raise UnsupportedError(f"a FunctionTransformer can be imported only with one of {known}, not {model.func!r}")
    if model.validate:
        table = table.as_array(table.kind)
    if model.func is None:
        return table
    values = _FUNCTIONS[model.func](table.real)
    if model.func is np.abs:
        return replace(table, values=values, origins=[None] * len(table.kinds))
    # NumPy gives an integer the narrowest float that holds it.
    return table.mapped(values, lambda kind: kind | int(Kind.FLOAT16))


@transforms(
    "VarianceThreshold SelectKBest SelectPercentile SelectFpr SelectFdr SelectFwe GenericUnivariateSelect "
    "SelectFromModel RFE RFECV SequentialFeatureSelector"
)
def _selector(model: Any, table: Table) -> Table:
    return table.merged(model).select(model.get_support(indices=True))


@transforms("PolynomialFeatures")
def _polynomial(model: Any, table: Table) -> Table:
    count, degree = model.n_features_in_, max(model.powers_.sum(1).max(), 1)
    factors = np.full((degree, len(model.powers_)), count)  # the column after the features is all ones
    for term, powers in enumerate(model.powers_):
        factors[: powers.sum(), term] = np.repeat(np.arange(count), powers)[:: 1 if table.sparse else -1]
    padded = fn.pad(predictions.finite(table.real, model), ((0, 0), (0, 1)), constant_values=1)
    result = table.computed(columns(padded, factors[0]))
    for factor in factors[1:]:
        result = table.computed(result.real * columns(padded, factor))
    return result
