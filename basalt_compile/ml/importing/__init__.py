"""Fitted scikit-learn, XGBoost and LightGBM models as graphs."""

from __future__ import annotations

from typing import Any

from basalt_compile.frontend import leaves
from basalt_compile.frontend.graph import Graph
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import boosters, composition, models, preprocessing  # noqa: F401
from basalt_compile.ml.importing.composition import last_step
from basalt_compile.ml.importing.registry import convert, feature_count

__all__ = ["from_sklearn", "last_step"]


def from_sklearn(estimator: Any, *, method: str = "predict") -> Graph:
    """One method of a fitted model or pipeline, as a graph of one float64 input, `features`, with any number of rows.

    The columns are those of the fit, in the same order. String labels come out as indices into `classes_`.
    """
    x = leaves.input("features", ("batch", feature_count(estimator)), "float64")
    return predictions.graph_of(last_step(estimator), x, convert(estimator, x), method)
