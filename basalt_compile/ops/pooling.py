"""Pooling over any number of spatial axes: a reduction over the taps of sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, indexing, leaves, reductions, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.arithmetic import equal, floor_divide, isnan, where
from basalt_compile.ops.composite import composite
from basalt_compile.ops.convolution import check_sides
from basalt_compile.ops.effects import stop_gradient
from basalt_compile.ops.elementwise import cast, in_floats
from basalt_compile.ops.reductions import MAX, MIN, SUM
from basalt_compile.ops.windows import Padding, Window, channels_first, channels_last


def _to_first_maximum(g: Node, y: Node, x: Node) -> Node:
    axes = y.attrs["axes"]
    taps = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    order = views.reshape(leaves.iota(sizes.product(taps), dtypes.FLOAT32), taps)
    first = MIN.make(where(equal(x, y) | isnan(x), order, math.inf), axes=axes)
    return where(equal(order, first), g, 0)


# A maximum whose whole gradient goes to the first of equal values, as pooling's does in PyTorch.
FIRST_MAX = composite(
    "first_max",
    MAX.make,
    reference=lambda x, axes: np.max(x, axes, keepdims=True),
    gradient=_to_first_maximum,
    infer=MAX.infer,
    valid=rules.check_reduction,
)


def plan(
    op: str, x: Node, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Window, Padding, Padding]:
    """The window, the padding that was asked for, and that padding with what `ceil_mode` adds at the end."""
    if x.rank < 3:
        raise ShapeError(f"{op}: the input must be [batch, channels, sides...], but {x.describe('it')}")
    window = sliding.as_window(op, x.rank - 2, kernel, kernel if stride is None else stride, dilation)
    asked = whole = sliding.as_padding(op, padding, window, x.shape[2:])
    if ceil_mode:
        extended = []
        for side, span, step, (before, after) in zip(x.shape[2:], window.spans, window.stride, asked, strict=True):
            # The last window may overhang, but must start inside the input or its leading padding.
            last = (before + side - 1 + sizes.minimum(after - span + step, 0)) // step
            extended.append((before, sizes.maximum(last * step + span - before - side, 0)))
        whole = tuple(extended)
    sliding.check_fit(op, window, sliding.padded_sides(x.shape[2:], whole))
    return window, asked, whole


def max_pool(
    x: Node, kernel: Any, *, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Node:
    """The largest value in each window of [batch, channels, sides...]. The stride is the kernel size by default."""
    window, _, widths = plan("max_pool", x, kernel, stride, padding, dilation, ceil_mode)
    wide = cast(channels_last(x), dtypes.computing(x.dtype))
    patches = sliding.windows(sliding.pad_sides(wide, widths, dtypes.extremes(wide.dtype)[0]), window)
    return channels_first(cast(views.squeeze(FIRST_MAX.make(patches, axes=window.tap_axes), window.tap_axes), x.dtype))


def avg_pool(
    x: Node,
    kernel: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Node:
    """The average of each window of [batch, channels, sides...]. The stride is the kernel size by default."""
    window, asked, widths = plan("avg_pool", x, kernel, stride, padding, dilation, ceil_mode)

    def total(values: Node, widths: Padding) -> Node:
        return reductions.reduce(SUM, sliding.windows(sliding.pad_sides(values, widths), window), window.tap_axes)

    def average(x: Node) -> Node:
        # ceil_mode may drop padding that no window reaches.
        reached = tuple((a, sizes.minimum(b, d)) for (a, b), (_, d) in zip(asked, widths, strict=True))
        counted = reached if count_include_pad else ((0, 0),) * window.rank
        rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(widths, counted, strict=True))
        if all(pair == (0, 0) for pair in rest):
            return total(x, widths) / math.prod(window.kernel)
        ones = views.full(shapes.as_shape((1, *sliding.padded_sides(x.shape[1:-1], counted), 1)), 1, x.dtype)
        return total(x, widths) / total(ones, rest)

    return channels_first(in_floats(channels_last(x), average))


def max_pool2d(
    x: Node, kernel: Any, *, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Node:
    """The largest value in each window of [batch, channels, height, width]."""
    x = check_sides("max_pool2d", x, 2)
    return max_pool(x, kernel, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode)


def avg_pool2d(
    x: Node,
    kernel: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Node:
    """The average of each window of [batch, channels, height, width]."""
    x = check_sides("avg_pool2d", x, 2)
    return avg_pool(x, kernel, stride=stride, padding=padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


def peak_places(count: Size, values: Node, places: Node, taps: Sequence[int]) -> Node:
    """The place, below `count`, of each window's first maximum, or of its last NaN. Padding's is negative."""
    values = stop_gradient(values)
    found = equal(values, reductions.max(values, taps, keepdims=True)) & (places >= 0)
    first = reductions.min(where(found, places, count), taps)
    last_nan = reductions.max(where(isnan(values), places, -1), taps)
    return where(last_nan >= 0, last_nan, first)


def _bins(old: Size, new: Size) -> tuple[Node, Node]:
    """For adaptive pooling, [new, taps]: the places in each bin, and whether a tap is inside it."""
    at = views.expand_dims(leaves.iota(new), 1)
    start, end = floor_divide(at * old, new), floor_divide((at + 1) * old + new - 1, new)
    places = start + leaves.iota(sizes.exact_quotient(old, new) or old // new + 2)
    return arithmetic.minimum(places, end - 1), places < end


def adaptive_avg_pool(x: Node, sides: Shape) -> Node:
    """`x` with these lengths for its last axes, each element the average of a bin."""

    def average(y: Node) -> Node:
        first = y.rank - len(sides)
        y = reductions.mean(y, [axis for axis, new in enumerate(sides, first) if new == 1], keepdims=True)
        for axis, new in enumerate(sides, first):
            if (taps := sizes.exact_quotient(y.shape[axis], new)) is None:
                places, inside = _bins(y.shape[axis], new)
                inside = views.reshape(inside, inside.shape + (1,) * (y.rank - axis - 1))
                total = reductions.sum(where(inside, indexing.take(y, places, axis), 0), axis + 1)
                y = total / cast(reductions.sum(inside, 1), y.dtype)
            elif taps != 1:
                y = reductions.mean(views.reshape(y, shapes.replaced(y.shape, axis, new, taps)), axis + 1)
        return y

    return in_floats(x, average)


def adaptive_max_pool(x: Node, sides: Shape) -> list[Node]:
    """`x` with these lengths for its last axes, each element the largest of a bin; and its place in those axes."""
    first = x.rank - len(sides)
    count = sizes.product(x.shape[first:])
    values, places = x, views.reshape(leaves.iota(count), (1,) * first + x.shape[first:])
    for side, new in reversed(list(enumerate(sides, first))):
        taken = _bins(x.shape[side], new)[0]
        values, places = indexing.take(values, taken, side), indexing.take(places, taken, side)
    best = peak_places(count, values, places, range(first + 1, first + 2 * len(sides), 2))
    rows, taken = (views.reshape(node, (*x.shape[:first], sizes.product(node.shape[first:]))) for node in (x, best))
    return [views.reshape(indexing.take_along_axis(rows, taken), best.shape), best]


def output_sides(op: str, output_size: Any, rank: int) -> list[Size | None]:
    """A length for each side, from one for all. None stands for the input's."""
    each = list(output_size) if isinstance(output_size, list | tuple) else [output_size] * rank
    sides = [None if side is None else shapes.as_size(side) for side in each]
    if len(sides) != rank or any(isinstance(side, int) and side < 1 for side in sides):
        raise ParameterError(f"{op}: output_size must be a positive size, or {rank} of them, not {output_size!r}")
    return sides


def adaptive_sides(op: str, x: Node, output_size: Any, rank: int) -> Shape:
    """The sides to which adaptive pooling brings [batch, channels, sides...], which may lack the batch."""
    if x.rank not in (rank + 1, rank + 2):
        raise ShapeError(f"{op}: the input must be [batch, channels] and {rank} sides, but {x.describe('it')}")
    pairs = zip(output_sides(op, output_size, rank), x.shape[-rank:], strict=True)
    return tuple(old if new is None else new for new, old in pairs)


def adaptive_avg_pool2d(x: Node, output_size: Any) -> Node:
    """Images of this height and width, each pixel the average of a bin of those of `x`."""
    return adaptive_avg_pool(x, adaptive_sides("adaptive_avg_pool2d", x, output_size, 2))


def adaptive_max_pool2d(x: Node, output_size: Any) -> Node:
    """Images of this height and width, each pixel the largest of a bin of those of `x`."""
    return adaptive_max_pool(x, adaptive_sides("adaptive_max_pool2d", x, output_size, 2))[0]
