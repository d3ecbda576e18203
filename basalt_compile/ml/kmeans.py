"""K-means by Lloyd's method, started by greedy k-means++."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.columns import as_numbers
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import conventions, numerics, predictions, validation
from basalt_compile.ml.base import Transformer
from basalt_compile.ml.predictions import Methods

AUTOMATIC_STARTS = 10


@numerics.compiled(x=("rows", "columns"), candidates=("candidates", "columns"), nearest=("rows",))
def _try_centers(x: Tensor, candidates: Tensor, nearest: Tensor) -> tuple[Tensor, Tensor]:
    """With each candidate as one more centre, the squared distance from each row to its nearest, and their sum."""
    squares = fn.minimum(predictions.squared_distances(candidates, x), nearest)
    return squares, squares.sum(1)


@numerics.compiled(x=("rows", "columns"), centers=("clusters", "columns"))
def _assign(x: Tensor, centers: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's cluster and squared distance to it, and each cluster's mean and size."""
    squares = predictions.squared_distances(x, centers)
    labels = squares.argmin(1)
    members = (fn.arange(centers.shape[0])[:, None] == labels).astype("float64")
    counts = members.sum(1)
    return labels, squares.min(1), members @ x / fn.maximum(counts, 1)[:, None], counts


def _spread_out(x: Array, clusters: int, random: np.random.Generator) -> Array:
    """Each centre is the best of a few rows, drawn in proportion to their squared distance from the earlier ones."""
    chosen: list[int] = []
    nearest = np.full(len(x), np.inf)
    for _ in range(clusters):
        total = nearest.sum()
        chances = nearest / total if 0 < total < np.inf else None
        candidates = random.choice(len(x), 2 + int(math.log(clusters)) if chosen else 1, p=chances)
        squares, totals = _try_centers(x, x[candidates], nearest)
        chosen.append(candidates[totals.argmin()])
        nearest = squares[totals.argmin()]
    return x[chosen]


def _descend(x: Array, centers: Array, tolerance: float, most_steps: int) -> tuple[float, Array, Array, int]:
    """The inertia, centres, labels and number of steps where Lloyd's method comes to rest."""
    steps, moved = 0, math.inf
    while True:
        labels, squares, means, counts = _assign(x, centers)
        if steps == most_steps or moved <= tolerance:
            return float(squares.sum()), centers, labels, steps
        if len(empty := np.flatnonzero(counts == 0)):
            means[empty] = x[np.argsort(squares)[-len(empty) :]]
        steps, moved, centers = steps + 1, float(((means - centers) ** 2).sum()), means


@dataclass(eq=False, repr=False)
class KMeans(conventions.ClusterMixin, Transformer):
    """Clusters around `n_clusters` centres: the best of `n_init` starts. `transform` gives the distance to each."""

    n_clusters: int = 8
    _: KW_ONLY
    init: Any = "k-means++"
    n_init: int | str = "auto"
    max_iter: int = 300
    tol: float = 1e-4
    random_state: Any = None

    def _starts(self, x: Array) -> list[Array]:
        clusters = validation.count(self.n_clusters, "n_clusters")
        if clusters > len(x):
            raise ParameterError(f"n_clusters is {clusters}, but X has only n_samples = {len(x)}")
        if not isinstance(self.init, str):
            given = as_numbers(self.init, "init")
            if given.shape != (clusters, x.shape[1]) or not np.isfinite(given).all():
                raise ShapeError(f"init must be {clusters} finite centres of {x.shape[1]} features, not {given.shape}")
            return [given]
        starts = range(AUTOMATIC_STARTS if self.n_init == "auto" else validation.count(self.n_init, "n_init"))
        random = validation.generator(self.random_state)
        if validation.one_of(self.init, "init", ("k-means++", "random")) == "random":
            return [x[random.choice(len(x), clusters, replace=False)] for _ in starts]
        return [_spread_out(x, clusters, random) for _ in starts]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the centres."""
        with self._fitting(X) as x:
            tolerance = validation.at_least(self.tol, "tol", 0) * numerics.moments(x, np.ones(len(x)))[1].mean()
            most_steps = validation.count(self.max_iter, "max_iter")
            runs = (_descend(x, centers, tolerance, most_steps) for centers in self._starts(x))
            self.inertia_, self.cluster_centers_, labels, self.n_iter_ = min(runs, key=lambda run: run[0])
            self.labels_ = labels.astype(np.int32)
            if (found := len(np.unique(labels))) < self.n_clusters:
                validation.warn_unconverged(f"only {found} distinct clusters were found: X has repeated rows")
        return self

    def predict(self, X: Any) -> Array:
        """The cluster of each row."""
        return self._run("predict", X)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the sum of squared distances from the rows to their centres."""
        return -float((self._run("transform", X).min(1) ** 2).sum())

    def _methods(self, x: Tensor) -> Methods:
        return predictions.clusters(self, x)
