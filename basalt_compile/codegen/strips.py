"""Products of which one operand is about half zeros, as a relu's result and its gradient are.

A tile's rows seldom have their zeros at the same steps. A strip is one row of the product, by as many columns as the
registers hold, so it can leave out each step at which that row of the left operand is zero. It loads a vector for each
multiply-add, so all the strips of a task take the same piece of the dense operand while that is in L1.

Where the zeros are on the right, as in a weight's gradient, strips are *upright*: one column by many rows.
"""

from __future__ import annotations

import functools
import math

from basalt_compile.codegen.contraction import Planner
from basalt_compile.codegen.kernel import Plan, Site
from basalt_compile.codegen.rounds import choose_rounds
from basalt_compile.codegen.statements import Block, Value
from basalt_compile.codegen.tiling import round_up
from basalt_compile.graph import sizes
from basalt_compile.graph.sizes import Size
from basalt_compile.passes.contractions import SMALL_OPERAND_BYTES, STREAMED_DEPTH
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.passes.sparsity import is_rectified

PASS = 64  # steps: the bits of an integer; see runtime_c/basalt_sparse.h
LEAST_DEPTH = 32  # steps
LEAST_STRIPS = 24  # that share a piece of the dense operand
MOST_WASTE = 1.3  # what strips of one width may cover, for each element of the product


class Strips(Planner):
    """Plans a product as so many `strips` in each line, each of which covers `extent` in one or more spans."""

    def __init__(self, site: Site, upright: bool) -> None:
        super().__init__(site)
        self.upright = upright
        self.strips, self.extent = (self.columns, self.rows) if upright else (self.height, self.columns)
        self.sparse_step, self.dense_step = reversed(self.steps) if upright else self.steps
        # The dense operand lies in pieces of `piece` elements, which are `apart`.
        self.piece: int = self.lanes
        self.apart: Size = self.lanes
        if not upright and (self.spare or self.packed):
            self.piece = self.dense_step = self.tile.columns
            self.apart = (self.spare or self.right).layout.strides[self.batch + bool(self.spare)]

    @property
    def reach(self) -> int:
        """How much of the dense operand can be loaded, padding included."""
        return sizes.estimate(self.extent) if self.upright else round_up(sizes.estimate(self.extent), self.piece)

    @functools.cached_property
    def width(self) -> int:
        """The width that covers the extent in the fewest loads; or 0 if all waste too much."""

        def loads(width: int) -> float:
            spans = -(-self.reach // width)
            # Two threads that share a span of upright strips would write neighbouring cache lines.
            shared = self.upright and spans > 1 and spans % 2
            return (spans + shared / 2) * (width + self.lanes)

        widths = [vectors * self.lanes for vectors in self.site.target.strip_vectors]
        whole = [width for width in widths if width % self.piece == 0 and width <= self.reach]
        most = MOST_WASTE * sizes.estimate(self.extent)
        return min((width for width in whole if round_up(self.reach, width) <= most), key=loads, default=0)

    @functools.cached_property
    def suits(self) -> Size:
        """1 where it is one large matrix whose operands lie well for strips, and one of them is rectified."""
        plain = self.stack == 1 and len(self.passes.axes) == 1 and isinstance(self.extent, int) and self.width
        lies_well = (self.spacing == 1 and self.lines == 1) if self.upright else 1 in (self.sparse_step, self.spacing)
        sparse = self.right if self.upright else self.left
        if not (plain and lies_well and is_rectified(sparse.source) and self.vector_finish):
            return 0
        many = self.spare_copies if self.spare else sizes.reaches(self.strips, LEAST_STRIPS)
        return many * sizes.reaches(self.depth, LEAST_DEPTH)

    @property
    def copied(self) -> bool:
        """Whether each pass copies its piece of the dense operand, which would not stay in L1 where it lies."""
        if self.upright or not (isinstance(self.apart, int) and isinstance(self.dense_step, int)):
            return True
        return not 0 < self.dense_step * PASS * self.itemsize <= SMALL_OPERAND_BYTES

    def start_of_row(self, index: str) -> str:
        """A task finishes each row at once, so it needs no table."""
        return index

    def sums(self, block: Block, lanes: int) -> Value:
        """The product at `column` of the current row."""
        return block.define("vec_load(from + (column - first_column))", self.node.dtype, True)

    def _block(self, spans: int, room: int) -> int:
        """The strips of one task: as many as fit the stack, if that leaves enough tasks to share evenly."""
        least = LEAST_STRIPS * (2 if self.copied else 1)
        strips = max(sizes.estimate(self.columns) if self.upright else self.typical_height, least)
        blocks, others = -(-strips // room), spans * sizes.smallest(self.lines)
        # With few slices, as for a named batch of one, the links of a chain are shared out one at a time.
        wanted = math.ceil(ENOUGH_TASKS * (1 if self.site.chain else self.site.share))
        while blocks < strips // least and (blocks * others < wanted or blocks * others % 2):
            blocks += 1
        return round_up(-(-strips // blocks), self.lanes if self.upright else 1)

    def plan(self) -> Plan:
        """The kernel."""
        size, width, spans = self.size, self.width, -(-self.reach // self.width)
        room = self.site.target.streamed_block_bytes // self.itemsize // width // self.lanes * self.lanes
        block = self._block(spans, room)
        rounds = choose_rounds(self.depth, PASS, block, room, self.lanes)
        sides = [("block", rounds.blocks(self.strips)), ("span", spans)]
        counts = {"line": self.lines, **dict(reversed(sides) if self.upright else sides)}  # threads share out rows
        digits = dict(zip(counts, size.digits("task", list(counts.values())), strict=True))
        places = range(0, width, self.lanes)
        offsets = [size(at // self.piece * self.apart + at % self.piece) for at in places]
        if self.copied:
            name, strip = f"strip{width}", {"offsets": places, "dense_step": width}
        else:
            name = f"strip{width}_r{self.dense_step}p{self.apart}"
            strip = {"offsets": offsets, "dense_step": self.dense_step}
        column = self.panel("column") + f" + column % {self.tile.columns}" * self.packed
        values = {
            "upright": self.upright,
            "width": width,
            "block": block,
            "pass": PASS,
            "streamed_depth": STREAMED_DEPTH,
            "rounds": self.spelled(rounds),
            "strip": name,
            "first_strip": size.index([(digits["line"], self.height), (digits["block"], rounds.block)]),
            "end_strip": size.index([(digits["line"], self.height)], self.strips),
            "first": size.index([(digits["span"], width)]),
            "extent": self.extent,
            "last_start": self.reach - width,
            "copied": self.copied,
            "dense": self.row("start") if self.upright else self.panel("start"),
            "sparse": column if self.upright else self.row(),
            "offsets": offsets,
            "dense_step": size(self.dense_step),
            "sparse_step": size(self.sparse_step),
            "depth": size(self.depth),
            "finish": self.vector_finish,
        }
        return self.planned("strips", values, sizes.product(counts.values()), {name: Plan("strip", strip, 0, 0)})
