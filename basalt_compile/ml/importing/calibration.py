"""scikit-learn's calibrated classifiers."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import lookups
from basalt_compile.ml.importing.registry import convert, converts
from basalt_compile.ml.importing.table import Table, columns
from basalt_compile.ml.predictions import Methods, fitted

SMOOTHING = 1e-12  # what temperature scaling adds to a probability before its logarithm


def _each_class(calibrated: Any, scores: Tensor) -> Tensor:
    """Each column of scores through its own calibrator."""
    parts = calibrated.calibrators
    if calibrated.method == "sigmoid":
        slopes, offsets = fitted([each.a_ for each in parts], "slopes"), fitted([each.b_ for each in parts], "offsets")
        return fn.sigmoid(-(slopes * scores + offsets))
    dtype, knots = parts[0].X_thresholds_.dtype, [each.X_thresholds_ for each in parts]
    chances = lookups.interpolate(scores.astype(dtype).astype("float64"), knots, [each.y_thresholds_ for each in parts])
    return chances.astype(dtype).astype("float64")


def _probabilities(calibrated: Any, table: Table) -> Tensor:
    model, count = calibrated.estimator, len(calibrated.classes)
    methods, has_margins = convert(model, table), hasattr(model, "decision_function")
    scores = methods["decision_function" if has_margins else "predict_proba"]
    scores = scores[:, None] if len(scores.shape) == 1 else scores
    if calibrated.method == "temperature":
        if not has_margins:
            scores = fn.concatenate([1 - scores[:, 1:], scores[:, 1:]], 1) if count == 2 else scores
            scores = fn.log(scores + SMOOTHING)
        elif scores.shape[1] == 1:
            scores = fn.concatenate([-scores, scores], 1)
        return fn.softmax(fitted(float(calibrated.calibrators[0].beta_), "beta") * scores, 1)
    if count == 2:
        second = _each_class(calibrated, scores[:, -1:])
        return fn.concatenate([1 - second, second], 1)
    # A class that a fold lacked has no calibrator, and takes the zero after the others.
    used = len(calibrated.calibrators)
    places = np.full(count, used)
    places[np.searchsorted(calibrated.classes, model.classes_)[:used]] = np.arange(used)
    scores = scores[:, -1:] if len(model.classes_) == 2 else scores[:, :used]
    chances = columns(fn.pad(_each_class(calibrated, scores), ((0, 0), (0, 1))), places)
    total = chances.sum(1, keepdims=True)
    return fn.where(total == 0, 1 / count, chances / total)


@converts("CalibratedClassifierCV")
def _calibrated(model: Any, table: Table) -> Methods:
    folds = [_probabilities(each, table) for each in model.calibrated_classifiers_]
    return predictions.from_probabilities(functools.reduce(fn.add, folds) / len(folds))
