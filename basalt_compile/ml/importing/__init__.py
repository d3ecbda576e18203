"""Fitted scikit-learn, XGBoost and LightGBM models as graphs."""

from __future__ import annotations

from typing import Any

from basalt_compile.frontend import leaves
from basalt_compile.frontend.graph import Graph
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import boosters, composition, encoders, models, neighbors, preprocessing  # noqa: F401
from basalt_compile.ml.importing.composition import first_step, fitted_columns, last_step
from basalt_compile.ml.importing.registry import convert, library_errors
from basalt_compile.ml.importing.table import Table

__all__ = ["from_sklearn", "last_step"]


def from_sklearn(estimator: Any, *, method: str = "predict", dtype: Any = None) -> Graph:
    """One method of a fitted model or pipeline, as a graph of one input, `features`, with any number of rows.

    The columns are those of the fit, in the same order. String labels come out as indices into `classes_`. By default
    the input is float64, and each step works in the dtype that its library uses for the table of the call. With a
    `dtype`, the input has that, and every table is converted to it first.
    """
    with library_errors():
        first = first_step(estimator)
        count, names = fitted_columns(first)
        x = leaves.input("features", ("batch", count), encoders.input_dtype(first) if dtype is None else dtype)
        methods = convert(estimator, Table(predictions.named(x, names), x, range(count)))
        return predictions.graph_of(last_step(estimator), x, methods, method)
