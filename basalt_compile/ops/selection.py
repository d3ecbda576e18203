"""Sizes that depend on data, and the functions whose results have them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ErrorCode, ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes, sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.sizes import Found, Size
from basalt_compile.ops import arithmetic, assembly, effects, indexing, leaves, reductions, views
from basalt_compile.ops.arithmetic import not_equal, where
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.indexing import GATHER
from basalt_compile.ops.scan import scan


def found(count: Node, label: str, most: Size | None = None) -> Size:
    """The value of a single integer, as a size. A call fails if it is negative; it must be at most `most`."""
    if count.dtype.kind not in "iub":
        raise ParameterError(f"a size must be an integer, not {count.dtype}")
    if (number := leaves.constant_value(count)) is not None:
        return int(number.item())
    if count.op is leaves.SIZE or most == 0:
        return 0 if most == 0 else count.attrs["size"]
    return sizes.named(Found(views.reshape(cast(count, dtypes.INT64), ()), label, most))


def _positions_reference(mask: Array, count: int) -> Array:
    true = np.flatnonzero(mask)[:count]
    return np.pad(true, (0, count - len(true)))


def _valid_positions(mask: Node, *, count: Size) -> None:
    rules.expect(mask.rank == 1 and mask.dtype == dtypes.BOOL, f"{mask} is not a vector of bools")


# The first `count` positions at which a vector is true, and zeros if there are too few.
POSITIONS = Op(
    "positions",
    Family.STANDALONE,
    lambda mask, count: ((count,), dtypes.INT64),
    _positions_reference,
    valid=_valid_positions,
)


def true_positions(mask: Node, label: str = "selected") -> Node:
    """Where the flattened mask is not zero. Its length is named `label`."""
    if (array := leaves.constant_value(mask)) is not None:
        return leaves.constant(np.flatnonzero(array), dtypes.INT64)
    flat = views.reshape(cast(mask, dtypes.BOOL), (mask.count,))
    return POSITIONS.make(flat, count=found(reductions.sum(flat), label, flat.count))


def unravelled(positions: Node, shape: shapes.Shape) -> list[Node]:
    """Positions in a flattened array, as an index for each axis."""
    steps = [
        positions if step == 1 else arithmetic.floor_divide(positions, step) for step in shapes.dense_strides(shape)
    ]
    return [arithmetic.remainder(step, shape[axis]) if axis else step for axis, step in enumerate(steps)]


def nonzero(x: Node) -> tuple[Node, ...]:
    """For each axis, the indices of the elements that are not zero, in row-major order."""
    if x.rank == 0:
        raise ShapeError("nonzero: the tensor needs an axis")
    return tuple(unravelled(true_positions(x), x.shape))


def repeated_positions(repeats: Node, length: Size) -> Node:
    """Each position along an axis, as many times as its count says."""
    if repeats.dtype.kind not in "iub":
        raise ParameterError(f"repeat: the numbers of repeats must be integers, not {repeats.dtype}")
    counts = views.broadcast_to(cast(repeats, dtypes.INT64), (length,))
    if (array := leaves.constant_value(repeats)) is not None and isinstance(length, int) and (array >= 0).all():
        return leaves.constant(np.repeat(np.arange(length), array), dtypes.INT64)
    message = "repeat: a number of repeats is negative, or above 2**32"
    counts = effects.guard(counts, reductions.all((counts >= 0) & (counts <= 2**32)), message, ErrorCode.SHAPE_MISMATCH)
    total = found(reductions.sum(counts), "length")
    ends = arithmetic.clip(indexing.cumsum(counts), 0, total)
    passed = indexing.scatter(views.full((total + 1,), 0), ends, leaves.scalar(1, dtypes.INT64), 0, "add")
    return views.slice_axis(indexing.cumsum(passed), 0, 0, total)


def _lexical_order(rows: Node) -> Node:
    """The order that sorts a matrix's rows: stable sorts by each column, from the last."""
    if rows.shape[1] == 1:
        return indexing.argsort(views.squeeze(rows, 1))

    def by_column(carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        within = indexing.argsort(GATHER.make(items[0], carries[0], axis=0))
        return [GATHER.make(carries[0], within, axis=0)], []

    return scan(by_column, [leaves.iota(rows.shape[0])], [views.transpose(rows)], reverse=True)[0][0]


def distinct(x: Node, axis: int, *, ordered: bool = True, equal_nan: bool = True) -> tuple[Node, Node, Node, Node]:
    """The distinct slices along an axis, where each comes first, which of them each slice is, and how many are each.

    They are sorted if `ordered`, and otherwise as they come.
    """
    length, moved = x.shape[axis], views.moveaxis(effects.stop_gradient(x), axis, 0)
    rows = views.reshape(cast(moved, dtypes.computing(x.dtype)), (length, sizes.product(moved.shape[1:])))
    order, steps = _lexical_order(rows), leaves.iota(length)
    this = GATHER.make(rows, order, axis=0)
    last = GATHER.make(this, arithmetic.maximum(steps - 1, 0), axis=0)
    differs = not_equal(this, last)
    if equal_nan and dtypes.is_float(x.dtype):
        differs = differs & ~(arithmetic.isnan(this) & arithmetic.isnan(last))
    opens = reductions.any(differs, 1) | (steps < 1)
    starts = true_positions(opens, "distinct")
    (count,), first = starts.shape, GATHER.make(order, starts, axis=0)
    inverse = indexing.scatter(views.zeros_like(order), order, indexing.cumsum(opens) - 1, 0, "set")
    counts = views.slice_axis(assembly.concatenate([starts, views.full((1,), length)]), 0, 1, count) - starts
    if not ordered:
        coming = indexing.argsort(first)
        first, counts = GATHER.make(first, coming, axis=0), GATHER.make(counts, coming, axis=0)
        inverse = GATHER.make(indexing.argsort(coming), inverse, axis=0)
    return GATHER.make(x, first, axis=axis), first, inverse, counts


def unique(
    x: Node,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """The sorted distinct elements, or slices along an axis, and what else is asked for, as in NumPy."""
    if axis is None:
        values, first, inverse, counts = distinct(views.reshape(x, (x.count,)), 0)
        inverse = views.reshape(inverse, x.shape)
    else:
        values, first, inverse, counts = distinct(x, shapes.as_axis(axis, x.rank, "unique"), equal_nan=x.rank == 1)
    asked = zip((first, inverse, counts), (return_index, return_inverse, return_counts), strict=True)
    others = [node for node, wanted in asked if wanted]
    return (values, *others) if others else values


def steps_between(start: Node, stop: Node, step: Node) -> Size:
    """How many values a range of single numbers has. A call fails if the step is 0."""
    if dtypes.is_float(dtypes.promote(start.dtype, stop.dtype, step.dtype)):
        first, last, gap = (cast(x, dtypes.FLOAT64) for x in (start, stop, step))
        count = cast(arithmetic.ceil((last - first) / gap), dtypes.INT64)
    else:
        first, last, gap = (cast(x, dtypes.INT64) for x in (start, stop, step))
        count = -arithmetic.floor_divide(first - last, gap)
    moves = not_equal(step, 0)
    return found(effects.guard(where(moves & (count > 0), count, 0), moves, "a range's step must not be 0"), "length")
