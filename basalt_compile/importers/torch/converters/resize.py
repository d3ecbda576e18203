"""Interpolation."""

from __future__ import annotations

from typing import Any

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import resizing

_NEAREST = [f"{prefix}{rank}d" for prefix in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_SMOOTH = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
_ANTIALIASED = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")


def _factors(call: Call, x: Node, given: tuple[Any, ...]) -> list[float | None]:
    """The scale that was asked for along each side. It need not be the ratio of the lengths."""
    listed = (given[0] or ()) if call.operator._overloadname == "vec" else given
    return [*listed, *[None] * x.rank][: x.rank - 2]


@converter(*_NEAREST)
def _nearest(call: Call, x: Node, size: Any, *scales: Any) -> Node:
    channels_last = call.symbols.number(call.arguments[0].stride(1)) == 1 and sizes.never_negative(call.shape[1] - 4)
    return resizing.nearest(x, call.shape[2:], _factors(call, x, scales), "exact" in call.name, channels_last)


@converter(*_SMOOTH, *_ANTIALIASED)
def _smooth(call: Call, x: Node, size: Any, corners: bool, *scales: Any) -> Node:
    if not dtypes.is_float(x.dtype):
        raise UnsupportedError(f"it is not supported in {x.dtype}: convert the image to float first")
    method = resizing.antialiased if call.name in _ANTIALIASED else resizing.smooth
    for length in (*x.shape[2:], *call.shape[2:]) if call.name in _ANTIALIASED else ():
        known.fixed(length, "a length that is antialiased")
    return method(call.working(x), call.shape[2:], _factors(call, x, scales), corners, "cubic" in call.name)
