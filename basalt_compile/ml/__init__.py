"""Classical estimators with scikit-learn's conventions. Each predicts through a graph, so it compiles and exports."""

from basalt_compile.ml.algorithms import Algorithm, Task
from basalt_compile.ml.bayes import GaussianNB
from basalt_compile.ml.kmeans import KMeans
from basalt_compile.ml.linear import LinearRegression, LinearSVC, LogisticRegression, Ridge
from basalt_compile.ml.mlp import MLPClassifier, MLPRegressor
from basalt_compile.ml.neighbors import KNeighborsClassifier, KNeighborsRegressor
from basalt_compile.ml.pca import PCA
from basalt_compile.ml.trees import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from basalt_compile.ml.workflow import cross_validate, fit, predict

__all__ = [
    "PCA",
    "Algorithm",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "GaussianNB",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "KMeans",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "LinearRegression",
    "LinearSVC",
    "LogisticRegression",
    "MLPClassifier",
    "MLPRegressor",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "Ridge",
    "Task",
    "cross_validate",
    "fit",
    "predict",
]
