"""Primitives that only the compiler's passes make."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Shape
from basalt_compile.ops.contraction import contract_reference


def _packed(b: Node, batch: int, depth: int, width: int) -> tuple[Shape, DType]:
    panels = sizes.ceil_divide(sizes.product(b.shape[batch + depth :]), width)
    return (*b.shape[:batch], panels, *b.shape[batch : batch + depth], width), b.dtype


def _pack_reference(b: Array, batch: int, depth: int, width: int) -> Array:
    leading, columns = b.shape[: batch + depth], math.prod(b.shape[batch + depth :])
    padded = np.pad(b.reshape(*leading, columns), [(0, 0)] * len(leading) + [(0, -columns % width)])
    return np.moveaxis(padded.reshape(*leading, -(-columns // width), width), -2, batch)


def _tiled_reference(
    a: Array, b: Array, *_: Array, batch: int, depth: int, columns: Any, tile: Any, packed: bool
) -> Any:
    if packed:
        rows = np.moveaxis(b, batch, -2)
        b = rows.reshape(*rows.shape[:-2], rows.shape[-2] * rows.shape[-1])[..., : math.prod(columns)]
    return contract_reference(a, b.reshape(*b.shape[:-1], *columns), batch, depth)


# [batch, depth, columns] as [batch, panels, depth, width], the last panel padded with zeros. It takes any strides.
PACK = Op("pack", Family.STANDALONE, _packed, _pack_reference)
# A contraction with its tile chosen. The right operand is `packed`, or else [batch, depth, consecutive columns].
# A third operand, [batch, 0 or 1, panels, depth, width], is a packed copy that only some calls make, and read instead.
TILED = Op(
    "tiled_matmul",
    Family.CONTRACTION,
    infer=lambda a, *_, batch, depth, columns, tile, packed: (a.shape[: a.rank - depth] + columns, a.dtype),
    reference=_tiled_reference,
)
# What a program computes from frozen values ahead of its calls.
PREPARED = Op("prepared", Family.LEAF, infer=lambda name, shape, dtype: (shape, dtype), unique=True)


class Winograd(NamedTuple):
    """Along one axis, results = output · ((filter · taps) × (input · values)); see Lavin and Gray (2016)."""

    input: tuple[tuple[float, ...], ...]
    filter: tuple[tuple[float, ...], ...]
    output: tuple[tuple[float, ...], ...]


def _toom_cook(*points: float) -> Winograd:
    """The matrices that come from evaluating polynomials at these points and at infinity."""
    others = [np.poly([other for other in points if other != point]) for point in points]
    scales = [float(np.polyval(polynomial, point)) for polynomial, point in zip(others, points, strict=True)]
    rows = [*((*polynomial[::-1], 0) for polynomial in others), np.poly(points)[::-1]]
    taps = [tuple(point**power / scale for power in range(3)) for point, scale in zip(points, scales, strict=True)]
    side = len(points) - 1
    results = [(*(point**power for point in points), float(power == side - 1)) for power in range(side)]
    return Winograd(tuple(tuple(map(float, row)) for row in rows), (*taps, (0, 0, 1)), tuple(results))


# By the side of a tile of results. These points are exact in binary, and round less than the usual ±1 and ±2.
WINOGRAD = {2: _toom_cook(0, 1, -1), 4: _toom_cook(0, 0.75, -0.75, 1.5, -1.5)}


def _to_winograd_shape(x: Node, side: int) -> tuple[Shape, DType]:
    return ((side + 2) ** 2, x.shape[0], *((length - 2) // side for length in x.shape[1:3]), x.shape[3]), x.dtype


def _to_winograd_reference(x: Array, side: int) -> Any:
    tiles = np.lib.stride_tricks.sliding_window_view(x, (side + 2, side + 2), (1, 2))[:, ::side, ::side]
    places = np.einsum("pi,qj,nyxcij->pqnyxc", WINOGRAD[side].input, WINOGRAD[side].input, tiles)
    return places.reshape((side + 2) ** 2, *places.shape[2:])


def _from_winograd_reference(x: Array, side: int) -> Any:
    places = x.reshape(side + 2, side + 2, *x.shape[1:])
    tiles = np.einsum("ip,jq,pqnyxc->nyixjc", WINOGRAD[side].output, WINOGRAD[side].output, places)
    return tiles.reshape(x.shape[1], x.shape[2] * side, x.shape[3] * side, x.shape[4])


# From [batch, height, width, channels] to [places, batch, tiles down, tiles across, channels], and back.
TO_WINOGRAD = Op("to_winograd", Family.STANDALONE, _to_winograd_shape, _to_winograd_reference)
FROM_WINOGRAD = Op(
    "from_winograd",
    Family.STANDALONE,
    infer=lambda x, side: ((x.shape[1], x.shape[2] * side, x.shape[3] * side, x.shape[4]), x.dtype),
    reference=_from_winograd_reference,
)
