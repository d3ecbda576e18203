"""Linear models. Each minimises the same objective as scikit-learn's of the same name."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import numerics, predictions, validation
from basalt_compile.ml.base import Classifier, ProbabilisticClassifier, Regressor
from basalt_compile.ml.predictions import Methods


def _least_squares(a: Array, b: Array, rows: int) -> Array:
    """The shortest w that minimises |aw - b|. Rank is judged on columns of one length, so their units do not matter."""
    lengths = np.linalg.norm(a, axis=0)
    divisors = np.where(lengths > 0, lengths, 1)[:, None]
    left, singular, right = np.linalg.svd(a / divisors.T, full_matrices=False)
    rank = int((singular > singular[0] * numerics.EPSILON * max(rows, a.shape[1], 1000)).sum())
    solution = right[:rank].T @ (left[:, :rank].T @ b / singular[:rank, None]) / divisors
    if rank >= np.count_nonzero(lengths):
        return solution * (lengths > 0)[:, None]
    spanned = np.linalg.qr(right[:rank].T * divisors).Q
    return spanned @ (spanned.T @ solution)


class _LeastSquares(Regressor):
    _several_targets = True
    fit_intercept: bool

    def _solve(self, a: Array, b: Array, rows: int) -> Array:
        return _least_squares(a, b, rows)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to one target for each row, or several."""
        with self._fitting(X) as x:
            targets, weights = self._targets(y, len(x)), validation.as_weights(sample_weight, x)
            both, features = np.column_stack([x, targets]), x.shape[1]
            center = numerics.moments(both, weights)[0] * validation.flag(self.fit_intercept, "fit_intercept")
            small = numerics.compress(both, weights, center)
            solution = self._solve(small[:, :features], small[:, features:], len(x))
            intercept = center[features:] - center[:features] @ solution
            self.coef_ = solution[:, 0] if targets.ndim == 1 else solution.T
            self.intercept_ = float(intercept[0]) if targets.ndim == 1 else intercept
        return self

    def _methods(self, x: Tensor) -> Methods:
        return predictions.linear_regressor(self, x)


@dataclass(eq=False, repr=False, kw_only=True)
class LinearRegression(_LeastSquares):
    """Ordinary least squares. Where the features are dependent, it takes the smallest coefficients that fit."""

    fit_intercept: bool = True


@dataclass(eq=False, repr=False)
class Ridge(_LeastSquares):
    """Least squares, plus `alpha` times the squared length of the coefficients."""

    alpha: float = 1.0
    _: KW_ONLY
    fit_intercept: bool = True

    def _solve(self, a: Array, b: Array, rows: int) -> Array:
        if not (alpha := validation.at_least(self.alpha, "alpha", 0)):
            return _least_squares(a, b, rows)
        left, singular, right = np.linalg.svd(a, full_matrices=False)
        return right.T @ (left.T @ b * (singular / (singular**2 + alpha))[:, None])


def _with_gradient(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """The weighted sum of a loss of scores and 0-or-1 targets, and its gradient for the coefficients."""

    @numerics.compiled(x=("rows", "axes"), targets=("rows", "scores"), weights=("rows", "scores"), w=("axes", "scores"))
    def function(x: Tensor, targets: Tensor, weights: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        total = (loss(x @ w, targets) * weights).sum()
        return total, fn.grad(total, w)

    return function


_BINARY = _with_gradient(lambda scores, targets: fn.bce_with_logits(scores, targets, reduction="none"))
_MULTINOMIAL = _with_gradient(lambda scores, targets: -targets * fn.log_softmax(scores, 1))
_SQUARED_HINGE = _with_gradient(lambda scores, targets: fn.relu(1 - (2 * targets - 1) * scores) ** 2)


@dataclass(eq=False, repr=False, kw_only=True)
class _LinearClassifier(Classifier):
    C: float = 1.0
    fit_intercept: bool = True
    class_weight: Any = None
    tol: float = 1e-7
    max_iter: int = 2000
    random_state: Any = None  # the fit draws nothing; this lets code that seeds every model run unchanged

    def _problem(self, y: Any, sample_weight: Any, x: Array) -> tuple[Array, Array, Array]:
        """A column of 0 or 1 for each score, each row's own weight, and that of its class."""
        codes, weights = self._encode(y, len(x), fewest=2), validation.as_weights(sample_weight, x)
        targets = np.eye(len(self.classes_))[:, int(len(self.classes_) == 2) :][codes]
        return targets, weights, validation.class_weights(self.class_weight, self.classes_, codes, weights)[codes]

    def _minimize(self, loss: Callable[..., Any], x: Array, targets: Array, weights: Array, *, offset: bool) -> Array:
        """The coefficients for each score. With `offset`, they are followed by an intercept that is not penalised.

        The search runs along the data's principal axes, each scaled to the same curvature. That changes the path and
        not the optimum, and is why the units of the features do not matter to it.
        """
        row_weights = weights.mean(1)
        total = row_weights.sum()
        penalty = 0 if math.inf == self.C else 1 / total / validation.at_least(self.C, "C", 0, strictly=True)
        center = numerics.moments(x, row_weights)[0] * offset
        _, singular, axes = np.linalg.svd(numerics.compress(x, row_weights / total, center), full_matrices=False)
        kept = singular > (-1 if penalty else singular[0] * numerics.EPSILON * max(x.shape))
        stretch = 1 / np.sqrt(singular[kept] ** 2 + 16 * penalty)  # near its optimum a loss curves by about 1/16
        basis = axes[kept].T * stretch
        turned, penalties = numerics.project(x, center, basis), penalty * stretch[:, None] ** 2
        if offset:
            turned, penalties = np.column_stack([turned, np.ones(len(x))]), np.vstack([penalties, [0]])
        shares = np.ascontiguousarray(np.broadcast_to(weights / total, targets.shape))

        def objective(w: Array) -> tuple[float, Array]:
            value, gradient = loss(turned, targets, shares, w)
            return float(value + np.vdot(w, penalties * w) / 2), gradient + penalties * w

        start = np.zeros((turned.shape[1], targets.shape[1]))
        limits = validation.at_least(self.tol, "tol", 0), validation.count(self.max_iter, "max_iter")
        w, self.n_iter_, converged = numerics.minimize(objective, start, *limits)
        if not converged:
            validation.warn_unconverged(f"{type(self).__name__} has not converged: raise max_iter")
        coefficients = basis @ w[: len(stretch)]
        return np.vstack([coefficients, w[-1] - center @ coefficients]).T if offset else coefficients.T

    def _keep(self, coefficients: Array, features: int) -> None:
        self.coef_, self.intercept_ = coefficients[:, :features].copy(), coefficients[:, features:].sum(1)

    def decision_function(self, X: Any) -> Array:
        """Each row's score for each class; with two classes, only that of the second."""
        return self._run("decision_function", X)


class LogisticRegression(_LinearClassifier, ProbabilisticClassifier):
    """Multinomial logistic regression, with a squared penalty that weakens as `C` grows. `C=inf` has none."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a label for each row."""
        with self._fitting(X) as x:
            targets, weights, by_class = self._problem(y, sample_weight, x)
            loss = _BINARY if targets.shape[1] == 1 else _MULTINOMIAL
            offset = validation.flag(self.fit_intercept, "fit_intercept")
            self._keep(self._minimize(loss, x, targets, (weights * by_class)[:, None], offset=offset), x.shape[1])
        return self

    def _methods(self, x: Tensor) -> Methods:
        return predictions.from_logits(predictions.affine(self, x))


class LinearSVC(_LinearClassifier):
    """A linear support vector machine for each class against the rest, with the squared hinge loss."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a label for each row."""
        with self._fitting(X) as x:
            targets, weights, by_class = self._problem(y, sample_weight, x)
            # As in LIBLINEAR, the intercept is penalised, and a class's weight counts only against the rest.
            inputs = (
                np.column_stack([x, np.ones(len(x))]) if validation.flag(self.fit_intercept, "fit_intercept") else x
            )
            weighted = weights[:, None] * np.where((targets > 0) | (targets.shape[1] == 1), by_class[:, None], 1)
            self._keep(self._minimize(_SQUARED_HINGE, inputs, targets, weighted, offset=False), x.shape[1])
        return self

    def _methods(self, x: Tensor) -> Methods:
        return predictions.from_margins(predictions.affine(self, x))
