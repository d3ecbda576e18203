"""The kernel that searches a tree of points for each row's nearest."""

from __future__ import annotations

import math
from dataclasses import dataclass

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Buffers, Plan
from basalt_compile.kernels.site import Site

# How a column's gap joins a distance, by the power p.
_JOINED = {1: "sum[lane] + gap", 2: "sum[lane] + gap * gap", math.inf: "gap > sum[lane] ? gap : sum[lane]"}


@dataclass(frozen=True)
class Nearest(Plan):
    """Each task takes a row."""

    template = "nearest"
    buffers: Buffers
    leaves: int
    blocks: int  # in a leaf
    columns: int
    lanes: int
    k: int
    joined: str


def plan_nearest(site: Site, node: Node) -> Nearest:
    """The kernel of `NEAREST`."""
    (x, points, _), p = node.inputs, node.attrs["p"]
    leaves, blocks, columns, lanes = map(sizes.estimate, points.shape)
    return Nearest(
        site.buffers(node),
        leaves=leaves,
        blocks=blocks,
        columns=columns,
        lanes=lanes,
        k=node.attrs["k"],
        joined=_JOINED.get(p) or f"sum[lane] + pow(gap, {spelling.literal(p, dtypes.FLOAT64)})",
        tasks=x.shape[0],
        work=x.shape[0] * points.count,
    )
