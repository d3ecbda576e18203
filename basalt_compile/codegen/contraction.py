"""Contraction kernels: a task adds up one block of the product, tile by tile, and finishes each tile while it is in L1.

The left operand is read in place, through a pointer to each row, so neither a transpose nor a convolution's windows
are ever stored. Tiles are functions that all kernels share, which keeps the C short and quick to compile.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from basalt_compile.codegen import spelling, tiling
from basalt_compile.codegen.kernel import SCALAR_WORK, Loop, Plan, Site, smallest
from basalt_compile.codegen.statements import Block, NoVectorFormError, Statement, Sweep, step_work, sweeps
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.node import Family
from basalt_compile.graph.sizes import Size
from basalt_compile.passes.contractions import axes_of

CACHE_LINE = 64
SHALLOW = 64  # steps of depth
PREFETCHED_BYTES = 1 << 17  # a smaller tensor is likely to be near already


class Ahead(NamedTuple):
    """Something to prefetch, if `test` holds at run time, and the bytes by which it moves on at each step."""

    what: str
    step: str
    test: str = ""


class _Planner:
    def __init__(self, site: Site) -> None:
        assert site.group.contraction is not None
        self.site, self.size, self.node = site, site.size, site.group.contraction.node
        self.left, self.right = site.group.contraction.operands
        self.tile, self.packed, self.itemsize = (
            self.node.attrs["tile"],
            self.node.attrs["packed"],
            self.node.dtype.itemsize,
        )
        self.lanes = site.target.lanes if self.node.dtype == dtypes.FLOAT32 else 1
        parts = axes_of(self.node)
        self.stack, self.rows, self.depth, self.columns = tuple(map(sizes.product, parts))
        self.batch, self.kept = len(parts[0]), len(parts[0] + parts[1])
        left, right = self.left.layout, self.right.layout
        self.left_depth = left.select(range(self.kept, len(left.shape)))
        self.right_depth = right.select(range(self.batch + self.packed, len(right.shape) - 1))
        row_bytes = min(self.tile.columns, tiling.round_up(sizes.estimate(self.columns), self.lanes)) * self.itemsize
        self.passes = tiling.choose_passes(site.target, self.left_depth, self.right_depth, row_bytes)
        # Rows that are a multiple of a name, such as pixels, are planned for one item; a bare name for a typical size.
        rows = smallest(self.rows)
        rows = rows if rows >= 16 else min(sizes.estimate(self.rows), sizes.TYPICAL_DIMENSION)
        estimates = (smallest(self.stack), rows, sizes.estimate(self.depth), sizes.estimate(self.columns))
        self.blocking = tiling.choose_blocking(site.target, self.tile, self.itemsize, estimates, self.passes.single)
        self.panel_lines = -(-self.tile.columns * self.itemsize // CACHE_LINE)
        self.broad = self.tile == site.target.broad_tile
        self.sums_stride = self.tile.columns if self.passes.single else self.blocking.columns

    def operands(self) -> dict[str, str]:
        """Where row `row` of the left operand starts, and panel `c` of the right one."""
        size, left, right = self.size, self.left.layout, self.right.layout
        rows = size.terms("matrix", left.select(range(self.batch)))
        rows += size.terms("row", left.select(range(self.batch, self.kept)))
        panel = (f"left_edge / {self.tile.columns}", right.strides[self.batch]) if self.packed else ("left_edge", 1)
        panels = [*size.terms("matrix", right.select(range(self.batch))), panel]
        return {
            "left": f"{self.site.pointer(self.left.source)} + {size.index(rows, left.offset)}",
            "right": f"{self.site.pointer(self.right.source)} + {size.index(panels, right.offset)}",
        }

    def walk(self) -> dict[str, Any]:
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
        for side, layout in (("left", self.left_depth), ("right", self.right_depth)):
            steps = layout.reshaped(passes.axes)
            assert steps is not None
            fields[f"{side}_start"] = size.index(zip(indices, steps.strides, strict=False))
            fields[f"{side}_run"] = size(steps.strides[passes.blocked] if passes.nested else 0)
            fields[f"{side}_step"] = size(steps.strides[-1])
        last = [f"{loop.index} + 1 == {loop.end}" for loop in loops] + [f"k + {block} >= {bounds[passes.blocked]}"]
        return {
            "loops": loops,
            "end": bounds[passes.blocked],
            "block": block,
            "fields": fields,
            "last": " && ".join(last),
        }

    def next_pass(self) -> list[Ahead]:
        """Each tile fetches a column of the next pass's cache lines: first the right operand's, then the left's."""
        if not self.passes.streamed:
            return []
        left, right = (self.size(layout.strides[-1] * self.itemsize) for layout in (self.left_depth, self.right_depth))
        first_rows = self.panel_lines * self.tile.rows
        return [Ahead("next right", right, f"!last && r < {first_rows}"), Ahead("next left", left, "!last")]

    def fetched_ahead(self) -> list[Ahead]:
        """What a tile prefetches for later tiles: stored weights, unless there is far more of the left operand."""
        step = self.left_depth.strides[-1] if self.left_depth.strides else 0
        if step != 1 and sizes.estimate(step) * self.itemsize >= CACHE_LINE:
            return [*self.next_pass(), Ahead("columns", self.size(step * self.itemsize))]
        rows = Ahead("rows", str(self.tile.rows * self.itemsize if self.left.layout.is_contiguous else 0))
        many = 2 * sizes.estimate(self.columns)
        if self.right.source.op.family is not Family.LEAF or not self.packed or smallest(self.rows) >= many:
            return [rows]
        if isinstance(self.rows, int):
            return [Ahead("panel", str(CACHE_LINE))]
        return [Ahead("panel", str(CACHE_LINE), f"{self.size(self.rows)} < {many}"), rows]

    def at(self, layout: Layout) -> tuple[str, Size]:
        """A walk's index at `row` and `column`, and its stride along a row."""
        group = self.site.group
        outer = axes_between(cut // self.columns for cut in (*group.cuts, group.count) if cut != 1)
        assert outer is not None
        walk = layout.reshaped((*outer, self.columns))
        assert walk is not None
        terms = [*self.size.terms("row", walk.select(range(len(outer)))), ("column", walk.strides[-1])]
        return self.size.index(terms, walk.offset), walk.strides[-1]

    def streams(self) -> list[tuple[str, str]]:
        """The large tensors that finishing a tile goes through, which are fetched while the tile is being added up."""
        group, found = self.site.group, {}
        loads = set(group.loads())
        walks = [(x.source, x.layout, "READ") for member in group.members for x in member.reads if x in loads]
        walks += [(each.node, each.region or Layout.dense(each.node.shape), "WRITE") for each in group.stored]
        for node, layout, use in walks:
            index, step = self.at(layout)
            large = sizes.estimate(node.count) * node.dtype.itemsize >= PREFETCHED_BYTES
            if large and step == 1 and node.op.family is not Family.VIRTUAL:
                found[f"{self.site.pointer(node)} + {index}"] = use
        return list(found.items())

    def finish(self, lanes: int) -> list[tuple[Sweep, list[Statement]]]:
        """What follows the product, for one vector of a row."""
        group, bodies = self.site.group, []
        members = {member.node: member for member in group.members if member.region is None}

        def place(layout: Layout) -> tuple[str, Size]:
            index, step = self.at(layout)
            return index, step if lanes > 1 else 0

        for sweep in sweeps(self.columns, lanes):
            block = Block(self.site, members, place)
            index = f"line * {self.sums_stride} + (column - left_edge)"
            block.values[self.node] = block.load("tile", index, int(lanes > 1), self.node.dtype)
            block.live = sweep.live
            block.store_all(group.stored)
            bodies.append((sweep, block.take()))
        return bodies

    def is_shallow(self) -> bool:
        """Whether storing a tile's sums costs enough, against adding them up, to pay for a tile of the kernel's own."""
        if not (self.passes.single and isinstance(self.columns, int) and self.site.target.macros):
            return False
        whole = self.columns >= self.tile.columns or self.columns % self.lanes == 0
        many = sizes.estimate(self.rows) >= 16 * self.tile.rows
        return whole and many and sizes.estimate(self.depth) <= SHALLOW and step_work(self.site.group, self.lanes) < 16

    def plan(self) -> Plan:
        node, blocking, operands = self.node, self.blocking, self.operands()
        blocks = [
            ("row_block", sizes.ceil_divide(self.rows, blocking.rows)),
            ("column_block", sizes.ceil_divide(self.columns, blocking.columns)),
        ]
        counts = {"matrix": self.stack, **dict(reversed(blocks) if blocking.rows_first else blocks)}
        digits = dict(zip(counts, self.size.digits("task", list(counts.values())), strict=True))
        try:
            finish = self.finish(lanes := self.lanes if self.columns != 1 else 1)
        except NoVectorFormError:
            finish = self.finish(lanes := 1)
        suffix = "" if self.lanes > 1 else f"_{node.dtype.name}"
        needed = tiling.tiles_needed(self.tile, self.rows, self.columns, self.lanes)
        tiles = {f"tile_{rows}x{columns}{suffix}": (test, rows, columns) for test, rows, columns in needed}
        values = {
            **operands,
            "type": spelling.c_type(node.dtype),
            "tile": self.tile,
            "blocking": blocking,
            "passes": self.passes,
            "sums_stride": self.sums_stride,
            "matrix": digits["matrix"],
            "first_row": self.size.index([(digits["row_block"], blocking.rows)]),
            "first_column": self.size.index([(digits["column_block"], blocking.columns)]),
            "stacked": self.stack != 1,
            "rows": self.size(self.rows),
            "columns": self.size(self.columns),
            "whole_panels": self.columns % self.tile.columns == 0,
            "walk": self.walk(),
            "ahead": self.fetched_ahead(),
            "panel_lines": self.panel_lines,
            "line_elements": CACHE_LINE // self.itemsize,
            "choices": [(test, name) for name, (test, _, _) in tiles.items()],
            "streams": self.streams(),
            "finish": finish,
            "inlined": None,
        }
        work = node.count * (self.depth * (1 if self.lanes > 1 else SCALAR_WORK) + step_work(self.site.group, lanes))
        helpers = {
            name: tiling.tile_plan(h, w, node.dtype, self.lanes, broad=self.broad and h > 1)
            for name, (_, h, w) in tiles.items()
        }
        if lanes > 1 and self.is_shallow():
            _, rows, columns = needed[-1]
            values["inlined"] = {"name": (name := f"tile_{rows}x{columns}_inline"), "columns": columns}
            helpers[name] = tiling.tile_plan(rows, columns, node.dtype, lanes, inline=True)
        return Plan("contraction", values, sizes.product(counts.values()), work, 2 * node.count * self.depth, helpers)


def plan_contraction(site: Site) -> Plan:
    """The kernel of a contraction and of what is fused after it."""
    return _Planner(site).plan()
