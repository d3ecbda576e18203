"""Which function turns each class of fitted model into tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from basalt_compile.errors import ParameterError, UnsupportedError, import_extra
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import validation
from basalt_compile.ml.base import Estimator
from basalt_compile.ml.predictions import Methods

Converter = Callable[[Any, Tensor], Methods]
# By package and class name, so that no package is imported. A subclass may predict otherwise, so it does not count.
_CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(names: str, package: str = "sklearn") -> Callable[[Converter], Converter]:
    """Declare the converter of some classes, whose names are separated by spaces."""

    def register(converter: Converter) -> Converter:
        _CONVERTERS.update({(package, name): converter for name in names.split()})
        return converter

    return register


def class_key(model: Any) -> tuple[str, str]:
    """The package and the name of a model's class."""
    return type(model).__module__.partition(".")[0], type(model).__name__


def _converter(model: Any) -> Converter:
    """The converter of a model that is supported and fitted."""
    if isinstance(model, Estimator):
        model._check_fitted()
        return type(model)._methods
    package, name = class_key(model)
    if (package, name) not in _CONVERTERS:
        raise UnsupportedError(f"{name} (from {package}) cannot be imported: docs/estimators.md lists what can")
    if name not in ("Booster", "Pipeline"):
        try:
            import_extra("sklearn.utils.validation", "sklearn").check_is_fitted(model)
        except AttributeError as error:
            raise validation.not_fitted(f"this {name} is not fitted yet: call fit first") from error
    return _CONVERTERS[package, name]


def convert(model: Any, x: Tensor) -> Methods:
    """The result of each of a fitted model's methods."""
    return _converter(model)(model, x)


def feature_count(model: Any) -> int:
    """How many columns a fitted model takes."""
    _converter(model)
    for step in (step for _, step in getattr(model, "steps", [("", model)])):
        if hasattr(step, "n_features_in_"):
            return int(step.n_features_in_)
        if class_key(step) == ("xgboost", "Booster"):
            return int(step.num_features())
        if class_key(step) == ("lightgbm", "Booster"):
            return int(step.num_feature())
        if step not in (None, "passthrough"):
            _converter(step)
    raise ParameterError(f"this {type(model).__name__} does not know its number of features: call fit first")
