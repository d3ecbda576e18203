"""Gathers, scatters and rankings."""

from __future__ import annotations

from basalt_compile.errors import ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.common.gathers import addressed_rows
from basalt_compile.importers.common.parts import picked
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, indexing, leaves, reductions, slicing, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast

COMBINERS = {"none": "set", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@converter("Gather")
def _gather(call: Call, x: Node, indices: Node) -> Node:
    axis = shapes.as_axis(call["axis"], x.rank, "Gather")
    if indices.count == 1 and (index := leaves.constant_value(indices)) is not None:
        return picked(x, axis, int(index.item()), indices.shape)
    return indexing.take(x, indices, axis)


def _element_positions(call: Call, x: Node, indices: Node) -> Node:
    axis = shapes.as_axis(call["axis"], x.rank, call.operator)
    if indices.rank != x.rank:
        raise ShapeError(f"the indices are {indices.shape}, but must have as many axes as the data, {x.shape}")
    positions = indexing.flat_positions(x.shape, indexing.from_start(indices, x.shape[axis], "an index"), axis)
    fits = all(sizes.never_negative(x.shape[other] - indices.shape[other]) for other in range(x.rank) if other != axis)
    return positions if fits else indexing.checked(positions, x.count, "an index")


@converter("GatherElements")
def _gather_elements(call: Call, x: Node, indices: Node) -> Node:
    return indexing.GATHER.make(views.flatten(x), _element_positions(call, x, indices), axis=0)


def _scattered(call: Call, rows: Node, positions: Node, updates: Node) -> Node:
    reduction = call.get("reduction", "none")
    if reduction == "mean":  # of an element's old value and its updates
        wide = cast(rows, dtypes.FLOAT64) if dtypes.is_float(rows.dtype) else reductions.widened(rows)
        total = indexing.scatter(wide, positions, updates, 0, "add")
        count = indexing.scatter(views.ones_like(wide), positions, leaves.scalar(1, wide.dtype), 0, "add")
        return cast(total / count if dtypes.is_float(rows.dtype) else arithmetic.floor_divide(total, count), rows.dtype)
    if reduction not in COMBINERS:
        raise UnsupportedError(f"the reduction {reduction!r} is not supported")
    return indexing.scatter(rows, positions, updates, 0, COMBINERS[reduction])


@converter("ScatterElements", "Scatter")
def _scatter_elements(call: Call, x: Node, indices: Node, updates: Node) -> Node:
    return views.reshape(_scattered(call, views.flatten(x), _element_positions(call, x, indices), updates), x.shape)


@converter("GatherND")
def _gather_nd(call: Call, x: Node, indices: Node) -> Node:
    return indexing.GATHER.make(*addressed_rows(x, indices, call.get("batch_dims", 0)), axis=0)


@converter("ScatterND")
def _scatter_nd(call: Call, x: Node, indices: Node, updates: Node) -> Node:
    return views.reshape(_scattered(call, *addressed_rows(x, indices, 0), updates), x.shape)


@converter("TensorScatter")
def _tensor_scatter(call: Call, cache: Node, update: Node, starts: Node | None = None) -> Node:
    axis = shapes.as_axis(call["axis"], cache.rank, "TensorScatter")
    places = views.positions(update.shape, axis)
    if starts is not None:
        places = places + views.reshape(starts, (starts.count, *[1] * (cache.rank - 1)))
    if call["mode"] == "circular":
        places = arithmetic.remainder(places, cache.shape[axis])
    places = indexing.checked(places, cache.shape[axis], "a write index", from_end=False)
    positions = indexing.flat_positions(cache.shape, views.broadcast_to(places, update.shape), axis)
    return views.reshape(indexing.scatter(views.flatten(cache), positions, update, 0, "set"), cache.shape)


@converter("OneHot")
def _one_hot(call: Call, indices: Node, depth: Node, values: Node) -> Node:
    (count,) = known.lengths(depth, "the depth")
    indices = views.expand_dims(cast(indices, dtypes.INT64), call["axis"])
    if call.opset >= 11:
        indices = where(indices < 0, indices + count, indices)
    axis = call["axis"] % indices.rank
    classes = views.positions(shapes.replaced(indices.shape, axis, count), axis)
    return where(equal(indices, classes), slicing.getitem(values, 1), slicing.getitem(values, 0))


@converter("ReverseSequence")
def _reverse_sequence(call: Call, x: Node, lengths: Node) -> Node:
    time = views.positions(x.shape, call["time_axis"])
    lengths = indexing.checked(lengths, x.shape[call["time_axis"]] + 1, "a sequence's length", from_end=False)
    lengths = views.reshape(lengths, [size if axis == call["batch_axis"] else 1 for axis, size in enumerate(x.shape)])
    return indexing.take_along_axis(x, where(time < lengths, lengths - 1 - time, time), call["time_axis"])


@converter("TopK")
def _top_k(call: Call, x: Node, k: Node | None = None) -> list[Node]:
    count = call["k"] if k is None else known.lengths(k, "k")[0]
    return list(indexing.top_k(x, count, call["axis"], largest=call.get("largest", 1)))
