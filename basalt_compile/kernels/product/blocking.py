"""How a product is cut up: its depth into K-blocks, and its result into a block for each task."""

from __future__ import annotations

from typing import NamedTuple

from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels.site import TASK_WORK
from basalt_compile.kernels.tiles import UNROLLED_STEPS, round_up
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.targets.microkernels import Microkernel


class KBlocks(NamedTuple):
    """The depth as loops. A tile takes `steps` of the axis `blocked` at a time, and all of any axis after it."""

    axes: Shape
    blocked: int
    steps: int
    left: Shape  # each operand's strides along the axes
    right: Shape

    @property
    def nested(self) -> bool:
        """Whether a tile walks two axes."""
        return self.blocked < len(self.axes) - 1

    @property
    def single(self) -> bool:
        """Whether one call of a tile covers the whole depth."""
        return self.axes[: self.blocked + 1] == (self.steps,)

    def start(self, strides: Shape) -> list[tuple[str, Size]]:
        """The terms of the index at which a K-block starts."""
        indices = [f"d{axis}" for axis in range(self.blocked)] + ["k"] * (not self.single)
        return list(zip(indices, strides, strict=False))


def cut_depth(left: Layout, right: Layout, most: int) -> KBlocks:
    """Cut the depth, as both operands walk it, into K-blocks of at most so many steps."""
    return cut_along(axes_between([*left.cuts(), *right.cuts(), left.count]) or (1,), left, right, most)


def cut_along(axes: Shape, left: Layout, right: Layout, most: int) -> KBlocks:
    """The same, with these axes as the loops."""
    nested = len(axes) > 1 and sizes.estimate(axes[-1]) * 2 <= most
    blocked, steps = len(axes) - 1 - nested, most // sizes.estimate(axes[-1]) if nested else most
    if isinstance(length := axes[blocked], int):  # of one length, which the unrolled loop divides
        steps = min(round_up(-(-length // -(-length // steps)), 1 if nested else UNROLLED_STEPS), length)
    on_left, on_right = (walk if walk.shape == axes else walk.reshaped(axes) for walk in (left, right))
    assert on_left is not None
    assert on_right is not None
    return KBlocks(axes, blocked, steps, on_left.strides, on_right.strides)


class Extents(NamedTuple):
    """Typical sizes of a product. In a chain, each line counts as a matrix."""

    stack: int
    rows: int
    depth: int
    columns: int


class Blocking(NamedTuple):
    """The part of each matrix that one task computes."""

    rows: int
    columns: int


def tall_blocks(tile: Microkernel, extents: Extents, room: int, single: bool, one_row: bool) -> Blocking:
    """Blocks of at most `room` sums in which many rows read each panel, and enough of them to share evenly.

    If there may be just `one_row`, only the columns can be shared.
    """
    stack, rows, depth, columns = extents
    # A single K-block keeps only a tile of sums, so its blocks may be as wide as a right operand that stays near.
    wanted = max(64, TASK_WORK // (rows * depth), room // depth if single else 0)
    width = max(min(wanted, round_up(columns, tile.columns), room // tile.rows) // tile.columns, 1) * tile.columns
    narrower = range(width, width // 2 - 1, -tile.columns) if one_row else ()
    width = next((each for each in narrower if each and columns % (2 * each) == 0), width)
    tallest = max(room // (max(tile.columns, 32) if single else width) // tile.rows, 1) * tile.rows
    across, down = -(-columns // width), -(-rows // tallest)

    def height(blocks: int) -> int:
        return round_up(-(-rows // blocks), tile.rows)

    def too_few(blocks: int) -> bool:
        count = stack * -(-rows // height(blocks))
        return count * across < ENOUGH_TASKS or (count % 2 == 1 and count < 3 * ENOUGH_TASKS)

    while too_few(down) and height(down) > 2 * tile.rows and height(down + 1) * width * depth >= TASK_WORK:
        down += 1
    return Blocking(height(down), width)


def wide_blocks(tile: Microkernel, extents: Extents, room: int, widest: int, single: bool, tasks: int) -> Blocking:
    """Blocks that are as wide as they may be, for about so many tasks. A single K-block keeps only a row of tiles."""
    stack, rows, _, columns = extents
    panels = -(-columns // tile.columns)
    across = -(-panels // max(min(widest, room // tile.rows) // tile.columns, 1))
    width = -(-panels // across) * tile.columns
    down = max(-(-tasks // (stack * across)), 1 if single else -(-rows // (room // width // tile.rows * tile.rows)))
    return Blocking(round_up(-(-rows // down), tile.rows), width)
