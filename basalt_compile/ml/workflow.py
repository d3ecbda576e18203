"""One way to fit, predict and cross-validate, whatever the algorithm."""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, import_extra
from basalt_compile.frontend import columns
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.specification import Specification
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import importing, predictions, validation
from basalt_compile.ml.algorithms import ESTIMATORS, Algorithm, Task, task_of
from basalt_compile.ml.base import Estimator

SHUFFLE_SEED = 42
_SCORERS = {  # scikit-learn's name for each metric
    Task.CLASSIFICATION: {"accuracy": "accuracy", "macro_f1": "f1_macro"},
    Task.REGRESSION: {"r2": "r2", "rmse": "neg_root_mean_squared_error"},
}


def _estimator(algorithm: Algorithm | str | Estimator, options: dict[str, Any]) -> Any:
    clone = import_extra("sklearn", "sklearn").clone
    model = clone(algorithm) if isinstance(algorithm, Estimator) else ESTIMATORS[Algorithm(algorithm)]()
    return model.set_params(**options)


def fit(algorithm: Algorithm | str | Estimator, features: Any, targets: Any = None, **options: Any) -> Any:
    """A fitted estimator. `algorithm` may also be an estimator, whose options are copied."""
    return _estimator(algorithm, options).fit(features, targets)


def predict(model: Any, features: Any) -> Array:
    """A label or a value for each row. A model that `from_sklearn` takes is imported and compiled for the call."""
    if isinstance(model, Estimator):
        if not hasattr(model, "predict"):
            raise ParameterError(f"{type(model).__name__} predicts no label or value: call its transform")
        return model.predict(features)
    table = columns.as_numbers(features, "X") if np.ma.is_masked(features) else features
    given = columns.as_array(table, "X").dtype
    dtype = given if given in (dtypes.INT64, dtypes.UINT64) else dtypes.FLOAT64  # which may not hold such integers
    graph, last = importing.from_sklearn(model, dtype=dtype, example=table), importing.last_step(model)
    result = Function._unbuilt(Specification.of(graph))(table)
    return last.classes_[result] if hasattr(last, "classes_") and not predictions.has_numeric_labels(last) else result


def cross_validate(
    algorithm: Algorithm | str | Estimator, features: Any, targets: Any, folds: int, metric: str, **options: Any
) -> float:
    """The mean score of `folds` fits, each judged on the rows that it did not see. Larger is better.

    The folds are those of scikit-learn's `KFold(folds, shuffle=True, random_state=42)`. Unless it is given another
    `random_state`, the model is seeded with 42 too, so that a score can be repeated.
    """
    model = _estimator(algorithm, options)
    name, task = type(model).__name__, task_of(type(model))
    if task not in _SCORERS:
        raise ParameterError(f"cross_validate needs a supervised algorithm, but {name} is unsupervised")
    scorer = _SCORERS[task][validation.one_of(metric, f"the metric for {task}", _SCORERS[task])]
    x = validation.as_features(features, name, allow_nan=model._takes_nan, fitting=True)
    with validation.as_parameter_errors():
        rows = len(x)
        y = validation.as_labels(targets, rows, name) if task is Task.CLASSIFICATION else model._targets(targets, rows)
    if not isinstance(folds, int | np.integer) or not 2 <= folds <= len(x):
        raise ParameterError(f"folds must be a whole number from 2 to the number of rows, {len(x)}, not {folds!r}")
    if metric == "r2" and folds > len(x) // 2:
        raise ParameterError(f"r2 needs two rows in each fold: use at most {len(x) // 2} folds, or the metric 'rmse'")
    if getattr(model, "random_state", SHUFFLE_SEED) is None:
        model.random_state = SHUFFLE_SEED
    selection = import_extra("sklearn.model_selection", "sklearn")
    splits = selection.KFold(int(folds), shuffle=True, random_state=SHUFFLE_SEED)
    return float(selection.cross_val_score(model, x, y, cv=splits, scoring=scorer, error_score="raise").mean())
