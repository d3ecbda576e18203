"""The primitive that finds each row's nearest points, and chooses among equally distant ones as scikit-learn does.

    x[rows, columns]
    points[leaves, blocks, columns, lanes]  the leaves of a complete binary tree, filled up with infinities
    bounds[rows, nodes]                     at most the distance to any point below a node; i's children are 2i+1, 2i+2

Distances are Minkowski's to the power p, added up column by column. The tree is walked depth first, the nearer child
first, and each point is offered to a max-heap of the k nearest so far. Which of two equally distant points stays
depends on that order and on the heap's layout. The result, [rows, 2, k], is that heap: the distances, and the points'
places in [leaves, blocks, lanes].
"""

from __future__ import annotations

import math

import numpy as np

from basalt_compile.graph import dtypes, rules
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node, Op

LANES = 16  # points measured together: four vectors of AVX2, which fill the wait for each sum
MOST_LANES = 64


def _offer(heap: Array, distance: float, place: int) -> None:
    """A smaller distance replaces the root, and sinks along the larger children, the left of two equal ones."""
    if not distance < heap[0, 0]:
        return
    slot = 0
    while (child := 2 * slot + 1) < heap.shape[1]:
        child += int(child + 1 < heap.shape[1] and heap[0, child + 1] > heap[0, child])
        if not distance < heap[0, child]:
            break
        heap[:, slot], slot = heap[:, child], child
    heap[:, slot] = distance, place


def _reference(x: Array, points: Array, bounds: Array, k: int, p: float) -> Array:
    result, inner = np.tile([[math.inf], [0]], (len(x), 1, k)), len(points) - 1
    for row, limits, heap in zip(x, bounds, result, strict=True):
        waiting = [0]
        while waiting:
            if limits[node := waiting.pop()] > heap[0, 0]:
                continue
            if node < inner:
                right_first = int(limits[2 * node + 1] > limits[2 * node + 2])
                waiting += [2 * node + 2 - right_first, 2 * node + 1 + right_first]
                continue
            gaps = np.abs(row[:, None] - points[node - inner])
            distances = np.ravel(gaps.max(1) if p == math.inf else np.cumsum(gaps**p, 1)[:, -1])
            for place, distance in enumerate(distances, (node - inner) * len(distances)):
                _offer(heap, distance, place)
    return result


def _valid_nearest(x: Node, points: Node, bounds: Node, *, k: int, p: float) -> None:
    rules.expect(all(operand.dtype == dtypes.FLOAT64 for operand in (x, points, bounds)), "an operand is not float64")
    sides = [size for size in points.shape if isinstance(size, int) and size > 0]
    rules.expect(len(sides) == points.rank == 4 and sides[3] <= MOST_LANES, "the points have the wrong shape")
    rules.expect(x.shape[1:] == (sides[2],) and bounds.shape == (x.shape[0], 2 * sides[0] - 1), "the shapes differ")
    rules.expect(k > 0 and p > 0, "k and p must be positive")


NEAREST = Op(
    "nearest",
    Family.STANDALONE,
    lambda x, points, bounds, k, p: ((x.shape[0], 2, k), dtypes.FLOAT64),
    _reference,
    gradient=lambda g, y, *operands: [None] * len(operands),
    valid=_valid_nearest,
)


def nearest(x: Node, points: Node, bounds: Node, k: int, p: float) -> Node:
    """Each row's heap. No gradient flows through it."""
    return NEAREST.make(x, points, bounds, k=int(k), p=float(p))
