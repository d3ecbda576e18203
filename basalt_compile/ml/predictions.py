"""What fitted models compute, as float64 graphs.

Basalt's estimators and scikit-learn's name their fitted attributes alike, so each function here serves both. It takes
the model and the features, and gives a tensor for each of the model's methods. A classifier's `predict` is the index
of a class; `graph_of` turns that into a label.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend import leaves
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import Tensor, derived, lift
from basalt_compile.graph.dtypes import Array
from basalt_compile.ops import effects, schemas, trees
from basalt_compile.ops import leaves as leaf_nodes

Methods = dict[str, Tensor]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "logistic": fn.sigmoid,
    "relu": fn.relu,
    "tanh": fn.tanh,
}
guard, walk_trees = lift(effects.guard), lift(trees.walk_trees)


def fitted(array: Any, name: str, dtype: Any = np.float64) -> Tensor:
    """Fitted numbers. A constant of one element would be written into the C, and every refit would compile anew."""
    if np.size(array) == 1:
        return leaves.state(array, name, dtype)
    return derived(leaf_nodes.constant(array, dtype, name=name))


def finite(x: Tensor, model: Any) -> Tensor:
    """`x`, such that a call fails if it has NaN or an infinity."""
    message = f"the features have NaN or infinity, which {type(model).__name__} cannot take: impute missing values"
    return guard(x, fn.all(fn.isfinite(x)), message)


def refuse_several_labels(model: Any, several: bool) -> None:
    """Refuse a classifier that gives a row more than one label."""
    if several:
        raise UnsupportedError(f"{type(model).__name__} has several labels for each row: fit a model for each")


def has_numeric_labels(model: Any) -> bool:
    """Whether a classifier's graph can give the labels themselves."""
    return bool(model.classes_.dtype.kind in "biuf")


def _classes(model: Any, method: str) -> tuple[schemas.Label, ...]:
    """The classes that a method's result is about. One that has a score for each pair of them has none."""
    labels: Any = getattr(model, "classes_", ())
    by_pairs = method == "decision_function" and getattr(model, "decision_function_shape", "") == "ovo"
    if not len(labels) or method == "transform" or (by_pairs and len(labels) > 2):
        return ()
    return tuple(labels.tolist() if has_numeric_labels(model) else map(str, labels))


def graph_of(model: Any, x: Tensor, methods: Methods, method: str) -> Graph:
    """One method as a graph. Tensors hold no text, so a string label stays an index into `classes_`."""
    if not isinstance(method, str) or method not in methods:
        raise ParameterError(f"{type(model).__name__} has no method {method!r}: use one of {', '.join(methods)}")
    result, classes = methods[method], _classes(model, method)
    if method == "predict" and classes and has_numeric_labels(model):
        labels = model.classes_
        if labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels))):
            result = result.astype(labels.dtype)
        else:
            result = fn.take(fitted(labels, "classes", labels.dtype), result, 0)
    if result.shape[1:] not in ((), (len(classes),)):
        classes = ()
    return Graph([x], lift(schemas.explained)(result, schemas.Meaning(type(model).__name__, method, classes)))


def single(values: Tensor) -> Tensor:
    """A table of one column as a vector, and any other as it is."""
    return values[:, 0] if values.shape[1] == 1 else values


def from_probabilities(probabilities: Tensor) -> Methods:
    """The methods of a classifier that gives probabilities."""
    return {
        "predict": probabilities.argmax(1),
        "predict_proba": probabilities,
        "predict_log_proba": fn.log(probabilities),
    }


def from_margins(scores: Tensor) -> Methods:
    """The methods of a classifier with a score for each class, or only for the second of two."""
    chosen = (scores[:, 0] > 0).astype("int64") if scores.shape[1] == 1 else scores.argmax(1)
    return {"predict": chosen, "decision_function": single(scores)}


def from_logits(scores: Tensor) -> Methods:
    """The same, where the scores are log-odds."""
    if scores.shape[1] != 1:
        probabilities, logarithms = fn.softmax(scores, 1), fn.log_softmax(scores, 1)
    else:
        both = scores * np.array([-1.0, 1.0])
        probabilities, logarithms = fn.sigmoid(both), -fn.softplus(-both)
    return from_margins(scores) | {"predict_proba": probabilities, "predict_log_proba": logarithms}


def affine(model: Any, x: Tensor) -> Tensor:
    """A linear model's scores, with a column for each row of `coef_`."""
    weights = np.atleast_2d(model.coef_.toarray() if hasattr(model.coef_, "toarray") else model.coef_)
    intercept = np.broadcast_to(np.ravel(model.intercept_), len(weights))
    return finite(x, model) @ fitted(weights.T, "linear.coef") + fitted(intercept, "linear.intercept")


def linear_regressor(model: Any, x: Tensor) -> Methods:
    """Least squares and its kin."""
    scores = affine(model, x)
    return {"predict": scores[:, 0] if model.coef_.ndim == 1 else scores}


def network(model: Any, x: Tensor) -> Tensor:
    """The last layer of a multilayer perceptron, before its activation."""
    x = finite(x, model)
    for index, (weight, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
        x = ACTIVATIONS[model.activation](x) if index else x
        x = x @ fitted(weight, f"layer{index}.weight") + fitted(bias, f"layer{index}.bias")
    return x


def network_classifier(model: Any, x: Tensor) -> Methods:
    """A multilayer perceptron's classes."""
    return {name: value for name, value in from_logits(network(model, x)).items() if name != "decision_function"}


def joint_likelihoods(model: Any, x: Tensor) -> Tensor:
    """Gaussian naive Bayes: the logarithm of each class's prior times its density."""
    with np.errstate(divide="ignore"):
        offsets = np.log(model.class_prior_) - 0.5 * np.log(2 * math.pi * model.var_).sum(1)
    squares = fn.square(finite(x, model)[:, None, :] - fitted(model.theta_, "theta")) / fitted(model.var_, "var")
    return fitted(offsets, "offsets") - 0.5 * squares.sum(2)


def squared_distances(x: Tensor, points: Tensor) -> Tensor:
    """From each row to each point. |x|² - 2x·p + |p|² would be faster, but loses what lies far from the origin."""
    return fn.square(x[:, None, :] - points).sum(2)


def powered_distances(x: Tensor, points: Tensor, p: float) -> Tensor:
    """The Minkowski distance from each row to each point, before its root is taken."""
    gaps = fn.abs(x[:, None, :] - points)
    return gaps.max(2) if p == math.inf else (gaps**p).sum(2)


def distances_from_powers(powers: Tensor, p: float) -> Tensor:
    """The roots of `powered_distances`."""
    return powers if p == math.inf else powers ** (1 / p)


def _neighbor_weights(model: Any, nearest: Tensor, p: float) -> Tensor:
    if model.weights != "distance":
        return fn.ones_like(nearest)
    distances = distances_from_powers(nearest, p)
    return fn.where(distances[:, :1] == 0, (distances == 0).astype("float64"), 1 / distances)


def neighbors_classifier(model: Any, nearest: Tensor, indices: Tensor, codes: Array, p: float) -> Methods:
    """The vote of the points at these indices, whose powered distances are in ascending order."""
    weights = _neighbor_weights(model, nearest, p)
    chosen = fn.take(fitted(codes, "labels", np.int64), indices, 0)[:, :, None] == fn.arange(len(model.classes_))
    votes = fn.where(chosen, weights[:, :, None], 0).sum(1)
    return {"predict": votes.argmax(1), "predict_proba": votes / votes.sum(1, keepdims=True)}


def neighbors_regressor(model: Any, nearest: Tensor, indices: Tensor, targets: Array, p: float) -> Methods:
    """The mean target of such points."""
    weights = _neighbor_weights(model, nearest, p)
    weights = weights if targets.ndim == 1 else weights[:, :, None]
    return {"predict": (fn.take(fitted(targets, "targets"), indices, 0) * weights).sum(1) / weights.sum(1)}


def clusters(model: Any, x: Tensor) -> Methods:
    """The nearest centre, and the distance to each."""
    squares = squared_distances(finite(x, model), fitted(model.cluster_centers_, "centers"))
    return {"predict": squares.argmin(1).astype("int32"), "transform": fn.sqrt(squares)}


def whitening_scale(model: Any) -> Array:
    """What each principal component is divided by."""
    deviations = np.maximum(np.sqrt(model.explained_variance_), np.finfo(model.explained_variance_.dtype).eps)
    return deviations if model.whiten else np.ones_like(deviations)


def components(model: Any, x: Tensor) -> Methods:
    """The coordinates along the principal components."""
    axes = model.components_.T / whitening_scale(model)
    return {"transform": (finite(x, model) - fitted(model.mean_, "pca.mean")) @ fitted(axes, "pca.components")}
