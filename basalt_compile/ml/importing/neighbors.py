"""scikit-learn's nearest neighbours, searched in its own tree so that ties fall the same way."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import neighbors, predictions
from basalt_compile.ml.importing.registry import predicts
from basalt_compile.ml.predictions import Methods, fitted
from basalt_compile.ops import nearest

MOST_ADDED_IN_ORDER = 32  # columns; by default scikit-learn grows a tree over at most 15
_POWERS = neighbors.POWERS | {"l2": 2, "l1": 1, "cityblock": 1, "infinity": math.inf}
_search = lift(nearest.nearest)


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


def _leaves(model: Any) -> Array:
    """The numbers of the points in each leaf, filled up to whole blocks with the number of points."""
    listed, starts, ends = np.arange(model.n_samples_fit_), np.zeros((1, 1), int), np.array([[model.n_samples_fit_]])
    if model._tree is not None:
        _, listed, nodes, _ = model._tree.get_arrays()
        starts, ends = (nodes[name][len(nodes) // 2 :, None] for name in ("idx_start", "idx_end"))
    places = starts + np.arange(math.ceil((ends - starts).max() / nearest.LANES) * nearest.LANES)
    return np.where(places < ends, np.take(listed, places, mode="clip"), len(listed))


def _nearest(model: Any, x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The powered distances to the nearest points, nearest first, and those points' numbers."""
    x, members = predictions.finite(x, model), _leaves(model)
    padded = np.pad(np.asarray(model._fit_X, np.float64), ((0, 1), (0, 0)), constant_values=math.inf)
    points = fitted(padded[members.reshape(len(members), -1, nearest.LANES)].swapaxes(2, 3), "points")
    bounds = _lower_bounds(model._tree, x, p) if len(members) > 1 else fn.zeros_like(x[:, :1])
    heap = _search(x, points, bounds, model.n_neighbors, p)
    distances, order = fn.top_k(heap[:, 0], model.n_neighbors, 1, largest=False)
    places = fn.take_along_axis(heap[:, 1].astype("int64"), order, 1)
    return distances, fn.take(fitted(members.ravel(), "members", np.int64), places)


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
    predictions.refuse_several_labels(model, model.outputs_2d_)
    return predictions.neighbors_classifier(model, *_nearest(model, x, p), model._y, p)
