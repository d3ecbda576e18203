"""Trees and their ensembles. scikit-learn grows them; only their tables are kept, so predicting does not need it."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np

from basalt_compile.errors import import_extra
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import ensembles, validation
from basalt_compile.ml.base import Classifier, Estimator, ProbabilisticClassifier, Regressor
from basalt_compile.ml.predictions import Methods


@dataclass(eq=False, repr=False, kw_only=True)
class _Grown(Estimator):
    max_depth: int | None = None
    min_samples_split: float = 2
    min_samples_leaf: float = 1
    min_weight_fraction_leaf: float = 0.0
    max_features: Any = None
    max_leaf_nodes: int | None = None
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0
    random_state: Any = None

    _learner: ClassVar[str]
    _takes_nan = True
    _tabulate = staticmethod(ensembles.averaged_tables)

    def _checked_targets(self, y: Any, rows: int) -> Array:
        if isinstance(self, Classifier):
            codes = self._encode(y, rows)
            return self.classes_[codes]
        assert isinstance(self, Regressor)
        return self._targets(y, rows)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the trees."""
        module, _, name = self._learner.rpartition(".")
        learner = getattr(import_extra(module, "sklearn"), name)(**self.get_params())
        with self._fitting(X) as x:
            targets = self._checked_targets(y, len(x))
            weights = None if sample_weight is None else validation.as_weights(sample_weight, x)
            if not isinstance(self.random_state, int | np.integer | np.random.RandomState):
                learner.random_state = int(validation.generator(self.random_state).integers(2**32))
            learner.fit(x, targets, sample_weight=weights)
            self.tables_, self.feature_importances_ = self._tabulate(learner), learner.feature_importances_
        return self

    def _methods(self, x: Tensor) -> Methods:
        return ensembles.averaged(self, x, self.tables_)


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTreeClassifier(_Grown, ProbabilisticClassifier):
    """One tree of labels. It takes missing values."""

    criterion: str = "gini"
    splitter: str = "best"
    class_weight: Any = None

    _learner = "sklearn.tree.DecisionTreeClassifier"


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTreeRegressor(_Grown, Regressor):
    """One tree of values. It takes missing values."""

    criterion: str = "squared_error"
    splitter: str = "best"

    _learner = "sklearn.tree.DecisionTreeRegressor"
    _several_targets = True


@dataclass(eq=False, repr=False)
class _Forest(_Grown):
    n_estimators: int = 100
    _: KW_ONLY
    bootstrap: bool = True
    max_samples: float | None = None
    n_jobs: int | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class RandomForestClassifier(_Forest, ProbabilisticClassifier):
    """The mean probabilities of trees grown on samples of the rows. It takes missing values."""

    criterion: str = "gini"
    max_features: Any = "sqrt"
    class_weight: Any = None

    _learner = "sklearn.ensemble.RandomForestClassifier"


@dataclass(eq=False, repr=False, kw_only=True)
class RandomForestRegressor(_Forest, Regressor):
    """The mean value of trees grown on samples of the rows. It takes missing values."""

    criterion: str = "squared_error"
    max_features: Any = 1.0

    _learner = "sklearn.ensemble.RandomForestRegressor"
    _several_targets = True


@dataclass(eq=False, repr=False, kw_only=True)
class _Boosted(_Grown):
    n_estimators: int = 100
    learning_rate: float = 0.1
    subsample: float = 1.0
    max_depth: int | None = 3
    validation_fraction: float = 0.1
    n_iter_no_change: int | None = None
    tol: float = 1e-4

    _takes_nan = False
    _tabulate = staticmethod(ensembles.boosted_tables)

    def _methods(self, x: Tensor) -> Methods:
        return ensembles.boosted(self, x, self.tables_)


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoostingClassifier(_Boosted, ProbabilisticClassifier):
    """A sum of small trees of log-odds, each fitted to what the earlier ones got wrong."""

    loss: str = "log_loss"

    _learner = "sklearn.ensemble.GradientBoostingClassifier"

    def decision_function(self, X: Any) -> Array:
        """Each row's score for each class; with two classes, only that of the second."""
        return self._run("decision_function", X)


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoostingRegressor(_Boosted, Regressor):
    """A sum of small trees, each fitted to what the earlier ones got wrong."""

    loss: str = "squared_error"
    alpha: float = 0.9

    _learner = "sklearn.ensemble.GradientBoostingRegressor"
