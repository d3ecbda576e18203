"""Gaussian naive Bayes."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.columns import as_numbers
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import numerics, predictions, validation
from basalt_compile.ml.base import ProbabilisticClassifier
from basalt_compile.ml.predictions import Methods


@dataclass(eq=False, repr=False, kw_only=True)
class GaussianNB(ProbabilisticClassifier):
    """Takes the features as independent and normal within each class.

    Every variance is raised by `var_smoothing` times that of the widest feature.
    """

    priors: Any = None
    var_smoothing: float = 1e-9

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a label for each row."""
        with self._fitting(X) as x:
            codes, weights = self._encode(y, len(x)), validation.as_weights(sample_weight, x)
            self.class_count_ = np.bincount(codes, weights)
            self.class_prior_ = self._priors()
            overall = numerics.moments(x, weights)
            by_class = [
                numerics.moments(x[codes == code], weights[codes == code]) if total else overall
                for code, total in enumerate(self.class_count_)
            ]
            self.epsilon_ = validation.at_least(self.var_smoothing, "var_smoothing", 0) * float(overall[1].max() or 1)
            self.theta_ = np.array([mean for mean, _ in by_class])
            self.var_ = np.array([variance for _, variance in by_class]) + self.epsilon_
            if not self.var_.all():
                raise ParameterError("a feature is constant within a class, so var_smoothing must be above 0")
        return self

    def _priors(self) -> Array:
        if self.priors is None:
            return self.class_count_ / self.class_count_.sum()
        priors = as_numbers(self.priors, "priors").copy()
        if priors.shape != self.classes_.shape or (priors < 0).any() or not np.isclose(priors.sum(), 1):
            raise ParameterError(f"priors must be {len(self.classes_)} probabilities that sum to 1, not {self.priors}")
        return priors

    def _methods(self, x: Tensor) -> Methods:
        joint = predictions.joint_likelihoods(self, x)
        return {
            "predict": joint.argmax(1),
            "predict_proba": fn.softmax(joint, 1),
            "predict_log_proba": fn.log_softmax(joint, 1),
        }
