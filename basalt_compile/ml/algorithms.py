"""The algorithms by name."""

from __future__ import annotations

import enum
from typing import NoReturn

from basalt_compile.errors import ParameterError
from basalt_compile.ml import bayes, kmeans, linear, mlp, neighbors, pca, trees
from basalt_compile.ml.base import Classifier, Estimator, Regressor


class Task(enum.StrEnum):
    """What an algorithm is for."""

    CLASSIFICATION = enum.auto()
    REGRESSION = enum.auto()
    CLUSTERING = enum.auto()
    DIMENSIONALITY_REDUCTION = enum.auto()


class Algorithm(enum.StrEnum):
    """A way to fit a model. Each equals its name in lower case, and that string works wherever it does."""

    LINEAR_REGRESSION = enum.auto()
    RIDGE = enum.auto()
    LOGISTIC_REGRESSION = enum.auto()
    LINEAR_SVM = enum.auto()
    GAUSSIAN_NB = enum.auto()
    KNN_CLASSIFIER = enum.auto()
    KNN_REGRESSOR = enum.auto()
    KMEANS = enum.auto()
    PCA = enum.auto()
    MLP_CLASSIFIER = enum.auto()
    MLP_REGRESSOR = enum.auto()
    DECISION_TREE_CLASSIFIER = enum.auto()
    DECISION_TREE_REGRESSOR = enum.auto()
    RANDOM_FOREST_CLASSIFIER = enum.auto()
    RANDOM_FOREST_REGRESSOR = enum.auto()
    GRADIENT_BOOSTING_CLASSIFIER = enum.auto()
    GRADIENT_BOOSTING_REGRESSOR = enum.auto()

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ParameterError(f"there is no algorithm {value!r}: use one of {', '.join(cls)}")

    @property
    def task(self) -> Task:
        """What it is for."""
        return task_of(ESTIMATORS[self])


ESTIMATORS: dict[Algorithm, type[Estimator]] = {
    Algorithm.LINEAR_REGRESSION: linear.LinearRegression,
    Algorithm.RIDGE: linear.Ridge,
    Algorithm.LOGISTIC_REGRESSION: linear.LogisticRegression,
    Algorithm.LINEAR_SVM: linear.LinearSVC,
    Algorithm.GAUSSIAN_NB: bayes.GaussianNB,
    Algorithm.KNN_CLASSIFIER: neighbors.KNeighborsClassifier,
    Algorithm.KNN_REGRESSOR: neighbors.KNeighborsRegressor,
    Algorithm.KMEANS: kmeans.KMeans,
    Algorithm.PCA: pca.PCA,
    Algorithm.MLP_CLASSIFIER: mlp.MLPClassifier,
    Algorithm.MLP_REGRESSOR: mlp.MLPRegressor,
    Algorithm.DECISION_TREE_CLASSIFIER: trees.DecisionTreeClassifier,
    Algorithm.DECISION_TREE_REGRESSOR: trees.DecisionTreeRegressor,
    Algorithm.RANDOM_FOREST_CLASSIFIER: trees.RandomForestClassifier,
    Algorithm.RANDOM_FOREST_REGRESSOR: trees.RandomForestRegressor,
    Algorithm.GRADIENT_BOOSTING_CLASSIFIER: trees.GradientBoostingClassifier,
    Algorithm.GRADIENT_BOOSTING_REGRESSOR: trees.GradientBoostingRegressor,
}


def task_of(kind: type[Estimator]) -> Task:
    """What a class of estimators is for."""
    tasks = {Classifier: Task.CLASSIFICATION, Regressor: Task.REGRESSION, kmeans.KMeans: Task.CLUSTERING}
    return next((task for base, task in tasks.items() if issubclass(kind, base)), Task.DIMENSIONALITY_REDUCTION)
