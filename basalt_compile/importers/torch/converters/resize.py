"""Interpolation: each axis in turn, as a weighted sum of gathered neighbours."""

from __future__ import annotations

import math
from typing import Any

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import arithmetic, indexing, leaves, reductions, slicing, views
from basalt_compile.ops.arithmetic import absolute, clip, equal, floor, where
from basalt_compile.ops.elementwise import as_node, cast

SMALL_IMAGE = 128  # the sum of its sides
_NEAREST = [f"{prefix}{rank}d" for prefix in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_SMOOTH = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
_ANTIALIASED = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")


def _factors(call: Call, x: Node, given: tuple[Any, ...]) -> list[float | None]:
    """The scale that was asked for along each side. It need not be the ratio of the lengths."""
    listed = (given[0] or ()) if call.operator._overloadname == "vec" else given
    return [*listed, *[None] * x.rank][: x.rank - 2]


def _step(old: Size, new: Size, factor: float | None, corners: bool, dtype: DType) -> Node:
    """How far apart the new samples are among the old, rounded as PyTorch rounds it."""
    before, after = as_node(old, dtype), as_node(new, dtype)
    if corners:
        return where(after > 1, (before - 1) / (after - 1), 0)
    return as_node(1 / factor, dtype) if factor else before / after


def _read(x: Node, places: Node, axis: int) -> Node:
    return indexing.GATHER.make(x, clip(cast(places, dtypes.INT64), 0, x.shape[axis] - 1), axis=axis)


def _ignores_scale(call: Call) -> Node:
    """Whether PyTorch takes its kernel that copies or doubles an axis by its lengths alone, whatever the scale."""
    x = call.arguments[0]
    if "exact" in call.name or x.ndim == 3:
        return views.full((), False)
    if call.symbols.number(x.stride(1)) == 1 and sizes.never_negative(call.shape[1] - 4):
        return views.full((), True)
    return as_node(sum(call.shape[2:]), dtypes.INT64) <= (SMALL_IMAGE if x.ndim == 4 else -1)


@converter(*_NEAREST)
def _nearest(call: Call, x: Node, size: Any, *scales: Any) -> Node:
    for axis, factor in enumerate(_factors(call, x, scales), 2):
        old, new = x.shape[axis], call.shape[axis]
        times = sizes.exact_quotient(new, old)
        if times in (1, 2, 4, 8) and factor in (None, times):  # whose inverses are exact
            x = slicing.repeat(x, times, axis)
        else:
            at = leaves.iota(new, dtypes.FLOAT32) + (0.5 if "exact" in call.name else 0)
            step, lengths = _step(old, new, factor, False, dtypes.FLOAT32), as_node(new, dtypes.INT64)
            plain = _ignores_scale(call) & (equal(lengths, old) | equal(lengths, 2 * old))
            x = _read(x, floor(at * where(plain, _step(old, new, None, False, dtypes.FLOAT32), step)), axis)
    return x


def _cubic(distance: Node, slope: float) -> Node:
    """Keys's kernel, with this slope at 1."""
    inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * slope
    return where(distance <= 1, inner, where(distance < 2, outer, 0))


def _weighted(x: Node, axis: int, places: Node, weights: Node) -> Node:
    """`places` and `weights` are [taps, new]."""
    trailing = (1,) * (x.rank - axis - 1)
    terms = [
        _read(x, slicing.getitem(places, tap), axis) * views.reshape(slicing.getitem(weights, tap), (-1, *trailing))
        for tap in range(known.fixed(places.shape[0], "the number of taps"))
    ]
    return arithmetic.add_all(terms)


def _working(call: Call, x: Node) -> Node:
    if not dtypes.is_float(x.dtype):
        raise UnsupportedError(f"it is not supported in {x.dtype}: convert the image to float first")
    return call.working(x)


@converter(*_SMOOTH)
def _smooth(call: Call, x: Node, size: Any, corners: bool, *scales: Any) -> Node:
    y, cubic = _working(call, x), "cubic" in call.name
    for axis, factor in reversed(list(enumerate(_factors(call, x, scales), 2))):
        old, new, at = x.shape[axis], call.shape[axis], leaves.iota(call.shape[axis], y.dtype)
        if old == new and not (cubic and factor):
            continue
        step = _step(old, new, factor, corners, y.dtype)
        source = step * at if corners else step * (at + 0.5) - 0.5
        if not cubic:  # which leaves an axis alone if it keeps its length, whatever the scale
            source = where(equal(as_node(old - new, dtypes.INT64), 0), at, arithmetic.maximum(source, 0))
        start = arithmetic.minimum(floor(source), old - 1)
        offsets = views.expand_dims(leaves.iota(4 if cubic else 2, y.dtype) - int(cubic), 1)
        distance = absolute(offsets - clip(source - start, 0, 1))
        y = _weighted(y, axis, start + offsets, _cubic(distance, -0.75) if cubic else 1 - distance)
    return y


@converter(*_ANTIALIASED)
def _antialiased(call: Call, x: Node, size: Any, corners: bool, *scales: Any) -> Node:
    y, cubic = _working(call, x), "cubic" in call.name
    for axis, factor in reversed(list(enumerate(_factors(call, x, scales), 2))):
        old, new = (known.fixed(shape[axis], "a length that is antialiased") for shape in (x.shape, call.shape))
        if old == new:
            continue
        step = _step(old, new, factor, corners, y.dtype)
        width = max(float(known.array(step, "the scale")), 1)  # shrinking widens the filter
        reach, centre = width * (2 if cubic else 1), step * (leaves.iota(new, y.dtype) + 0.5)
        start = arithmetic.maximum(arithmetic.trunc(centre - reach + 0.5), 0)
        places = start + views.expand_dims(leaves.iota(2 * math.ceil(reach) + 1, y.dtype), 1)
        distance = absolute(places - centre + 0.5) / width
        weights = where(places < old, _cubic(distance, -0.5) if cubic else arithmetic.maximum(1 - distance, 0), 0)
        total = reductions.sum(weights, 0)
        y = _weighted(y, axis, places, weights / where(equal(total, 0), 1, total))
    return y
