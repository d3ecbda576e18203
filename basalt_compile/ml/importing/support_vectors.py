"""scikit-learn's support vector machines with kernels, which are LIBSVM's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor, derived, lift
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.ml import predictions
from basalt_compile.ml.importing.registry import predicts
from basalt_compile.ml.predictions import Methods, fitted
from basalt_compile.ops import scan

# LIBSVM's limits, when it turns the probabilities within each pair of classes into those among all.
LEAST_PROBABILITY, TOLERANCE, SWEEPS = 1e-7, 0.005, 100


def _dense(matrix: Any) -> Array:
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


def _decisions(model: Any, x: Tensor, weights: Array) -> Tensor:
    """Sums of the kernel's values, by weights[support vectors, decisions]."""
    if model.kernel not in ("linear", "poly", "rbf", "sigmoid"):
        raise UnsupportedError(
            f"the kernel {model.kernel!r} cannot be imported: only linear, poly, rbf and sigmoid can"
        )
    x, vectors = predictions.finite(x, model), _dense(model.support_vectors_)
    intercept, gamma = fitted(model._intercept_, "svm.intercept"), fitted(model._gamma, "svm.gamma")
    if model.kernel == "linear":
        return x @ fitted(vectors.T @ weights, "svm.coef") + intercept
    if model.kernel == "rbf":
        values = fn.exp(-gamma * predictions.squared_distances(x, fitted(vectors, "svm.vectors")))
    else:
        products = gamma * (x @ fitted(vectors.T, "svm.vectors")) + float(model.coef0)
        values = products ** int(model.degree) if model.kernel == "poly" else fn.tanh(products)
    return values @ fitted(weights, "svm.weights") + intercept


@predicts("SVR NuSVR")
def _regressor(model: Any, x: Tensor) -> Methods:
    return {"predict": _decisions(model, x, _dense(model._dual_coef_).T)[:, 0]}


@predicts("OneClassSVM")
def _one_class(model: Any, x: Tensor) -> Methods:
    scores = _decisions(model, x, _dense(model._dual_coef_).T)[:, 0]
    return {
        "predict": 2 * (scores > 0).astype("int64") - 1,
        "decision_function": scores,
        "score_samples": scores + fitted(model.offset_, "svm.offset"),
    }


def _coupled(beats: Tensor, count: int) -> Tensor:
    """Probabilities from beats[rows, i, j], that of class i against class j, by Wu, Lin and Weng's second method.

    LIBSVM stops well short of the optimum, so these are its steps: each sweep improves one class after another, and a
    row that is within the tolerance at the start of a sweep stays as it is.
    """
    identity, loses = np.eye(count), fn.swapaxes(beats, 1, 2)
    q = fn.square(loses).sum(2, keepdims=True) * identity - beats * loses

    def step(carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        p, moving, chosen = map(derived, (*carries, *items))
        qp = (q * p[:, None, :]).sum(2)
        errors = (p * qp).sum(1, keepdims=True) - qp
        moving = fn.where(chosen[0] > 0, fn.abs(errors).max(1, keepdims=True) >= TOLERANCE / count, moving)
        change = (errors / (q * identity).sum(2) * chosen).sum(1, keepdims=True)
        return [fn.where(moving, (p + change * chosen) / (1 + change), p)._node, moving._node], []

    def loop(start: Node, moving: Node, order: Node) -> Node:
        return scan.scan(step, [start, moving], [order])[0][0]

    start, order = fn.ones_like(beats[:, 0]) / count, np.tile(identity, (max(SWEEPS, count), 1))
    return lift(loop)(start, start[:, :1] > 0, fitted(order, "svm.order"))


@predicts("SVC NuSVC")
def _classifier(model: Any, x: Tensor) -> Methods:
    count, coefficients = len(model.classes_), _dense(model._dual_coef_)
    first, second = np.triu_indices(count, 1)
    # A support vector has a coefficient for each class but its own.
    owners = np.repeat(np.arange(count), model._n_support)[:, None]
    weights = (owners == first) * coefficients[second - 1].T + (owners == second) * coefficients[first].T
    decisions = _decisions(model, x, weights)  # above 0 for the first class of a pair
    firsts, seconds = np.eye(count)[first], np.eye(count)[second]
    signs = fitted(firsts - seconds, "svm.signs")

    def votes(won: Tensor) -> Tensor:
        return won.astype("float64") @ signs + fitted(seconds.sum(0), "svm.votes")

    methods = {"predict": votes(decisions > 0).argmax(1), "decision_function": decisions}
    if count == 2:
        methods["decision_function"] = -decisions[:, 0]
    elif model.decision_function_shape == "ovr":
        confidence = decisions @ signs
        methods["decision_function"] = scores = votes(decisions >= 0) + confidence / (3 * (fn.abs(confidence) + 1))
        methods |= {"predict": scores.argmax(1)} if model.break_ties else {}
    if len(model._probA):
        chances = fn.sigmoid(-(decisions * fitted(model._probA, "svm.a") + fitted(model._probB, "svm.b")))
        chances = fn.clip(chances, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
        places = np.full((count, count), 2 * len(first))
        places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
        listed = fn.pad(fn.concatenate([chances, 1 - chances], 1), ((0, 0), (0, 1)))
        probabilities = _coupled(fn.take(listed, fitted(places, "svm.pairs", np.int64), 1), count)
        methods = predictions.from_probabilities(probabilities) | methods
    return methods
