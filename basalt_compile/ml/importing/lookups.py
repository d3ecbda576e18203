"""Searching and interpolating in sorted tables, of which each column of the features has its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml.predictions import fitted


def _entries(rows: Sequence[Array], width: int, name: str, places: Tensor) -> Tensor:
    """For each column, the entries of its row at some places. Rows are filled up to `width` with NaN."""
    padded = np.concatenate([np.append(row, np.full(width - len(row), np.nan)) for row in rows])
    return fn.take(fitted(padded, name), places + fn.arange(len(rows)) * width, 0)


def rank(x: Tensor, edges: Sequence[Array]) -> Tensor:
    """How many of its column's edges each value has reached, by bisection. NaN has reached none."""
    steps = max(map(len, edges)).bit_length()
    reached = fn.zeros_like(x).astype("int64")
    for step in (1 << power for power in reversed(range(steps))):
        reached = fn.where(x >= _entries(edges, 1 << steps, "edges", reached + (step - 1)), reached + step, reached)
    return reached


def interpolate(x: Tensor, knots: Sequence[Array], heights: Sequence[Array]) -> Tensor:
    """`np.interp` for each column, with its order of operations."""
    segments = []  # before the first knot, and from each knot on
    for given in zip(knots, heights, strict=True):
        start, height = (np.append(each[0], each).astype(np.float64) for each in given)
        run = np.diff(start, append=start[-1])
        segments.append((start, height, np.diff(height, append=height[-1]) / np.where(run > 0, run, np.inf)))
    places, width = rank(x, knots), max(map(len, knots)) + 1
    names = ("knots", "heights", "slopes")
    starts, bases, slopes = (_entries([each[i] for each in segments], width, n, places) for i, n in enumerate(names))
    return slopes * (x - starts) + bases
