"""scikit-learn's predictors, and its transformers that are fitted like them."""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import ensembles, neighbors, predictions
from basalt_compile.ml.importing.preprocessing import columns
from basalt_compile.ml.importing.registry import convert, converts
from basalt_compile.ml.predictions import Methods

converts(
    "LinearRegression Ridge RidgeCV Lasso LassoCV ElasticNet ElasticNetCV Lars LarsCV LassoLars LassoLarsCV "
    "LassoLarsIC MultiTaskLasso MultiTaskElasticNet OrthogonalMatchingPursuit BayesianRidge ARDRegression "
    "HuberRegressor QuantileRegressor TheilSenRegressor SGDRegressor PassiveAggressiveRegressor LinearSVR"
)(predictions.linear_regressor)
converts("GaussianNB")(predictions.naive_bayes)
converts("KMeans MiniBatchKMeans")(predictions.clusters)
converts("PCA IncrementalPCA")(predictions.components)


def _refuse_several_labels(model: Any, several: bool) -> None:
    if several:
        raise UnsupportedError(f"{type(model).__name__} has several labels for each row: fit a model for each")


def _through_link(model: Any, scores: Tensor, loss: Any) -> Methods:
    link = type(loss.link).__name__
    if link not in ("IdentityLink", "LogLink"):
        raise UnsupportedError(f"the loss of this {type(model).__name__} has a {link}, which cannot be imported")
    return {"predict": fn.exp(scores[:, 0]) if link == "LogLink" else scores[:, 0]}


@converts("PoissonRegressor GammaRegressor TweedieRegressor")
def _generalized_linear(model: Any, x: Tensor) -> Methods:
    return _through_link(model, predictions.affine(model, x), model._base_loss)


def _against_the_rest(scores: Tensor) -> Methods:
    """Probabilities from a logistic model for each class."""
    if scores.shape[1] == 1:
        return predictions.from_logits(scores)
    return predictions.from_probabilities(fn.softmax(-fn.softplus(-scores), 1)) | predictions.from_margins(scores)


@converts("LogisticRegression LogisticRegressionCV LinearDiscriminantAnalysis")
def _logistic(model: Any, x: Tensor) -> Methods:
    scores, scheme = predictions.affine(model, x), getattr(model, "multi_class", None)  # before scikit-learn 1.8
    if scheme == "multinomial" and scores.shape[1] == 1:
        return predictions.from_logits(2 * scores) | predictions.from_margins(scores)
    separate = scheme == "ovr" or (model.solver == "liblinear" and scheme != "multinomial")
    return _against_the_rest(scores) if separate else predictions.from_logits(scores)


@converts("LinearSVC RidgeClassifier RidgeClassifierCV Perceptron PassiveAggressiveClassifier SGDClassifier")
def _margin_classifier(model: Any, x: Tensor) -> Methods:
    _refuse_several_labels(model, hasattr(model, "_label_binarizer") and "multilabel" in model._label_binarizer.y_type_)
    scores = predictions.affine(model, x)
    return _against_the_rest(scores) if getattr(model, "loss", "") == "log_loss" else predictions.from_margins(scores)


@converts("MLPClassifier")
def _mlp_classifier(model: Any, x: Tensor) -> Methods:
    _refuse_several_labels(model, model.out_activation_ == "logistic" and model.n_outputs_ > 1)
    if len(model.classes_) < 2:
        raise UnsupportedError("this MLPClassifier was fitted on one class, so it has nothing to predict")
    return predictions.network_classifier(model, x)


@converts("MLPRegressor")
def _mlp_regressor(model: Any, x: Tensor) -> Methods:
    values = predictions.single(predictions.network(model, x))
    return {"predict": fn.exp(values) if model.out_activation_ == "exp" else values}


@converts("KNeighborsClassifier KNeighborsRegressor")
def _neighbors(model: Any, x: Tensor) -> Methods:
    metric, settings = model.effective_metric_, model.effective_metric_params_
    power = settings["p"] if metric == "minkowski" else neighbors.POWERS.get(metric)
    if power is None or callable(model.weights) or settings.get("w") is not None or hasattr(model._fit_X, "toarray"):
        raise UnsupportedError(
            f"{type(model).__name__} can be imported only with dense data, a plain Minkowski distance, and weights "
            "that are 'uniform' or 'distance'"
        )
    if not hasattr(model, "classes_"):
        return predictions.neighbors_regressor(model, x, model._fit_X, np.asarray(model._y), power)
    _refuse_several_labels(model, model.outputs_2d_)
    return predictions.neighbors_classifier(model, x, model._fit_X, model._y, power)


@converts("TruncatedSVD")
def _truncated_svd(model: Any, x: Tensor) -> Methods:
    return {"transform": predictions.finite(x, model) @ predictions.fitted(model.components_.T, "svd.components")}


@converts(
    "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor "
    "RandomForestClassifier RandomForestRegressor ExtraTreesClassifier ExtraTreesRegressor"
)
def _averaged(model: Any, x: Tensor) -> Methods:
    takes_nan = model.__sklearn_tags__().input_tags.allow_nan
    return ensembles.averaged(model, x if takes_nan else predictions.finite(x, model), ensembles.averaged_tables(model))


@converts("GradientBoostingClassifier GradientBoostingRegressor")
def _boosted(model: Any, x: Tensor) -> Methods:
    return ensembles.boosted(model, x, ensembles.boosted_tables(model))


@converts("HistGradientBoostingClassifier HistGradientBoostingRegressor")
def _histogram_boosted(model: Any, x: Tensor) -> Methods:
    if model._preprocessor is not None:  # it numbers the categories, and moves their columns to the front
        named, others = (columns(x, np.flatnonzero(mask)) for mask in (model.is_categorical_, ~model.is_categorical_))
        x = fn.concatenate([convert(model._preprocessor.named_transformers_["encoder"], named)["transform"], others], 1)
    scores = predictions.walk_trees(x, ensembles.histogram_tables(model))
    return predictions.from_logits(scores) if hasattr(model, "classes_") else _through_link(model, scores, model._loss)
