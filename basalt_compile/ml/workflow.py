"""One way to fit, predict and cross-validate, whatever the algorithm."""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import tables
from basalt_compile.frontend.function import Function
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import importing, predictions, scoring, validation
from basalt_compile.ml.algorithms import ESTIMATORS, Algorithm, Task, task_of
from basalt_compile.ml.base import Estimator

SHUFFLE_SEED = 42


def _estimator(algorithm: Algorithm | str | Estimator, options: dict[str, Any]) -> Any:
    model = algorithm._unfitted() if isinstance(algorithm, Estimator) else ESTIMATORS[Algorithm(algorithm)]()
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
    x = validation.as_numbers(features, "X")
    if (given := np.asarray(features)).dtype in (dtypes.INT64, dtypes.UINT64) and not np.ma.is_masked(features):
        x = given  # which float64 may not hold
    questions, last = tables.Questions(importing.from_sklearn(model, dtype=x.dtype)), importing.last_step(model)
    result = Function(questions.graph_for(questions.answer([features])))(x)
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
    if task not in scoring.METRICS:
        raise ParameterError(f"cross_validate needs a supervised algorithm, but {name} is unsupervised")
    score = scoring.METRICS[task][validation.one_of(metric, f"the metric for {task}", scoring.METRICS[task])]
    x = validation.as_features(features, name, allow_nan=model._takes_nan, fitting=True)
    y = validation.as_labels(targets, len(x), name) if task is Task.CLASSIFICATION else model._targets(targets, len(x))
    if not isinstance(folds, int | np.integer) or not 2 <= folds <= len(x):
        raise ParameterError(f"folds must be a whole number from 2 to the number of rows, {len(x)}, not {folds!r}")
    if metric == "r2" and folds > len(x) // 2:
        raise ParameterError(f"r2 needs two rows in each fold: use at most {len(x) // 2} folds, or the metric 'rmse'")
    if getattr(model, "random_state", SHUFFLE_SEED) is None:
        model.random_state = SHUFFLE_SEED
    scores = []
    for unseen in np.array_split(np.random.RandomState(SHUFFLE_SEED).permutation(len(x)), folds):
        model.fit(np.delete(x, unseen, 0), np.delete(y, unseen, 0))
        scores.append(score(y[unseen], model.predict(x[unseen])))
    return float(np.mean(scores))
