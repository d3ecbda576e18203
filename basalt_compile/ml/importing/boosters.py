"""XGBoost's and LightGBM's models. Treelite parses XGBoost's format.

A `Booster`'s `predict` gives what the library's does: probabilities, for a classifier.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError, import_extra
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import booster_categories, lightgbm_text
from basalt_compile.ml.importing.registry import converts
from basalt_compile.ml.importing.table import Table, has, kind_of, rounded
from basalt_compile.ml.predictions import Methods
from basalt_compile.ops.given import FLOATS, Kind
from basalt_compile.ops.trees import Trees, just_below, tabulate

_CATEGORICAL_NODE, _LESS = 2, 2  # Treelite's TreeNodeType and Operator; the other comparison that occurs is <=
LIGHTGBM_ZERO = float(np.float32(1e-35))  # it reads whatever is this small as 0

_Link = Callable[[Tensor], Tensor]
_XGBOOST_LINKS: dict[str, _Link] = {  # by Treelite's name
    "identity": lambda scores: scores,
    "identity_multiclass": lambda scores: scores,
    "hinge": lambda scores: (scores > 0).astype(scores.dtype),
    "sigmoid": fn.sigmoid,
    "exponential": fn.exp,
    "softmax": lambda scores: fn.softmax(scores, 1),
}
_LIGHTGBM_LINKS: dict[str, _Link] = {  # by objective
    **dict.fromkeys(("regression", "regression_l1", "huber", "fair", "quantile", "mape"), lambda scores: scores),
    **dict.fromkeys(("lambdarank", "rank_xendcg", "custom"), lambda scores: scores),
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), fn.sigmoid),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), fn.exp),
    "cross_entropy_lambda": fn.softplus,
    "multiclass": lambda scores: fn.softmax(scores, 1),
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


def _link(links: dict[str, _Link], name: str) -> _Link:
    if name not in links:
        raise UnsupportedError(f"the objective {name} cannot be imported")
    return links[name]


def _xgboost_results(parsed: Any, x: Tensor) -> _Results:
    """XGBoost compares and adds up in float32."""
    header = parsed.get_header_accessor().get_field
    outputs = np.maximum(header("target_id"), 0) * header("num_class").max() + np.maximum(header("class_id"), 0)
    trees = [_tree(parsed.get_tree_accessor(index).get_field, int(output)) for index, output in enumerate(outputs)]
    tables = tabulate(trees, int(header("num_feature")[0]), np.float32, header("base_scores").astype(np.float32))
    margins = predictions.walk_trees(x, tables, truncate=True)
    values = _link(_XGBOOST_LINKS, header("postprocessor"))(margins)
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


def _without_categories(booster: Any) -> tuple[str, list[dict[str, Any]]]:
    """A model's JSON, less the lists of categories, which Treelite refuses; and those lists."""
    document = json.loads(booster.save_raw("json"))
    trees = document["learner"]["gradient_booster"]
    stored = trees.get("gbtree", trees)["model"].pop("cats", {})
    return json.dumps(document), stored.get("enc", [])


def _xgboost_features(model: Any, booster: Any, table: Table) -> Tensor:
    """The numbers that XGBoost's trees see."""
    categorical = np.array([kind == "c" for kind in booster.feature_types or ()], bool)
    stored = _without_categories(booster)[1] if categorical.any() else []
    x = booster_categories.encoded(table, booster_categories.of_xgboost(stored, table), closed=True)
    if table.sparse:  # what the matrix does not store is missing
        if table.stores_zeros:
            raise UnsupportedError(
                "XGBoost tells the zeros that a step stores in its sparse matrix from those that are left out, which a "
                "graph cannot: fit it on a dense table, as with sparse_threshold=0 in ColumnTransformer"
            )
        x = fn.where(x == 0, np.nan, x)
    x = x.astype("float32")
    if (missing := getattr(model, "missing", None)) is not None and not np.isnan(missing):
        x = fn.where(x == float(missing), np.nan, x)
    return fn.where((x < 0) & categorical, -1, x) if categorical.any() else x  # so that -0.5 is not category 0


@converts("Booster XGBClassifier XGBRegressor XGBRanker XGBRFClassifier XGBRFRegressor", "xgboost")
def _xgboost(model: Any, table: Table) -> Methods:
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    learner = json.loads(booster.save_config())["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise UnsupportedError("XGBoost's gblinear cannot be imported: only its trees can")
    x, reader = _xgboost_features(model, booster, table), import_extra("treelite", "trees").frontend
    if booster is not model and hasattr(model, "best_iteration"):  # only the wrappers stop at it by themselves
        booster = booster[: model.best_iteration + 1]
    if "c" in (booster.feature_types or ()):
        parsed = reader.from_xgboost_json(_without_categories(booster)[0])
    else:
        parsed = reader.from_xgboost(booster)
    results, objective = _xgboost_results(parsed, x), learner["objective"]["name"]
    several = results.values.shape[1] != 1 and not objective.startswith("multi:")
    predictions.refuse_several_labels(model, several and hasattr(model, "classes_"))
    if booster is model and objective == "multi:softmax":
        return _methods(model, results) | {"predict": results.margins.argmax(1).astype("float64")}
    return _methods(model, results)


def _with_known_categories(table: Table, counts: list[int]) -> Tensor:
    """Categories that are their own codes. LightGBM pairs a DataFrame's `category` columns with them in order."""
    x, categorical, absent = table.real, has(table.column_kinds, Kind.CATEGORY), ~has(table.kind, Kind.CATEGORY)
    numbers = fn.cumsum(categorical.astype("int64"))
    limits = fn.take(np.array([0, *counts], np.float64), fn.minimum(numbers, len(counts)))
    known = (x >= 0) & (x < limits) & (x == fn.floor(x))
    message = f"LightGBM was fitted on {len(counts)} columns of dtype category, and the DataFrame has another number"
    x = predictions.guard(x, fn.where(absent, True, numbers[-1] == len(counts)), message)
    return fn.where(absent, x, fn.where(categorical & ~known, np.nan, x))


def _lightgbm_features(booster: Any, text: str, summaries: list[str], table: Table) -> Tensor:
    """The numbers that LightGBM's trees see. A category that is new is missing."""
    listed = booster.pandas_categorical or ()
    if listed and all(list(categories) == list(range(len(categories))) for categories in listed):
        x = _with_known_categories(table, [len(categories) for categories in listed])
    else:
        located = booster_categories.of_lightgbm(listed, text, summaries, table)
        x = booster_categories.encoded(table, located, closed=False)
    # It turns an array of integers into float32, but not a DataFrame of them.
    x = fn.where(has(table.kind, FLOATS | Kind.FRAME), x, rounded(x, kind_of("float32")))
    return fn.where(fn.abs(x) <= LIGHTGBM_ZERO, 0, x)


@converts("Booster LGBMClassifier LGBMRegressor LGBMRanker", "lightgbm")
def _lightgbm(model: Any, table: Table) -> Methods:
    booster = getattr(model, "booster_", model)
    header, *listed = lightgbm_text.sections(text := booster.model_to_string())
    if any(fields.get("is_linear") == "1" for fields in listed):
        raise UnsupportedError("LightGBM's linear_tree cannot be imported")
    if booster is not model and model.get_params().get("pred_early_stop"):
        raise UnsupportedError("LightGBM's pred_early_stop cannot be imported")
    x = _lightgbm_features(booster, text, header["feature_infos"].split(), table)
    width, outputs = len(table.kinds), int(header["num_tree_per_iteration"])
    trees = [lightgbm_text.tree(fields, width, index % outputs) for index, fields in enumerate(listed)]
    if any(tree.feature.max() >= width for tree in trees):
        x, width = fn.concatenate([x, fn.where(x == 0, np.nan, x)], 1), 2 * width
    margins = predictions.walk_trees(x, tabulate(trees, width, np.float64, np.zeros(outputs)), truncate=True)
    scores = margins / (len(trees) // outputs) if "average_output" in header else margins
    objective, *words = header.get("objective", "custom").split()
    settings = dict(word.partition(":")[::2] for word in words)
    values = _link(_LIGHTGBM_LINKS, objective)(scores * float(settings.get("sigmoid", 1)))
    return _methods(model, _Results(margins, values * fn.abs(values) if "sqrt" in settings else values))
