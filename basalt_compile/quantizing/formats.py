"""The narrow forms of a weight. Each is made from a finite float32 array, and reads as float32."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves, views
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.quantization import NIBBLES, dequantize, from_upper_halves

FORMATS = ("int8", "int4", "float16", "bfloat16")
GROUP = 32  # int4 weights with one scale
# The steps from zero at which a group's largest weight is tried. Beyond 8 it is clipped, for the sake of the rest.
REACHES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0)
BLOCK = 2**16  # elements that are worked on at a time, so that they stay in the cache
TINY = np.finfo(np.float32).tiny


class Narrow(NamedTuple):
    """A weight in one of `FORMATS`. `error` is the norm of what rounding changed, as a share of the weight's."""

    node: Node
    format: str
    error: float


def as_rows(weight: Array, channels: tuple[int, ...]) -> Array:
    """[channels, depth]."""
    rows = math.prod(weight.shape[axis] for axis in channels)
    return np.moveaxis(weight, channels, range(len(channels))).reshape(rows, -1)


def _blocks(rows: Array) -> list[slice]:
    count = max(BLOCK // rows.shape[1], 1)
    return [slice(start, start + count) for start in range(0, len(rows), count)]


def _squares(values: Array, unit: Array) -> float:
    """The sum of the squares of `values * unit`, with a unit for each row. Only the last step needs float64's range."""
    return float(np.einsum("ij,ij->i", values, values) @ np.square(unit[:, 0], dtype=np.float64))


def _share(lost: float, whole: float) -> float:
    return math.sqrt(lost / whole) if whole else 0.0


def _from_rows(shape: tuple[int, ...], channels: tuple[int, ...]) -> tuple[list[int], tuple[int, ...]]:
    """The reshape and the transpose that undo `as_rows`."""
    order = (*channels, *(axis for axis in range(len(shape)) if axis not in channels))
    return [shape[axis] for axis in order], shapes.inverse(order)


def int8(weight: Array, channels: tuple[int, ...], name: str) -> Narrow:
    """Codes within ±127, and a scale for each channel."""
    rows = as_rows(weight, channels)
    codes, scales = np.empty(rows.shape, np.int8), np.empty((len(rows), 1), np.float32)
    lost = whole = 0.0
    for block in _blocks(rows):
        largest = np.abs(rows[block]).max(1, keepdims=True)
        scales[block] = scale = np.where(largest == 0, 1, np.maximum(largest / 127, TINY))
        exact = rows[block] / scale
        codes[block] = rounded = np.rint(exact)
        lost, whole = lost + _squares(exact - rounded, scale), whole + _squares(exact, scale)
    shape, axes = _from_rows(weight.shape, channels)
    scales = scales.reshape([size if axis in channels else 1 for axis, size in enumerate(weight.shape)])
    stored = leaves.constant(codes.reshape(shape).transpose(axes), name=name, copy=False)
    return Narrow(dequantize(stored, leaves.constant(scales, name=f"{name}.scale")), "int8", _share(lost, whole))


def _search(groups: Array) -> tuple[Array, Array]:
    """For groups whose largest weight is 1: codes from -8 to 7, and the scale with the least squared error.

    That weight goes to the negative side, which has one code more. Given codes q, the best scale is w·q / q·q, and it
    takes (w·q)² / q·q off the squared error.
    """

    def fitted(reach: float | Array) -> tuple[Array, Array, Array]:
        codes = np.clip(np.rint(groups * -reach), -8, 7)
        agreement = np.einsum("ij,ij->i", groups, codes)
        scale = agreement / np.maximum(np.einsum("ij,ij->i", codes, codes), 1)
        return codes, scale[:, None], scale * agreement

    best = np.argmax([fitted(reach)[2] for reach in REACHES], 0)
    return fitted(np.array(REACHES, np.float32)[best, None])[:2]


def int4(weight: Array, channels: tuple[int, ...], name: str) -> Narrow:
    """Two codes to a byte along the depth, with a zero point of 8 and a signed bfloat16 scale for each group."""
    rows = as_rows(weight, channels)
    groups = rows.reshape(-1, GROUP)
    packed, scales = np.empty((len(groups), GROUP // 2), np.uint8), np.empty((len(groups), 1), dtypes.BFLOAT16)
    lost = whole = 0.0
    for block in _blocks(groups):
        extreme = np.take_along_axis(groups[block], np.abs(groups[block]).argmax(1, keepdims=True), 1)
        relative = groups[block] / np.where(extreme == 0, 1, extreme)
        codes, scale = _search(relative)
        nibbles = (codes + 8).astype(np.uint8)
        packed[block], scales[block] = nibbles[:, ::2] | nibbles[:, 1::2] << 4, scale * extreme
        scale = scales[block].astype(np.float32) / np.where(extreme == 0, 1, extreme)
        lost, whole = lost + _squares(relative - codes * scale, extreme), whole + _squares(relative, extreme)
    node = dequantize(
        NIBBLES.make(leaves.constant(packed.reshape(len(rows), -1), name=name, copy=False)),
        from_upper_halves(leaves.constant(scales.view(np.uint16).reshape(len(rows), -1), name=f"{name}.scale")),
        leaves.scalar(8, dtypes.UINT8),
    )
    shape, axes = _from_rows(weight.shape, channels)
    return Narrow(views.transpose(views.reshape(node, shape), axes), "int4", _share(lost, whole))


def half(weight: Array, dtype: str, name: str) -> Narrow:
    """The nearest float16 or bfloat16 values. The error is infinite if one is out of range."""
    stored, lost, whole = leaves.constant(weight, dtype, name=name), 0.0, 0.0
    exact, rounded = weight.reshape(-1, 1), stored.attrs["data"].array.reshape(-1, 1)
    for block in _blocks(exact):
        wide = exact[block].astype(np.float64)
        lost, whole = lost + np.square(wide - rounded[block].astype(np.float64)).sum(), whole + np.square(wide).sum()
    return Narrow(cast(stored, dtypes.FLOAT32), dtype, _share(lost, whole))
