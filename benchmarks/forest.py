"""Tree ensembles against scikit-learn and ONNX Runtime, on one thread: python -m benchmarks.forest."""

import itertools
import os
import statistics
import tempfile
import time

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from threadpoolctl import threadpool_limits

import basalt_compile as bc
from benchmarks import tables

ROUNDS, ROUND_SECONDS = 7, 0.1
SIZES = 1, 10_000


def tree_arrays(model):
    """For each tree: features, thresholds, children (negative at a leaf), and the second class's score."""
    if isinstance(model, RandomForestClassifier):
        for tree in (each.tree_ for each in model.estimators_):
            share = tree.value[:, 0, 1] / len(model.estimators_)
            yield tree.feature, tree.threshold, tree.children_left, tree.children_right, share
    else:
        for nodes in (stage[0].nodes for stage in model._predictors):
            left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(int))
            yield nodes["feature_idx"], nodes["num_threshold"], left, nodes["right"], nodes["value"]


def onnx_session(model):
    """The model as exporters write it: one TreeEnsembleClassifier in float32, with no ZipMap to slow it."""
    trees = list(tree_arrays(model))
    feature, threshold, left, right, value = map(np.concatenate, zip(*trees, strict=True))
    tree = np.concatenate([np.full(len(each[0]), index) for index, each in enumerate(trees)])
    node, leaf = np.concatenate([np.arange(len(each[0])) for each in trees]), left < 0
    rounded = threshold.astype(np.float32)
    boosted = isinstance(model, HistGradientBoostingClassifier)
    ensemble = helper.make_node(
        "TreeEnsembleClassifier",
        ["x"],
        ["label", "probabilities"],
        domain="ai.onnx.ml",
        nodes_treeids=tree.tolist(),
        nodes_nodeids=node.tolist(),
        nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=np.where(leaf, 0, feature).tolist(),
        nodes_values=np.where(rounded > threshold, np.nextafter(rounded, -np.inf), rounded).tolist(),
        nodes_truenodeids=np.where(leaf, 0, left).tolist(),
        nodes_falsenodeids=np.where(leaf, 0, right).tolist(),
        class_treeids=tree[leaf].tolist(),
        class_nodeids=node[leaf].tolist(),
        class_ids=[0] * int(leaf.sum()),
        class_weights=value[leaf].tolist(),
        classlabels_int64s=[0, 1],
        base_values=[model._baseline_prediction.item()] if boosted else None,
        post_transform="LOGISTIC" if boosted else "NONE",
    )
    tensor = helper.make_tensor_value_info
    inputs = [tensor("x", TensorProto.FLOAT, [None, model.n_features_in_])]
    outputs = [tensor("label", TensorProto.INT64, [None]), tensor("probabilities", TensorProto.FLOAT, [None, 2])]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    proto = helper.make_model(
        helper.make_graph([ensemble], "trees", inputs, outputs), opset_imports=opsets, ir_version=8
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def seconds_per_call(function, batches):
    """The calls go through different rows, so that no path through the trees is learned by the CPU."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        for _ in range(chunk := min(calls + 1, 256)):
            function(next(batches))
        calls += chunk
    return elapsed / calls


def compare(name, model, rows):
    start = time.perf_counter()
    compiled = bc.compile(bc.from_sklearn(model, method="predict_proba"), threads=1)
    compile_seconds, session = time.perf_counter() - start, onnx_session(model)
    peers = {
        "Basalt": (compiled, rows),
        "scikit-learn": (model.predict_proba, rows),
        "ONNX Runtime": (lambda x: session.run(["probabilities"], {"x": x})[0], rows.astype(np.float32)),
    }
    expected = model.predict_proba(rows)
    np.testing.assert_allclose(compiled(rows), expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(session.run(None, {"x": rows.astype(np.float32)})[1], expected, rtol=0, atol=1e-5)
    for size in SIZES:
        batches = {peer: itertools.cycle(np.split(data, len(data) // size)) for peer, (_, data) in peers.items()}
        rounds = [{peer: seconds_per_call(peers[peer][0], batches[peer]) for peer in peers} for _ in range(ROUNDS)]
        own, *others = (statistics.median(each[peer] for each in rounds) for peer in peers)
        times, ratio = map(tables.duration, (own, *others)), tables.ratio(min(others), own)
        tables.row(name, f"{size:,}", *times, ratio, tables.duration(compile_seconds))


def main():
    onnxruntime.disable_telemetry_events()
    features, labels = make_classification(20_000, 30, random_state=0)
    # Rows that the models have not seen, and that float32 holds exactly, so that all three get the same numbers.
    noise = np.random.default_rng(0).normal(0, 0.1, (10_000, 30))
    rows = (features[:10_000] + noise).astype(np.float32).astype(np.float64)
    forest = RandomForestClassifier(100, n_jobs=-1, random_state=0).fit(features, labels).set_params(n_jobs=1)
    boosted = HistGradientBoostingClassifier(early_stopping=False, random_state=0).fit(features, labels)
    tables.header("model", "rows", "Basalt", "scikit-learn", "ONNX Runtime", "ratio", "import and compile")
    with tempfile.TemporaryDirectory() as empty_cache, threadpool_limits(1):
        os.environ["BASALT_CACHE_DIR"] = empty_cache
        compare("random forest", forest, rows)
        compare("histogram boosting", boosted, rows)


if __name__ == "__main__":
    main()
