"""The kernel that walks trees. Its C depends on how many trees, columns and outputs there are, not on the nodes."""

from __future__ import annotations

import math

from basalt_compile.codegen import spelling
from basalt_compile.codegen.kernel import SCALAR_WORK, Plan, Site
from basalt_compile.codegen.standalone import common_values, planner
from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.ops import forest

LANES = 10  # paths walked together, to fill the wait for each step's loads; more would not stay in registers
BLOCK_ROWS = 256  # a task takes these through one tree after another, so that a tree is fetched once for them all
PATH_WORK = 32 * SCALAR_WORK  # a dozen steps


@planner(forest.FOREST)
def _forest(site: Site, node: Node) -> Plan:
    x, *operands = node.inputs
    tables = dict(zip(forest.TABLES, operands, strict=False))
    rows, trees = x.shape[0], sizes.estimate(tables["roots"].shape[0])
    values = common_values(site, node)
    values |= dict(zip(("x", *forest.TABLES), values["operands"], strict=False))
    values |= {
        "compared": spelling.c_type(x.dtype),
        "combined": spelling.element(forest.COMBINERS[node.attrs["combine"]], node.dtype, ["to[j]", "from[j]"]),
        "rows": site.size(rows),
        "columns": x.shape[1],
        "outputs": node.shape[1],
        "trees": trees,
        "width": tables["values"].shape[1],
        "codes": tables["members"].shape[1] if "members" in tables else 0,
        "lanes": LANES,
        "grove": math.ceil(trees / math.ceil(trees / LANES)),  # the trees that a lone row walks together
        "block": BLOCK_ROWS,
    }
    return Plan("forest", values, sizes.ceil_divide(rows, BLOCK_ROWS), rows * trees * PATH_WORK)
