"""Operators whose results have as many elements as their data says."""

from __future__ import annotations

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common.sampling import roi_align
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import (
    arithmetic,
    assembly,
    indexing,
    leaves,
    reductions,
    selection,
    slicing,
    suppression,
    views,
)
from basalt_compile.ops.elementwise import cast


@converter("nonzero")
def _nonzero(call: Call, x: Node) -> Node:
    if x.rank == 0:
        return views.full((*selection.true_positions(x).shape, 0), 0)
    return assembly.stack(selection.nonzero(x), 1)


@converter("masked_select")
def _masked_select(call: Call, x: Node, mask: Node) -> Node:
    common = shapes.broadcast(x.shape, mask.shape) or x.shape
    return slicing.getitem(views.broadcast_to(x, common), views.broadcast_to(cast(mask, dtypes.BOOL), common))


@converter("unique_dim")
def _unique_along(
    call: Call, x: Node, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> list[Node | None]:
    values, _, inverse, counts = selection.distinct(x, dim % x.rank, equal_nan=False)
    return [values, inverse if return_inverse else None, counts if return_counts else None]


@converter("_unique", "_unique2")
def _unique(
    call: Call, x: Node, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> list[Node | None]:
    values, inverse, counts = _unique_along(call, views.reshape(x, (x.count,)), 0, True, return_inverse, return_counts)
    return [values, inverse and views.reshape(inverse, x.shape), counts][: len(call.results)]


@converter("bincount")
def _bincount(call: Call, x: Node, weights: Node | None = None, minlength: int = 0) -> Node:
    above = assembly.concatenate([cast(x, dtypes.INT64) + 1, views.full((1,), minlength)])
    count = selection.found(reductions.max(above), "length")
    places = indexing.checked(x, count, "bincount: a value", from_end=False)
    dtype = dtypes.INT64 if weights is None else dtypes.FLOAT32 if weights.dtype == dtypes.FLOAT32 else dtypes.FLOAT64
    return indexing.scatter(views.full((count,), 0, dtype), places, weights or leaves.scalar(1, dtype), 0, "add")


@converter("torchvision::nms")
def _suppress(call: Call, boxes: Node, scores: Node, overlap: float) -> Node:
    # A box whose corners are the wrong way round overlaps nothing there.
    low, high = slicing.split(boxes, 2, -1)
    return suppression.non_max_suppression(
        assembly.concatenate([low, arithmetic.maximum(low, high)], -1), scores, overlap
    )


@converter("torchvision::roi_align")
def _roi_align(
    call: Call, x: Node, rois: Node, scale: float, rows: int, columns: int, ratio: int, aligned: bool
) -> Node:
    images, corners = slicing.split(rois, [1], 1)
    return roi_align(x, corners, cast(views.squeeze(images, 1), dtypes.INT64), (rows, columns), scale, ratio, aligned)
