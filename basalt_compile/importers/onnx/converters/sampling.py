"""Operators that read an image at coordinates which are themselves data."""

from __future__ import annotations

import math

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common.sampling import Tap, linear_taps, roi_align, weighted_pixels
from basalt_compile.importers.onnx.converters.windows import padding_of, window_of
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, contraction, leaves, slicing, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.arithmetic import absolute, clip, floor
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.resizing import cubic_weight

GRID_CUBIC_SLOPE = -0.75


def _grid_taps(call: Call, normalised: Node, length: Size) -> list[Tap]:
    side, mode = as_node(length, normalised.dtype), call["mode"].removeprefix("bi")
    edge = 0.0 if call["align_corners"] else 0.5  # how far the image reaches beyond its outer pixels' centres
    span = side - 1 + 2 * edge

    def padded(at: Node) -> Node:
        if call["padding_mode"] == "reflection":
            phase = arithmetic.remainder(at + edge, arithmetic.maximum(2 * span, 1))
            at = span - absolute(phase - span) - edge
        return at if call["padding_mode"] == "zeros" else clip(at, 0, side - 1)

    at = ((normalised + 1) * span - 2 * edge) / 2
    if mode == "nearest":
        return [(arithmetic.rint(padded(at)), leaves.scalar(1, at.dtype))]
    if mode == "linear":
        return linear_taps(padded(at))
    places = [floor(at) + offset for offset in range(-1, 3)]
    return [(padded(place), cubic_weight(absolute(at - place), GRID_CUBIC_SLOPE)) for place in places]


@converter("GridSample")
def _grid_sample(call: Call, x: Node, grid: Node) -> Node:
    if call["mode"].removeprefix("bi") not in ("nearest", "linear", "cubic"):
        raise ParameterError(f"the mode {call['mode']!r} is unknown")
    if call["padding_mode"] not in ("zeros", "border", "reflection"):
        raise ParameterError(f"the padding mode {call['padding_mode']!r} is unknown")
    grid = views.assume_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "GridSample: the grid")
    grid = cast(grid, dtypes.computing(grid.dtype))
    taps = [_grid_taps(call, slicing.getitem(grid, (..., -1 - axis)), side) for axis, side in enumerate(x.shape[2:])]
    terms = weighted_pixels(x, views.positions(grid.shape[:-1], 0), taps)
    return cast(sliding.channels_first(arithmetic.add_all(terms)), x.dtype)


@converter("RoiAlign")
def _roi_align(call: Call, x: Node, rois: Node, batch_indices: Node) -> Node:
    bins, aligned = (
        (call["output_height"], call["output_width"]),
        call["coordinate_transformation_mode"] == "half_pixel",
    )
    return roi_align(x, rois, batch_indices, bins, call["spatial_scale"], call["sampling_ratio"], aligned, call["mode"])


@converter("DeformConv")
def _deformable_convolution(
    call: Call, x: Node, weight: Node, offset: Node, bias: Node | None = None, mask: Node | None = None
) -> Node:
    window, (batch, channels, *sides) = window_of(call, weight.shape[2:]), x.shape
    padding, sets, groups = padding_of(call, window, tuple(sides)), call["offset_group"], call["group"]
    count, places = math.prod(window.kernel), window.positions(sliding.padded_sides(tuple(sides), padding))
    offset = views.reshape(cast(offset, dtypes.computing(x.dtype)), (batch * sets, count, window.rank, *places))
    within = np.indices(window.kernel).reshape(window.rank, count, *[1] * window.rank)
    taps = []
    for axis, (step, gap, (before, _)) in enumerate(zip(window.stride, window.dilation, padding, strict=True)):
        regular = views.positions(places, axis) * step - before + leaves.constant(within[axis] * gap)
        taps.append(linear_taps(slicing.getitem(offset, (slice(None), slice(None), axis)) + regular))
    images = views.reshape(x, (batch * sets, channels // sets, *sides))
    seen = arithmetic.add_all(weighted_pixels(images, views.positions((batch * sets, count, *places), 0), taps))
    if mask is not None:
        seen = seen * views.reshape(mask, (*seen.shape[:-1], 1))
    depth = channels // groups * count
    columns = views.reshape(sliding.channels_first(seen), (batch, groups, depth, sizes.product(places)))
    y = contraction.matmul(views.reshape(weight, (groups, -1, depth)), columns)
    y = views.reshape(y, (batch, weight.shape[0], *places))
    return cast(y if bias is None else y + views.reshape(bias, (-1, *[1] * window.rank)), x.dtype)
