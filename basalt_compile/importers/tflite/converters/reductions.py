"""Reductions, normalisations and rankings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.common.division import quotient
from basalt_compile.importers.tflite.converters.elementwise import activated
from basalt_compile.importers.tflite.registry import converter
from basalt_compile.importers.tflite.scope import Call
from basalt_compile.ops import activations, arithmetic, assembly, indexing, leaves, reductions, views
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import sqrt

SMALLEST_NORM = 1e-6


def _mean(x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    """Integers are added up in 64 bits, and their mean is rounded towards zero."""
    if dtypes.is_float(x.dtype):
        return reductions.mean(x, axes, keepdims=keepdims)
    total = reductions.sum(x, axes, keepdims=keepdims)
    return quotient(total, leaves.scalar(sizes.product(x.shape[axis] for axis in axes), total.dtype))


REDUCTIONS: dict[str, Callable[..., Node]] = {
    "MEAN": _mean,
    "REDUCE_ALL": reductions.all,
    "REDUCE_ANY": reductions.any,
    "REDUCE_MAX": reductions.max,
    "REDUCE_MIN": reductions.min,
    "REDUCE_PROD": lambda x, axes, keepdims: reductions.reduce(reductions.PROD, x, axes, keepdims),
    "SUM": lambda x, axes, keepdims: reductions.reduce(reductions.SUM, x, axes, keepdims),
}


def one_axis(axis: Node, rank: int, call: Call) -> int:
    """The axis that an input names."""
    if axis.count != 1:
        raise ShapeError(f"it takes one axis, but is given {axis.shape}")
    return shapes.as_axis(known.integers(axis, "the axis")[0], rank, call.operator.name)


@converter(*REDUCTIONS)
def _reduce(call: Call, x: Node, axes: Node) -> Node:
    named = known.integers(axes, "the axes") if x.rank else []
    distinct = sorted({shapes.as_axis(axis, x.rank, call.operator.name) for axis in named})
    y = REDUCTIONS[call.operator.name](x, distinct, keepdims=bool(call["KeepDims"]))
    return cast(y, x.dtype)


@converter("ARG_MAX", "ARG_MIN", on_codes=True)
def _position(call: Call, x: Node, axis: Node) -> Node:
    find = reductions.argmax if call.operator.name == "ARG_MAX" else reductions.argmin
    return cast(find(x, one_axis(axis, x.rank, call)), call.output.dtype)


@converter("TOPK_V2", on_codes=True)
def _top_k(call: Call, x: Node, k: Node) -> list[Node]:
    values, indices = indexing.top_k(x, known.size_list(views.reshape(k, ()), "k")[0])
    return [values, cast(indices, call.operator.outputs[-1].dtype if call.operator.outputs else dtypes.INT32)]


@converter("CUMSUM")
def _running_sum(call: Call, x: Node, axis: Node) -> Node:
    along = one_axis(axis, x.rank, call)
    x = views.flip(x, along) if call["Reverse"] else x
    if call["Exclusive"]:
        x = views.slice_axis(assembly.pad_axis(x, along, 1, 0), along, 0, x.shape[along])
    y = indexing.cumsum(x, along, x.dtype)
    return views.flip(y, along) if call["Reverse"] else y


@converter("SOFTMAX")
def _softmax(call: Call, x: Node) -> Node:
    return activations.softmax(x if call["Beta"] == 1 else x * call["Beta"])


@converter("LOG_SOFTMAX")
def _log_softmax(call: Call, x: Node) -> Node:
    return activations.log_softmax(x)


@converter("L2_NORMALIZATION")
def _l2_normalize(call: Call, x: Node) -> Node:
    return activated(call, x / arithmetic.maximum(sqrt(reductions.sum(x * x, -1, keepdims=True)), SMALLEST_NORM))
