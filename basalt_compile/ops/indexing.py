"""Primitives that move data by run-time indices: gather, scatter and ranking; and the running sum."""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, rules, shapes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Requirement
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, effects, leaves, reductions, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.composite import like_first
from basalt_compile.ops.elementwise import Elementwise, cast

COMBINERS: dict[str, Elementwise | None] = {
    "set": None,
    "add": arithmetic.add,
    "multiply": arithmetic.multiply,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
}


def _scatter_reference(base: Array, indices: Array, updates: Array, axis: int, combine: str) -> Array:
    result, place = base.copy(), (slice(None),) * axis + (indices,)
    if combine == "set":
        result[place] = updates
    else:
        getattr(np, combine).at(result, place, updates)
    return result


def _scatter_gradient(g: Node, y: Node, base: Node, indices: Node, updates: Node) -> tuple[Node, None, Node]:
    axis, combine = y.attrs["axis"], y.attrs["combine"]
    taken = GATHER.make(g, indices, axis=axis)
    if combine == "add":
        return g, None, taken
    if combine != "set":
        raise UnsupportedError(f"a scatter that combines by {combine} has no gradient")
    # Of several writes to one place, only the last has any effect.
    order = views.reshape(leaves.iota(indices.count), indices.shape)
    last = SCATTER.make(views.full((base.shape[axis],), -1), indices, order, axis=0, combine="set")
    kept = equal(GATHER.make(last, indices, axis=0), order)
    trailing = (1,) * (base.rank - axis - 1)
    untouched = views.reshape(last < 0, last.shape + trailing)
    return where(untouched, g, 0), None, where(views.reshape(kept, kept.shape + trailing), taken, 0)


def _rank_reference(x: Array, count: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, -1, kind="stable")[..., :count]
    return (x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable"))[..., ::-1][..., :count]


def _valid_gather(x: Node, indices: Node, *, axis: int) -> None:
    rules.check_axis(x, axis)
    rules.expect(indices.dtype == dtypes.INT64, f"the indices are {indices.dtype}")


def _valid_scatter(base: Node, indices: Node, updates: Node, *, axis: int, combine: str) -> None:
    _valid_gather(base, indices, axis=axis)
    rules.expect(base.dtype == updates.dtype, f"{updates} cannot be put into {base}")
    if combine != "set":
        rules.check_computable(base)
    rules.expect(
        updates.shape == shapes.replaced(base.shape, axis, *indices.shape), "the updates do not fit the indices"
    )
    rules.expect(combine in COMBINERS, f"there is no way to combine called {combine!r}")


def _valid_cumsum(x: Node, *, axis: int) -> None:
    rules.check_computable(x)
    rules.check_axis(x, axis)


def _valid_rank(x: Node, *, count: Size, descending: bool) -> None:
    _valid_cumsum(x, axis=0)


# Indices are int64, and may count from the end. The kernels skip those out of range; `checked` makes that an error.
GATHER = Op(
    "gather",
    Family.STANDALONE,
    infer=lambda x, indices, axis: (shapes.replaced(x.shape, axis, *indices.shape), x.dtype),
    reference=lambda x, indices, axis: np.take(x, indices, axis),
    gradient=lambda g, y, x, indices: (scatter(views.zeros_like(x), indices, g, y.attrs["axis"], "add"), None),
    valid=_valid_gather,
)
SCATTER = Op("scatter", Family.STANDALONE, like_first, _scatter_reference, _scatter_gradient, valid=_valid_scatter)
# The positions of the `count` first values of each row in sorted order. NaN is the largest; ties keep their order.
RANK = Op(
    "rank",
    Family.STANDALONE,
    infer=lambda x, count, descending: ((*x.shape[:-1], count), dtypes.INT64),
    reference=_rank_reference,
    requires=lambda node: [Requirement(node.inputs[0].shape[-1], ">=", node.shape[-1], "top_k: k exceeds the axis")],
    valid=_valid_rank,
)
CUMSUM = Op(
    "cumsum",
    Family.STANDALONE,
    like_first,
    reference=lambda x, axis: np.cumsum(x, axis, np.float64 if dtypes.is_float(x.dtype) else x.dtype),
    gradient=lambda g, y, x: views.flip(cumsum(views.flip(g, y.attrs["axis"]), y.attrs["axis"]), y.attrs["axis"]),
    valid=_valid_cumsum,
)


def checked(indices: Node, length: Size, what: str, *, from_end: bool = True) -> Node:
    """Indices as int64, such that a call fails if one is out of range. `what` names one, as in 'take: an index'."""
    if indices.dtype.kind not in "iu":
        raise ParameterError(f"{what} must be an integer, not {indices.dtype}")
    lowest = -length if from_end and indices.dtype.kind == "i" else 0
    wide = cast(indices, dtypes.INT64)
    source = f" in {indices.name!r}" if indices.name else ""
    message = f"{what}{source} is out of range: each must be at least {lowest} and below {length}"
    return effects.guard(wide, reductions.all((wide >= lowest) & (wide < length)), message)


def take(x: Node, indices: Node, axis: int | None = None) -> Node:
    """The elements at these positions along an axis; with no axis, of the flattened tensor."""
    if axis is None:
        x, axis = views.reshape(x, (x.count,)), 0
    axis = shapes.as_axis(axis, x.rank, "take")
    what = f"an index into {x.name or 'a tensor'} {x.shape}"
    return GATHER.make(x, checked(indices, x.shape[axis], what), axis=axis)


def scatter(base: Node, indices: Node, updates: Node, axis: int, combine: str) -> Node:
    """`base` with `updates` combined into it, in order, where `take` would read. The indices are `checked` ones."""
    updates = views.broadcast_to(updates, shapes.replaced(base.shape, axis, *indices.shape))
    working = base.dtype if combine == "set" else dtypes.computing(base.dtype)
    return cast(
        SCATTER.make(cast(base, working), indices, cast(updates, working), axis=axis, combine=combine), base.dtype
    )


def from_start(indices: Node, length: Size, what: str) -> Node:
    """`checked` indices, all counted from the start."""
    indices = checked(indices, length, what)
    return where(indices < 0, indices + length, indices)


def flat_positions(shape: shapes.Shape, indices: Node, axis: int) -> Node:
    """Positions in a flattened array: `indices`, counted from the start, along `axis`, and their own along the rest."""
    strides = shapes.dense_strides(shape)
    own = [views.positions(indices.shape, other) * strides[other] for other in range(len(shape)) if other != axis]
    return arithmetic.add_all([indices * strides[axis], *own])


def _along(x: Node, indices: Node, axis: int) -> Node:
    return GATHER.make(views.reshape(x, (x.count,)), flat_positions(x.shape, indices, axis), axis=0)


def take_along_axis(x: Node, indices: Node, axis: int = -1) -> Node:
    """For each position of `indices`, the element of `x` there, but at that index along `axis`."""
    axis = shapes.as_axis(axis, x.rank, "take_along_axis")
    others = shapes.broadcast(shapes.replaced(x.shape, axis, 1), shapes.replaced(indices.shape, axis, 1))
    if indices.rank != x.rank or others is None:
        raise ShapeError(f"take_along_axis: {x.shape} and the indices' {indices.shape} may differ only in axis {axis}")
    indices = from_start(indices, x.shape[axis], "take_along_axis: an index")
    x, indices = (views.broadcast_to(node, shapes.replaced(others, axis, node.shape[axis])) for node in (x, indices))
    return _along(x, indices, axis)


def _ranked(x: Node, count: Size, axis: int, descending: bool) -> Node:
    rows = views.moveaxis(cast(effects.stop_gradient(x), dtypes.computing(x.dtype)), axis, -1)
    return views.moveaxis(RANK.make(rows, count=count, descending=descending), -1, axis)


def argsort(x: Node, axis: int = -1) -> Node:
    """The indices that sort `x` along an axis. The sort is stable, and NaN comes last."""
    axis = shapes.as_axis(axis, x.rank, "argsort")
    return _ranked(x, x.shape[axis], axis, False)


def sort(x: Node, axis: int = -1) -> Node:
    """`x` sorted along an axis, with NaN last."""
    axis = shapes.as_axis(axis, x.rank, "sort")
    return _along(x, argsort(x, axis), axis)


def top_k(x: Node, k: Any, axis: int = -1, *, largest: bool = True) -> tuple[Node, Node]:
    """The k largest (or smallest) values along an axis, best first, and their indices. Ties keep their order."""
    axis, count = shapes.as_axis(axis, x.rank, "top_k"), shapes.as_size(k)
    spare = x.shape[axis] - count
    if any(isinstance(size, int) and size < 0 for size in (count, spare)):
        raise ParameterError(f"top_k: k is {count}, but must be from 0 to the axis's length, {x.shape[axis]}")
    indices = _ranked(x, count, axis, bool(largest))
    return _along(x, indices, axis), indices


def cumsum(x: Node, axis: int | None = None, dtype: Any = None) -> Node:
    """The running sum along an axis; with no axis, of the flattened tensor."""
    if dtype is not None:
        return reductions.in_dtype(x, dtype, lambda x: cumsum(x, axis))
    if axis is None:
        x, axis = views.reshape(x, (x.count,)), 0
    x = reductions.widened(x)
    return cast(CUMSUM.make(cast(x, dtypes.computing(x.dtype)), axis=shapes.as_axis(axis, x.rank, "cumsum")), x.dtype)
