"""The update of a weight by the gradient of a small batch, which is bound by memory and not by arithmetic.

A product's usual blocks go down a panel, and so touch a few cache lines of each row at a time. Here a band of rows is
added up across its columns, and then finished in the order in which the weight and the optimizer's state lie.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from basalt_compile.codegen import fitting
from basalt_compile.codegen.contraction import Planner
from basalt_compile.codegen.kernel import TASK_WORK, Plan, Site
from basalt_compile.codegen.rendering import render
from basalt_compile.codegen.statements import Block, NoVectorFormError, Value
from basalt_compile.graph import sizes
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.schedule.homes import External

SMALL_BATCH = 64  # steps of depth: with more, a panel is worth keeping in L1. No such product is streamed


class _Bands(Planner):
    @property
    def suits(self) -> bool:
        """Whether it is one matrix, whose depth may be small."""
        plain = self.stack == 1 and len(self.passes.axes) == 1 and isinstance(self.node.count, int)
        vectors = self.lanes > 1 and bool(self.site.target.macros)
        return plain and vectors and sizes.smallest(self.depth) <= SMALL_BATCH

    def sums(self, block: Block, lanes: int) -> Value:
        """The product at `column` of the current row."""
        total = "vec_load(from + (column - first_column))"
        if not isinstance(self.depth, int):
            total = f"vec_multiply(vec_splat(scale), {total})"
        return block.define(total, self.node.dtype, True)

    def instead_of(self, blocks: Plan) -> Plan:
        """The kernel. Where the batch has a name, it still takes `blocks` for a large one."""
        finish, tile, named = self.finish(self.lanes), self.tile, not isinstance(self.depth, int)
        if self.tables:  # the variable lies in another order
            return blocks
        rows, columns = sizes.estimate(self.rows), sizes.estimate(self.columns)
        panels, room = -(-columns // tile.columns), self.site.target.block_bytes // self.itemsize
        across = -(-panels // (room // (tile.rows * tile.columns)))
        width = -(-panels // across) * tile.columns
        bands = -(-rows // tile.rows) * across
        tasks = blocks.tasks if named else min(bands, 4 * ENOUGH_TASKS, -(-sizes.estimate(blocks.work) // TASK_WORK))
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
            "finish": finish,
            "small_batch": SMALL_BATCH,
            "blocks": render(f"kernels/{blocks.template}.c.j2", **blocks.values) if named else "",
        }
        helpers |= blocks.helpers if named else {}
        return replace(blocks, template="bands", values=values, tasks=tasks, helpers=helpers)


def in_bands(site: Site, blocks: Plan) -> Plan:
    """The plan of a product in bands, where those suit it; or else its plan in `blocks`."""
    homes = (site.schedule.home_of(member.node) for member in site.group.stored)
    updates = any(isinstance(home, External) and home.table == "stored" for home in homes)
    with contextlib.suppress(NoVectorFormError):
        if updates and (bands := _Bands(site)).suits:
            return bands.instead_of(blocks)
    return blocks
