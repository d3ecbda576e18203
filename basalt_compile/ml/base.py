"""What all estimators share: scikit-learn's base classes, and prediction through compiled graphs."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend import columns, leaves
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import conventions, predictions, validation
from basalt_compile.ml.predictions import Methods
from basalt_compile.ops import schemas

# Compiled functions stay out of an estimator's attributes, which are what is pickled, copied and saved.
_FUNCTIONS = weakref.WeakKeyDictionary["Estimator", dict[str, Function]]()


def is_fitted_name(name: str) -> bool:
    """Whether an attribute is one that `fit` sets. They all end in an underscore, and hold only plain data."""
    return name.endswith("_") and not name.startswith("_")


class Estimator(conventions.BaseEstimator):
    """A model with options, which `fit` gives attributes and `_methods` turns into graphs."""

    _takes_nan: ClassVar[bool] = False
    _several_targets: ClassVar[bool] = False
    n_features_in_: int

    def __setattr__(self, name: str, value: Any) -> None:
        _FUNCTIONS.pop(self, None)  # they were compiled from the attributes as they were
        super().__setattr__(name, value)

    def set_params(self, **params: Any) -> Self:
        """Change options for the next `fit`."""
        with validation.as_parameter_errors():
            return super().set_params(**params)

    def to_graph(self, method: str = "predict") -> Graph:
        """A method of the fitted model, as a graph of one float64 input, `features`, with any number of rows.

        String labels come out as indices into `classes_`.
        """
        self._check_fitted()
        x = leaves.input("features", ("batch", self.n_features_in_), "float64")
        return predictions.graph_of(self, x, self._methods(lift(schemas.with_schema)(x, self._schema())), method)

    def _schema(self) -> schemas.Schema:
        return schemas.of_numbers(self.n_features_in_, getattr(self, "feature_names_in_", None))

    def _methods(self, x: Tensor) -> Methods:
        raise NotImplementedError

    @contextlib.contextmanager
    def _fitting(self, table: Any) -> Iterator[Array]:
        """Give the checked features to a block that fits. If it fails, the estimator stays as it was."""
        conventions.require()
        x = validation.as_features(table, type(self).__name__, allow_nan=self._takes_nan, fitting=True)
        before = self.__dict__
        self.__dict__ = {name: value for name, value in before.items() if not is_fitted_name(name)}
        try:
            with validation.as_parameter_errors():
                yield x
        except BaseException:
            self.__dict__ = before
            raise
        self.n_features_in_ = x.shape[1]
        if (names := columns.labels_of(table)) and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise conventions.NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")

    def _features(self, table: Any) -> Array:
        self._check_fitted()
        name = type(self).__name__
        if hasattr(self, "feature_names_in_") and (labels := columns.labels_of(table)):
            places = columns.places_of(labels, self._schema())
            if places != list(range(len(labels))):
                fitted = self.feature_names_in_.tolist()
                raise ParameterError(f"X must have the columns of the fit in the same order, {fitted}, not {labels}")
        x = validation.as_features(table, name, allow_nan=self._takes_nan)
        if x.shape[1] != self.n_features_in_:
            raise ShapeError(
                f"X has {x.shape[1]} features, but {name} is expecting {self.n_features_in_} features as input"
            )
        return x

    def _function(self, method: str) -> Function:
        functions = _FUNCTIONS.setdefault(self, {})
        if method not in functions or functions[method]._executable.context.closed:
            functions[method] = Function(self.to_graph(method))
        return functions[method]

    def _run(self, method: str, table: Any) -> Array:
        x = self._features(table)
        return self._function(method)(x)

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.target_tags.multi_output = self._takes_nan, self._several_targets
        return tags


class Classifier(conventions.ClassifierMixin, Estimator):
    """An estimator that predicts one of `classes_` for each row."""

    classes_: Array

    def _encode(self, y: Any, rows: int, *, fewest: int = 1) -> Array:
        """Set `classes_`, and give each row's index into it."""
        labels = validation.as_labels(y, rows, type(self).__name__)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < fewest:
            raise ParameterError(f"{type(self).__name__} needs two classes or more, but y has only one class")
        return codes

    def predict(self, X: Any) -> Array:
        """The label for each row."""
        result = self._run("predict", X)
        return result if predictions.has_numeric_labels(self) else self.classes_[result]


class ProbabilisticClassifier(Classifier):
    """A classifier that also says how likely each class is."""

    def predict_proba(self, X: Any) -> Array:
        """For each row, the probability of each of `classes_`."""
        return self._run("predict_proba", X)


class Regressor(conventions.RegressorMixin, Estimator):
    """An estimator that predicts numbers."""

    def _targets(self, y: Any, rows: int) -> Array:
        return validation.as_values(y, rows, type(self).__name__, several=self._several_targets)

    def predict(self, X: Any) -> Array:
        """The value for each row."""
        return self._run("predict", X)


class Transformer(conventions.ClassNamePrefixFeaturesOutMixin, conventions.TransformerMixin, Estimator):
    """An estimator that turns rows into other rows."""

    def transform(self, X: Any) -> Any:
        """The transformed rows."""
        return self._run("transform", X)

    @property
    def _n_features_out(self) -> Any:
        return self.to_graph("transform").outputs[0].shape[1]
