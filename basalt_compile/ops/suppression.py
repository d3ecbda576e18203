"""Non-maximum suppression.

    boxes[images, count, 4]         two opposite corners, as (a, b, a, b) for the two axes in either order
    scores[images, classes, count]
    limits[2]                       the overlap above which a box is suppressed, and the score that it must exceed
    most[]                          how many boxes a class may keep

For each class the boxes are taken best first, the earlier of two equal ones first. One is kept unless its intersection
with one that has been kept, over their union, is above the limit. The result has the scores' shape, and lists each
class's kept boxes, and then -1.
"""

from __future__ import annotations

import math

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, rules, sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.ops import assembly, effects, leaves, selection, views
from basalt_compile.ops.elementwise import Operand, as_node, cast
from basalt_compile.ops.indexing import GATHER


def _reference(boxes: Array, scores: Array, limits: Array, most: Array) -> Array:
    result = np.full(scores.shape, -1, np.int64)
    low, high = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    areas = np.prod(high - low, -1)
    for image, kind in np.ndindex(scores.shape[:2]):
        kept: list[int] = []
        for box in np.argsort(-scores[image, kind], kind="stable"):
            if len(kept) < most and (
                scores[image, kind, box] > limits[1] or scores[image, kind, box] == limits[1] == -np.inf
            ):
                sides = np.minimum(high[image, kept], high[image, box]) - np.maximum(low[image, kept], low[image, box])
                shared = np.prod(np.maximum(sides, 0), -1)
                if not np.any(shared / (areas[image, kept] + areas[image, box] - shared) > limits[0]):
                    kept.append(box)
        result[image, kind, : len(kept)] = kept
    return result


def _valid_suppress(boxes: Node, scores: Node, limits: Node, most: Node) -> None:
    rules.check_floats(boxes)
    rules.check_computable(boxes, scores, limits)
    rules.expect(scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4), "the shapes differ")
    rules.expect(
        (limits.shape, most.shape, most.dtype) == ((2,), (), dtypes.INT64), "the limits are not single numbers"
    )


SUPPRESS = Op(
    "suppress",
    Family.STANDALONE,
    lambda boxes, scores, limits, most: (scores.shape, dtypes.INT64),
    _reference,
    valid=_valid_suppress,
)


def kept_boxes(boxes: Node, scores: Node, overlap: Operand, least: Operand, most: Operand) -> list[Node]:
    """The image, the class and the index of each box that is kept. `least` and `most` may be None."""
    if scores.rank != 3:
        raise ShapeError(f"suppression: the scores are {scores.shape}, but must be [images, classes, boxes]")
    images, classes, count = scores.shape
    dtype = dtypes.computing(dtypes.floating(dtypes.promote(boxes.dtype, scores.dtype)))
    boxes = views.assume_shape(boxes, (images, count, 4), "suppression: the boxes")
    limits = [views.reshape(as_node(x, dtype), ()) for x in (overlap, -math.inf if least is None else least)]
    limit = views.reshape(as_node(count if most is None else most, dtypes.INT64), ())
    floats = (cast(effects.stop_gradient(x), dtype) for x in (boxes, scores))
    lists = SUPPRESS.make(*floats, assembly.stack(limits), limit)
    if (number := leaves.constant_value(most) if isinstance(most, Node) else most) is not None and np.size(number) == 1:
        bound = number if isinstance(number, sizes.Symbolic) else min(int(np.ravel(number)[0]), 2**31)
        lists = views.slice_axis(lists, 2, 0, sizes.minimum(count, sizes.maximum(bound, 0)))
    places = selection.true_positions(lists >= 0, "kept")
    image, kind, _ = selection.unravelled(places, (images, classes, lists.shape[2]))
    return [image, kind, GATHER.make(views.reshape(lists, (lists.count,)), places, axis=0)]


def non_max_suppression(
    boxes: Node, scores: Node, iou_threshold: Operand, *, score_threshold: Operand = None, max_boxes: Operand = None
) -> Node:
    """The indices of the boxes [n, 4] that no better one overlaps by more than `iou_threshold`, best first.

    A box is two opposite corners. Only those whose scores [n] are above `score_threshold` are considered.
    """
    if (boxes.rank, scores.rank) != (2, 1):
        raise ShapeError(f"non_max_suppression takes boxes [n, 4] and scores [n], not {boxes.shape} and {scores.shape}")
    lifted = views.expand_dims(boxes, 0), views.expand_dims(scores, (0, 1))
    return kept_boxes(*lifted, iou_threshold, score_threshold, max_boxes)[2]
