"""How a product is cut up: into blocks for tasks, passes over its depth, and turns of a tile's loop."""

from __future__ import annotations

from dataclasses import dataclass

from basalt_compile.codegen.kernel import TASK_WORK
from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.passes.contractions import STREAMED_PASSES, is_streamed, keeps_passes_short
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.targets import Target, Tile

LONGEST_PASS = 1024  # steps; it also bounds how many terms are added one after another
FAR_STRIDE = 256  # elements: steps so far apart crowd into few of a cache's sets, so their passes are shorter
TURN = 4  # steps in an unrolled tile's loop
LONG_TURN = 8  # the same, if that leaves none over and the tile is small
SMALL_TILE = 12  # vectors


def round_up(count: int, multiple: int) -> int:
    """The next multiple."""
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Passes:
    """The depth as loops. A tile takes `block` steps of axis `blocked` at a time, and all of the one axis after it."""

    axes: Shape
    blocked: int
    block: Size
    streamed: bool  # each step reads new cache lines of both operands, so each pass prefetches the next

    @property
    def nested(self) -> bool:
        """Whether a tile walks two axes."""
        return self.blocked < len(self.axes) - 1

    @property
    def single(self) -> bool:
        """Whether one call of a tile covers the whole depth."""
        return self.blocked == 0 and self.axes[0] == self.block


def choose_passes(target: Target, node: Node, left: Layout, right: Layout, row_bytes: int) -> Passes:
    """Cut the depth, as both operands walk it, so that a pass over one panel stays in cache."""
    axes = axes_between([*left.cuts(), *right.cuts(), left.count]) or (1,)
    far = any(sizes.estimate(stride) >= FAR_STRIDE for layout in (left, right) for stride in layout.strides[-1:])
    limit = min(target.panel_bytes // row_bytes, LONGEST_PASS) // (2 if far else 1)
    streamed = len(axes) == 1 and is_streamed(target, node, left)
    nested = len(axes) > 1 and sizes.estimate(axes[-1]) * 2 <= limit
    blocked = len(axes) - 1 - nested
    length = axes[blocked]
    block: Size = limit // sizes.estimate(axes[-1]) if nested else limit
    if streamed:
        grown = 0 if keeps_passes_short(target, node) else length // STREAMED_PASSES
        block = sizes.minimum(block, sizes.maximum(target.streamed_pass, grown))
    if isinstance(length, int) and isinstance(block, int):  # passes of one length, and of whole turns
        block = min(round_up(-(-length // -(-length // block)), 1 if nested else LONG_TURN), length)
    return Passes(axes, blocked, block, streamed)


@dataclass(frozen=True)
class Blocking:
    """The part of each product that one task computes."""

    rows: int
    columns: int
    rows_first: bool  # consecutive tasks go down the rows, so threads share out the columns


def choose_blocking(target: Target, tile: Tile, itemsize: int, extents: tuple[int, ...], single: bool) -> Blocking:
    """Blocks for (stack, rows, depth, columns) that fit the stack and are many enough to share evenly."""
    stack, rows, depth, columns = extents
    room = max(target.block_bytes // itemsize, tile.rows * tile.columns)
    # One pass keeps only a tile of sums, so its blocks may be as wide as a right operand that stays near.
    wanted = max(64, TASK_WORK // (rows * depth), room // depth if single else 0)
    width = max(min(wanted, round_up(columns, tile.columns), room // tile.rows) // tile.columns, 1) * tile.columns
    tallest = max(room // (max(tile.columns, 32) if single else width) // tile.rows, 1) * tile.rows
    across, down = -(-columns // width), -(-rows // tallest)

    def height(blocks: int) -> int:
        return round_up(-(-rows // blocks), tile.rows)

    # Threads that share out rows read what they wrote themselves in the last kernel, which is worth some rereading.
    left, right, result = (count * itemsize for count in (rows * depth, depth * columns, rows * columns))
    rows_first = right > left + result
    if not rows_first and right > target.cache_bytes and width * depth * itemsize <= target.cache_bytes:
        rows_first = left <= target.cache_bytes or width >= height(down) // 2

    def too_few(blocks: int) -> bool:
        count = stack * -(-rows // height(blocks))
        shared = count * across if rows_first else count
        return count * across < ENOUGH_TASKS or (shared % 2 == 1 and shared < 3 * ENOUGH_TASKS)

    while too_few(down) and height(down) > 2 * tile.rows and height(down + 1) * width * depth >= TASK_WORK:
        down += 1
    return Blocking(height(down), width, rows_first)


def streamed_blocking(
    target: Target, tile: Tile, itemsize: int, extents: tuple[int, ...], tasks: int, tallest: int
) -> Blocking:
    """Blocks that are as large and as square as so many tasks allow: they read the least for each multiply-add.

    They have at most `tallest` rows, unless that is 0.
    """
    stack, rows, _, columns = extents
    room = max(target.streamed_block_bytes // itemsize, tile.rows * tile.columns)
    tiles, panels = -(-rows // tile.rows), -(-columns // tile.columns)
    down, across = -(-rows // (tallest or rows)), 1
    while True:
        height, width = -(-tiles // down) * tile.rows, -(-panels // across) * tile.columns
        enough = stack * -(-rows // height) * -(-columns // width) >= tasks
        if height * width <= room and (enough or (height <= 2 * tile.rows and width == tile.columns)):
            return Blocking(height, width, columns > rows)
        if width > tile.columns and (width > height or height <= 2 * tile.rows):
            across += 1
        else:
            down += 1


def is_small(tile: Tile, lanes: int) -> bool:
    """Whether a step has so few multiply-adds that the loop around them counts."""
    return tile.rows * tile.columns <= SMALL_TILE * lanes


def choose_turn(passes: Passes, tile: Tile, lanes: int) -> tuple[int, bool]:
    """The steps in a turn of an unrolled tile's loop, and whether every run is a whole number of such turns."""
    lengths = (passes.axes[-1],) if passes.nested else (passes.axes[-1], passes.block)
    turns = (LONG_TURN, TURN) if is_small(tile, lanes) else (TURN,)
    whole = [turn for turn in turns if all(length % turn == 0 for length in lengths)]
    return (whole[0], True) if whole else (TURN, False)
