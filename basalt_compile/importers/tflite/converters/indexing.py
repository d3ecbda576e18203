"""Reading and writing at positions that a tensor gives, and resizing, which reads at positions that it works out."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.common.gathers import addressed_rows
from basalt_compile.importers.common.parts import picked
from basalt_compile.importers.tflite import coding
from basalt_compile.importers.tflite.converters.shapes import sizes_in
from basalt_compile.importers.tflite.registry import converter
from basalt_compile.importers.tflite.scope import Call
from basalt_compile.ops import arithmetic, indexing, leaves, slicing, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast

ONE_PIXEL = 1 << 10  # LiteRT places the samples of signed codes in fixed point


def _taken(x: Node, indices: Node, axis: int) -> Node:
    if indices.count == 1 and (index := known.value(indices)) is not None and index.item() >= 0:
        return picked(x, axis, int(index.item()), indices.shape)
    return indexing.GATHER.make(x, indexing.checked(indices, x.shape[axis], "an index", from_end=False), axis=axis)


@converter("GATHER", on_codes=True)
def _gather(call: Call, x: Node, indices: Node) -> Node:
    axis = shapes.as_axis(call["Axis"], x.rank, "GATHER")
    batch = call["BatchDims"] + indices.rank * (call["BatchDims"] < 0)
    if not 0 <= batch <= min(axis, indices.rank):
        raise ShapeError(f"{call['BatchDims']} batch axes do not suit the axis {axis} and indices of {indices.shape}")
    if not batch:
        return _taken(x, indices, axis)
    rows = addressed_rows(views.moveaxis(x, axis, batch), views.expand_dims(indices, -1), batch)
    y, passed = indexing.GATHER.make(*rows, axis=0), range(indices.rank, indices.rank + axis - batch)
    return views.transpose(y, [*range(batch), *passed, *range(batch, indices.rank), *range(passed.stop, y.rank)])


@converter("GATHER_ND", on_codes=True)
def _gather_nd(call: Call, x: Node, indices: Node) -> Node:
    return indexing.GATHER.make(*addressed_rows(x, indices, 0), axis=0)


@converter("EMBEDDING_LOOKUP")
def _look_up(call: Call, indices: Node, table: Node) -> Node:
    return _taken(table, indices, shapes.as_axis(0, table.rank, "EMBEDDING_LOOKUP"))


@converter("ONE_HOT", on_codes=True)
def _one_hot(call: Call, indices: Node, depth: Node, on: Node, off: Node) -> Node:
    axis, (count,) = shapes.as_axis(call["Axis"], indices.rank + 1, "ONE_HOT"), sizes_in(depth, 1, "the depth")
    indices = views.expand_dims(cast(indices, dtypes.INT64), axis)
    classes = views.positions(shapes.as_shape(shapes.replaced(indices.shape, axis, count)), axis)
    return where(equal(indices, classes), views.reshape(on, ()), views.reshape(off, ()))


def _each(vector: Node, count: int) -> list[Node]:
    return [known.folded(slicing.getitem(views.reshape(vector, (count,)), at)) for at in range(count)]


@converter("SLICE", on_codes=True)
def _slice(call: Call, x: Node, begin: Node, size: Node) -> Node:
    for axis, (start, length) in enumerate(zip(_each(begin, x.rank), sizes_in(size, x.rank, "the size"), strict=True)):
        try:
            (first,) = known.size_list(start, "the start")
        except known.NotKnownError:
            if length == -1:
                raise
            x = _taken(x, cast(start, dtypes.INT64) + leaves.iota(shapes.as_shape(length)[0]), axis)
        else:
            wanted = shapes.replaced(x.shape, axis, x.shape[axis] - first if length == -1 else length)
            x = slicing.slice_range(x, axis, first, first + wanted[axis])
            x = views.assume_shape(x, wanted, "the slice must lie within the input")
    return x


@converter("DYNAMIC_UPDATE_SLICE", on_codes=True)
def _update_slice(call: Call, x: Node, update: Node, begin: Node) -> Node:
    """A start is moved back, if need be, until the update fits."""
    room = [whole - part for whole, part in zip(x.shape, update.shape, strict=False)]
    if update.rank != x.rank or not all(map(sizes.never_negative, room)):
        raise ShapeError(f"an update of {update.shape} does not fit in {x.shape}")
    starts = [
        arithmetic.clip(cast(at, dtypes.INT64), 0, most) for at, most in zip(_each(begin, x.rank), room, strict=True)
    ]
    steps = enumerate(zip(starts, shapes.dense_strides(x.shape), strict=True))
    terms = [(views.positions(update.shape, axis) + start) * stride for axis, (start, stride) in steps]
    positions = arithmetic.add_all([views.full(update.shape, 0, dtypes.INT64), *terms])
    return views.reshape(indexing.scatter(views.reshape(x, (x.count,)), positions, update, 0, "set"), x.shape)


def _stretches(call: Call, x: Node, size: Node) -> list[tuple[int, int, int]]:
    """Each side's axis, its old length and its new one."""
    new = [known.fixed(side, "the new size") for side in sizes_in(size, 2, "the new size")]
    if x.rank != 4 or min(new) < 1 or 0 in x.shape[1:3]:
        raise ShapeError(f"it cannot resize {x.shape} to {new}")
    views.full((x.shape[0], *new, x.shape[3]), 0, dtypes.FLOAT32)  # refused here if it is too large
    return [(axis, known.fixed(x.shape[axis], "the old size"), new[axis - 1]) for axis in (1, 2)]


def _ratio(call: Call, old: int, new: int) -> tuple[int, int]:
    return (old - 1, new - 1) if call["AlignCorners"] and new > 1 else (old, new)


def _centres(call: Call, old: int, new: int) -> Node:
    """Where each new pixel lies among the old ones, in float32 as LiteRT has it, since rounding picks the pixel."""
    above, below = _ratio(call, old, new)
    at = leaves.iota(new, dtypes.FLOAT32) + 0.5 * call["HalfPixelCenters"]
    return at * float(np.float32(above) / np.float32(below))


def _read(x: Node, at: Node, axis: int) -> Node:
    return indexing.GATHER.make(x, arithmetic.clip(cast(at, dtypes.INT64), 0, x.shape[axis] - 1), axis=axis)


@converter("RESIZE_NEAREST_NEIGHBOR", on_codes=True)
def _resize_nearest(call: Call, x: Node, size: Node) -> Node:
    for axis, old, new in _stretches(call, x, size):
        times = new // old
        if not call["AlignCorners"] and times * old == new and times.bit_count() == 1:  # and so exact in floats
            x = slicing.repeat(x, times, axis)
        else:
            x = _read(x, _centres(call, old, new) + 0.5 * call["AlignCorners"], axis)
    return x


@converter("RESIZE_BILINEAR", on_codes=True)
def _resize_bilinear(call: Call, x: Node, size: Node) -> Node:
    def sources(old: int, new: int) -> Node:
        if x.dtype.kind != "i":
            return _centres(call, old, new) - 0.5 * call["HalfPixelCenters"]
        above, below = _ratio(call, old, new)
        step = (ONE_PIXEL * above + below // 2) // below
        first = (step // 2 - ONE_PIXEL // 2) * call["HalfPixelCenters"]
        return (leaves.iota(new, dtypes.FLOAT32) * step + first) / ONE_PIXEL

    def resized(y: Node) -> Node:
        for axis, old, new in _stretches(call, x, size):
            below = arithmetic.floor(at := sources(old, new))
            first, share = _read(y, below, axis), views.expand_dims(at - below, range(1, 4 - axis))
            y = first * (1 - share) + _read(y, below + 1, axis) * share
        return y

    return coding.averaged(x, resized)
