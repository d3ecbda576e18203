"""scikit-learn's fitted trees as tables, and what each kind of ensemble makes of their sum."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import predictions
from basalt_compile.ml.predictions import Methods
from basalt_compile.ops.trees import Tables, Trees, tabulate


def _tree(tree: Any, values: Array, output: int = 0) -> Trees:
    links = tree.children_left, tree.children_right
    return Trees(tree.feature, tree.threshold, *links, tree.missing_go_to_left, values, outputs=[output])


def averaged_tables(model: Any) -> Tables:
    """The tables of a tree or a random forest. These round the features to float32 before they compare them."""
    predictions.refuse_several_labels(model, hasattr(model, "classes_") and model.n_outputs_ > 1)
    grown = [each.tree_ for each in getattr(model, "estimators_", [model])]
    trees = [_tree(tree, tree.value.reshape(tree.node_count, -1)) for tree in grown]
    return tabulate(trees, model.n_features_in_, np.float32, np.zeros(trees[0].values.shape[1]))


def averaged(model: Any, x: Tensor, tables: Tables) -> Methods:
    """The mean of the trees' values, or of their probabilities."""
    mean = predictions.walk_trees(x, tables) / len(tables["roots"])
    return predictions.from_probabilities(mean) if hasattr(model, "classes_") else {"predict": predictions.single(mean)}


def boosted_tables(model: Any) -> Tables:
    """The tables of classic gradient boosting."""
    start = model.init_
    if start != "zero" and (not type(start).__name__.startswith("Dummy") or start.strategy == "stratified"):
        raise UnsupportedError(f"gradient boosting must start from a constant, but its init is {start!r}")
    trees = [
        _tree(each.tree_, model.learning_rate * each.tree_.value[:, 0], output)
        for stage in model.estimators_
        for output, each in enumerate(stage)
    ]
    base = model._raw_predict_init(np.zeros((1, model.n_features_in_)))[0]
    return tabulate(trees, model.n_features_in_, np.float32, base)


def boosted(model: Any, x: Tensor, tables: Tables) -> Methods:
    """Classic gradient boosting, which takes no NaN, and gives a score of exactly 0 to the second class."""
    scores = predictions.walk_trees(predictions.finite(x, model), tables)
    if not hasattr(model, "classes_"):
        return {"predict": scores[:, 0]}
    methods = predictions.from_logits(scores * 2 if model.loss == "exponential" else scores)
    if scores.shape[1] == 1:
        methods |= {"predict": (scores[:, 0] >= 0).astype("int64"), "decision_function": scores[:, 0]}
    return methods


def isolation_tables(model: Any) -> Tables:
    """The tables of an isolation forest. A leaf holds its depth, plus the depth that its rows would have gone on to."""
    trees = []
    for index, (each, features) in enumerate(zip(model.estimators_, model.estimators_features_, strict=True)):
        lengths = model._decision_path_lengths[index] + model._average_path_length_per_tree[index] - 1.0
        tree = _tree(each.tree_, lengths[:, None])
        is_sampled = len(features) < model.n_features_in_
        trees.append(replace(tree, feature=features[np.maximum(tree.feature, 0)]) if is_sampled else tree)
    return tabulate(trees, model.n_features_in_, np.float32, np.zeros(1))


def _histogram_tree(predictor: Any, output: int) -> Trees:
    nodes, words = predictor.nodes, predictor.raw_left_cat_bitsets.astype("<u4")
    sets = {
        int(node): np.flatnonzero(np.unpackbits(words[nodes["bitset_idx"][node]].view(np.uint8), bitorder="little"))
        for node in np.flatnonzero((nodes["is_categorical"] > 0) & (nodes["is_leaf"] == 0))
    }
    return Trees(
        feature=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
        right=nodes["right"].astype(np.int64),
        missing_left=nodes["missing_go_to_left"],
        values=nodes["value"][:, None],
        outputs=[output],
        sets=sets,
    )


def histogram_tables(model: Any) -> Tables:
    """The tables of histogram gradient boosting, over its features after it has encoded the categorical ones."""
    trees = [_histogram_tree(each, output) for stage in model._predictors for output, each in enumerate(stage)]
    return tabulate(trees, model.n_features_in_, np.float64, np.ravel(model._baseline_prediction))
