"""Interpolation, rounded as PyTorch rounds it: each axis in turn, as a weighted sum of gathered neighbours."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, indexing, leaves, pooling, reductions, reference, slicing, views
from basalt_compile.ops.arithmetic import absolute, clip, equal, floor, where
from basalt_compile.ops.elementwise import as_node, cast, in_floats

SMALL_IMAGE = 128  # the sum of its sides
MAX_DENOMINATOR = 1024  # of a scale that can be applied exactly to a named length
_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # and the number of sides of each
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH)

Factors = Sequence[float | None]  # the scale that was asked for along each side, which need not be the lengths' ratio


def cubic_weight(distance: Node, slope: float) -> Node:
    """The weight of a sample at this distance, by Keys's cubic with this slope at 1."""
    inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * slope
    return where(distance <= 1, inner, where(distance < 2, outer, 0))


def read(x: Node, places: Node, axis: int) -> Node:
    """The elements at these places along an axis, or at its nearer end."""
    return indexing.GATHER.make(x, clip(cast(places, dtypes.INT64), 0, x.shape[axis] - 1), axis=axis)


def weighted(x: Node, axis: int, places: Node, weights: Node) -> Node:
    """Sums of elements along an axis. `places` and `weights` are [taps, new]."""
    taps, along = places.shape[0], (places.shape[1], *[1] * (x.rank - axis - 1))
    assert isinstance(taps, int)
    rows = ((slicing.getitem(places, tap), slicing.getitem(weights, tap)) for tap in range(taps))
    return arithmetic.add_all([read(x, at, axis) * views.reshape(weight, along) for at, weight in rows])


def _step(old: Size, new: Size, factor: float | None, corners: bool, dtype: DType) -> Node:
    """How far apart the new samples are among the old."""
    before, after = as_node(old, dtype), as_node(new, dtype)
    if corners:
        return where(after > 1, (before - 1) / (after - 1), 0)
    return as_node(1 / factor, dtype) if factor else before / after


def _ignores_scale(sides: Shape, exact: bool, channels_last: bool) -> Node:
    """Whether PyTorch takes its kernel that copies or doubles an axis by its lengths alone, whatever the scale."""
    if exact or len(sides) == 1:
        return views.full((), False)
    if channels_last:
        return views.full((), True)
    return as_node(sum(sides), dtypes.INT64) <= (SMALL_IMAGE if len(sides) == 2 else -1)


def nearest(x: Node, sides: Shape, factors: Factors, exact: bool, channels_last: bool = False) -> Node:
    """[batch, channels, ...] with these sides, each element a copy. `channels_last` is how PyTorch would hold it."""
    for axis, (new, factor) in enumerate(zip(sides, factors, strict=True), 2):
        old = x.shape[axis]
        times = sizes.exact_quotient(new, old)
        if times in (1, 2, 4, 8) and factor in (None, times):  # whose inverses are exact
            x = slicing.repeat(x, times, axis)
        else:
            at = leaves.iota(new, dtypes.FLOAT32) + (0.5 if exact else 0)
            step, lengths = _step(old, new, factor, False, dtypes.FLOAT32), as_node(new, dtypes.INT64)
            plain = _ignores_scale(sides, exact, channels_last) & (equal(lengths, old) | equal(lengths, 2 * old))
            x = read(x, floor(at * where(plain, _step(old, new, None, False, dtypes.FLOAT32), step)), axis)
    return x


def smooth(x: Node, sides: Shape, factors: Factors, corners: bool, cubic: bool) -> Node:
    """[batch, channels, ...] of floats with these sides, by linear or cubic interpolation."""
    for axis, (new, factor) in reversed(list(enumerate(zip(sides, factors, strict=True), 2))):
        old, at = x.shape[axis], leaves.iota(new, x.dtype)
        if old == new and not (cubic and factor):
            continue
        step = _step(old, new, factor, corners, x.dtype)
        source = step * at if corners else step * (at + 0.5) - 0.5
        if not cubic:  # which leaves an axis alone if it keeps its length, whatever the scale
            source = where(equal(as_node(old - new, dtypes.INT64), 0), at, arithmetic.maximum(source, 0))
        start = arithmetic.minimum(floor(source), old - 1)
        offsets = views.expand_dims(leaves.iota(4 if cubic else 2, x.dtype) - int(cubic), 1)
        distance = absolute(offsets - clip(source - start, 0, 1))
        x = weighted(x, axis, start + offsets, cubic_weight(distance, -0.75) if cubic else 1 - distance)
    return x


def antialiased(x: Node, sides: Shape, factors: Factors, corners: bool, cubic: bool) -> Node:
    """`smooth`, with a filter that shrinking widens. The lengths must be numbers."""
    for axis, (new, factor) in reversed(list(enumerate(zip(sides, factors, strict=True), 2))):
        if not isinstance(old := x.shape[axis], int) or not isinstance(new, int):
            raise UnsupportedError(f"antialiasing needs lengths that are numbers, not {old} and {new}")
        if old == new:
            continue
        step = _step(old, new, factor, corners, x.dtype)
        width = max(float(reference.evaluate([step], {})[0]), 1)
        reach, centre = width * (2 if cubic else 1), step * (leaves.iota(new, x.dtype) + 0.5)
        start = arithmetic.maximum(arithmetic.trunc(centre - reach + 0.5), 0)
        places = start + views.expand_dims(leaves.iota(2 * math.ceil(reach) + 1, x.dtype), 1)
        distance = absolute(places - centre + 0.5) / width
        weights = where(places < old, cubic_weight(distance, -0.5) if cubic else arithmetic.maximum(1 - distance, 0), 0)
        total = reductions.sum(weights, 0)
        x = weighted(x, axis, places, weights / where(equal(total, 0), 1, total))
    return x


def check_options(size: Any, scale_factor: Any, mode: str, align_corners: bool | None, antialias: bool) -> None:
    """Refuse arguments of `interpolate` that no input could make right."""
    if mode not in _MODES:
        raise ParameterError(f"interpolate: the mode must be one of {', '.join(_MODES)}, not {mode!r}")
    if (size is None) == (scale_factor is None):
        raise ParameterError("interpolate takes either size or scale_factor")
    if align_corners is not None and mode not in _SMOOTH:
        raise ParameterError(f"interpolate: align_corners is only for the modes {', '.join(_SMOOTH)}")
    if antialias and _SMOOTH.get(mode) != 2:
        raise ParameterError("interpolate: antialias is only for the modes bilinear and bicubic")
    if size is not None:
        if 0 in shapes.as_shape(size):
            raise ParameterError(f"interpolate: size must be positive, not {size}")
        return
    for factor in scale_factor if isinstance(scale_factor, Sequence) else [scale_factor]:
        if not isinstance(factor, numbers.Real) or not 0 < float(factor) < math.inf:
            raise ParameterError(f"interpolate: scale_factor must be positive, not {scale_factor!r}")


def _scaled(length: Size, factor: float) -> Size:
    if isinstance(length, int):
        return math.floor(length * factor)
    if (exact := Fraction(factor)).denominator > MAX_DENOMINATOR:
        raise UnsupportedError(f"interpolate: {length} is named, so it cannot be scaled by {factor} exactly: give size")
    return length * exact.numerator // exact.denominator


def interpolate(
    x: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Node:
    """[batch, channels, sides...] resized to `size`, or by `scale_factor`, with PyTorch's modes and results."""
    check_options(size, scale_factor, mode, align_corners, antialias)
    given = scale_factor if size is None else size
    each = list(given) if isinstance(given, list | tuple) else [given] * (x.rank - 2)
    if x.rank < 3 or len(each) != x.rank - 2 or _SMOOTH.get(mode, len(each)) != len(each):
        raise ShapeError(f"interpolate: {x.describe('the input')}, which does not fit the mode {mode!r} with {given}")
    scales: list[Any] = list(map(float, each)) if size is None else [None] * len(each)
    sides = shapes.as_shape(list(map(_scaled, x.shape[2:], scales)) if size is None else each)
    if 0 in sides:
        raise ShapeError(f"interpolate: {x.describe('the input')}, so a scale_factor of {given} leaves nothing")
    factors = [None] * len(each) if recompute_scale_factor else scales
    if mode == "area":
        return pooling.adaptive_avg_pool(x, sides)
    if mode not in _SMOOTH:
        return nearest(x, sides, factors, mode == "nearest-exact")
    method = antialiased if antialias else smooth
    return in_floats(x, lambda x: method(x, sides, factors, bool(align_corners), mode == "bicubic"))
