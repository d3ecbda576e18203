"""Resize and Upsample: each axis in turn, as a weighted sum of gathered neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx.converters.shapes import axes_of
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, leaves, reductions, selection, slicing, views
from basalt_compile.ops.arithmetic import absolute, ceil, floor, where
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.resizing import cubic_weight, read, weighted

TIE = 1e-6  # ONNX Runtime takes a coordinate this near to a half as one
ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda at: ceil(at - (0.5 + TIE)),
    "round_prefer_ceil": lambda at: floor(at + (0.5 + TIE)),
    "floor": floor,
    "ceil": ceil,
}


@dataclass(frozen=True)
class Stretch:
    """One axis's old and new lengths. The scale, if the model gives one, need not be their exact ratio."""

    axis: int
    old: Size
    new: Size
    scale: float | None = None


def linear_weight(distance: Node) -> Node:
    """The weight of a sample at this distance, in linear interpolation."""
    return arithmetic.maximum(1 - distance, 0)


def _sources(mode: str, stretch: Stretch, region: tuple[Node, Node] | None, dtype: DType) -> Node:
    """For each new position, its coordinate among the old ones.

    Where that decides which pixel is read, `dtype` is float32 and the order of operations is ONNX Runtime's. A scale
    such as 0.8 is stored a little too large, and only rounding brings 4 / 0.8 back to 5.
    """
    at = leaves.iota(stretch.new, dtype)
    old, new = (as_node(length, dtype) for length in (stretch.old, stretch.new))
    scale = new / old if stretch.scale is None else as_node(stretch.scale, dtype)
    gaps = arithmetic.maximum(new - 1, 1)
    match mode:
        case "half_pixel":
            return (at + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            offset, at, scale = (cast(x, dtypes.FLOAT64) for x in (old / 2 * (1 - new / (scale * old)), at, scale))
            return cast(offset + (at + 0.5) / scale - 0.5, dtype)
        case "pytorch_half_pixel":
            return where(new > 1, (at + 0.5) / scale - 0.5, 0)
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (old - 1) / gaps
        case "tf_crop_and_resize" if region:
            start, end = (cast(bound, dtype) for bound in region)
            spread = start * (old - 1) + at * (end - start) * (old - 1) / gaps
            return where(new > 1, spread, 0.5 * (start + end) * (old - 1))
    raise ParameterError(f"the coordinate transformation {mode!r} is unknown, or lacks its roi")


def _along(values: Node, x: Node, axis: int) -> Node:
    return views.reshape(values, (values.count, *[1] * (x.rank - 1 - axis)))


def _interpolated(call: Call, x: Node, sources: Node, stretch: Stretch) -> Node:
    cubic, squeeze = call["mode"] == "cubic", 1.0
    if call["antialias"]:  # shrinking widens the filter
        squeeze = min(stretch.scale or known.fixed(stretch.new, "a size") / known.fixed(stretch.old, "a size"), 1)
    reach = math.ceil((2 if cubic else 1) / squeeze)
    taps = floor(sources) + views.expand_dims(leaves.iota(2 * reach, dtypes.FLOAT64) + (1 - reach), 1)
    distance = absolute(taps - sources) * squeeze
    weights = cubic_weight(distance, call["cubic_coeff_a"]) if cubic else linear_weight(distance)
    if call["exclude_outside"]:
        weights = where((taps >= 0) & (taps < stretch.old), weights, 0)
    if call["exclude_outside"] or call["antialias"]:
        weights = weights / reductions.sum(weights, 0)
    return weighted(x, stretch.axis, taps, cast(weights, x.dtype))


def _resize_axis(call: Call, x: Node, stretch: Stretch, region: tuple[Node, Node] | None) -> Node:
    mode = call.get("coordinate_transformation_mode", "asymmetric")
    rounding = call.get("nearest_mode", "ceil" if (stretch.scale or 1) < 1 else "floor")
    if region is None and stretch.new == stretch.old and stretch.scale in (None, 1):
        return x
    if (call["mode"], mode, rounding) == ("nearest", "asymmetric", "floor") and (stretch.scale or 0.5).is_integer():
        return slicing.repeat(x, int(stretch.scale or 1), stretch.axis)
    if call["mode"] == "nearest":
        sources = cast(_sources(mode, stretch, region, dtypes.FLOAT32), dtypes.FLOAT64)
        return read(x, ROUNDINGS[rounding](sources), stretch.axis)
    return _interpolated(call, x, _sources(mode, stretch, region, dtypes.FLOAT64), stretch)


def _scaled(length: Size, scale: float) -> Size:
    exact = Fraction(scale)
    if isinstance(length, int):
        return math.floor(np.float32(length) * np.float32(scale))
    if exact.denominator <= known.MAX_DENOMINATOR:
        return length * exact.numerator // exact.denominator
    # No fraction rounds as float32 does, so the call works this out.
    most = length * math.ceil(scale * (2**16 + 1)) // 2**16
    return selection.found(cast(as_node(length, dtypes.FLOAT32) * scale, dtypes.INT64), "resized", most)


def _stretches(call: Call, x: Node, scales: Node | None, sizes: Node | None) -> list[Stretch]:
    axes = axes_of(call["axes"], x, call)
    given = [node for node in (scales, sizes) if node is not None and node.count != 0]
    if len(given) != 1 or given[0].count != len(axes):
        raise ShapeError(f"it needs either scales or sizes, with a value for each of {len(axes)} axes")
    olds = [x.shape[axis] for axis in axes]
    if given[0] is scales:
        factors = known.array(scales, "the scales").tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise ParameterError(f"the scales must be positive, not {factors}")
        return list(map(Stretch, axes, olds, map(_scaled, olds, factors), factors))
    news = known.lengths(given[0], "the sizes")
    if (policy := call.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return list(map(Stretch, axes, olds, news))
    lengths = [(known.fixed(old, "a size"), known.fixed(new, "a size")) for old, new in zip(olds, news, strict=True)]
    scale = np.float32((min if policy == "not_larger" else max)(new / old for old, new in lengths))
    return [
        Stretch(axis, old, int(float(old * scale) + 0.5), float(scale))
        for axis, (old, _) in zip(axes, lengths, strict=True)
    ]


@converter("Resize", since=11)
def _resize(
    call: Call, x: Node, roi: Node | None = None, scales: Node | None = None, sizes: Node | None = None
) -> Node:
    if (
        call["mode"] not in ("nearest", "linear", "bilinear", "cubic")
        or call.get("nearest_mode", "floor") not in ROUNDINGS
    ):
        raise ParameterError(f"the mode {call['mode']!r} with the rounding {call['nearest_mode']!r} is unknown")
    stretches = _stretches(call, x, scales, sizes)
    crops = call["coordinate_transformation_mode"] == "tf_crop_and_resize"
    if not crops and all(stretch.new == stretch.old for stretch in stretches):
        return x  # whatever the scales, as in PyTorch and ONNX Runtime
    working = dtypes.computing(x.dtype) if dtypes.is_float(x.dtype) else dtypes.FLOAT64
    y, inside = x if call["mode"] == "nearest" else cast(x, working), None
    for index, stretch in enumerate(stretches):
        region = None
        if roi is not None and crops:
            start, end = (cast(slicing.getitem(roi, at), dtypes.FLOAT64) for at in (index, index + len(stretches)))
            region = start, end
            sources = _sources("tf_crop_and_resize", stretch, region, dtypes.FLOAT32)
            within = _along((sources >= 0) & (sources <= stretch.old - 1), x, stretch.axis)
            inside = within if inside is None else inside & within
        y = _resize_axis(call, y, stretch, region)
    y = y if inside is None else where(inside, y, call["extrapolation_value"])
    return cast(y if dtypes.is_float(x.dtype) else arithmetic.rint(y), x.dtype)


@converter("Resize", "Upsample")
def _upsample(call: Call, x: Node, scales: Node | None = None) -> Node:
    return _resize(call, x, None, scales or leaves.constant(call["scales"]))
