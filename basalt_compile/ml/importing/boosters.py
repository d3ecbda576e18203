"""XGBoost's and LightGBM's models, whose formats Treelite parses.

A `Booster`'s `predict` gives what the library's does: probabilities, for a classifier.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError, import_extra
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import predictions
from basalt_compile.ml.importing.registry import converts
from basalt_compile.ml.predictions import Methods
from basalt_compile.ops.trees import Trees, just_below, tabulate

_CATEGORICAL_NODE, _LESS = 2, 2  # Treelite's TreeNodeType and Operator; the other comparison that occurs is <=
LIGHTGBM_ZERO = float(np.float32(1e-35))  # it reads whatever is this small as 0

# By Treelite's name: a function of the scores, and of the slope of the sigmoid.
_POSTPROCESSORS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda scores, slope: scores,
    "identity_multiclass": lambda scores, slope: scores,
    "signed_square": lambda scores, slope: scores * fn.abs(scores),
    "hinge": lambda scores, slope: (scores > 0).astype(scores.dtype),
    "sigmoid": lambda scores, slope: fn.sigmoid(scores * slope),
    "multiclass_ova": lambda scores, slope: fn.sigmoid(scores * slope),
    "exponential": lambda scores, slope: fn.exp(scores),
    "logarithm_one_plus_exp": lambda scores, slope: fn.softplus(scores),
    "softmax": lambda scores, slope: fn.softmax(scores, 1),
}


def _tree(field: Callable[[str], Any], output: int) -> Trees:
    left, right, missing_left = field("cleft"), field("cright"), field("default_left").astype(bool)
    threshold, values = field("threshold"), field("leaf_value")[:, None]
    if len(vectors := field("leaf_vector")):
        starts = field("leaf_vector_begin").astype(np.int64)
        width = int((field("leaf_vector_end") - field("leaf_vector_begin")).max())
        values = np.take(vectors, starts[:, None] + np.arange(width), mode="clip")
    by_set, listed = field("node_type") == _CATEGORICAL_NODE, field("category_list")
    bounds = field("category_list_begin"), field("category_list_end")
    swapped = by_set & field("category_list_right_child").astype(bool)
    return Trees(
        feature=field("split_index"),
        threshold=np.where(field("cmp") == _LESS, just_below(threshold), threshold),
        left=np.where(swapped, right, left),
        right=np.where(swapped, left, right),
        missing_left=missing_left ^ swapped,
        values=values.copy(),
        outputs=[output],
        sets={int(node): listed[bounds[0][node] : bounds[1][node]].copy() for node in np.flatnonzero(by_set)},
    )


@dataclasses.dataclass(frozen=True)
class _Results:
    margins: Tensor
    values: Tensor


def _results(library: str, booster: Any, x: Tensor, dtype: Any) -> _Results:
    """A booster's scores, compared and added up in the dtype that its library uses."""
    treelite = import_extra("treelite", "trees")
    try:
        parsed = getattr(treelite.frontend, f"from_{library}")(booster)
    except treelite.TreeliteError as error:
        raise UnsupportedError(f"Treelite cannot read this {library} model: {error}") from error
    header = parsed.get_header_accessor().get_field
    if header("postprocessor") not in _POSTPROCESSORS:
        raise UnsupportedError(f"an objective that ends in {header('postprocessor')} cannot be imported")
    base = header("base_scores").astype(dtype)
    outputs = np.maximum(header("target_id"), 0) * header("num_class").max() + np.maximum(header("class_id"), 0)
    trees = [_tree(parsed.get_tree_accessor(index).get_field, int(output)) for index, output in enumerate(outputs)]
    tables = tabulate(trees, int(header("num_feature")[0]), dtype, base)
    margins = predictions.walk_trees(x, tables, truncate=True)
    scores = margins / (len(trees) // len(base)) if header("average_tree_output")[0] else margins
    values = _POSTPROCESSORS[header("postprocessor")](scores, float(header("sigmoid_alpha")[0]))
    return _Results(margins.astype("float64"), values.astype("float64"))


def _methods(model: Any, results: _Results) -> Methods:
    values, methods = results.values, {"decision_function": predictions.single(results.margins)}
    if not hasattr(model, "classes_"):
        return methods | {"predict": predictions.single(values)}
    if callable(model.objective):
        raise UnsupportedError(f"this {type(model).__name__} has a custom objective, so its probabilities are unknown")
    return methods | predictions.from_probabilities(
        fn.concatenate([1 - values, values], 1) if values.shape[1] == 1 else values
    )


@converts("Booster XGBClassifier XGBRegressor XGBRanker XGBRFClassifier XGBRFRegressor", "xgboost")
def _xgboost(model: Any, x: Tensor) -> Methods:
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    if booster is not model and hasattr(model, "best_iteration"):  # only the wrappers stop at it by themselves
        booster = booster[: model.best_iteration + 1]
    if "c" in (booster.feature_types or ()):
        raise UnsupportedError("XGBoost's categorical features cannot be imported: one-hot encode them")
    x = x.astype("float32")
    if (missing := getattr(model, "missing", None)) is not None and not np.isnan(missing):
        x = fn.where(x == float(missing), np.nan, x)
    results = _results("xgboost", booster, x, np.float32)
    objective = re.findall(r'"objective":\{"name":"([^"]+)"', booster.save_config())
    if hasattr(model, "classes_") and results.values.shape[1] != 1 and not objective[0].startswith("multi:"):
        raise UnsupportedError(f"{type(model).__name__} has several labels for each row: fit a model for each")
    if booster is model and objective == ["multi:softmax"]:
        return _methods(model, results) | {"predict": results.margins.argmax(1).astype("float64")}
    return _methods(model, results)


@converts("Booster LGBMClassifier LGBMRegressor LGBMRanker", "lightgbm")
def _lightgbm(model: Any, x: Tensor) -> Methods:
    booster = getattr(model, "booster_", model)
    text = booster.model_to_string()
    if re.search(r"^is_linear=1$", text, re.MULTILINE):
        raise UnsupportedError("LightGBM's linear_tree cannot be imported")
    if re.search(r"^\[zero_as_missing: 1\]$", text, re.MULTILINE):
        raise UnsupportedError("LightGBM's zero_as_missing cannot be imported: mark missing values with NaN")
    if any(list(categories) != list(range(len(categories))) for categories in booster.pandas_categorical or ()):
        raise UnsupportedError(
            "this LightGBM model renumbers the categories of DataFrame columns, which a graph never sees: fit it on "
            "their .cat.codes, and name them in categorical_feature"
        )
    return _methods(model, _results("lightgbm", booster, fn.where(fn.abs(x) <= LIGHTGBM_ZERO, 0, x), np.float64))
