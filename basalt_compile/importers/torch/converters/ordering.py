"""Sorting, order statistics and searching."""

from __future__ import annotations

from typing import Any

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.torch.converters.reductions import chosen, with_axis
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import arithmetic, indexing, reductions, views
from basalt_compile.ops.arithmetic import equal, floor_divide, isnan, where
from basalt_compile.ops.elementwise import as_node, cast, common_dtype


@converter("sort")
def _sort(call: Call, x: Node, dim: int = -1, descending: bool = False, **options: Any) -> tuple[Node, Node]:
    x, axis = with_axis(x, options.get("dim", dim))
    return indexing.top_k(x, x.shape[axis], axis, largest=options.get("descending", descending))


@converter("topk")
def _topk(call: Call, x: Node, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Node, Node]:
    x, axis = with_axis(x, dim)
    return indexing.top_k(x, k, axis, largest=largest)


@converter("kthvalue")
def _kthvalue(call: Call, x: Node, k: Size, dim: int = -1, keepdim: bool = False) -> list[Node]:
    x, axis = with_axis(x, dim)
    return chosen(call, x, views.slice_axis(indexing.argsort(x, axis), axis, k - 1, 1), axis)


def _middle(call: Call, x: Node, axis: int) -> Node:
    """The place of the lower median. NaN is sorted last; it is the median, unless it is to be ignored."""
    numbers = reductions.sum(~isnan(x), axis, keepdims=True)
    rank = floor_divide(arithmetic.maximum(numbers - 1, 0), 2)
    if call.name == "median":
        rank = where(numbers < x.shape[axis], numbers, rank)
    return indexing.take_along_axis(indexing.argsort(x, axis), rank, axis)


@converter("median.dim", "nanmedian.dim")
def _median_along(call: Call, x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    x, axis = with_axis(x, dim)
    return chosen(call, x, _middle(call, x, axis), axis)


@converter("median.default", "nanmedian.default")
def _median(call: Call, x: Node) -> Node:
    if x.count == 0:
        return views.full((), float("nan"), call.dtype)
    flat = views.reshape(x, (x.count,))
    value = indexing.take(flat, _middle(call, flat, 0), 0)
    # The largest of the elements that equal it is itself, and shares its gradient among them.
    return reductions.max(where(equal(flat, value) | isnan(flat) & isnan(value), flat, dtypes.extremes(x.dtype)[0]))


@converter("mode")
def _mode(call: Call, x: Node, dim: int = -1, keepdim: bool = False) -> list[Node]:
    """The smallest of the commonest values, at its last place."""
    x, axis = with_axis(x, dim)
    order = indexing.argsort(x, axis)
    ranked = indexing.take_along_axis(x, order, axis)
    own, other = views.expand_dims(ranked, axis + 1), views.expand_dims(ranked, axis)
    pairs = shapes.replaced(x.shape, axis, x.shape[axis], x.shape[axis])
    so_far = equal(own, other) & (views.positions(pairs, axis + 1) <= views.positions(pairs, axis))
    best = reductions.argmax(reductions.sum(so_far, axis + 1), axis, keepdims=True)
    return chosen(call, x, indexing.take_along_axis(order, best, axis), axis)


@converter("searchsorted")
def _searchsorted(
    call: Call,
    edges: Node,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Node:
    dtype = common_dtype([edges, values])
    edges, values = (
        cast(edges if sorter is None else indexing.take_along_axis(edges, sorter), dtype),
        as_node(values, dtype),
    )
    edges, values = edges if edges.rank == 1 else views.expand_dims(edges, -2), views.expand_dims(values, -1)
    return reductions.sum(~(edges > values) if right or side == "right" else ~(edges >= values), -1)


@converter("bucketize")
def _bucketize(call: Call, values: Any, edges: Node, **options: Any) -> Node:
    return _searchsorted(call, edges, values, **options)


@converter("histc")
def _histc(call: Call, x: Node, bins: int = 100, low: Any = 0, high: Any = 0) -> Node:
    x = views.reshape(x, (x.count,))
    first, last = (
        (reductions.min(x), reductions.max(x))
        if low == high and x.count != 0
        else (as_node(low, x.dtype), as_node(high, x.dtype))
    )
    first, last = where(equal(first, last), first - 1, first), where(equal(first, last), last + 1, last)
    places = arithmetic.clip(cast((x - first) * bins / (last - first), dtypes.INT64), 0, bins - 1)
    return indexing.scatter(views.full(bins, 0, x.dtype), places, cast((x >= first) & (x <= last), x.dtype), 0, "add")
