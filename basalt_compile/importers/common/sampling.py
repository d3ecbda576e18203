"""Reading an image between its pixels, and pooling regions of it."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, assembly, indexing, leaves, reductions, selection, slicing, views, windows
from basalt_compile.ops.arithmetic import clip, floor, where
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.scan import scan

Tap = tuple[Node, Node]  # a whole coordinate along one side, and its weight


def linear_taps(at: Node) -> list[Tap]:
    """The two neighbours of a coordinate."""
    low = floor(at)
    return [(low, low + 1 - at), (low + 1, at - low)]


def weighted_pixels(x: Node, image: Node, taps: Sequence[list[Tap]]) -> list[Node]:
    """A term [..., channels] for each choice of a tap along every side of x[image]. Outside the image it is 0."""
    sides = x.shape[2:]
    pixels = views.reshape(windows.channels_last(x), (x.shape[0] * sizes.product(sides), x.shape[1]))
    terms = []
    for corner in itertools.product(*taps):
        row, inside = image * sizes.product(sides), leaves.constant(True)
        for (at, _), side, stride in zip(corner, sides, shapes.dense_strides(sides), strict=True):
            row, inside = row + clip(cast(at, dtypes.INT64), 0, side - 1) * stride, inside & (at >= 0) & (at < side)
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        values = indexing.GATHER.make(pixels, row, axis=0) * views.expand_dims(weight, -1)
        terms.append(where(views.expand_dims(inside, -1), values, 0))
    return terms


def _most(counts: Node) -> Size:
    listed = assembly.concatenate([views.reshape(counts, (counts.count,)), views.full((1,), 0)])
    return selection.found(reductions.max(listed), "samples")


def roi_align(
    x: Node, rois: Node, images: Node, bins: Sequence[int], scale: float, ratio: int, aligned: bool, mode: str = "avg"
) -> Node:
    """Each region (left, top, right, bottom) of x[images], pooled into bins that have `ratio` samples along each side.

    With a ratio of 0, a bin has about a sample for each pixel. A loop takes one sample of every bin at each step.
    """
    corners = cast(rois, dtypes.computing(rois.dtype)) * scale - (0.5 if aligned else 0)
    images = views.assume_shape(images, rois.shape[:1], "RoiAlign: the batch indices")
    image = views.expand_dims(indexing.checked(images, x.shape[0], "RoiAlign: a batch index", from_end=False), (1, 2))
    starts, widths, counts = [], [], []
    for axis, count in enumerate(bins):
        start, end = (views.expand_dims(slicing.getitem(corners, (..., at - axis)), (1, 2)) for at in (1, 3))
        width = (end - start if aligned else arithmetic.maximum(end - start, 1)) / count
        starts.append(start + views.positions(tuple(bins), axis, corners.dtype) * width)
        widths.append(width)
        counts.append(as_node(ratio if ratio > 0 else arithmetic.maximum(arithmetic.ceil(width), 0), dtypes.INT64))
    total, shape = counts[0] * counts[1], (rois.shape[0], *bins, x.shape[1])

    def sample(carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        steps, taps = (arithmetic.floor_divide(items[0], counts[1]), arithmetic.remainder(items[0], counts[1])), []
        for start, width, count, step, side in zip(starts, widths, counts, steps, x.shape[2:], strict=True):
            at = start + (cast(step, width.dtype) + 0.5) * width / cast(arithmetic.maximum(count, 1), width.dtype)
            near = (at >= -1) & (at <= side)
            taps.append([(place, where(near, weight, 0)) for place, weight in linear_taps(clip(at, 0, side - 1))])
        pooled = functools.reduce(combine, [*weighted_pixels(x, image, taps), *carries])
        return [where(views.expand_dims(items[0] < total, -1), pooled, carries[0])], []

    combine, first = (arithmetic.maximum, -math.inf) if mode == "max" else (arithmetic.add, 0)
    nothing = views.full(shape, first, dtypes.promote(dtypes.computing(x.dtype), corners.dtype))
    (pooled,), _ = scan(sample, [nothing], [leaves.iota(ratio**2 if ratio > 0 else _most(total))])
    taken = views.expand_dims(cast(total, pooled.dtype), -1)
    pooled = where(taken > 0, pooled if mode == "max" else pooled / arithmetic.maximum(taken, 1), 0)
    return cast(windows.channels_first(pooled), x.dtype)
