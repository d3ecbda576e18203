"""A contraction as its kernel sees it: its sizes, how its operands lie, and how it is cut up."""

from __future__ import annotations

import functools
import math

from basalt_compile.codegen import tiling
from basalt_compile.codegen.kernel import Site
from basalt_compile.codegen.rounds import Rounds, choose_rounds
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.sizes import Size
from basalt_compile.passes.contractions import CROWDED_STRIDE, axes_of, keeps_passes_short
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.passes.sparsity import follows_exp

REUSE_TO_COPY = 12  # tiles that read a panel
PANELS_TO_COPY = 4  # that each of the left operand's rows meets
DEPTH_TO_SKIP = 32  # steps: two stretches; see runtime_c/basalt_zeros.h


class Product:
    """`stack` matrices of `rows` by `columns`. In a chain a matrix may be several `lines`, each of `height` rows."""

    def __init__(self, site: Site) -> None:
        assert site.group.contraction is not None
        self.site, self.node = site, site.group.contraction.node
        self.left, self.right, *spare = site.group.contraction.operands
        self.spare = next(iter(spare), None)  # a packed copy of the right operand, which only some calls make
        self.tile, self.packed = self.node.attrs["tile"], self.node.attrs["packed"]
        self.itemsize = self.node.dtype.itemsize
        self.lanes = site.target.lanes if self.node.dtype == dtypes.FLOAT32 else 1
        parts = axes_of(self.node)
        self.stack, self.rows, self.depth, self.columns = tuple(map(sizes.product, parts))
        self.batch, self.kept = len(parts[0]), len(parts[0] + parts[1])
        whole = site.is_thin or sizes.exact_quotient(self.stack, site.parts) is not None
        self.lines = 1 if whole else site.parts // self.stack
        self.height = self.rows // self.lines

        left, right = self.left.layout, self.right.layout
        left_depth = left.select(range(self.kept, len(left.shape)))
        right_depth = right.select(range(self.batch + self.packed, len(right.shape) - 1))
        if self.spare:  # a step is a row of its panel where there is a copy, and else a row of the operand
            (step,) = right_depth.strides
            right_depth = Layout(right_depth.shape, (step + self.spare_copies * (self.tile.columns - step),))
        row_bytes = min(self.tile.columns, tiling.round_up(sizes.estimate(self.columns), self.lanes)) * self.itemsize
        self.passes = tiling.choose_passes(site.target, self.node, left_depth, right_depth, row_bytes)
        self.left_depth, self.right_depth = map(self._in_passes, (left_depth, right_depth))

    def _in_passes(self, depth: Layout) -> Layout:
        walk = depth.reshaped(self.passes.axes)
        assert walk is not None
        return walk

    @property
    def spare_copies(self) -> Size:
        """1 in a call that makes the spare copy, and otherwise 0."""
        return self.spare.layout.shape[self.batch] if self.spare else 0

    @property
    def typical_height(self) -> int:
        """Rows that are a multiple of a name, such as pixels, are planned for one item; a bare name as typical."""
        rows = sizes.smallest(self.height)
        return rows if rows >= 16 else min(sizes.estimate(self.height), sizes.TYPICAL_DIMENSION)

    @functools.cached_property
    def blocking(self) -> tiling.Blocking:
        """The part that one task computes in tiles."""
        free = self._free_blocking()
        if not self.site.is_thin:
            return free
        return tiling.Blocking(self.site.lines_per_task(free.rows, self.tile.rows), free.columns, rows_first=False)

    def _free_blocking(self) -> tiling.Blocking:
        extents = (
            sizes.smallest(self.stack * self.lines),
            self.typical_height,
            sizes.estimate(self.depth),
            sizes.estimate(self.columns),
        )
        if not self.passes.streamed:
            return tiling.choose_blocking(self.site.target, self.tile, self.itemsize, extents, self.passes.single)
        tasks = min(math.ceil(2 * ENOUGH_TASKS * self.site.share), ENOUGH_TASKS)
        tallest = self.site.target.copied_rows if self._may_copy and self.skips_zeros else 0
        return tiling.streamed_blocking(self.site.target, self.tile, self.itemsize, extents, tasks, tallest)

    @property
    def rounds(self) -> Rounds:
        """How the tiles' passes are added up. Only those that stay short ever need more than one round."""
        target, blocking = self.site.target, self.blocking
        depth = self.depth if self.passes.streamed and keeps_passes_short(target, self.node) else 0
        room = target.streamed_block_bytes // self.itemsize // blocking.columns
        return choose_rounds(depth, target.streamed_pass, blocking.rows, room, self.tile.rows)

    @property
    def steps(self) -> tuple[Size, Size]:
        """How far a step of the depth moves in the left operand, and in the right."""
        return self.left_depth.strides[-1], self.right_depth.strides[-1]

    @property
    def _may_copy(self) -> bool:
        short = isinstance(self.passes.block, int) and self.passes.block <= self.site.target.streamed_pass
        return self.passes.streamed and short and self.lanes > 1

    @property
    def copies_rows(self) -> bool:
        """Whether each pass copies the left operand, whose steps would crowd L1 or must be searched for zeros."""
        crowded = self.steps[0] * self.itemsize % CROWDED_STRIDE == 0
        reused = self.blocking.columns >= PANELS_TO_COPY * self.tile.columns
        fits = self.spacing == 1 and self.blocking.rows <= self.site.target.copied_rows
        return self._may_copy and fits and ((crowded and reused) or self.skips_zeros)

    @property
    def copies_panels(self) -> bool:
        """Whether each pass copies its panels, whose rows would not stay in L1 if far apart, or beside that copy."""
        far = sizes.estimate(self.steps[1]) >= tiling.FAR_STRIDE
        reused = self.blocking.rows >= REUSE_TO_COPY * self.tile.rows
        return self._may_copy and not self.packed and ((far and reused) or self.copies_rows)

    @property
    def row_stride(self) -> Size:
        """The distance between the left operand's rows, if that is the same throughout each block; or else 0."""
        rows = self.left.layout.select(range(self.batch, self.kept)).coalesced()
        even = rows.shape and sizes.exact_quotient(rows.shape[-1], self.height) is not None
        return rows.strides[-1] if even else 0

    @property
    def spacing(self) -> int:
        """The rows' stride if it is a known number; or else 0."""
        return stride if isinstance(stride := self.row_stride, int) else 0

    @property
    def skips_zeros(self) -> bool:
        """Whether tiles look for zeros at the ends of their rows, where a mask leaves them in attention's weights."""
        plain = self.lanes > 1 and not self.passes.nested and self.row_stride != 0
        worth = self.batch > 0 and sizes.estimate(self.depth) >= DEPTH_TO_SKIP and self.site.target.macros
        return bool(plain and worth) and 1 in (self.steps[0], self.row_stride) and follows_exp(self.left.source)
