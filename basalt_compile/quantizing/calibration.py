"""Measuring activations on users' data, in one compiled function."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import feeds
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.ops import assembly, effects, leaves, reductions
from basalt_compile.quantizing.fixed import copy_of, written_in
from basalt_compile.training.batching import Batches

BATCH_SIZE = 32
SMALLEST_STEP = 1e-30  # times a weight's scale, a smaller one could leave float32's range
EMPTY = "the calibration data is empty: give some typical inputs, or calibration=None to round at run time"


@dataclass(frozen=True)
class Range:
    """The values that an activation took, and the int8 codes that cover them. Zero always has a code of its own."""

    low: float
    high: float
    mean_square: float

    @property
    def scale(self) -> float:
        """The step between codes."""
        return (self.high - self.low) / 255

    @property
    def zero(self) -> int:
        """The code of zero."""
        return round(-self.low / self.scale) - 128

    @property
    def error(self) -> float:
        """The norm of what rounding changes, as a share of the activation's, if it is uniform within a step."""
        return self.scale / max(math.sqrt(12 * self.mean_square), self.scale)


class Data:
    """Calibration data, in any form that `fit` takes, as checked batches."""

    def __init__(self, graph: Graph, data: Any, batch_size: int | None) -> None:
        if batch_size is None:
            leading = (x.shape[0] for x in graph._input_nodes if x.rank)
            batch_size = next((size for size in leading if isinstance(size, int)), BATCH_SIZE)
        self.graph, self._batches = graph, Batches(graph, data, "the calibration data", 1, batch_size, None)
        self.count = self._batches.count
        if self.count == 0:
            raise ParameterError(EMPTY)

    def __iter__(self) -> Iterator[list[Array]]:
        inputs, seen = self.graph._input_nodes, False
        for index, batch in enumerate(self._batches):
            arrays = feeds.as_arrays(inputs, batch)
            feeds.read_dimensions(inputs, [array.shape for array in arrays])
            for node, array in zip(inputs, arrays, strict=True):
                if not (finite := np.isfinite(array)).all():
                    raise ParameterError(
                        f"the calibration data is not finite: the input {node.name!r} holds {array[~finite][0]} at "
                        f"{np.argwhere(~finite)[0].tolist()} of batch {index}"
                    )
            if any(array.size for array in arrays):
                seen = True
                yield arrays
        if not seen:
            raise ParameterError(EMPTY)


def _statistics(x: Node) -> Node:
    """The least and greatest values, the sum of squares and the count."""
    extremes = [reductions.min(x), reductions.max(x)]
    return assembly.stack([*extremes, reductions.sum(x * x), leaves.scalar(x.count, dtypes.FLOAT32)])


def _measuring(graph: Graph, roots: Sequence[Node], points: Sequence[Node]) -> Function:
    """It advances a copy of the graph's state, so that each batch meets what the earlier ones left."""
    table = assembly.stack([_statistics(x) for x in points])
    for node in walk.ordered(roots):
        if node.op is effects.WITH_UPDATE:
            table = effects.with_update(table, *node.inputs[1:])
    (table,) = walk.substitute([table], {variable: copy_of(variable) for variable in written_in(roots)})
    return Function(Graph(graph.inputs, derived(table)))


def measure(
    data: Data, roots: Sequence[Node], points: Sequence[Node], advance: Callable[[], None]
) -> dict[Node, Range]:
    """The range of each of these activations. One that was always zero has none, since the data says nothing of it."""
    function = _measuring(data.graph, roots, points) if points else None
    extremes, sums = np.zeros((2, len(points))), np.zeros((2, len(points)))
    for arrays in data:
        if function:
            low, high, *totals = function(*arrays).T
            if not np.isfinite([low, high]).all():
                raise ParameterError(
                    "the model's activations are not finite on the calibration data: check its weights, and that the "
                    "data is scaled as the model expects"
                )
            extremes, sums = np.array([np.minimum(extremes[0], low), np.maximum(extremes[1], high)]), sums + totals
        advance()
    found = zip(points, *extremes.tolist(), (sums[0] / np.maximum(sums[1], 1)).tolist(), strict=True)
    return {x: Range(low, high, square) for x, low, high, square in found if high - low > 255 * SMALLEST_STEP}
