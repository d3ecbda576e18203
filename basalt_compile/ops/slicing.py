"""NumPy's indexing, and the functions that cut, repeat and extend a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import MAX_TENSOR_BYTES, Node
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.ops import arithmetic, assembly, indexing, leaves, selection, views
from basalt_compile.ops.elementwise import Operand, as_node, cast, common_dtype

TORCH_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # of padding


def _from_start(index: Size, length: Size) -> Size:
    """A negative index counts from the end. The sign of a symbolic one may be known only at run time."""
    return index + length * sizes.minimum(sizes.maximum(-index, 0), 1)


def slice_range(x: Node, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Node:
    """x[start:stop:step] along one axis, with Python's clamping."""
    if step == 0:
        raise ParameterError("a slice's step must not be 0")
    length = x.shape[axis]
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def bound(index: Size | None, default: Size) -> Size:
        if index is None:
            return default
        if isinstance(index, int) and abs(index) >= MAX_TENSOR_BYTES:  # beyond any length
            return high if index > 0 else low
        if sizes.never_negative(index):
            return sizes.minimum(index, high)
        clamped = sizes.maximum(_from_start(index, length), low)
        return clamped if isinstance(index, int) else sizes.minimum(clamped, high)

    first, last = (bound(start, low), bound(stop, high)) if step > 0 else (bound(start, high), bound(stop, low))
    span = last - first if step > 0 else first - last
    if step > 0 and isinstance(start, int) and isinstance(stop, int) and -MAX_TENSOR_BYTES < stop < 0 <= start:
        # The same length, in a form that does not nest as layer after layer crops.
        span = sizes.maximum(length + stop - min(start, MAX_TENSOR_BYTES), 0)
    elif start is not None and stop is not None:
        span = sizes.maximum(span, 0)
    step = max(-MAX_TENSOR_BYTES, min(step, MAX_TENSOR_BYTES))
    count = sizes.ceil_divide(span, abs(step))
    return views.slice_axis(x, axis, first, count, 1 if count in (0, 1) else step)


def slice_by_data(x: Node, axis: int, start: Any, stop: Any, step: int = 1) -> Node:
    """The same, where a bound may be a tensor of one integer. The result's length then depends on data."""
    if step == 0:
        raise ParameterError("a slice's step must not be 0")
    length, step = x.shape[axis], max(-MAX_TENSOR_BYTES, min(step, MAX_TENSOR_BYTES))
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def bound(index: Any, default: Size) -> Node:
        if index is None:
            return leaves.scalar(default, dtypes.INT64)
        if isinstance(index, Node) and (index.dtype.kind not in "iu" or index.count != 1):
            raise ParameterError(f"a slice's bound must be one integer, not {index.dtype}{list(index.shape)}")
        given = views.reshape(as_node(index if isinstance(index, Node) else shapes.as_size(index), dtypes.INT64), ())
        return arithmetic.clip(arithmetic.where(given < 0, given + length, given), low, high)

    first, last = (bound(start, low), bound(stop, high)) if step > 0 else (bound(start, high), bound(stop, low))
    steps = arithmetic.maximum(-arithmetic.floor_divide(first - last, step), 0)
    count = selection.found(steps, "length", sizes.ceil_divide(length, abs(step)))
    if step == 1 and (start is None or (isinstance(start, int) and start == 0)):
        return views.slice_axis(x, axis, 0, count)
    return indexing.GATHER.make(x, leaves.iota(count) * step + first, axis=axis)


def _slice_item(x: Node, axis: int, item: slice) -> Node:
    step = 1 if item.step is None else shapes.as_integer(item.step, "a slice's step")
    if isinstance(item.start, Node) or isinstance(item.stop, Node):
        return slice_by_data(x, axis, item.start, item.stop, step)
    start, stop = (None if part is None else shapes.as_size(part) for part in (item.start, item.stop))
    return slice_range(x, axis, start, stop, step)


def _pick(x: Node, axis: int, item: Any) -> Node:
    length = x.shape[axis]
    index = item if isinstance(item, Symbolic) else shapes.as_integer(item, "an index that is not a slice or a tensor")
    if isinstance(index, int) and isinstance(length, int) and not -length <= index < length:
        raise ParameterError(f"the index {index} is out of range for an axis of length {length}")
    return views.slice_axis(x, axis, _from_start(index, length), 1)


def merged_axes(x: Node, chosen: dict[int, Node], adjacent: bool) -> tuple[Node, Node, int]:
    """Indices for several axes as those for one: `x` with some axes merged, positions along that axis, and which it is.

    As in NumPy, the indices' axes go first unless they stand side by side.
    """
    first, end = min(chosen) if adjacent else 0, max(chosen) + 1
    strides = dict(enumerate(shapes.dense_strides(x.shape[first:end]), first))
    given = (
        indexing.from_start(indices, x.shape[axis], f"an index for axis {axis} of {x.shape}") * strides[axis]
        for axis, indices in chosen.items()
    )
    places = arithmetic.add_all(list(given))
    for axis in (axis for axis in strides if axis not in chosen):
        places = views.expand_dims(places, -1) + leaves.iota(x.shape[axis]) * strides[axis]
    return views.reshape(x, (*x.shape[:first], sizes.product(x.shape[first:end]), *x.shape[end:])), places, first


def _gather_axes(x: Node, chosen: dict[int, Node], adjacent: bool) -> Node:
    if len(chosen) == 1:
        ((axis, indices),) = chosen.items()
        if indices.op is selection.POSITIONS and indices.inputs[0].count == x.shape[axis]:  # none is out of range
            return indexing.GATHER.make(x, indices, axis=axis)
        return indexing.take(x, indices, axis)
    merged, places, axis = merged_axes(x, chosen, adjacent)
    return indexing.GATHER.make(merged, places, axis=axis)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Node) and item.dtype == dtypes.BOOL


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else item.rank if _is_mask(item) else 1


def _under_mask(x: Node, axis: int, mask: Node) -> Node:
    """`x` with the axes that a mask covers merged into one."""
    before, after = x.shape[:axis], x.shape[axis + mask.rank :]
    x = views.assume_shape(x, (*before, *mask.shape, *after), "indexing by a mask")
    return views.reshape(x, (*before, mask.count, *after))


def getitem(x: Node, key: Any) -> Node:
    """x[key], where the key holds integers, slices, None, an ellipsis, integer tensors and masks."""
    items = list(key) if isinstance(key, tuple) else [key]
    used = sum(map(_axes_taken, items))
    if used > x.rank or sum(item is Ellipsis for item in items) > 1:
        raise ShapeError(f"{x.describe('the tensor')}, so it takes at most {x.rank} indices and one ellipsis")
    advanced = any(isinstance(item, Node) for item in items)
    chosen: dict[int, Node] = {}
    places = []
    axis = 0
    for place, item in enumerate(items):
        if item is Ellipsis:
            axis += len(x.shape) - axis - sum(map(_axes_taken, items[place + 1 :]))
            continue
        if item is None:
            x = views.expand_dims(x, axis)
        elif isinstance(item, slice):
            x = _slice_item(x, axis, item)
        elif _is_mask(item):
            x, chosen[axis] = _under_mask(x, axis, item), selection.true_positions(item)
            places.append(place)
        elif advanced:
            chosen[axis] = item if isinstance(item, Node) else leaves.scalar(shapes.as_size(item), dtypes.INT64)
            places.append(place)
        else:
            x = views.squeeze(_pick(x, axis, item), axis)
            continue
        axis += 1
    return _gather_axes(x, chosen, places[-1] - places[0] == len(places) - 1) if chosen else x


def split(x: Node, indices_or_sections: Any, axis: int = 0) -> list[Node]:
    """`x` cut along an axis: into that many equal parts, or before each of those positions."""
    axis = shapes.as_axis(axis, x.rank, "split")
    if isinstance(indices_or_sections, Sequence) or np.ndim(indices_or_sections):
        bounds = [None, *shapes.as_sizes(indices_or_sections), None]
        return [slice_range(x, axis, start, stop) for start, stop in itertools.pairwise(bounds)]
    sections, length = shapes.as_integer(indices_or_sections, "split: the number of sections"), x.shape[axis]
    if sections < 1 or (isinstance(length, int) and length % sections):
        raise ShapeError(f"split: an axis of length {length} does not divide into {sections} equal parts")
    part = length // sections
    x = views.assume_shape(x, shapes.replaced(x.shape, axis, part * sections), f"split into {sections} equal parts")
    return [views.slice_axis(x, axis, part * index, part) for index in range(sections)]


def _border_sources(length: Size, before: Size, after: Size, mode: str) -> Node:
    """For each position of a padded axis, the position that it copies."""
    position = leaves.iota(before + length + after) - before
    if mode == "edge":
        return arithmetic.clip(position, 0, length - 1)
    if mode == "wrap":
        return arithmetic.remainder(position, length)
    turn = 2 * length - 2 if mode == "reflect" else 2 * length - 1
    phase = arithmetic.remainder(position, turn if mode == "reflect" else turn + 1)
    return arithmetic.minimum(phase, turn - phase)


def pad(x: Node, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Node:
    """`x` extended by a width, a (before, after) pair, or a pair for each axis.

    The mode is constant, edge, reflect, symmetric or wrap, as in NumPy.
    """
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        advice = f": write {TORCH_MODES[mode]!r}, with a pair of widths for each axis" if mode in TORCH_MODES else ""
        raise ParameterError(f"pad: the mode must be constant, edge, reflect, symmetric or wrap, not {mode!r}{advice}")
    pad_width = pad_width.tolist() if isinstance(pad_width, np.ndarray) else pad_width
    nested = isinstance(pad_width, Sequence) and all(isinstance(pair, Sequence) for pair in pad_width)
    pairs = [shapes.as_shape(pair) for pair in (pad_width if nested else [pad_width])]
    if len(pairs) not in (1, x.rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ShapeError(
            f"pad: {x.describe('the tensor')}, so give one (before, after) pair or {x.rank} of them, "
            "from the first axis on"
        )
    widths = [(pair[0], pair[-1]) for pair in (pairs * x.rank if len(pairs) == 1 else pairs)]
    if mode == "constant":
        if isinstance(constant_values, Sequence):
            raise UnsupportedError("pad: constant_values must be one value")
        return assembly.pad_constant(x, widths, constant_values)
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            x = indexing.take(x, _border_sources(x.shape[axis], before, after, mode), axis)
    return x


def tile(x: Node, reps: Any) -> Node:
    """`x` repeated as a whole, `reps` times along each axis."""
    counts = shapes.as_shape(reps)
    rank = max(x.rank, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.rank) + x.shape, strict=True))
    spaced = views.reshape(x, [size for _, length in pairs for size in (1, length)])
    repeated = views.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return views.reshape(repeated, [count * length for count, length in pairs])


def repeat(x: Node, repeats: Operand, axis: int | None = None) -> Node:
    """Each element repeated along an axis; with no axis, of the flattened tensor. A tensor gives each its count."""
    if axis is None:
        x, axis = views.reshape(x, (x.count,)), 0
    axis = shapes.as_axis(axis, x.rank, "repeat")
    if isinstance(repeats, Node):
        return indexing.GATHER.make(x, selection.repeated_positions(repeats, x.shape[axis]), axis=axis)
    count = shapes.as_size(repeats)
    if isinstance(count, int) and count < 0:
        raise ParameterError(f"repeat: the number of repeats must not be negative, but is {count}")
    repeated = views.broadcast_to(views.expand_dims(x, axis + 1), shapes.replaced(x.shape, axis, x.shape[axis], count))
    return views.reshape(repeated, shapes.replaced(x.shape, axis, x.shape[axis] * count))


def arange(start: Any, stop: Any = None, step: Any = 1, *, dtype: Any = None) -> Node:
    """Evenly spaced values in [start, stop). The bounds may be named dimensions, or tensors of one number."""
    start, stop = (
        shapes.as_size(end) if isinstance(end, str) else end for end in ((0, start) if stop is None else (start, stop))
    )
    if step == 0:
        raise ParameterError("arange: the step must not be 0")
    if any(isinstance(value, Node) for value in (start, stop, step)):
        common = common_dtype([start, stop, step])
        wide = dtypes.FLOAT64 if dtypes.is_float(common) else dtypes.INT64
        first, last, gap = (views.reshape(as_node(value, wide), ()) for value in (start, stop, step))
        values = leaves.iota(selection.steps_between(first, last, gap), wide) * gap + first
        return cast(values, common if dtype is None else dtype)
    if dtypes.is_float(common_dtype([start, stop, step])):
        if any(isinstance(value, Symbolic) for value in (start, stop, step)):
            raise UnsupportedError("arange: with a named dimension, use whole numbers, and scale the result")
        return leaves.constant(np.arange(start, stop, step), dtype)
    length = sizes.ceil_divide(
        sizes.maximum(shapes.as_size(stop - start if step > 0 else start - stop), 0), abs(int(step))
    )
    return cast(leaves.iota(length) * step + start, dtypes.INT64 if dtype is None else dtype)


def _triangle(x: Node, k: Any, keep: Any) -> Node:
    if x.rank < 2:
        raise ShapeError(f"a triangle needs two axes, but {x.describe('the tensor')}")
    return arithmetic.where(keep(views.positions(x.shape, -1) - views.positions(x.shape, -2), k), x, False)


def tril(x: Node, k: Any = 0) -> Node:
    """`x` with zeros above its k-th diagonal."""
    return _triangle(x, k, arithmetic.less_equal)


def triu(x: Node, k: Any = 0) -> Node:
    """`x` with zeros below its k-th diagonal."""
    return _triangle(x, k, arithmetic.greater_equal)
