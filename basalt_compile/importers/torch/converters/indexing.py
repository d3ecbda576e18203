"""Reading and writing by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.converters.elementwise import operand
from basalt_compile.importers.torch.converters.reductions import with_axis
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.ops import arithmetic, assembly, effects, indexing, leaves, reductions, selection, slicing, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.custom_gradients import no_gradient, with_gradient
from basalt_compile.ops.effects import stop_gradient
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.indexing import GATHER, checked, scatter
from basalt_compile.ops.losses import one_hot

_COMBINERS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "multiply",
    "multiply": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def _is_mask(index: Node | None) -> bool:
    return index is not None and index.dtype.kind != "i"


def _inside(call: Call, indices: Node, x: Node, axis: int) -> Node:
    return checked(
        indices, x.shape[axis], f"{call.name}: an index into {x.name or 'a tensor'} {x.shape}", from_end=False
    )


@converter("index", "_unsafe_index")
def _index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    keys = (cast(index, dtypes.BOOL) if index and _is_mask(index) else index or slice(None) for index in indices)
    return slicing.getitem(x, tuple(keys))


@converter("take")
def _take(call: Call, x: Node, indices: Node) -> Node:
    return indexing.take(x, indices)


@converter("index_select")
def _index_select(call: Call, x: Node, dim: int, indices: Node) -> Node:
    x, axis = with_axis(x, dim)
    return GATHER.make(x, _inside(call, views.flatten(indices), x, axis), axis=axis)


@converter("embedding")
def _embedding(
    call: Call, table: Node, ids: Node, padding: Any = -1, by_frequency: bool = False, sparse: bool = False
) -> Node:
    ids = _inside(call, ids, table, 0)
    rows = GATHER.make(table, ids, axis=0)
    if by_frequency:
        counts = scatter(views.full(table.shape[:1], 0, rows.dtype), ids, leaves.scalar(1, rows.dtype), 0, "add")
        seen = views.expand_dims(GATHER.make(counts, ids, axis=0), -1)
        rows = with_gradient(stop_gradient(rows), rows, lambda g: g / seen)
    if padding >= 0:
        rows = with_gradient(
            stop_gradient(rows), rows, lambda g: where(views.expand_dims(equal(ids, padding), -1), 0, g)
        )
    return rows


@converter("one_hot")
def _one_hot(call: Call, labels: Node, classes: Any = -1) -> Node:
    if call.symbols.unknown_axes(call.results[0]):
        return one_hot(labels, selection.found(reductions.max(labels) + 1, "length"))
    return one_hot(labels, call.shape[-1])


def _places(call: Call, x: Node, dim: int, indices: Node) -> Node:
    """Where in the flattened tensor `gather` reads and `scatter` writes."""
    x, axis = with_axis(x, dim)
    return indexing.flat_positions(x.shape, _inside(call, with_axis(indices, 0)[0], x, axis), axis)


@converter("gather")
def _gather(call: Call, x: Node, dim: int, indices: Node, sparse_grad: bool = False) -> Node:
    return indexing.take(views.flatten(x), _places(call, x, dim, indices), 0)


def _extreme_into(base: Node, places: Node, updates: Node, axis: int, combine: str, own: Node | bool) -> Node:
    """A scatter by maximum or minimum, whose gradient is shared among ties. `own` is where the base takes part."""
    fixed = stop_gradient(updates)
    start = where(own, stop_gradient(base), dtypes.extremes(base.dtype)[combine == "minimum"])
    result = stop_gradient(scatter(start, places, fixed, axis, combine))
    if not dtypes.is_float(base.dtype):
        return result
    kept, won = (
        cast(equal(base, result), base.dtype),
        cast(equal(fixed, GATHER.make(result, places, axis=axis)), base.dtype),
    )
    ties = scatter(kept, places, won, axis, "add")
    result = with_gradient(result, base, lambda g: where(own, kept * g / ties, 0))
    return with_gradient(result, updates, lambda g: won * GATHER.make(g / ties, places, axis=axis))


def _product_into(base: Node, places: Node, updates: Node, axis: int) -> Node:
    """A scatter by product. Each factor's gradient is the product of the others, which a quotient misses at 0."""
    fixed, first = stop_gradient(updates), stop_gradient(base)
    result = stop_gradient(scatter(first, places, fixed, axis, "multiply"))
    if not dtypes.is_float(base.dtype):
        return result
    zero, safe = cast(equal(fixed, 0), base.dtype), where(equal(fixed, 0), 1, fixed)
    zeros = GATHER.make(scatter(views.zeros_like(base), places, zero, axis, "add"), places, axis=axis)
    rest = scatter(first, places, safe, axis, "multiply")
    result = with_gradient(result, base, lambda g: g * scatter(views.ones_like(base), places, fixed, axis, "multiply"))
    return with_gradient(
        result, updates, lambda g: where(zeros > zero, 0, GATHER.make(g * rest, places, axis=axis) / safe)
    )


def _reduced_into(
    base: Node, places: Node, updates: Node, axis: int, reduce: str | None, include_self: bool = True
) -> Node:
    updates = views.broadcast_to(updates, shapes.replaced(base.shape, axis, *places.shape))
    if reduce is None:
        # Of several writes to one place only the last counts, but PyTorch gives each of them the gradient.
        result = scatter(base, places, stop_gradient(updates), axis, "set")
        return with_gradient(result, updates, lambda g: GATHER.make(g, places, axis=axis))
    hits = scatter(views.full(base.shape[axis : axis + 1], 0), places, leaves.scalar(1, dtypes.INT64), 0, "add")
    hits = views.reshape(hits, hits.shape + (1,) * (base.rank - axis - 1))
    own, combine = include_self or equal(hits, 0), _COMBINERS[reduce]
    if combine in ("maximum", "minimum"):
        return _extreme_into(base, places, updates, axis, combine, own)
    start = base if include_self else where(own, base, combine == "multiply")
    if combine == "multiply":
        return _product_into(start, places, updates, axis)
    total = scatter(start, places, updates, axis, "add")
    if reduce != "mean":
        return total
    count = cast(arithmetic.maximum(hits + int(include_self), 1), total.dtype)
    return total / count if dtypes.is_float(total.dtype) else arithmetic.floor_divide(total, count)


@converter("scatter", "scatter_add", "scatter_reduce")
def _scatter(
    call: Call, x: Node, dim: int, indices: Node, source: Any, reduce: str | None = None, include_self: bool = True
) -> Node:
    if indices.count == 0:
        return x
    places, updates = _places(call, x, dim, indices), operand(source, x.dtype)
    for axis in range(updates.rank):
        updates = views.slice_axis(updates, axis, 0, places.shape[axis])
    places = checked(places, x.count, f"{call.name}: an index")
    result = _reduced_into(
        views.flatten(x), places, updates, 0, "add" if call.name == "scatter_add" else reduce, include_self
    )
    return views.reshape(result, x.shape)


@converter("index_copy", "index_add", "index_reduce", "index_fill")
def _update_rows(
    call: Call,
    x: Node,
    dim: int,
    indices: Node,
    source: Any,
    reduce: str | None = None,
    *,
    alpha: Any = 1,
    include_self: bool = True,
) -> Node:
    x, axis = with_axis(x, dim)
    updates = operand(source, x.dtype)
    if call.name == "index_fill":
        places = checked(views.flatten(indices), x.shape[axis], "index_fill: an index")
        hit = scatter(views.full(x.shape[axis : axis + 1], 0), places, leaves.scalar(1, dtypes.INT64), 0, "set")
        return where(views.reshape(hit > 0, hit.shape + (1,) * (x.rank - axis - 1)), updates, x)
    if call.name == "index_add":
        updates, reduce = updates * operand(alpha, x.dtype), "add"
    return _reduced_into(x, _inside(call, views.flatten(indices), x, axis), updates, axis, reduce, include_self)


@converter("masked_scatter")
def _masked_scatter(call: Call, x: Node, mask: Node, source: Node) -> Node:
    mask = views.broadcast_to(mask, call.shape)
    if source.count == 0:
        return effects.guard(
            views.broadcast_to(x, call.shape), ~reductions.any(mask), "masked_scatter: the source is empty"
        )
    turn = arithmetic.maximum(views.reshape(indexing.cumsum(mask), mask.shape) - 1, 0)
    return where(mask, indexing.take(views.flatten(source), turn, 0), x)


def _put_by_mask(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    """x[mask] = values needs no size that depends on data, even where each true place has a value of its own."""
    axis, mask = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    after = x.rank - axis - mask.rank
    mask = cast(mask, dtypes.BOOL)
    values = views.reshape(values, (1,) * (axis + 1 + after - values.rank) + values.shape)
    if values.shape[axis] == 1:
        values = views.reshape(values, shapes.replaced(values.shape, axis, *[1] * mask.rank))
    else:
        turn = arithmetic.maximum(views.reshape(indexing.cumsum(mask), mask.shape) - 1, 0)
        fits = equal(reductions.sum(mask), values.shape[axis])
        values = indexing.take(
            values, effects.guard(turn, fits, "index_put: the mask and the values differ in number"), axis
        )
    return where(views.reshape(mask, mask.shape + (1,) * after), x + values if accumulate else values, x)


@converter("index_put", "_unsafe_index_put")
def _index_put(call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    values, reduce = cast(values, x.dtype), "add" if accumulate else None
    if any(map(_is_mask, indices)) and sum(index is not None for index in indices) == 1:
        return _put_by_mask(x, indices, values, accumulate)
    indices = [
        each for index in indices for each in (selection.nonzero(index) if index and _is_mask(index) else [index])
    ]
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    merged, places, at = slicing.merged_axes(x, given, max(given) - min(given) == len(given) - 1)
    values = views.reshape(values, values.shape[max(values.rank - (merged.rank - 1 + places.rank), 0) :])
    return views.reshape(_reduced_into(merged, places, values, at, reduce), x.shape)


@decomposition("put")
def _put(x: torch.Tensor, indices: torch.Tensor, source: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    return x.flatten().index_put([indices.flatten()], source.flatten(), accumulate).view(x.shape)


@converter("repeat_interleave.Tensor")
def _repeat_positions(call: Call, counts: Node, output_size: Any = None) -> Node:
    if output_size is None:
        return selection.repeated_positions(counts, counts.shape[0])
    ends = indexing.cumsum(counts)
    fits = equal(reductions.sum(counts), call.shape[0]) & reductions.all(counts >= 0)
    passed = reductions.sum(ends <= views.expand_dims(leaves.iota(call.shape[0]), 1), 1)
    return effects.guard(passed, fits, "repeat_interleave: the repeats must add up to output_size")


@converter("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    table: Node,
    ids: Node,
    offsets: Node,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Node | None = None,
    include_last_offset: bool = False,
    padding: Any = None,
) -> list[Node | None]:
    """The modes are sum, mean and maximum. What belongs to no bag goes to an extra one, which is dropped."""
    count = call.shape[0]
    if padding is not None and padding < 0:
        padding = padding + table.shape[0] if call.name == "embedding_bag" else None
    rows = _embedding(call, call.working(table), ids)
    if by_frequency:
        rows = no_gradient(rows, reason="embedding_bag has no gradient with scale_grad_by_freq")
    if weights is not None:
        rows = rows * views.expand_dims(weights, 1)
    bags = reductions.sum(offsets <= views.expand_dims(leaves.iota(ids.shape[0]), 1), 1) - 1
    bags = checked(
        bags if padding is None else where(equal(ids, padding), count, bags), count + 1, "a bag", from_end=False
    )
    zeros = views.full((count + 1, table.shape[1]), 0, rows.dtype)
    if mode == 2:  # the first of equal values takes the whole gradient
        peaks = _reduced_into(zeros, bags, stop_gradient(rows), 0, "amax", False)
        order, none = views.positions(rows.shape, 0), ids.shape[0]
        candidates = where(equal(rows, GATHER.make(peaks, bags, axis=0)) | arithmetic.isnan(rows), order, none)
        first = scatter(views.full(zeros.shape, none), bags, candidates, 0, "minimum")
        rows = where(equal(order, GATHER.make(first, bags, axis=0)), rows, 0)
    totals = _reduced_into(zeros, bags, rows, 0, "mean" if mode == 1 else "sum", False)
    return [views.slice_axis(totals, 0, 0, count), None, None, None]


@converter("nonzero_static")
def _nonzero_static(call: Call, x: Node, *, size: Any, fill_value: int = -1) -> Node:
    """Each element that is not zero goes to its turn; the rest, and those past the size, to an extra row."""
    found = cast(views.flatten(x), dtypes.BOOL)
    turn = where(found, arithmetic.minimum(indexing.cumsum(found) - 1, size), size)
    places = [views.flatten(views.broadcast_to(views.positions(x.shape, axis), x.shape)) for axis in range(x.rank)]
    rows = scatter(views.full((size + 1, x.rank), fill_value), turn, assembly.stack(places, 1), 0, "set")
    return views.slice_axis(rows, 0, 0, size)
