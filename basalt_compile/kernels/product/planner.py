"""From a product and its method to a plan."""

from __future__ import annotations

import math
from typing import TypeVar

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels.plan import Loop, Plan
from basalt_compile.kernels.product import blocking
from basalt_compile.kernels.product.blocking import Blocking, Extents, KBlocks
from basalt_compile.kernels.product.plans import ByPanels, ByRows, Either, Epilogue, Product
from basalt_compile.kernels.site import SCALAR_WORK, Site
from basalt_compile.kernels.statements import Block, NoVectorFormError, step_work, sweeps
from basalt_compile.kernels.tiles import UNROLLED_STEPS, Choice, Strides, c_types, choose_tiles, round_up
from basalt_compile.passes.products import CACHE_LINE, SHALLOW, Method, axes_of, rows_to_pack
from basalt_compile.passes.reductions import ENOUGH_TASKS

LONGEST_K_BLOCK = 1024  # steps; it also bounds how many terms are added one after another
TRANSPOSED_K_BLOCK = 64  # each step then reads new cache lines of both operands
CARRY_PERIOD = 256  # K-blocks
NEAR_SUMS_BYTES = 24576  # sums that stay in L1, beside the operands' pieces
PANELS_TO_COPY_LEFT = 4  # that each of its rows must meet
WORTH_SPECIALISING = 1 << 18  # multiply-adds

P = TypeVar("P", bound=Product)


class _Planner:
    """`stack` matrices of `rows` by `columns`. In a chain a matrix may be several `lines`, each of `height` rows."""

    def __init__(self, site: Site) -> None:
        assert site.group.contraction is not None
        self.site, self.size, self.node = site, site.size, site.group.contraction.node
        self.left, self.right = site.group.contraction.operands
        self.method: Method = self.node.attrs["method"]
        self.tile, self.packed = self.method.microkernel, self.method.panels == "packed"
        parts = axes_of(self.node)
        self.stack, self.rows, self.depth, self.columns = map(sizes.product, parts)
        self.batch, self.kept = len(parts[0]), len(parts[0] + parts[1])
        self.lines = site.parts // self.stack if sizes.exact_quotient(self.stack, site.parts) is None else 1
        self.height = self.rows // self.lines
        self.left_depth = self.left.layout.select(range(self.kept, len(self.left.layout.shape)))
        self.right_depth = self.right.layout.select(range(self.batch + self.packed, len(self.right.layout.shape) - 1))
        self.lanes = site.target.lanes if self.node.dtype == dtypes.FLOAT32 and self.columns != 1 else 1
        try:
            self.epilogue = self._epilogue()
        except NoVectorFormError:
            self.lanes = 1
            self.epilogue = self._epilogue()

    def _epilogue(self) -> Epilogue:
        group, bodies = self.site.group, []
        members = {member.node: member for member in group.members if member.region is None}
        outer = axes_between(cut // self.columns for cut in (*group.cuts, group.count) if cut != 1)

        def place(layout: Layout) -> tuple[str, Size]:
            assert outer is not None
            walk = layout.reshaped((*outer, self.columns))
            assert walk is not None
            terms = [*self.size.terms("row", walk.select(range(len(outer)))), ("column", walk.strides[-1])]
            return self.size.index(terms, walk.offset), walk.strides[-1] if self.lanes > 1 else 0

        for sweep in sweeps(self.columns, self.lanes):
            block = Block(self.site, members, place)
            block.values[self.node] = block.load("from", "(column - edge)", int(self.lanes > 1), self.node.dtype)
            block.live = sweep.live
            block.store_all(group.stored)
            bodies.append((sweep, block.take()))
        return tuple(bodies)

    @property
    def extents(self) -> Extents:
        """Rows that are a multiple of a name, such as pixels, are planned for one item; a bare name as typical."""
        rows = sizes.smallest(self.height)
        rows = rows if rows >= 16 else min(sizes.estimate(self.height), sizes.TYPICAL_DIMENSION)
        return Extents(sizes.smallest(self.stack * self.lines), rows, *map(sizes.estimate, (self.depth, self.columns)))

    @property
    def spacing(self) -> Size:
        """The distance between the left operand's rows, if that is the same throughout each block; or else 0."""
        rows = self.left.layout.select(range(self.batch, self.kept)).coalesced()
        return rows.strides[-1] if rows.shape and sizes.exact_quotient(rows.shape[-1], self.height) is not None else 0

    def room(self, most: int) -> int:
        """The sums that a task may keep in so many bytes."""
        return max(
            min(most, self.site.target.stack_bytes) // self.node.dtype.itemsize, self.tile.rows * self.tile.columns
        )

    def strides(self, left: Size, right: Size) -> Strides | None:
        """Those to specialise the largest tile to, if it does enough work to pay for compiling that."""
        large = sizes.estimate(self.node.count * self.depth) >= WORTH_SPECIALISING and self.tile.lanes > 1
        return Strides.known(left, right, self.spacing) if large and self.site.target.minimises == "time" else None

    def plan(
        self, kind: type[P], block: Blocking, tiles: tuple[Choice, ...], fields: dict[str, str], **own: object
    ) -> P:
        """A plan of one kind, with the fields that are its `own`."""
        size, left, right = self.size, self.left.layout, self.right.layout
        sides = [
            ("row", sizes.ceil_divide(self.height, block.rows)),
            ("column", sizes.ceil_divide(self.columns, block.columns)),
        ]
        counts = {"matrix": self.stack, "line": self.lines, **dict(reversed(sides) if block.downward else sides)}
        digits = dict(zip(counts, size.digits("task", list(counts.values())), strict=True))
        constants = {"matrix": digits["matrix"]} if self.stack != 1 else {}
        constants["first_row"] = size.index([(digits["line"], self.height), (digits["row"], block.rows)])
        end_row = size.index([(digits["line"], self.height)], self.height)
        constants["height"] = f"size_min({end_row} - first_row, {block.rows})"
        constants["first_column"] = size.index([(digits["column"], block.columns)])
        constants["width"] = f"size_min({size(self.columns)} - first_column, {block.columns})"
        row = [
            *size.terms("matrix", left.select(range(self.batch))),
            *size.terms("row", left.select(range(self.batch, self.kept))),
        ]
        panel = (f"edge / {self.tile.columns}", right.strides[self.batch]) if self.packed else ("edge", 1)
        panel_terms = [*size.terms("matrix", right.select(range(self.batch))), panel]
        step = self.depth * (1 if self.tile.lanes > 1 else SCALAR_WORK) + step_work(self.site.group, self.lanes)
        return kind(
            tasks=sizes.product(counts.values()),
            work=self.node.count * step,
            flops=2 * self.node.count * self.depth,
            helpers=tuple(choice.tile for choice in tiles),
            microkernel=self.tile,
            types=c_types(self.tile.formats),
            blocking=block,
            constants=tuple(constants.items()),
            left=f"{self.site.pointer(self.left.source)} + {size.index(row, left.offset)}",
            right=f"{self.site.pointer(self.right.source)} + {size.index(panel_terms, right.offset)}",
            k_block=tuple((name, value) for name, value in fields.items() if value != "0"),
            tiles=tiles,
            rows_before=size.index([("matrix", self.rows if self.stack != 1 else 0)]),
            epilogue=self.epilogue,
            **own,
        )

    def by_rows(self) -> ByRows:
        work = min(sizes.estimate(self.depth), SHALLOW) + step_work(self.site.group, self.lanes)
        block = blocking.wide_blocks(self.tile, self.extents, self.room(NEAR_SUMS_BYTES), work)
        left, right = (sum(walk.coalesced().strides) for walk in (self.left_depth, self.right_depth))
        strides = self.strides(left, right) if isinstance(self.depth, int) else None
        tiles = choose_tiles(self.tile, self.height, self.columns, length=self.depth, strides=strides)
        fields = {"length": self.depth, "left_step": left, "right_step": right, "sums_row": block.columns}
        return self.plan(ByRows, block, tiles, {name: self.size(value) for name, value in fields.items()})

    def k_blocks(self) -> KBlocks:
        """K-blocks for which a panel stays in cache."""
        columns = min(self.tile.columns, round_up(sizes.estimate(self.columns), self.tile.lanes))
        most = min(self.site.target.panel_bytes // (columns * self.right.source.dtype.itemsize), LONGEST_K_BLOCK)
        steps = (stride for walk in (self.left_depth, self.right_depth) for stride in walk.strides[-1:])
        if self.method.transposed:
            most = min(most, TRANSPOSED_K_BLOCK)
        elif any(sizes.estimate(stride) >= blocking.FAR_STRIDE for stride in steps):
            most //= 2
        return blocking.cut_depth(self.left_depth, self.right_depth, most)

    def by_panels(self) -> ByPanels:
        size, tile, method, cut = self.size, self.tile, self.method, self.k_blocks()
        left, right = (walk.reshaped(cut.axes) for walk in (self.left_depth, self.right_depth))
        assert left is not None
        assert right is not None
        if method.transposed:
            tasks = min(math.ceil(2 * ENOUGH_TASKS * self.site.share), ENOUGH_TASKS)
            block = blocking.square_blocks(tile, self.extents, self.room(self.site.target.stack_bytes), tasks)
        else:
            block = blocking.tall_blocks(tile, self.extents, self.room(NEAR_SUMS_BYTES), cut.single)

        # With a depth of 0 there is still one K-block, of no steps, which gives zeros.
        bounds = [size(n) if isinstance(n, int) else f"size_max({size(n)}, 1)" for n in cut.axes]
        loops = tuple(Loop(f"d{axis}", "0", bounds[axis]) for axis in range(cut.blocked))
        indices = [loop.variable for loop in loops] + ["k"] * (not cut.single)
        count = str(cut.steps) if cut.single else f"size_min({size(cut.axes[cut.blocked])} - k, {cut.steps})"
        if not all(isinstance(length, int) for length in cut.axes[: cut.blocked]):
            count = f"{size(self.depth)} > 0 ? {count} : 0"
        fields = {"runs": count, "length": size(cut.axes[-1])} if cut.nested else {"length": count}
        fields["left_start"] = size.index(zip(indices, left.strides, strict=False))
        for side, walk in (("left", left), ("right", right)):
            fields |= {
                f"{side}_run": size(walk.strides[cut.blocked] * cut.nested),
                f"{side}_step": size(walk.strides[-1]),
            }
        fields["sums_row"] = str(tile.columns if cut.single else block.columns)
        last = [*(f"{loop.variable} + 1 == {loop.end}" for loop in loops), f"k + {cut.steps} >= {bounds[cut.blocked]}"]
        number = sizes.product(cut.axes[: cut.blocked]) * sizes.ceil_divide(cut.axes[cut.blocked], cut.steps)
        deep = not isinstance(number, int) or number > CARRY_PERIOD

        # An odd number of cache lines between steps spreads them over the cache's sets.
        line = CACHE_LINE // self.node.dtype.itemsize
        reused = method.transposed and self.spacing == 1 and block.columns >= PANELS_TO_COPY_LEFT * tile.columns
        left_copy = (
            (-(-block.rows // line) | 1) * line
            if reused and self.lanes > 1 and self.site.target.minimises == "time"
            else 0
        )
        copies = method.panels == "copied" and block.rows >= rows_to_pack(tile)
        surely = isinstance(self.height, int)
        right_step = (tile.columns if surely else 0) if copies else right.strides[-1]
        tiles_per_line = min(block.rows, sizes.smallest(self.height)) // tile.rows * line // tile.columns
        tiles = choose_tiles(
            tile,
            self.height,
            self.columns,
            length=cut.axes[-1],
            strides=self.strides(left_copy or left.strides[-1], right_step),
            nested=cut.nested,
            prefetch_every=method.prefetches * max(n for n in (1, 2, UNROLLED_STEPS) if n == 1 or n <= tiles_per_line),
        )
        return self.plan(
            ByPanels,
            block,
            tiles,
            fields,
            outer_depth=loops,
            k_end="" if cut.single else bounds[cut.blocked],
            k_steps=cut.steps,
            last=" && ".join(last),
            right_start=size.index(zip(indices, right.strides, strict=False)),
            carry_period=CARRY_PERIOD * (deep and self.node.dtype == dtypes.FLOAT32),
            whole_panels=self.columns % tile.columns == 0,
            left_copy=left_copy,
            copies_panels=("1" if surely else f"height >= {rows_to_pack(tile)}") if copies else "",
            next_panel=size(self.right.layout.strides[self.batch]) if method.prefetches else "",
        )


def plan_product(site: Site) -> Plan:
    """The kernel of a product and of what is fused after it."""
    planner = _Planner(site)
    if isinstance(test := planner.method.by_rows, int):
        return planner.by_rows() if test else planner.by_panels()
    first, second = planner.by_rows(), planner.by_panels()
    tasks, helpers = second.tasks + test * (first.tasks - second.tasks), first.helpers + second.helpers
    return Either(site.size(test), first, second, tasks=tasks, work=first.work, flops=first.flops, helpers=helpers)
