"""Scores of predictions. Larger is always better."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.graph.dtypes import Array


def accuracy(truth: Array, predicted: Array, weights: Array | None = None) -> float:
    """The share of labels that are right."""
    return float(np.average(truth == predicted, weights=weights))


def macro_f1(truth: Array, predicted: Array) -> float:
    """The mean F1 score of the labels that occur in either."""
    _, codes = np.unique(np.concatenate([truth, predicted]), return_inverse=True)
    occurrences = np.bincount(codes)
    hits = np.bincount(codes[: len(truth)], truth == predicted, len(occurrences))
    return float(np.mean(2 * hits / occurrences))


def _as_columns(truth: Array, predicted: Array) -> tuple[Array, Array]:
    if truth.size != predicted.size:
        raise ShapeError(f"the targets are {truth.shape}, but the model predicts {predicted.shape}")
    return truth.reshape(len(truth), -1), predicted.reshape(len(truth), -1)


def r2(truth: Array, predicted: Array, weights: Array | None = None) -> float:
    """The share of the variance explained, averaged over targets. A constant target scores 1 if it is met, else 0."""
    truth, predicted = _as_columns(truth, predicted)
    error = np.average((truth - predicted) ** 2, 0, weights)
    shifted = truth - truth[0]
    spread = np.average((shifted - np.average(shifted, 0, weights)) ** 2, 0, weights)
    return float(np.mean(np.where(spread > 0, 1 - error / np.where(spread > 0, spread, 1), error == 0)))


def negated_rmse(truth: Array, predicted: Array) -> float:
    """Minus the root of the mean squared error, averaged over targets."""
    truth, predicted = _as_columns(truth, predicted)
    return -float(np.sqrt(np.mean((truth - predicted) ** 2, 0)).mean())


METRICS: dict[str, dict[str, Callable[[Array, Array], float]]] = {
    "classification": {"accuracy": accuracy, "macro_f1": macro_f1},
    "regression": {"r2": r2, "rmse": negated_rmse},
}
