"""Contraction kernels: a task adds up one block of the product, tile by tile, and finishes each tile while it is in L1.

The left operand is read in place, through a pointer to each row, so neither a transpose nor a convolution's windows
are ever stored whole. Tiles are functions that kernels share, which keeps the C short and quick to compile.
"""

from __future__ import annotations

import functools
from typing import Any

from basalt_compile.codegen import fitting, prefetching, spelling
from basalt_compile.codegen.kernel import SCALAR_WORK, Loop, Plan, Site
from basalt_compile.codegen.prefetching import CACHE_LINE
from basalt_compile.codegen.product import Product
from basalt_compile.codegen.rounds import Rounds
from basalt_compile.codegen.statements import Block, NoVectorFormError, Statement, Sweep, Value, step_work, sweeps
from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.sizes import Size
from basalt_compile.passes.access import Access


class Planner(Product):
    """Spells where a product's operands are, and what follows it."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.size = site.size
        self.tables: dict[str, str] = {}  # what a task works out once for each row, and the array that holds it

    def row(self, index: str = "row") -> str:
        """Where a row of the left operand starts."""
        left = self.left.layout
        terms = self.size.terms("matrix", left.select(range(self.batch)))
        terms += self.size.terms(index, left.select(range(self.batch, self.kept)))
        return f"{self.site.pointer(self.left.source)} + {self.size.index(terms, left.offset)}"

    def panel(self, edge: str) -> str:
        """Where the right operand's panel starts whose first column is `edge`."""

        def start(right: Access, panels_axis: int | None) -> str:
            layout, width = right.layout, self.tile.columns
            panel = (edge, 1) if panels_axis is None else (f"{edge} / {width}", layout.strides[panels_axis])
            terms = [*self.size.terms("matrix", layout.select(range(self.batch))), panel]
            return f"{self.site.pointer(right.source)} + {self.size.index(terms, layout.offset)}"

        given = start(self.right, self.batch if self.packed else None)
        if not self.spare:
            return given
        return f"({self.size(self.spare_copies)} ? {start(self.spare, self.batch + 1)} : {given})"

    def walk(self, turn: int) -> dict[str, Any]:
        """The loops over the depth, and the fields of each pass's `struct depth`."""
        size, passes = self.size, self.passes
        # With a depth of 0 there is still one pass, of no steps, which gives zeros.
        bounds = [size(n) if isinstance(n, int) else f"size_max({size(n)}, 1)" for n in passes.axes]
        loops = [Loop(f"d{axis}", "0", bounds[axis]) for axis in range(passes.blocked)]
        block = size(passes.block)
        count = block if passes.single else f"size_min({size(passes.axes[passes.blocked])} - k, {block})"
        if not all(isinstance(length, int) for length in passes.axes[: passes.blocked]):
            count = f"{size(self.depth)} > 0 ? {count} : 0"
        fields = {"runs": count, "length": size(passes.axes[-1])} if passes.nested else {"runs": "1", "length": count}
        indices = [loop.index for loop in loops] + ["k"] * (not passes.single)
        for side, steps in (("left", self.left_depth), ("right", self.right_depth)):
            fields[f"{side}_start"] = size.index(zip(indices, steps.strides, strict=False))
            fields[f"{side}_run"] = size(steps.strides[passes.blocked] if passes.nested else 0)
            fields[f"{side}_step"] = size(steps.strides[-1])
        last = [f"{loop.index} + 1 == {loop.end}" for loop in loops] + [f"k + {block} >= {bounds[passes.blocked]}"]
        return {
            "loops": loops,
            "end": bounds[passes.blocked],
            "block": block,
            "turns": size(passes.block * (passes.axes[-1] // turn) if passes.nested else passes.block // turn),
            "fields": fields,
            "last": " && ".join(last),
        }

    def next_panel(self, walk: dict[str, Any]) -> str:
        """From `right` to what is read next: the panel beside it, the next pass, or the next task."""
        beside, width = self.size(self.right.layout.strides[self.batch]), self.tile.columns
        if self.passes.single:
            return beside
        start, passed = walk["fields"]["right_start"], f"depth.runs * depth.length * {width}"
        next_pass = f"{start} + {passed} - c / {width} * {beside}"
        return f"c + {width} < width ? {start} + {beside} : last ? {beside} : {next_pass}"

    def start_of_row(self, index: str) -> str:
        """An index that depends on `row` alone. Every panel needs it again, so it is looked up."""
        table = self.tables.setdefault(index, f"starts{len(self.tables)}")
        return f"{table}[r + line]"

    def at(self, layout: Layout) -> tuple[str, Size]:
        """A walk's index at `row` and `column`, and its stride along a row."""
        group = self.site.group
        outer = axes_between(cut // self.columns for cut in (*group.cuts, group.count) if cut != 1)
        assert outer is not None
        walk = layout.reshaped((*outer, self.columns))
        assert walk is not None
        terms = self.size.terms("row", walk.select(range(len(outer))))
        if any(index != "row" and stride != 0 for index, stride in terms):  # dividing is slow
            terms = [(self.start_of_row(self.size.index(terms)), 1)]
        return self.size.index([*terms, ("column", walk.strides[-1])], walk.offset), walk.strides[-1]

    def streams(self) -> list[str]:
        """The addresses, at `row` and `column`, that are fetched while a tile is being added up."""
        places = [(node, *self.at(layout)) for node, layout in prefetching.for_finishing(self.site)]
        return list(dict.fromkeys(f"{self.site.pointer(node)} + {index}" for node, index, step in places if step == 1))

    def sums(self, block: Block, lanes: int) -> Value:
        """The product at `line` and `column`."""
        index = f"line * {self.tile.columns} + (column - left_edge)"
        return block.load("tile", index, int(lanes > 1), self.node.dtype)

    def finish(self, lanes: int) -> list[tuple[Sweep, list[Statement]]]:
        """What follows the product, for one vector of a row."""
        group, bodies = self.site.group, []
        members = {member.node: member for member in group.members if member.region is None}

        def place(layout: Layout) -> tuple[str, Size]:
            index, step = self.at(layout)
            return index, step if lanes > 1 else 0

        for sweep in sweeps(self.columns, lanes):
            block = Block(self.site, members, place)
            block.values[self.node] = self.sums(block, lanes)
            block.live = sweep.live
            block.store_all(group.stored)
            bodies.append((sweep, block.take()))
        return bodies

    @functools.cached_property
    def vector_finish(self) -> list[tuple[Sweep, list[Statement]]]:
        """What follows the product, in vectors; or nothing, if some of it works only on single elements."""
        try:
            return self.finish(self.lanes) if self.lanes > 1 and self.columns != 1 else []
        except NoVectorFormError:
            return []

    def spelled(self, rounds: Rounds) -> dict[str, Any]:
        """Rounds, for a template. Where none are ever needed, `needed` is empty."""
        needed = "" if rounds.needed == 0 else f"{self.size(self.depth)} > {rounds.steps}"
        return {**vars(rounds), "needed": needed, "block": self.size(rounds.block), "kept": rounds.kept}

    def planned(self, template: str, values: dict[str, Any], tasks: Size, helpers: dict[str, Plan]) -> Plan:
        """A plan, with the work that it stands for."""
        count, finish = self.node.count, step_work(self.site.group, self.lanes if self.vector_finish else 1)
        work = count * (self.depth * (1 if self.lanes > 1 else SCALAR_WORK) + finish)
        lines = self.blocking.rows if self.site.is_thin else 1  # a batch of products has no rounds to shorten it
        return Plan(template, values, tasks, work, 2 * count * self.depth, helpers, lines)

    def plan(self) -> Plan:
        """The kernel, in blocks."""
        node, blocking, rounds, size = self.node, self.blocking, self.rounds, self.size
        operands = {"left": self.row(), "right": self.panel("left_edge")}
        blocks = [
            ("row_block", rounds.blocks(self.height)),
            ("column_block", sizes.ceil_divide(self.columns, blocking.columns)),
        ]
        counts = {"matrix": self.stack, "line": self.lines, **dict(reversed(blocks) if blocking.rows_first else blocks)}
        digits = dict(zip(counts, size.digits("task", list(counts.values())), strict=True))
        finish = self.vector_finish or self.finish(1)
        ahead, streams = prefetching.for_later_tiles(self), self.streams()
        fit = fitting.choose_fit(self, ahead, bool(streams), bool(self.vector_finish) and fitting.is_shallow(self))
        tiles, helpers = fitting.choose_tiles(self, fit, self.tile.columns)
        walk = self.walk(fit.turn or 1)
        values = {
            **operands,
            **tiles,
            "type": spelling.c_type(node.dtype),
            "tile": self.tile,
            "blocking": blocking,
            "passes": self.passes,
            "rounds": self.spelled(rounds),
            "matrix": digits["matrix"],
            "first_row": size.index([(digits["line"], self.height), (digits["row_block"], rounds.block)]),
            "end_row": size.index([(digits["line"], self.height)], self.height),
            "first_column": size.index([(digits["column_block"], blocking.columns)]),
            "stacked": self.stack != 1,
            "rows": size(self.rows),
            "columns": size(self.columns),
            "whole_panels": self.columns % self.tile.columns == 0,
            "walk": walk,
            "across": fit.inline and bool(streams) and prefetching.panel_lines(self) == 1 and not self.skips_zeros,
            "copied": self.copies_panels,
            "left_stride": self.site.target.copied_rows if self.copies_rows else 0,
            "skipping": {"spacing": size(self.row_stride)} if self.skips_zeros else None,
            "ahead": [{**each._asdict(), "step": size(each.step)} for each in ahead],
            "next_pass": {"panel": self.panel("edge"), **prefetching.next_pass(self)._asdict()},
            "next_panel": self.next_panel(walk) if any(each.what == "panel" for each in ahead) else "",
            "streams": streams,
            "paced": fit.paced,
            "panel_lines": prefetching.panel_lines(self),
            "line_elements": CACHE_LINE // self.itemsize,
            "tables": self.tables,
            "finish": finish,
        }
        return self.planned("contraction", values, sizes.product(counts.values()), helpers)
