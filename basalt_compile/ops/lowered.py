"""Primitives that only the compiler's passes make."""

from __future__ import annotations

import math
from typing import Any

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


def _tiled_reference(a: Array, b: Array, batch: int, depth: int, columns: Any, tile: Any, packed: bool) -> Any:
    if packed:
        rows = np.moveaxis(b, batch, -2)
        b = rows.reshape(*rows.shape[:-2], rows.shape[-2] * rows.shape[-1])[..., : math.prod(columns)]
    return contract_reference(a, b.reshape(*b.shape[:-1], *columns), batch, depth)


# [batch, depth, columns] as [batch, panels, depth, width], the last panel padded with zeros. It takes any strides.
PACK = Op("pack", Family.STANDALONE, _packed, _pack_reference)
# A contraction with its tile chosen. The right operand is `packed`, or else [batch, depth, consecutive columns].
TILED = Op(
    "tiled_matmul",
    Family.CONTRACTION,
    infer=lambda a, b, batch, depth, columns, tile, packed: (a.shape[: a.rank - depth] + columns, a.dtype),
    reference=_tiled_reference,
)
# What a program computes from frozen values ahead of its calls.
PREPARED = Op("prepared", Family.LEAF, infer=lambda name, shape, dtype: (shape, dtype), unique=True)
