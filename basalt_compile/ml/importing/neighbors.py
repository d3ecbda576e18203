"""scikit-learn's nearest neighbours, with its choice among points at one distance.

It pushes the points through a heap of the k nearest so far, in the order in which its tree finds them. Which of two
equally distant points stays depends on that order and on the heap's layout, so both are followed here. A branch that
the tree prunes holds no point that would have entered the heap, so nothing needs pruning.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.ml import neighbors, predictions
from basalt_compile.ml.importing.registry import predicts
from basalt_compile.ml.predictions import Methods, fitted
from basalt_compile.ops import arithmetic, indexing, leaves, reductions, scan, views

MOST_ADDED_IN_ORDER = 32  # columns; by default scikit-learn grows a tree over at most 15
_POWERS = neighbors.POWERS | {"l2": 2, "l1": 1, "cityblock": 1, "infinity": math.inf}


def _distances(x: Tensor, points: Any, name: str, p: float) -> Tensor:
    """From each row to each point, to the power p."""
    if points.shape[1] > MOST_ADDED_IN_ORDER:
        return predictions.powered_distances(x, fitted(points, name), p)
    gaps = (fn.abs(x[:, index, None] - fitted(column, name)) for index, column in enumerate(points.T))
    return _joined(list(gaps), p)


def _joined(gaps: Sequence[Tensor], p: float) -> Tensor:
    """Added in scikit-learn's order, so that the same distances come out equal."""
    return functools.reduce(fn.maximum, gaps) if p == math.inf else functools.reduce(fn.add, (gap**p for gap in gaps))


def _lower_bounds(tree: Any, x: Tensor, p: float) -> Tensor:
    """From each row to each node of a tree, to the power p."""
    _, _, nodes, bounds = tree.get_arrays()
    if len(bounds) == 1:  # balls, by their centres
        centres = predictions.distances_from_powers(_distances(x, bounds[0], "centres", p), p)
        gap = fn.maximum(centres - fitted(nodes["radius"], "radii"), 0)
        return gap if p == math.inf else gap**p
    gaps = [
        fn.maximum(fn.maximum(fitted(low, "lows") - x[:, index, None], x[:, index, None] - fitted(high, "highs")), 0)
        for index, (low, high) in enumerate(zip(bounds[0].T, bounds[1].T, strict=True))
    ]
    return _joined(gaps, p)


def _visits(tree: Any, x: Tensor, p: float) -> Tensor:
    """For each row, the points' numbers in the order of its search. A leaf is filled up with the number of points."""
    _, listed, nodes, _ = tree.get_arrays()
    count = len(nodes) // 2 + 1  # the tree is complete, so its last nodes are the leaves
    starts, ends = nodes["idx_start"][-count:, None], nodes["idx_end"][-count:, None]
    places = starts + np.arange((ends - starts).max())
    members = np.where(places < ends, np.take(listed, places, mode="clip"), len(listed))
    bounds = _lower_bounds(tree, x, p)
    right_first = (bounds[:, 1::2] > bounds[:, 2::2]).astype("int64")
    visited = fn.zeros_like(right_first[:, :1])
    for _ in range(count.bit_length() - 1):
        swapped = fn.take_along_axis(right_first, visited, 1)
        pairs = fn.stack([2 * visited + 1 + swapped, 2 * visited + 2 - swapped], 2)
        visited = pairs.reshape(x.shape[0], 2 * visited.shape[1])
    return fn.take(fitted(members, "leaves", np.int64), visited - (count - 1), 0).reshape(x.shape[0], members.size)


@lift
def _through_heap(distances: Node, k: int) -> Node:
    """The places along the rows of `distances` that a max-heap of k, given each in turn, is left with.

    A smaller value replaces the root and sinks along the path of larger children, the left of two equal ones. That
    path does not depend on the value, so all slots move at once: slot i has the children 2i + 1 and 2i + 2.
    """
    slots = np.arange(k)
    ancestors = np.maximum(((slots + 1) >> np.arange(max(k.bit_length() - 1, 1))[:, None]) - 1, 0)

    def rows(x: Node, chosen: Any) -> Node:
        return indexing.take(x, leaves.constant(np.minimum(chosen, k - 1), dtypes.INT64), 0)

    def column(values: Any) -> Node:
        return leaves.constant(values[..., None])

    def push(heap: Sequence[Node], item: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        (values, places), (value, place) = heap, item
        left, right = rows(values, 2 * slots + 1), rows(values, 2 * slots + 2)  # an only child is read twice
        own, sibling = rows(values, ancestors), rows(values, np.maximum(ancestors - 1 + 2 * (ancestors % 2), 0))
        larger = arithmetic.where(column((ancestors % 2 == 1) | (ancestors == 0)), own >= sibling, own > sibling)
        moves, child = reductions.all(larger, 0) & (values > value), arithmetic.maximum(left, right)
        rises = column(2 * slots + 1 < k) & (child > value)
        child_place = arithmetic.where(left >= right, rows(places, 2 * slots + 1), rows(places, 2 * slots + 2))
        return [
            arithmetic.where(moves, arithmetic.where(rises, child, value), values),
            arithmetic.where(moves, arithmetic.where(rises, child_place, place), places),
        ], []

    count, points = distances.shape
    empty = [views.full((k, count), math.inf, dtypes.FLOAT64), views.full((k, count), 0, dtypes.FLOAT64)]
    (_, places), _ = scan.scan(push, empty, [views.transpose(distances), leaves.iota(points, dtypes.FLOAT64)])
    return views.transpose(places)


def _nearest(model: Any, x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The powered distances to the nearest points, nearest first, and those points' numbers."""
    x, k = predictions.finite(x, model), int(model.n_neighbors)
    distances, visits = _distances(x, np.asarray(model._fit_X, np.float64), "points", p), None
    if model._tree is not None and len(model._tree.get_arrays()[2]) > 1:
        visits = _visits(model._tree, x, p)
        distances = fn.take_along_axis(fn.pad(distances, ((0, 0), (0, 1)), constant_values=math.inf), visits, 1)
    places = _through_heap(distances, k).astype("int64")
    nearest, order = fn.top_k(fn.take_along_axis(distances, places, 1), k, 1, largest=False)
    places = fn.take_along_axis(places, order, 1)
    return nearest, places if visits is None else fn.take_along_axis(visits, places, 1)


@predicts("KNeighborsClassifier KNeighborsRegressor")
def _neighbors(model: Any, x: Tensor) -> Methods:
    name, metric, settings = type(model).__name__, model.effective_metric_, model.effective_metric_params_
    p = settings["p"] if metric == "minkowski" else _POWERS.get(metric)
    if p is None or callable(model.weights) or settings.get("w") is not None or hasattr(model._fit_X, "toarray"):
        raise UnsupportedError(
            f"{name} can be imported only with dense data, a plain Minkowski distance, and weights that are 'uniform' "
            "or 'distance'"
        )
    if model.n_neighbors > model.n_samples_fit_:
        raise ParameterError(f"n_neighbors is {model.n_neighbors}, but the fit has {model.n_samples_fit_} rows")
    if not hasattr(model, "classes_"):
        return predictions.neighbors_regressor(model, *_nearest(model, x, p), np.asarray(model._y), p)
    if model.outputs_2d_:
        raise UnsupportedError(f"{name} has several labels for each row: fit a model for each")
    return predictions.neighbors_classifier(model, *_nearest(model, x, p), model._y, p)
