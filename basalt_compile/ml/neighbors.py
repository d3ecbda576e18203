"""Prediction from the nearest training rows, found by measuring the distance to them all."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import predictions, validation
from basalt_compile.ml.base import Estimator, ProbabilisticClassifier, Regressor
from basalt_compile.ml.predictions import Methods

DISTANCES_AT_ONCE = 1 << 22  # 32 MB of workspace
POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": math.inf}


@dataclass(eq=False, repr=False)
class _Neighbors(Estimator):
    n_neighbors: int = 5
    _: KW_ONLY
    weights: str = "uniform"
    p: float = 2
    metric: str = "minkowski"

    def _power(self) -> float:
        """The exponent of the distance, once the options are checked."""
        validation.one_of(self.weights, "weights", ("uniform", "distance"))
        if validation.count(self.n_neighbors, "n_neighbors") > len(self.points_):
            raise ParameterError(f"n_neighbors is {self.n_neighbors}, but the fit has n_samples = {len(self.points_)}")
        if validation.one_of(self.metric, "metric", ("minkowski", *POWERS)) in POWERS:
            return POWERS[self.metric]
        return math.inf if self.p == math.inf else validation.at_least(self.p, "p", 0, strictly=True)

    def _remember(self, x: Array, targets: Array) -> None:
        self.points_, self.targets_, self.n_samples_fit_ = x.copy(), targets.copy(), len(x)
        self._power()

    def _nearest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = predictions.fitted(self.points_, "points")
        powers = predictions.powered_distances(predictions.finite(x, self), points, self._power())
        nearest, indices = fn.top_k(powers, self.n_neighbors, 1, largest=False)
        return nearest, indices

    def _run(self, method: str, table: Any) -> Array:
        x = self._features(table)
        function, rows = self._function(method), max(DISTANCES_AT_ONCE // len(self.points_), 1)
        return np.concatenate([function(x[start : start + rows]) for start in range(0, max(len(x), 1), rows)])


class KNeighborsClassifier(_Neighbors, ProbabilisticClassifier):
    """The vote of the nearest rows, equal or by inverse distance. Of rows at one distance, the earlier is nearer."""

    def fit(self, X: Any, y: Any) -> Self:
        """Keep the rows and their labels."""
        with self._fitting(X) as x:
            self._remember(x, self._encode(y, len(x)))
        return self

    def _methods(self, x: Tensor) -> Methods:
        return predictions.neighbors_classifier(self, *self._nearest(x), self.targets_, self._power())


class KNeighborsRegressor(_Neighbors, Regressor):
    """The mean target of the nearest rows, equal or by inverse distance."""

    _several_targets = True

    def fit(self, X: Any, y: Any) -> Self:
        """Keep the rows and their targets."""
        with self._fitting(X) as x:
            self._remember(x, self._targets(y, len(x)))
        return self

    def _methods(self, x: Tensor) -> Methods:
        return predictions.neighbors_regressor(self, *self._nearest(x), self.targets_, self._power())
