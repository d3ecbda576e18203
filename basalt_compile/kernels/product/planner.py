"""From a product and its method to a plan."""

from __future__ import annotations

import math

from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels.plan import Loop
from basalt_compile.kernels.product import blocking
from basalt_compile.kernels.product.blocking import Blocking, Extents, KBlocks
from basalt_compile.kernels.product.plans import ByPanels, ByRows, Depth, Epilogue, Expansion, Product, Task, Widening
from basalt_compile.kernels.site import SCALAR_WORK, TASK_WORK, Site
from basalt_compile.kernels.statements import Block, NoVectorFormError, step_work, sweeps
from basalt_compile.kernels.tiles import UNROLLED_STEPS, Choice, Fixed, Strides, c_types, choose_tiles, round_up
from basalt_compile.passes.products import CACHE_LINE, Method, axes_of, rows_to_pack
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.targets.microkernels import FLOAT32, WeightFormat

LONGEST_K_BLOCK = 1024  # steps; it also bounds how many terms are added one after another
FAR_STRIDE = 256  # elements: steps so far apart crowd into few of a cache's sets, so their K-blocks are shorter
ROWS_K_BLOCK = 128  # by rows, each step reads a new cache line of both operands
CARRY_PERIOD = 256  # K-blocks
SUMS_BYTES = 24576  # of one task: they stay in L1, beside the operands' pieces
COPIED_ROWS = 48  # a multiple of every tile's rows, and an odd number of cache lines, which then use all of L1's sets
CROWDED_STRIDE = 512  # bytes: multiples of it fall into an eighth of L1's sets, or fewer
UNCOPIED_SUMS = 16  # with no copy to share, more would take a microcontroller's stack and save it little time
WORTH_SPECIALISING = 1 << 18  # multiply-adds


class _Planner:
    """`stack` matrices of `rows` by `columns`. In a chain a matrix may be several `lines`, each of `height` rows."""

    def __init__(self, site: Site) -> None:
        assert site.group.contraction is not None
        self.site, self.size, self.node = site, site.size, site.group.contraction.node
        self.left, self.right, *self.tables = site.group.contraction.operands
        self.method: Method = self.node.attrs["method"]
        self.tile, self.packed = self.method.microkernel, self.method.panels == "packed"
        parts = axes_of(self.node)
        self.stack, self.rows, self.depth, self.columns = map(sizes.product, parts)
        self.batch, self.kept = len(parts[0]), len(parts[0] + parts[1])
        self.lines = site.parts // self.stack if sizes.exact_quotient(self.stack, site.parts) is None else 1
        self.height = self.rows // self.lines
        self.left_depth = self.left.layout.select(range(self.kept, len(self.left.layout.shape)))
        self.right_depth = self.right.layout.select(range(self.batch + self.packed, len(self.right.layout.shape) - 1))
        if (together := self.tile.depth) > 1:
            (*outer, length), (*strides, stride) = self.left_depth.shape, self.left_depth.strides
            self.left_depth = Layout((*outer, sizes.ceil_divide(length, together)), (*strides, together * stride))
        if self.method.weights:  # tiles read the expanded panel
            self.right_depth = Layout.dense((*self.right_depth.shape, self.tile.columns)).select(range(len(parts[2])))
        self.lanes = site.target.lanes if self.tile.lanes > 1 and self.columns != 1 else 1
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

    @property
    def room(self) -> int:
        """The sums that a task may keep."""
        fitting = min(SUMS_BYTES, self.site.target.stack_bytes) // self.node.dtype.itemsize
        return max(fitting, self.tile.rows * self.tile.columns)

    def task(self, block: Blocking, cut: KBlocks) -> tuple[Task, Size]:
        """One task's block, and the number of tasks."""
        size, left, right = self.size, self.left.layout, self.right.layout
        sides = [
            ("row", sizes.ceil_divide(self.height, block.rows)),
            ("column", sizes.ceil_divide(self.columns, block.columns)),
        ]
        counts = {"matrix": self.stack, "line": self.lines, **dict(sides)}
        digits = dict(zip(counts, size.digits("task", list(counts.values())), strict=True))
        end_row = size.index([(digits["line"], self.height)], self.height)
        constants = {"matrix": digits["matrix"]} if self.stack != 1 else {}
        constants |= {
            "first_row": size.index([(digits["line"], self.height), (digits["row"], block.rows)]),
            "height": f"size_min({end_row} - first_row, {block.rows})",
            "first_column": size.index([(digits["column"], block.columns)]),
            "width": f"size_min({size(self.columns)} - first_column, {block.columns})",
        }
        row = size.terms("matrix", left.select(range(self.batch))) + size.terms(
            "row", left.select(range(self.batch, self.kept))
        )
        panel = size.terms("matrix", right.select(range(self.batch)))
        panel += [] if self.method.weights else cut.start(cut.right)
        panel.append((f"edge / {self.tile.columns}", right.strides[self.batch]) if self.packed else ("edge", 1))
        task = Task(
            block,
            tuple(constants.items()),
            rows_before=size.index([("matrix", self.rows if self.stack != 1 else 0)]),
            left=f"{self.site.pointer(self.left.source)} + {size.index(row, left.offset)}",
            right=f"{self.site.pointer(self.right.source)} + {size.index(panel, right.offset)}",
        )
        return task, sizes.product(counts.values())

    def loops(self, cut: KBlocks) -> Depth:
        """With a depth of 0 there is still one K-block, of no steps, which gives zeros."""
        size, outer, length = self.size, cut.axes[: cut.blocked], cut.axes[cut.blocked]
        *bounds, end = (size(n) if isinstance(n, int) else f"size_max({size(n)}, 1)" for n in (*outer, length))
        loops = tuple(Loop(f"d{axis}", "0", bound) for axis, bound in enumerate(bounds))
        count = str(cut.steps) if cut.single else f"size_min({size(length)} - k, {cut.steps})"
        count = count if shapes.is_static(outer) else f"{size(self.depth)} > 0 ? {count} : 0"
        fields = {"runs": count, "length": size(cut.axes[-1])} if cut.nested else {"length": count}
        fields["left_start"] = size.index(cut.start(cut.left))
        for side, strides in (("left", cut.left), ("right", cut.right)):
            fields |= {f"{side}_run": size(strides[cut.blocked] * cut.nested), f"{side}_step": size(strides[-1])}
        number = sizes.product(outer) * sizes.ceil_divide(length, cut.steps)
        deep = self.node.dtype == dtypes.FLOAT32 and not (isinstance(number, int) and number <= CARRY_PERIOD)
        return Depth(
            loops,
            "" if cut.single else end,
            cut.steps,
            last=" && ".join([*(f"{loop.variable} + 1 == {loop.end}" for loop in loops), f"k + {cut.steps} >= {end}"]),
            fields=tuple((name, value) for name, value in fields.items() if value != "0"),
            carry_period=CARRY_PERIOD * deep,
        )

    def tiles(self, cut: KBlocks, strides: Strides, prefetch_every: int) -> tuple[Choice, ...]:
        """The largest is specialised, if it does enough work to pay for compiling that."""
        large = sizes.estimate(self.node.count * self.depth) >= WORTH_SPECIALISING and self.tile.lanes > 1
        known = strides if large and self.site.target.minimises == "time" else None
        uneven = not cut.nested and cut.steps % UNROLLED_STEPS  # then a K-block is no multiple of what the depth is
        return choose_tiles(
            self.tile,
            self.height,
            self.columns,
            length=cut.steps if uneven else cut.axes[-1],
            strides=known,
            nested=cut.nested,
            prefetch_every=prefetch_every,
        )

    def product(self, block: Blocking, cut: KBlocks, tiles: tuple[Choice, ...]) -> Product:
        (task, tasks), count = self.task(block, cut), self.node.count
        step = self.depth * (1 if self.tile.lanes > 1 else SCALAR_WORK) + step_work(self.site.group, self.lanes)
        figures = {"tasks": tasks, "work": count * step, "flops": 2 * count * self.depth}
        helpers, types = tuple(choice.tile for choice in tiles), c_types(self.tile.formats)
        return Product(self.tile, types, tiles, task, self.loops(cut), self.epilogue, helpers=helpers, **figures)

    def by_rows(self) -> ByRows:
        target, tile, itemsize = self.site.target, self.tile, self.node.dtype.itemsize
        cut = blocking.cut_depth(self.left_depth, self.right_depth, ROWS_K_BLOCK)
        work = sizes.estimate(self.node.count) * (sizes.estimate(self.depth) + step_work(self.site.group, self.lanes))
        tasks = min(math.ceil(2 * ENOUGH_TASKS * self.site.share), ENOUGH_TASKS, -(-work // TASK_WORK))
        tasks = tasks if target.threads else 1
        widest = target.cache_bytes // 2 // (cut.steps * itemsize)
        block = blocking.wide_blocks(tile, self.extents, self.room, widest, cut.single, tasks)
        crowded = cut.left[-1] * itemsize % CROWDED_STRIDE == 0 and 2 * cut.steps > ROWS_K_BLOCK
        copies = crowded and self.spacing == 1 and block.columns >= 4 * tile.columns and self.tile.formats == FLOAT32
        left_copy = COPIED_ROWS * (copies and target.minimises == "time")
        tiles = self.tiles(cut, Strides.known(left_copy or cut.left[-1], cut.right[-1], self.spacing), 0)
        return ByRows(**vars(self.product(block, cut, tiles)), left_copy=left_copy)

    def by_fixed_rows(self) -> ByRows:
        """A widened copy takes up to two thirds of a task's stack, and the sums what is left."""
        tile, stack, length = self.tile, 2 * self.site.target.stack_bytes, self.left.layout.shape[-1]
        step_bytes = tile.rows * tile.depth * 2
        most = stack * 2 // 3 // step_bytes if tile.widens else LONGEST_K_BLOCK
        cut = blocking.cut_along(self.left_depth.shape, self.left_depth, self.right_depth, most)
        run, end = sizes.estimate(cut.axes[-1]) if cut.nested else 1, cut.axes[cut.blocked]
        room = (stack - cut.steps * run * step_bytes) // 4 if tile.widens else UNCOPIED_SUMS
        block = blocking.wide_blocks(tile, self.extents, room, room, cut.single, 1)
        spacing = cut.steps * run * tile.depth * tile.widens

        def tiles(steps: int) -> tuple[Choice, ...]:
            fixed = Fixed(steps * run * shapes.is_static(cut.axes), block.columns, not cut.single)
            return choose_tiles(
                tile, self.height, self.columns, length=steps, strides=Strides(rows=spacing), fixed=fixed
            )

        short = tiles(end % cut.steps) if isinstance(end, int) and end % cut.steps else ()
        count = self.size(cut.axes[-1] * tile.depth - -length % tile.depth)
        count = count if cut.nested or cut.single else f"size_min({count} - k * {tile.depth}, {spacing})"
        widening = Widening(spacing, count, self.size(self.left.layout.strides[-1])) if tile.widens else None
        product = vars(self.product(block, cut, tiles(cut.steps)))
        product["helpers"] += tuple(choice.tile for choice in short)
        return ByRows(**product, left_copy=0, widening=widening, short_tiles=short)

    def expansion(self, weights: WeightFormat, cut: KBlocks) -> Expansion:
        panel = f"edge / {self.tile.columns}"
        starts = (
            f"{self.site.pointer(x.source)} + {self.size.index([(panel, x.layout.strides[0])])}" for x in self.tables
        )
        scales, zeros, *_ = *starts, "", ""
        first = self.size.index(cut.start(tuple(stride // self.tile.columns for stride in cut.right)))
        room = cut.steps * (sizes.estimate(cut.axes[-1]) if cut.nested else 1)
        group = self.depth // (self.tables[0].layout.shape[1] if self.tables else 1)
        return Expansion(weights, first, room, scales, zeros, self.method.zero or 0, group)

    def by_panels(self) -> ByPanels:
        tile, method, itemsize = self.tile, self.method, self.right.source.dtype.itemsize
        row_bytes = min(tile.columns, round_up(sizes.estimate(self.columns), tile.lanes)) * tile.step * itemsize
        row_bytes = tile.columns * self.node.dtype.itemsize if method.weights else row_bytes
        steps = (stride for walk in (self.left_depth, self.right_depth) for stride in walk.strides[-1:])
        far = any(sizes.estimate(stride) >= FAR_STRIDE for stride in steps)
        most = min(self.site.target.panel_bytes // row_bytes, LONGEST_K_BLOCK) // (2 if far else 1)
        most = min(most, self.room // tile.columns) if method.weights else most  # the panel is then on the stack
        cut = blocking.cut_depth(self.left_depth, self.right_depth, most)
        one_row = method.prefetches and sizes.smallest(self.stack * self.rows) == 1
        block = blocking.tall_blocks(tile, self.extents, self.room, cut.single, one_row)
        # The tiles of a block share the prefetching of a panel, and must miss none of its cache lines.
        share = min(block.rows, sizes.smallest(self.height)) // tile.rows * CACHE_LINE // row_bytes
        every = method.prefetches * max(n for n in (1, 2, UNROLLED_STEPS) if n == 1 or n <= share)
        copied = method.panels == "copied"
        tiles = self.tiles(cut, Strides.known(cut.left[-1], 0 if copied else cut.right[-1], self.spacing), every)
        return ByPanels(
            **vars(self.product(block, cut, tiles)),
            whole_panels=self.columns % tile.columns == 0,
            rows_to_copy=copied * min(rows_to_pack(tile), block.rows),
            next_panel=self.size(self.right.layout.strides[self.batch]) if method.prefetches else "",
            expansion=method.weights and self.expansion(method.weights, cut),
        )


def plan_product(site: Site) -> Product:
    """The kernel of a product and of what is fused after it."""
    planner = _Planner(site)
    if planner.tile.fixed:
        return planner.by_fixed_rows()
    return planner.by_rows() if planner.method.by_rows else planner.by_panels()
