"""The operators of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest

import basalt_compile as bc
from tests.support import needs_module

onnx, runtime = needs_module("onnx"), needs_module("onnxruntime")
ROWS = np.array([[a, b] for a in (0, 1, 2, np.nan) for b in (0, 1, 2, np.nan)], np.float32)
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
STUMPS = {
    "nodes_treeids": np.repeat(range(12), 3).tolist(),
    "nodes_nodeids": [0, 1, 2] * 12,
    "nodes_modes": [name for mode in MODES * 2 for name in (f"BRANCH_{mode}", "LEAF", "LEAF")],
    "nodes_featureids": [0, 0, 0, 1, 0, 0] * 6,
    "nodes_values": [1.0] * 36,
    "nodes_truenodeids": [1, 0, 0] * 12,
    "nodes_falsenodeids": [2, 0, 0] * 12,
    "nodes_missing_value_tracks_true": [0] * 18 + [1, 0, 0] * 6,
}


def leaves(role, targets, low):
    weights = np.random.default_rng(0).uniform(low, 1 / 12, 24).tolist()
    ids = {"treeids": np.repeat(range(12), 2).tolist(), "nodeids": [1, 2] * 12, "ids": [i % targets for i in range(24)]}
    return STUMPS | {f"{role}_{name}": value for name, value in (ids | {"weights": weights}).items()}


def model(operator, attributes):
    helper, names = onnx.helper, ["label", "y"] if "Classifier" in operator else ["y"]
    node = helper.make_node(operator, ["x"], names, domain="ai.onnx.ml", **attributes)
    outputs = [helper.make_tensor_value_info(name, 7 if name == "label" else 1, None) for name in names]
    graph = helper.make_graph([node], "g", [helper.make_tensor_value_info("x", 1, ["n", 2])], outputs)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def outputs(proto, rows):
    results = bc.compile(bc.from_onnx(proto))(rows)
    return results.values() if isinstance(results, dict) else results if isinstance(results, tuple) else [results]


THREE_CLASSES = leaves("class", 3, -1) | {"classlabels_int64s": [5, 1, 2], "post_transform": "SOFTMAX"}
CASES = [
    *(
        ("TreeEnsembleRegressor", leaves("target", 3, -1) | {"n_targets": 3, "aggregate_function": how})
        for how in ("SUM", "AVERAGE", "MIN", "MAX")
    ),
    ("TreeEnsembleClassifier", leaves("class", 1, 0) | {"classlabels_int64s": [3, 9]}),
    (
        "TreeEnsembleClassifier",
        leaves("class", 1, -0.1) | {"classlabels_int64s": [3, 9], "post_transform": "LOGISTIC", "base_values": [0.05]},
    ),
    ("TreeEnsembleClassifier", THREE_CLASSES | {"base_values": [0.0, 0.1, -0.1]}),
    ("LinearRegressor", {"coefficients": [1.0, 2, 3, 4], "intercepts": [1.0, 2], "targets": 2}),
    ("LinearClassifier", {"coefficients": [1.0, 2, 3, -4], "intercepts": [0.1, 2], "classlabels_ints": [4, 2]}),
    ("Scaler", {"offset": [1.0, 2], "scale": [3.0, 4]}),
    ("Normalizer", {"norm": "L2"}),
    ("Imputer", {"imputed_value_floats": [7.0, 8], "replaced_value_float": np.nan}),
    ("OneHotEncoder", {"cats_int64s": [2, 0]}),
    ("LabelEncoder", {"keys_floats": [2.0, 0], "values_floats": [5.0, 6], "default_float": 9.0}),
]


@pytest.mark.parametrize(("operator", "attributes"), CASES)
def test_against_onnx_runtime(operator, attributes):
    proto, rows = model(operator, attributes), ROWS if operator.startswith(("Tree", "Imputer")) else np.nan_to_num(ROWS)
    expected = runtime.InferenceSession(proto.SerializeToString()).run(None, {"x": rows})
    for result, wanted in zip(outputs(proto, rows), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-6, strict=True)


@pytest.mark.parametrize("kind", ["tree.DecisionTreeClassifier", "naive_bayes.GaussianNB"])
def test_skl2onnx_defaults_give_a_table_of_probabilities_and_indices_for_text(kind):
    labels, x = np.array(["low", "high", "none"])[[0, 1, 2, 1] * 4], np.nan_to_num(ROWS)
    module, _, name = kind.partition(".")
    fitted = getattr(needs_module(f"sklearn.{module}"), name)().fit(x, labels)
    chosen, chances = outputs(needs_module("skl2onnx").to_onnx(fitted, x[:1]), x)
    np.testing.assert_array_equal(fitted.classes_[chosen], fitted.predict(x))
    np.testing.assert_allclose(chances, fitted.predict_proba(x), atol=1e-6)


def test_a_class_with_no_weight_scores_zero_and_can_win():
    """As in ONNX's reference. ONNX Runtime gives the same probabilities, but never picks such a class."""
    proto = model("TreeEnsembleClassifier", THREE_CLASSES)
    expected = needs_module("onnx.reference").ReferenceEvaluator(proto).run(None, {"x": ROWS[10:11]})
    for result, wanted in zip(outputs(proto, ROWS[10:11]), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("child", "cause"), [(0, "cycle"), (9, "does not exist")])
def test_damaged_trees_are_refused(child, cause):
    attributes = leaves("target", 1, 0) | {"n_targets": 1, "nodes_truenodeids": [child, 0, 0] * 12}
    with pytest.raises(bc.BasaltError, match=cause):
        bc.from_onnx(model("TreeEnsembleRegressor", attributes))
