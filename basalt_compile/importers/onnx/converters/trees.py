"""The tree ensembles of ai.onnx.ml, on the forest kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.importers.onnx.converters.classical import DOMAIN, classified, post_transform, rows
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, assembly, leaves
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.trees import Trees, just_below, tabulate, walk_trees

# In the order in which TreeEnsemble numbers them.
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(len(_MODES))
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
# How leaves combine, and the value that changes nothing.
_AGGREGATES = {
    "AVERAGE": ("add", 0.0),
    "SUM": ("add", 0.0),
    "MIN": ("minimum", math.inf),
    "MAX": ("maximum", -math.inf),
}


def _attribute(call: Call, name: str, dtype: Any, length: int | None = None) -> Array:
    """A list, under its name or as a tensor. One that is left out is zeros."""
    given = call.get(f"{name}_as_tensor", None)
    given = call.get(name, None) if given is None else given
    values = np.ravel(np.asarray([] if given is None else given, dtype))
    if length is not None and len(values) not in (0, length):
        raise ParameterError(f"{name} has {len(values)} entries, but needs {length}")
    return values if len(values) else np.zeros(length or 0, dtype)


def _within(values: Array, count: int | Array, what: str) -> Array:
    if ((values < 0) | (values >= count)).any():
        raise ParameterError(f"{what} is out of range")
    return values


def _named(value: Any, names: Sequence[str], what: str) -> str:
    name = dict(enumerate(names)).get(value, value)
    if name not in names:
        raise ParameterError(f"{what} must be one of {', '.join(names)}, not {value!r}")
    return name


def _splits(call: Call, modes: Array, thresholds: Array, true: Array, false: Array, members: Sequence[Array]) -> Trees:
    """Every mode as one of the two tests that `Trees` has. A test's opposite is the test with its children swapped."""
    swapped = np.isin(modes, (_GTE, _GT, _NEQ)) & ~(np.isnan(thresholds) & (modes != _NEQ))
    # NaN differs from everything, so it passes BRANCH_NEQ whatever the node says of missing values.
    missing_true = _attribute(call, "nodes_missing_value_tracks_true", bool, len(modes)) | (modes == _NEQ)
    sets = {int(node): thresholds[node : node + 1] for node in np.flatnonzero(np.isin(modes, (_EQ, _NEQ)))}
    if len(members) != (modes == _MEMBER).sum():
        raise ParameterError("membership_values must have a set for each BRANCH_MEMBER node")
    sets |= zip(np.flatnonzero(modes == _MEMBER).tolist(), members, strict=True)
    return Trees(
        feature=_attribute(call, "nodes_featureids", np.int64, len(modes)),
        threshold=np.where(np.isin(modes, (_LT, _GTE)), just_below(thresholds), thresholds),
        left=np.where(modes == _LEAF, -1, np.where(swapped, false, true)),
        right=np.where(swapped, true, false),
        missing_left=missing_true ^ swapped,
        values=np.zeros((len(modes), 0)),
        sets={node: listed[~np.isnan(listed)] for node, listed in sets.items()},
    )


def _scores(x: Node, trees: Trees, targets: int, aggregate: str) -> Node:
    """The leaves combined in float64. A target that no leaf has a weight for is 0."""
    x, (combine, neutral) = rows(x), _AGGREGATES[aggregate]
    features = x.shape[1]
    assert isinstance(features, int)
    compared_as = dtypes.FLOAT32 if dtypes.computing(x.dtype) == dtypes.FLOAT32 else dtypes.FLOAT64
    scores = walk_trees(x, tabulate([trees], features, compared_as, np.full(targets, neutral)), combine)
    if combine != "add":
        return arithmetic.where(arithmetic.equal(scores, neutral), 0, scores)
    return scores / len(trees.roots) if aggregate == "AVERAGE" else scores


@converter("TreeEnsemble", domain=DOMAIN, since=5)
def _tree_ensemble(call: Call, x: Node) -> Node:
    modes = _within(_attribute(call, "nodes_modes", np.int64), _LEAF, "a node's mode")
    weights, count = _attribute(call, "leaf_weights", np.float64), len(modes)
    target = _attribute(call, "leaf_targetids", np.int64, len(weights))
    targets = call["n_targets"] or int(target.max(initial=0)) + 1
    aggregate = _named(call["aggregate_function"], list(_AGGREGATES), "aggregate_function")

    def children(branch: str) -> Array:
        is_leaf = _attribute(call, f"nodes_{branch}leafs", bool, count)
        index = _attribute(call, f"nodes_{branch}nodeids", np.int64, count)
        return _within(index, np.where(is_leaf, len(weights), count), "a node's child") + count * is_leaf

    listed = _attribute(call, "membership_values", np.float64)
    members = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    thresholds = _attribute(call, "nodes_splits", np.float64, count)
    inner = _splits(call, modes, thresholds, children("true"), children("false"), [m for m in members if len(m)])
    values = np.full((count + len(weights), targets), _AGGREGATES[aggregate][1])
    values[count + np.arange(len(weights)), _within(target, targets, "a leaf's target")] = weights
    roots = _within(_attribute(call, "tree_roots", np.int64), count, "a tree's root").tolist()
    # The leaves follow the other nodes.
    padded = (
        np.append(each, np.full(len(weights), -1))
        for each in (inner.feature, inner.threshold, inner.left, inner.right, inner.missing_left)
    )
    feature, threshold, left, right, missing_left = padded
    trees = Trees(feature, threshold, left, right, missing_left, values, roots, [0] * len(roots), inner.sets)
    transform = _named(call["post_transform"], _TRANSFORMS, "post_transform")
    return cast(post_transform(_scores(x, trees, targets, aggregate), transform), x.dtype)


def _listed_trees(call: Call, role: str, target: Array, targets: int, aggregate: str) -> Trees:
    """The trees of the two older operators, which name a node by its tree and its number there."""
    codes = {name: _MODES.index(_named(name, _MODES, "a node's mode")) for name in set(call["nodes_modes"] or ())}
    modes = np.array([codes[name] for name in call["nodes_modes"] or ()])
    if not len(modes) or not len(target):
        raise ParameterError("the model has no trees")
    tree_ids, node_ids = (_attribute(call, f"nodes_{name}ids", np.int64, len(modes)) for name in ("tree", "node"))
    keys = (tree_ids << 32) + node_ids
    order = np.argsort(keys)

    def find(trees: Array, nodes: Array) -> Array:
        wanted = (trees << 32) + nodes
        found = np.take(order, np.searchsorted(keys, wanted, sorter=order), mode="clip")
        if (keys[found] != wanted).any():
            raise ParameterError("a branch or a weight names a node that does not exist")
        return found

    branches = (_attribute(call, f"nodes_{name}nodeids", np.int64, len(modes)) for name in ("true", "false"))
    true, false = (find(tree_ids, np.where(modes == _LEAF, node_ids, branch)) for branch in branches)
    trees = _splits(call, modes, _attribute(call, "nodes_values", np.float64, len(modes)), true, false, [])
    _, roots, tree_of = np.unique(tree_ids, return_index=True, return_inverse=True)
    leaf = find(*(_attribute(call, f"{role}_{name}ids", np.int64, len(target)) for name in ("tree", "node")))
    # A boosted tree has weights for one target only, so each tree keeps just the range that it uses.
    first = np.full(len(roots), targets - 1)
    np.minimum.at(first, tree_of[leaf], _within(target, targets, "a weight's target"))
    width = int((target - first[tree_of[leaf]]).max()) + 1
    first, (combine, neutral) = np.minimum(first, targets - width), _AGGREGATES[aggregate]
    values, weights = (
        np.full((len(modes), width), neutral),
        _attribute(call, f"{role}_weights", np.float64, len(target)),
    )
    getattr(np, combine).at(values, (leaf, target - first[tree_of[leaf]]), weights)
    return replace(trees, values=values, roots=roots.tolist(), outputs=first.tolist())


@converter("TreeEnsembleRegressor", domain=DOMAIN)
def _tree_ensemble_regressor(call: Call, x: Node) -> Node:
    target, aggregate = _attribute(call, "target_ids", np.int64), call["aggregate_function"]
    targets = call["n_targets"] or int(target.max(initial=0)) + 1
    trees = _listed_trees(call, "target", target, targets, _named(aggregate, list(_AGGREGATES), "aggregate_function"))
    base = leaves.constant(_attribute(call, "base_values", np.float64, targets), dtypes.FLOAT64)
    return cast(post_transform(_scores(x, trees, targets, aggregate) + base, call["post_transform"]), dtypes.FLOAT32)


@converter("TreeEnsembleClassifier", domain=DOMAIN)
def _tree_ensemble_classifier(call: Call, x: Node) -> list[Node]:
    target, labels = _attribute(call, "class_ids", np.int64), call["classlabels_int64s"]
    classes, base = len(labels or call["classlabels_strings"] or ()), _attribute(call, "base_values", np.float64)
    weights = _attribute(call, "class_weights", np.float64)
    # Weights that are not negative and get no transform are shares of a vote. Five float32 tenths are a little over a
    # half, so votes tie if they differ by no more than the rounding of their weights.
    votes = call["post_transform"] == "NONE" and bool((weights >= 0).all())
    slack = 2 * float(np.finfo(np.float32).eps) if votes and (weights == weights.astype(np.float32)).all() else 0
    if classes != 2 or len(np.unique(target)) != 1:
        scores = _scores(x, _listed_trees(call, "class", target, classes, "SUM"), classes, "SUM")
        base = _attribute(call, "base_values", np.float64, classes)
        return classified(call, scores + leaves.constant(base, dtypes.FLOAT64), labels, slack)
    # The weights are those of the second class alone. The specification is silent on the first, so this follows what
    # exporters rely on: votes are probabilities, and other weights are margins.
    trees = _listed_trees(call, "class", np.zeros_like(target), 1, "SUM")
    second = _scores(x, trees, 1, "SUM") + (float(base[0]) if len(base) else 0)
    return classified(call, assembly.concatenate([1 - second if votes else -second, second], 1), labels, slack)
