"""scikit-learn's base classes. Without the package they are stand-ins, so that a saved estimator still predicts."""

from __future__ import annotations

from typing import Any

from basalt_compile.errors import ParameterError, import_extra

__all__ = [
    "BaseEstimator",
    "ClassNamePrefixFeaturesOutMixin",
    "ClassifierMixin",
    "ClusterMixin",
    "NotFittedError",
    "RegressorMixin",
    "TransformerMixin",
    "require",
]


def require(*_: Any, **__: Any) -> None:
    """Fail unless scikit-learn is installed."""
    import_extra("sklearn", "sklearn")


try:
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        ClusterMixin,
        RegressorMixin,
        TransformerMixin,
    )
    from sklearn.exceptions import NotFittedError as _NotFitted
except ImportError:
    BaseEstimator = type("BaseEstimator", (), {"get_params": require, "set_params": require})
    ClassifierMixin = RegressorMixin = type("Scoring", (), {"score": require})
    ClusterMixin = type("ClusterMixin", (), {"fit_predict": require})
    TransformerMixin = type("TransformerMixin", (), {"fit_transform": require, "set_output": require})
    ClassNamePrefixFeaturesOutMixin = type("Naming", (), {"get_feature_names_out": require})
    _NotFitted = AttributeError


class NotFittedError(ParameterError, _NotFitted):
    """A model is used before it is fitted."""
