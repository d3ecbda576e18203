"""Gathers and scatters by tuples of indices, as ones along a single axis."""

from __future__ import annotations

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.common import known
from basalt_compile.ops import arithmetic, indexing, slicing, views


def addressed_rows(x: Node, indices: Node, batch: int) -> tuple[Node, Node]:
    """`x` with the axes that tuples of indices address merged into one, and the tuples as positions along it."""
    if not indices.rank:
        raise ShapeError("the indices need an axis for their tuples")
    depth = batch + known.fixed(indices.shape[-1], "the length of an index")
    if depth > x.rank:
        raise ShapeError(f"the indices address {depth} axes, but {x.describe('the data')}")
    lengths: Shape = x.shape[:depth]
    parts = [views.positions(indices.shape[:-1], axis) for axis in range(batch)]
    parts += [
        indexing.from_start(slicing.getitem(indices, (..., axis - batch)), lengths[axis], "an index")
        for axis in range(batch, depth)
    ]
    terms = [part * stride for part, stride in zip(parts, shapes.dense_strides(lengths), strict=True)]
    positions = arithmetic.add_all([views.full(indices.shape[:-1], 0, dtypes.INT64), *terms])
    return views.reshape(x, (sizes.product(lengths), *x.shape[depth:])), positions
