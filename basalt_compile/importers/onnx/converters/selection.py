"""Operators whose results have as many elements as their data says."""

from __future__ import annotations

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import assembly, indexing, selection, slicing, suppression, views
from basalt_compile.ops.elementwise import cast


@converter("NonZero")
def _nonzero(call: Call, x: Node) -> Node:
    if x.rank == 0:
        return views.full((0, *selection.true_positions(x).shape), 0)
    return assembly.stack(selection.nonzero(x))


@converter("Compress")
def _compress(call: Call, x: Node, condition: Node) -> Node:
    x, axis = (views.flatten(x), 0) if call["axis"] is None else (x, shapes.as_axis(call["axis"], x.rank, "Compress"))
    chosen = selection.true_positions(slicing.slice_range(views.flatten(condition), 0, 0, x.shape[axis]))
    return indexing.GATHER.make(x, chosen, axis=axis)


@converter("Unique")
def _unique(call: Call, x: Node) -> list[Node]:
    x, axis = (views.flatten(x), 0) if call["axis"] is None else (x, shapes.as_axis(call["axis"], x.rank, "Unique"))
    return list(selection.distinct(x, axis, ordered=bool(call["sorted"])))


@converter("NonMaxSuppression")
def _suppress(
    call: Call,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least: Node | None = None,
) -> Node:
    if call["center_point_box"]:
        centres, sides = slicing.split(cast(boxes, dtypes.computing(boxes.dtype)), 2, -1)
        boxes = assembly.concatenate([centres - sides / 2, centres + sides / 2], -1)
    most, overlap, least = (None if x is None or x.count == 0 else x for x in (most, overlap, least))
    return assembly.stack(suppression.kept_boxes(boxes, scores, overlap or 0.0, least, most or 0), 1)
