"""scikit-learn's predictors, and its transformers that are fitted like them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError, import_extra
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import ensembles, predictions
from basalt_compile.ml.importing.registry import converts, predicts, transform, transforms
from basalt_compile.ml.importing.table import Table, floating, has, kind_of
from basalt_compile.ml.predictions import Methods
from basalt_compile.ops.given import Kind

predicts(
    "LinearRegression Ridge RidgeCV Lasso LassoCV ElasticNet ElasticNetCV Lars LarsCV LassoLars LassoLarsCV "
    "LassoLarsIC MultiTaskLasso MultiTaskElasticNet OrthogonalMatchingPursuit BayesianRidge ARDRegression "
    "HuberRegressor QuantileRegressor TheilSenRegressor SGDRegressor PassiveAggressiveRegressor LinearSVR"
)(predictions.linear_regressor)
predicts("KMeans MiniBatchKMeans")(predictions.clusters)


def _through_link(model: Any, scores: Tensor, loss: Any) -> Methods:
    link = type(loss.link).__name__
    if link not in ("IdentityLink", "LogLink"):
        raise UnsupportedError(f"the loss of this {type(model).__name__} has a {link}, which cannot be imported")
    return {"predict": fn.exp(scores[:, 0]) if link == "LogLink" else scores[:, 0]}


@predicts("PoissonRegressor GammaRegressor TweedieRegressor")
def _generalized_linear(model: Any, x: Tensor) -> Methods:
    return _through_link(model, predictions.affine(model, x), model._base_loss)


def _against_the_rest(scores: Tensor) -> Methods:
    """Probabilities from a logistic model for each class."""
    if scores.shape[1] == 1:
        return predictions.from_logits(scores)
    return predictions.from_probabilities(fn.softmax(-fn.softplus(-scores), 1)) | predictions.from_margins(scores)


@predicts("LogisticRegression LogisticRegressionCV LinearDiscriminantAnalysis")
def _logistic(model: Any, x: Tensor) -> Methods:
    scores, scheme = predictions.affine(model, x), getattr(model, "multi_class", None)  # before scikit-learn 1.8
    if scheme == "multinomial" and scores.shape[1] == 1:
        return predictions.from_logits(2 * scores) | predictions.from_margins(scores)
    separate = scheme == "ovr" or (model.solver == "liblinear" and scheme != "multinomial")
    return _against_the_rest(scores) if separate else predictions.from_logits(scores)


@predicts("LinearSVC RidgeClassifier RidgeClassifierCV Perceptron PassiveAggressiveClassifier SGDClassifier")
def _margin_classifier(model: Any, x: Tensor) -> Methods:
    several = hasattr(model, "_label_binarizer") and "multilabel" in model._label_binarizer.y_type_
    predictions.refuse_several_labels(model, several)
    scores = predictions.affine(model, x)
    return _against_the_rest(scores) if getattr(model, "loss", "") == "log_loss" else predictions.from_margins(scores)


@predicts("GaussianNB")
def _naive_bayes(model: Any, x: Tensor) -> Methods:
    """With SciPy's roundings: an isotonic calibration tells apart probabilities that are a few last places from 1."""
    joint = predictions.joint_likelihoods(model, x)
    best, top = joint.argmax(1), joint.max(1, keepdims=True)
    others = fn.where(best[:, None] == fn.arange(len(model.classes_)), 0, fn.exp(joint - top)).sum(1, keepdims=True)
    logarithms = joint - (fn.log1p(others) + top)
    return {"predict": best, "predict_proba": fn.exp(logarithms), "predict_log_proba": logarithms}


@predicts("MLPClassifier")
def _mlp_classifier(model: Any, x: Tensor) -> Methods:
    predictions.refuse_several_labels(model, model.out_activation_ == "logistic" and model.n_outputs_ > 1)
    if len(model.classes_) < 2:
        raise UnsupportedError("this MLPClassifier was fitted on one class, so it has nothing to predict")
    return predictions.network_classifier(model, x)


@predicts("MLPRegressor")
def _mlp_regressor(model: Any, x: Tensor) -> Methods:
    values = predictions.single(predictions.network(model, x))
    return {"predict": fn.exp(values) if model.out_activation_ == "exp" else values}


@transforms("PCA IncrementalPCA TruncatedSVD KMeans MiniBatchKMeans")
def _projection(model: Any, table: Table) -> Table:
    """These work in float32 if both their fit and the table are."""
    if hasattr(model, "cluster_centers_"):
        learned, values = model.cluster_centers_, predictions.clusters(model, table.real)["transform"]
    else:
        learned = model.components_
        values = predictions.finite(table.real, model) @ predictions.fitted(learned.T, "projection.components")
        if hasattr(model, "mean_"):
            offset, scale = model.mean_[None] @ learned.T, predictions.whitening_scale(model)
            values = (values - predictions.fitted(offset, "pca.offset")) / predictions.fitted(scale, "pca.scale")
    kind = fn.where(has(floating(table.kind), Kind.FLOAT32), kind_of(learned.dtype), kind_of("float64"))
    return replace(table.holding(values, kind).computed(values), sparse=False)


@predicts(
    "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor "
    "RandomForestClassifier RandomForestRegressor ExtraTreesClassifier ExtraTreesRegressor"
)
def _averaged(model: Any, x: Tensor) -> Methods:
    takes_nan = model.__sklearn_tags__().input_tags.allow_nan
    return ensembles.averaged(model, x if takes_nan else predictions.finite(x, model), ensembles.averaged_tables(model))


@predicts("GradientBoostingClassifier GradientBoostingRegressor")
def _boosted(model: Any, x: Tensor) -> Methods:
    return ensembles.boosted(model, x, ensembles.boosted_tables(model))


@predicts("IsolationForest")
def _isolation(model: Any, x: Tensor) -> Methods:
    """A row is the more abnormal, the shorter its paths are against those of a random search tree."""
    usual = import_extra("sklearn.ensemble._iforest", "sklearn")._average_path_length([model._max_samples])[0]
    lengths = predictions.walk_trees(x, ensembles.isolation_tables(model))[:, 0]
    shares = lengths / predictions.fitted(len(model.estimators_) * usual, "usual") if usual else fn.ones_like(lengths)
    scores = -(2.0**-shares)
    margins = scores - predictions.fitted(model.offset_, "offset")
    return {"predict": 1 - 2 * (margins < 0).astype("int64"), "decision_function": margins, "score_samples": scores}


@converts("HistGradientBoostingClassifier HistGradientBoostingRegressor")
def _histogram_boosted(model: Any, table: Table) -> Methods:
    if model._preprocessor is None:
        x = table.real
    else:  # it numbers the categories, and moves their columns to the front
        named, others = (table.select(np.flatnonzero(model.is_categorical_ == wanted)) for wanted in (True, False))
        x = fn.concatenate([transform(model._preprocessor.named_transformers_["encoder"], named).real, others.real], 1)
    scores = predictions.walk_trees(x, ensembles.histogram_tables(model))
    return predictions.from_logits(scores) if hasattr(model, "classes_") else _through_link(model, scores, model._loss)
