"""The update of a weight by the gradient of a small batch, which is bound by memory and not by arithmetic.

A product's usual blocks go down a panel, and so touch a few cache lines of each row at a time. Here a band of rows is
added up across its columns, and then finished in the order in which the weight and the optimizer's state lie.
"""

from __future__ import annotations

import functools

from basalt_compile.codegen import fitting
from basalt_compile.codegen.contraction import Planner
from basalt_compile.codegen.kernel import TASK_WORK, Plan
from basalt_compile.codegen.statements import Block, Value, step_work
from basalt_compile.graph import sizes
from basalt_compile.graph.sizes import Size
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.schedule.homes import External

SMALL_BATCH = 64  # steps of depth: with more, a panel is worth keeping in L1


class Bands(Planner):
    """Plans a product in bands."""

    @functools.cached_property
    def suits(self) -> Size:
        """1 where it is one matrix of small depth, which updates a variable in the order in which that lies."""
        homes = (self.site.schedule.home_of(member.node) for member in self.site.group.stored)
        updates = any(isinstance(home, External) and home.table == "stored" for home in homes)
        plain = self.stack == 1 and len(self.passes.axes) == 1 and isinstance(self.node.count, int)
        fit = updates and plain and self.site.target.macros and self.vector_finish and not self.tables
        return 1 - sizes.reaches(self.depth, SMALL_BATCH + 1) if fit else 0

    def sums(self, block: Block, lanes: int) -> Value:
        """The product at `column` of the current row."""
        total = "vec_load(from + (column - first_column))"
        if not isinstance(self.depth, int):
            total = f"vec_multiply(vec_splat(scale), {total})"
        return block.define(total, self.node.dtype, True)

    def plan(self) -> Plan:
        """The kernel."""
        tile, named = self.tile, not isinstance(self.depth, int)
        rows, columns = sizes.estimate(self.rows), sizes.estimate(self.columns)
        panels, room = -(-columns // tile.columns), self.site.target.block_bytes // self.itemsize
        across = -(-panels // (room // (tile.rows * tile.columns)))
        width = -(-panels // across) * tile.columns
        bands = -(-rows // tile.rows) * across
        work = rows * columns * (min(sizes.estimate(self.depth), SMALL_BATCH) + step_work(self.site.group, self.lanes))
        tasks = min(bands, 4 * ENOUGH_TASKS, -(-work // TASK_WORK))
        fit = fitting.Fit(ahead_every=0, flat=True) if named else fitting.choose_fit(self, [], False, False)
        tiles, helpers = fitting.choose_tiles(self, fit, width)
        values = {
            "tile": tile,
            "choices": tiles["choices"],
            "left": self.row(),
            "right": self.panel("left_edge"),
            "first_panel": self.panel("first_column"),
            "steps": [self.size(step) for step in self.steps],
            "depth": self.size(self.depth),
            "rows": rows,
            "columns": columns,
            "width": width,
            "across": across,
            "bands": bands,
            "tasks": tasks,
            "finish": self.vector_finish,
            "named": named,
        }
        return self.planned("bands", values, tasks, helpers)
