"""Fitted scikit-learn, XGBoost and LightGBM models as graphs."""

from __future__ import annotations

import dataclasses
from typing import Any

from basalt_compile.frontend import leaves
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import derived, lift
from basalt_compile.graph import walk
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import (  # noqa: F401
    boosters,
    calibration,
    composition,
    distributions,
    encoders,
    imputers,
    models,
    neighbors,
    preprocessing,
    support_vectors,
)
from basalt_compile.ml.importing.composition import first_step, fitted_columns, last_step
from basalt_compile.ml.importing.registry import convert, library_errors
from basalt_compile.ml.importing.source import Source, Usage
from basalt_compile.ml.importing.table import Table
from basalt_compile.ops import schemas

__all__ = ["from_sklearn", "last_step"]


def from_sklearn(estimator: Any, *, method: str = "predict", dtype: Any = None, example: Any = None) -> Graph:
    """One method of a fitted model or pipeline, as a graph of one input, `features`, with any number of rows.

    Compiled, it takes a DataFrame by the names of its columns, or an array in the order of the fit. String labels come
    out as indices into `classes_`. By default the input is float64, and each step works in the dtype that its library
    uses for the table of the call. With a `dtype`, the input has that, and every table is converted to it first.
    `example` is a DataFrame with the dtypes of the fit, for a booster that has not kept all about its categories.
    """
    with library_errors():
        first = first_step(estimator)
        count, names = fitted_columns(first)
        x = leaves.input("features", ("batch", count), encoders.input_dtype(first) if dtype is None else dtype)
        features = lift(schemas.with_schema)(x, schemas.of_numbers(count, names))
        source = Source(x, features._node.attrs["names"], [Usage() for _ in range(count)], example)
        methods = convert(estimator, Table(features, source, range(count), source.usages))
        if not all(usage.is_settled for usage in source.usages):  # a later step knew more of a column than an earlier
            source = dataclasses.replace(source, usages=[usage.settled() for usage in source.usages])
            methods = convert(estimator, Table(features, source, range(count), source.usages))
    graph = predictions.graph_of(last_step(estimator), x, methods, method)
    described = schemas.with_schema(x._node, source.schema())
    return Graph([x], derived(walk.substitute(graph._output_nodes, {features._node: described})[0]))
