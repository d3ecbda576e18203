"""Pooling over any number of spatial axes: a reduction over the taps of sliding windows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, rules, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves, reductions, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.arithmetic import equal, isnan, where
from basalt_compile.ops.composite import composite
from basalt_compile.ops.convolution import check_sides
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
            last = sizes.minimum(sizes.ceil_divide(before + side + after - span, step), (before + side - 1) // step)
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
