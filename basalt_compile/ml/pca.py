"""Principal component analysis."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import numerics, predictions, validation
from basalt_compile.ml.base import Transformer
from basalt_compile.ml.predictions import Methods


@dataclass(eq=False, repr=False)
class PCA(Transformer):
    """Projects rows onto their axes of greatest variance.

    `n_components` is a number of axes, the share of the variance to keep, or None for all.
    """

    n_components: float | None = None
    _: KW_ONLY
    whiten: bool = False
    random_state: Any = None  # the fit draws nothing; this lets code that seeds every model run unchanged

    def _kept(self, ratios: Array, shape: tuple[int, ...]) -> int:
        if self.n_components is None:
            return len(ratios)
        if isinstance(self.n_components, float | np.floating) and 0 < self.n_components < 1:
            return min(int(np.searchsorted(np.cumsum(ratios), self.n_components, "right")) + 1, len(ratios))
        if (kept := validation.count(self.n_components, "n_components, unless it is a share below 1,")) > len(ratios):
            raise ParameterError(
                f"n_components is {kept}, but X has n_samples = {shape[0]} and n_features = {shape[1]}"
            )
        return kept

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the axes."""
        with self._fitting(X) as x:
            validation.flag(self.whiten, "whiten")
            if len(x) < 2:
                raise ShapeError("PCA needs two rows or more, but X has 1 sample")
            weights = np.ones(len(x))
            self.mean_ = numerics.moments(x, weights)[0]
            _, singular, axes = np.linalg.svd(numerics.compress(x, weights, self.mean_), full_matrices=False)
            axes *= np.sign(np.take_along_axis(axes, np.abs(axes).argmax(1)[:, None], 1))  # as scikit-learn signs them
            variances = singular**2 / (len(x) - 1)
            ratios = variances / (variances.sum() or 1)
            self.n_components_ = kept = self._kept(ratios, x.shape)
            self.components_, self.singular_values_ = axes[:kept].copy(), singular[:kept]
            self.explained_variance_, self.explained_variance_ratio_ = variances[:kept], ratios[:kept]
        return self

    def inverse_transform(self, X: Any) -> Array:
        """The rows that have these coordinates."""
        self._check_fitted()
        x = validation.as_features(X, "PCA", allow_nan=False)
        if x.shape[1] != self.n_components_:
            raise ShapeError(f"X has {x.shape[1]} columns, but there are {self.n_components_} components")
        axes = self.components_ * predictions.whitening_scale(self)[:, None]
        return numerics.project(x, np.zeros(len(axes)), axes) + self.mean_

    def _methods(self, x: Tensor) -> Methods:
        return predictions.components(self, x)
