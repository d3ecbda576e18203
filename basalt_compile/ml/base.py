"""What all estimators share: scikit-learn's conventions, without needing it, and prediction through compiled graphs."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError, import_extra
from basalt_compile.frontend import leaves, tables
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import predictions, scoring, validation
from basalt_compile.ml.predictions import Methods


def is_fitted_name(name: str) -> bool:
    """Whether an attribute is one that `fit` sets. They all end in an underscore, and hold only plain data."""
    return name.endswith("_") and not name.startswith("_")


class Estimator:
    """A model with options, which `fit` gives attributes and `_methods` turns into graphs."""

    # Compiled functions stay out of `__dict__`, which is what is pickled, copied and saved.
    __slots__ = ("__dict__", "__weakref__", "_functions")
    _functions: dict[str, Function]
    _takes_nan: ClassVar[bool] = False
    _several_targets: ClassVar[bool] = False
    n_features_in_: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """An estimator that has compiled nothing, whether it is made by a call, a copy or unpickling."""
        estimator = super().__new__(cls)
        estimator._functions = {}
        return estimator

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        _, *options = inspect.signature(cls.__init__).parameters.values()
        return {option.name: option.default for option in options}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The options, by name."""
        return {name: getattr(self, name) for name in sorted(self._defaults())}

    def set_params(self, **params: Any) -> Self:
        """Change options for the next `fit`."""
        known = self._defaults()
        if unknown := [name for name in params if name not in known]:
            raise ParameterError(f"{type(self).__name__} has no option {unknown[0]!r}: it has {', '.join(known)}")
        vars(self).update(params)
        self._functions.clear()
        return self

    def to_graph(self, method: str = "predict") -> Graph:
        """A method of the fitted model, as a graph of one float64 input, `features`, with any number of rows.

        String labels come out as indices into `classes_`.
        """
        self._check_fitted()
        x = leaves.input("features", ("batch", self.n_features_in_), "float64")
        features = predictions.named(x, getattr(self, "feature_names_in_", None))
        return predictions.graph_of(self, x, self._methods(features), method)

    def _methods(self, x: Tensor) -> Methods:
        raise NotImplementedError

    def _unfitted(self) -> Self:
        return type(self)(**copy.deepcopy(self.get_params()))

    @contextlib.contextmanager
    def _fitting(self, table: Any) -> Iterator[Array]:
        """Give the checked features to a block that fits. If it fails, the estimator stays as it was."""
        x = validation.as_features(table, type(self).__name__, allow_nan=self._takes_nan, fitting=True)
        before = vars(self)
        self.__dict__ = {name: value for name, value in before.items() if not is_fitted_name(name)}
        try:
            yield x
        except BaseException:
            self.__dict__ = before
            raise
        self._functions = {}
        self.n_features_in_ = x.shape[1]
        if (names := validation.column_names(table)) is not None:
            self.feature_names_in_ = names

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise validation.not_fitted(f"this {type(self).__name__} is not fitted yet: call fit first")

    def _features(self, table: Any) -> Array:
        self._check_fitted()
        name = type(self).__name__
        if hasattr(self, "feature_names_in_"):
            tables.check_column_names(table, self.feature_names_in_.tolist())
        x = validation.as_features(table, name, allow_nan=self._takes_nan)
        if x.shape[1] != self.n_features_in_:
            raise ShapeError(
                f"X has {x.shape[1]} features, but {name} is expecting {self.n_features_in_} features as input"
            )
        return x

    def _function(self, method: str) -> Function:
        functions = self._functions
        if method not in functions or functions[method]._executable.context.closed:
            functions[method] = Function(self.to_graph(method))
        return functions[method]

    def _run(self, method: str, table: Any) -> Array:
        x = self._features(table)
        return self._function(method)(x)

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        utils = import_extra("sklearn.utils", "sklearn")
        supervised = isinstance(self, Classifier | Regressor)
        return utils.Tags(
            estimator_type=getattr(self, "_estimator_type", None),
            target_tags=utils.TargetTags(required=supervised, multi_output=self._several_targets),
            classifier_tags=utils.ClassifierTags() if isinstance(self, Classifier) else None,
            regressor_tags=utils.RegressorTags() if isinstance(self, Regressor) else None,
            transformer_tags=utils.TransformerTags() if isinstance(self, Transformer) else None,
            input_tags=utils.InputTags(allow_nan=self._takes_nan),
        )

    def __repr__(self) -> str:
        given = {name: repr(value) for name, value in self.get_params().items()}
        changed = [
            f"{name}={given[name]}" for name, default in self._defaults().items() if given[name] != repr(default)
        ]
        return f"{type(self).__name__}({', '.join(changed)})"


class Classifier(Estimator):
    """An estimator that predicts one of `classes_` for each row."""

    _estimator_type = "classifier"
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

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on these rows."""
        predicted = self.predict(X)
        labels = validation.as_labels(y, len(predicted), type(self).__name__)
        return scoring.accuracy(labels, predicted, validation.as_weights(sample_weight, len(labels)))


class ProbabilisticClassifier(Classifier):
    """A classifier that also says how likely each class is."""

    def predict_proba(self, X: Any) -> Array:
        """For each row, the probability of each of `classes_`."""
        return self._run("predict_proba", X)


class Regressor(Estimator):
    """An estimator that predicts numbers."""

    _estimator_type = "regressor"

    def _targets(self, y: Any, rows: int) -> Array:
        return validation.as_values(y, rows, type(self).__name__, several=self._several_targets)

    def predict(self, X: Any) -> Array:
        """The value for each row."""
        return self._run("predict", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on these rows."""
        predicted = self.predict(X)
        rows = len(predicted)
        return scoring.r2(self._targets(y, rows), predicted, validation.as_weights(sample_weight, rows))


class Transformer(Estimator):
    """An estimator that turns rows into other rows."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to the rows of `X`."""
        raise NotImplementedError

    def transform(self, X: Any) -> Any:
        """The transformed rows."""
        result = self._run("transform", X)
        if vars(self).get("_sklearn_output_config") != {"transform": "pandas"}:
            return result
        pandas = import_extra("pandas", "sklearn")
        index = X.index if isinstance(X, pandas.DataFrame) else None
        return pandas.DataFrame(result, index, self.get_feature_names_out())

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit to the rows of `X`, and transform them."""
        return self.fit(X).transform(X)

    def set_output(self, *, transform: str | None = None) -> Self:
        """With 'pandas', make `transform` give DataFrames."""
        if validation.one_of(transform, "transform", ("default", "pandas", None)):
            self._sklearn_output_config = {"transform": transform}  # the name under which `sklearn.clone` keeps it
        return self

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """A name for each column that `transform` gives."""
        width = self.to_graph("transform").outputs[0].shape[1]
        assert isinstance(width, int)
        return np.array([f"{type(self).__name__.lower()}{index}" for index in range(width)], object)
