"""Which function turns each class of fitted model into tensors."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from basalt_compile.errors import ParameterError, UnsupportedError, import_extra
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml.base import Estimator
from basalt_compile.ml.conventions import NotFittedError
from basalt_compile.ml.importing.table import Table, kind_of
from basalt_compile.ml.predictions import Methods

Converter = Callable[[Any, Table], Methods]
Predictor = Callable[[Any, Tensor], Methods]
Transformer = Callable[[Any, Table], Table]
# By package and class name, so that no package is imported. A subclass may predict otherwise, so it does not count.
_CONVERTERS: dict[tuple[str, str], Converter] = {}
_TRANSFORMERS: dict[tuple[str, str], Transformer] = {}


def converts(names: str, package: str = "sklearn") -> Callable[[Converter], Converter]:
    """Declare the converter of some classes, whose names are separated by spaces."""

    def register(converter: Converter) -> Converter:
        _CONVERTERS.update({(package, name): converter for name in names.split()})
        return converter

    return register


def predicts(names: str) -> Callable[[Predictor], Predictor]:
    """The same, for a converter that needs only the table's numbers."""

    def register(predictor: Predictor) -> Predictor:
        converts(names)(lambda model, table: predictor(model, table.real))
        return predictor

    return register


def transforms(names: str) -> Callable[[Transformer], Transformer]:
    """Declare what some classes hand on to the next step of a pipeline."""

    def register(transformer: Transformer) -> Transformer:
        _TRANSFORMERS.update({("sklearn", name): transformer for name in names.split()})
        return transformer

    return register


def class_key(model: Any) -> tuple[str, str]:
    """The package and the name of a model's class."""
    return type(model).__module__.partition(".")[0], type(model).__name__


@contextlib.contextmanager
def library_errors() -> Iterator[None]:
    """Report what the boosters' libraries raise as Basalt's error, without their stack traces."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ not in ("XGBoostError", "LightGBMError", "TreeliteError"):
            raise
        cause = re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", str(error).partition("Stack trace")[0]).strip()
        raise UnsupportedError(
            f"{class_key(error)[0]} cannot read this model, which may be unfitted: {cause}"
        ) from error


def check(model: Any) -> None:
    """Refuse a model that is not supported, or not fitted."""
    package, name = key = class_key(model)
    if isinstance(model, Estimator):
        model._check_fitted()
    elif key not in _CONVERTERS and key not in _TRANSFORMERS:
        raise UnsupportedError(f"{name} (from {package}) cannot be imported: docs/estimators.md lists what can")
    elif name not in ("Booster", "Pipeline", "FrozenEstimator"):
        try:
            import_extra("sklearn.utils.validation", "sklearn").check_is_fitted(model)
        except AttributeError as error:
            raise NotFittedError(f"this {name} is not fitted yet: call fit first") from error
    if name.endswith("SearchCV") and not hasattr(model, "best_estimator_"):
        raise ParameterError(f"this {name} kept no model: fit it with refit=True")


def convert(model: Any, table: Table) -> Methods:
    """The result of each of a fitted model's methods."""
    check(model)
    if isinstance(model, Estimator):
        return model._methods(table.real)
    if converter := _CONVERTERS.get(class_key(model)):
        return converter(model, table)
    return {"transform": transform(model, table).result}


def transform(model: Any, table: Table) -> Table:
    """What a fitted step hands on."""
    check(model)
    if transformer := _TRANSFORMERS.get(class_key(model)):
        return transformer(model, table)
    if (values := convert(model, table).get("transform")) is None:
        raise UnsupportedError(f"{type(model).__name__} cannot be imported as a transformer")
    return replace(table.holding(values, kind_of("float64")), sparse=False)
