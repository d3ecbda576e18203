"""The numeric operators of ai.onnx.ml, apart from its trees."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.importers.onnx import tensors
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import (
    activations,
    arithmetic,
    assembly,
    contraction,
    effects,
    indexing,
    leaves,
    reductions,
    schemas,
    views,
)
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import sqrt

DOMAIN = "ai.onnx.ml"


def real(x: Node) -> Node:
    """Features in the precision in which they are worked on."""
    return cast(x, dtypes.FLOAT64 if x.dtype == dtypes.FLOAT64 else dtypes.FLOAT32)


def rows(x: Node) -> Node:
    """Features as a table of a fixed width. A vector is one row."""
    if x.rank not in (1, 2) or not isinstance(x.shape[-1], int):
        raise ShapeError(f"the features must be a table with a fixed number of columns, not {x.shape}: see `dims`")
    return x if x.rank == 2 else views.expand_dims(x, 0)


def post_transform(scores: Node, kind: str) -> Node:
    """What a model's `post_transform` makes of its scores."""
    if kind == "SOFTMAX_ZERO":
        zero = arithmetic.absolute(scores) <= 1e-7
        return where(zero, 0, activations.softmax(where(zero, -math.inf, scores), 1))
    if kind not in ("NONE", "LOGISTIC", "SOFTMAX"):
        raise UnsupportedError(f"the post_transform {kind} is not supported")
    return (
        scores if kind == "NONE" else activations.sigmoid(scores) if kind == "LOGISTIC" else activations.softmax(scores)
    )


def classified(call: Call, scores: Node, labels: list[int] | None, slack: float = 0) -> list[Node]:
    """A classifier's two outputs, from a score for each class. The first within this share of the best one wins.

    Tensors hold no text, so without integer `labels` the first output is an index into the node's strings.
    """
    texts = () if labels else tuple(call["classlabels_strings"] or ())
    labels = labels or list(range(len(texts)))
    if scores.shape[1] != len(labels) or len(labels) < 2:
        raise UnsupportedError(f"{scores.shape[1]} scores for {len(labels)} classes are not supported")
    ranked = scores
    if slack:
        best = reductions.max(scores, 1, keepdims=True)
        ranked = arithmetic.minimum(scores, best - slack * arithmetic.absolute(best))
    label = indexing.take(leaves.constant(labels, dtypes.INT64), reductions.argmax(ranked, 1), 0)
    label = schemas.explained(label, schemas.Meaning(call.operator, "predict", texts or tuple(labels)))
    return [label, cast(post_transform(scores, call["post_transform"]), dtypes.FLOAT32)]


def _affine(call: Call, x: Node) -> Node:
    x, weights = rows(real(x)), np.array(call["coefficients"] or [])
    width = x.shape[1]
    assert isinstance(width, int)
    if not weights.size or weights.size % max(width, 1):
        raise ShapeError(f"{weights.size} coefficients do not fit {width} features")
    scores = contraction.matmul(x, leaves.constant(weights.reshape(-1, width).T, x.dtype))
    return scores + leaves.constant(call["intercepts"], x.dtype) if call["intercepts"] else scores


@converter("LinearRegressor", domain=DOMAIN)
def _linear_regressor(call: Call, x: Node) -> Node:
    return cast(post_transform(_affine(call, x), call["post_transform"]), dtypes.FLOAT32)


@converter("LinearClassifier", domain=DOMAIN)
def _linear_classifier(call: Call, x: Node) -> list[Node]:
    scores = _affine(call, x)
    both = assembly.concatenate([-scores, scores], 1) if scores.shape[1] == 1 else scores
    return classified(call, both, call["classlabels_ints"])


@converter("Scaler", domain=DOMAIN)
def _scaler(call: Call, x: Node) -> Node:
    x = real(x)
    offset, scale = leaves.constant(call["offset"] or 0, x.dtype), leaves.constant(call["scale"] or 1, x.dtype)
    return cast((x - offset) * scale, dtypes.FLOAT32)


@converter("Normalizer", domain=DOMAIN)
def _normalizer(call: Call, x: Node) -> Node:
    x = real(x)
    norms = {
        "MAX": reductions.max(x, -1, keepdims=True),
        "L1": reductions.sum(arithmetic.absolute(x), -1, keepdims=True),
        "L2": sqrt(reductions.sum(x * x, -1, keepdims=True)),
    }
    if (norm := norms.get(call["norm"])) is None:
        raise ParameterError(f"norm must be one of {', '.join(norms)}, not {call['norm']!r}")
    return cast(x / where(equal(norm, 0), 1, norm), dtypes.FLOAT32)


def _matches(x: Node, values: Any) -> Node:
    """Equality, with NaN equal to NaN."""
    expected = leaves.constant(values, x.dtype)
    return equal(x, expected) | (arithmetic.isnan(x) & arithmetic.isnan(expected))


@converter("Imputer", domain=DOMAIN)
def _imputer(call: Call, x: Node) -> Node:
    kind = "float" if dtypes.is_float(x.dtype) else "int64"
    if not (fills := call[f"imputed_value_{kind}s"]):
        raise ParameterError(f"an input of {x.dtype} needs imputed_value_{kind}s")
    return where(_matches(x, call[f"replaced_value_{kind}"]), leaves.constant(fills, x.dtype), x)


@converter("Binarizer", domain=DOMAIN)
def _binarizer(call: Call, x: Node) -> Node:
    return cast(cast(x, dtypes.FLOAT64) > call["threshold"], x.dtype)


@converter("ArrayFeatureExtractor", domain=DOMAIN)
def _array_feature_extractor(call: Call, x: Node, indices: Node) -> Node:
    return indexing.take(views.expand_dims(x, 0) if x.rank == 1 else x, views.reshape(indices, (indices.count,)), -1)


@converter("FeatureVectorizer", domain=DOMAIN)
def _feature_vectorizer(call: Call, *parts: Node) -> Node:
    tables = [cast(rows(part), dtypes.FLOAT32) for part in parts]
    if (widths := [table.shape[1] for table in tables]) != (call["inputdimensions"] or widths):
        raise ShapeError(f"inputdimensions is {call['inputdimensions']}, but the inputs have {widths} columns")
    return assembly.concatenate(tables, 1)


@converter("OneHotEncoder", domain=DOMAIN)
def _one_hot_encoder(call: Call, x: Node) -> Node:
    if not call["cats_int64s"]:
        raise UnsupportedError("the element type string is not supported")
    matches = equal(views.expand_dims(cast(x, dtypes.INT64), -1), leaves.constant(call["cats_int64s"], dtypes.INT64))
    matches = matches & views.expand_dims(arithmetic.isfinite(x), -1)
    if not call["zeros"]:
        known = reductions.all(reductions.any(matches, -1))
        matches = effects.guard(matches, known, "OneHotEncoder: a value is not one of the categories")
    return cast(matches, dtypes.FLOAT32)


def _listed(call: Call, role: str) -> Array:
    if (tensor := call.get(f"{role}_tensor", None)) is not None and tensor.dtype.kind in "iuf":
        return np.asarray(tensor)
    for name, dtype in (("floats", np.float32), ("int64s", np.int64)):
        if listed := call.get(f"{role}_{name}", None):
            return np.array(listed, dtype)
    raise UnsupportedError("the element type string is not supported")


@converter("LabelEncoder", domain=DOMAIN, since=2)
def _label_encoder(call: Call, x: Node) -> Node:
    keys, values = _listed(call, "keys"), _listed(call, "values")
    if len(keys) != len(values):
        raise ShapeError(f"there are {len(keys)} keys, but {len(values)} values")
    if (default := call.get("default_tensor", None)) is None:
        default = call["default_float" if dtypes.is_float(values.dtype) else "default_int64"]
    table = tensors.constant(np.concatenate([np.ravel(default).astype(values.dtype), values]))
    # Of keys that are repeated, the last counts.
    places = where(_matches(views.expand_dims(x, -1), keys), leaves.iota(len(keys)) + 1, 0)
    return indexing.take(table, reductions.max(places, -1), 0)


@converter("ZipMap", domain=DOMAIN)
def _zip_map(call: Call, x: Node) -> Node:
    """Its maps stay a table, with a column for each key."""
    keys = tuple(call["classlabels_int64s"] or call["classlabels_strings"] or ())
    if (x := rows(x)).shape[1] != len(keys):
        raise ShapeError(f"there are {len(keys)} labels, but {x.shape[1]} scores")
    return schemas.explained(x, schemas.Meaning(call.operator, "scores", keys))
