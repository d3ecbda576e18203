"""The kernel that walks trees. Its C depends on how many trees, columns and outputs there are, not on the nodes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Buffers, Plan
from basalt_compile.kernels.site import SCALAR_WORK, Site
from basalt_compile.ops import forest

LANES = 10  # paths walked together, to fill the wait for each step's loads; more would not stay in registers
BLOCK_ROWS = 256  # a task takes these through one tree after another, so that a tree is fetched once for them all
PATH_WORK = 32 * SCALAR_WORK  # a dozen steps


@dataclass(frozen=True)
class Forest(Plan):
    """Each task takes a `block` of rows."""

    template = "forest"
    buffers: Buffers
    compared: str  # the type of the features
    combined: str
    rows: str
    columns: Size
    outputs: Size
    trees: int
    width: Size  # of a leaf
    codes: Size  # in a set of categories; 0 if there are none
    grove: int  # the trees that a lone row walks together
    lanes: int = LANES
    block: int = BLOCK_ROWS


def plan_forest(site: Site, node: Node) -> Forest:
    """The kernel of `FOREST`."""
    x, *operands = node.inputs
    tables = dict(zip(forest.TABLES, operands, strict=False))
    rows, trees = x.shape[0], sizes.estimate(tables["roots"].shape[0])
    return Forest(
        site.buffers(node),
        compared=spelling.c_type(x.dtype),
        combined=spelling.element(forest.COMBINERS[node.attrs["combine"]], node.dtype, ["to[j]", "from[j]"]),
        rows=site.size(rows),
        columns=x.shape[1],
        outputs=node.shape[1],
        trees=trees,
        width=tables["values"].shape[1],
        codes=tables["members"].shape[1] if "members" in tables else 0,
        grove=math.ceil(trees / math.ceil(trees / LANES)),
        tasks=sizes.ceil_divide(rows, BLOCK_ROWS),
        work=rows * trees * PATH_WORK,
    )
