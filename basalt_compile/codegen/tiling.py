"""How a product is cut up: into blocks for tasks, passes over its depth, and tiles for registers."""

from __future__ import annotations

import itertools
import math
from dataclasses import astuple, dataclass

from basalt_compile.codegen import spelling
from basalt_compile.codegen.kernel import TASK_WORK, Plan
from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.passes.contractions import STREAMED_PASSES, is_streamed
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.targets import Target, Tile

LONGEST_PASS = 1024  # steps; it also bounds how many terms are added one after another
FAR_STRIDE = 256  # elements: steps so far apart crowd into few of a cache's sets, so their passes are shorter
TURN = 4  # steps in an unrolled tile's loop
LONG_TURN = 8  # the same, if that leaves none over and the tile is small
SMALL_TILE = 12  # vectors
_VECTOR_FORMS = {
    "zero": "vec_splat(0)",
    "splat": "vec_splat(%s)",
    "load": "vec_load(&%s)",
    "store": "vec_store(&%s, %s)",
    "add": "vec_add(%s, %s)",
    "fma": "tile_fma(%s, %s, %s)",
}
_BROAD_FORMS = {name: form.replace("vec_", "broad_").replace("tile_", "broad_") for name, form in _VECTOR_FORMS.items()}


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


def choose_passes(target: Target, left: Layout, right: Layout, row_bytes: int) -> Passes:
    """Cut the depth, as both operands walk it, so that a pass over one panel stays in cache."""
    axes = axes_between([*left.cuts(), *right.cuts(), left.count]) or (1,)
    far = any(sizes.estimate(stride) >= FAR_STRIDE for layout in (left, right) for stride in layout.strides[-1:])
    limit = min(target.panel_bytes // row_bytes, LONGEST_PASS) // (2 if far else 1)
    streamed = len(axes) == 1 and is_streamed(left)
    nested = len(axes) > 1 and sizes.estimate(axes[-1]) * 2 <= limit
    blocked = len(axes) - 1 - nested
    length = axes[blocked]
    block: Size = limit // sizes.estimate(axes[-1]) if nested else limit
    if streamed:
        block = sizes.minimum(block, sizes.maximum(target.streamed_pass, length // STREAMED_PASSES))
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


def streamed_blocking(target: Target, tile: Tile, itemsize: int, extents: tuple[int, ...], tasks: int) -> Blocking:
    """Blocks that are as large and as square as so many tasks allow: they read the least for each multiply-add."""
    stack, rows, _, columns = extents
    room = max(target.streamed_block_bytes // itemsize, tile.rows * tile.columns)
    tiles, panels, down, across = -(-rows // tile.rows), -(-columns // tile.columns), 1, 1
    while True:
        height, width = -(-tiles // down) * tile.rows, -(-panels // across) * tile.columns
        enough = stack * -(-rows // height) * -(-columns // width) >= tasks
        if height * width <= room and (enough or (height <= 2 * tile.rows and width == tile.columns)):
            return Blocking(height, width, columns > rows)
        if width > tile.columns and (width > height or height <= 2 * tile.rows):
            across += 1
        else:
            down += 1


@dataclass(frozen=True)
class Fit:
    """How a tile is fitted to the kernels that call it. A distance of 0 is left to run time.

    Every instruction between the multiply-adds costs time, most of all where two threads share a core. But each fit
    is one more function to compile, so only a large product's busy tiles have one.
    """

    left_step: int = 0
    right_step: int = 0
    spacing: int = 0  # of the left operand's rows
    ahead_every: int = 1  # steps between prefetches for later tiles; 0 for none
    ahead_bytes: int = 0  # the distance between those
    paced: int = 0  # cache lines that it fetches for its own finish in each turn of its loop
    turn: int = 0  # the steps in one turn of its loop, if that is unrolled
    even: bool = False  # every run is a whole number of turns
    flat: bool = False  # a pass is one run
    inline: bool = False

    @property
    def suffix(self) -> str:
        """What tells it from other fits, in a function's name."""
        letters = zip("lrsabpu", astuple(self), strict=False)
        words = "".join(f"{letter}{number}" for letter, number in letters if number).replace("-", "m")
        return "" if self == Fit() else f"_{words}{'e' * self.even}{'f' * self.flat}{'_inline' * self.inline}"


def is_small(tile: Tile, lanes: int) -> bool:
    """Whether a step has so few multiply-adds that the loop around them counts."""
    return tile.rows * tile.columns <= SMALL_TILE * lanes


def choose_turn(passes: Passes, tile: Tile, lanes: int) -> tuple[int, bool]:
    """The steps in a turn of an unrolled tile's loop, and whether every run is a whole number of such turns."""
    lengths = (passes.axes[-1],) if passes.nested else (passes.axes[-1], passes.block)
    turns = (LONG_TURN, TURN) if is_small(tile, lanes) else (TURN,)
    whole = [turn for turn in turns if all(length % turn == 0 for length in lengths)]
    return (whole[0], True) if whole else (TURN, False)


def tile_plan(rows: int, columns: int, stride: int, dtype: DType, lanes: int, fit: Fit, broad: bool = False) -> Plan:
    """The function for one tile; see runtime_c/basalt_tile.h."""
    vectors, kind, forms, sum_type = columns // lanes, spelling.c_type(dtype), _VECTOR_FORMS, "vec"
    if lanes == 1:
        sum_type = spelling.c_type(spelling.accumulating(dtype))
        forms = {"zero": "0", "splat": f"({sum_type})%s", "load": f"({sum_type})%s", "store": f"%s = ({kind})%s"}
        forms |= {"add": "%s + %s", "fma": "%s * %s + %s"}
    elif vectors == 1:  # the compiler then folds each broadcast into its one multiply-add
        forms = forms | {"fma": "vec_fma(%s, %s, %s)"}
    offsets: list[int | str] = [vector * lanes for vector in range(vectors)]
    if broad:
        vectors, offsets, forms, sum_type = 2, [0, "BROAD_LANES"], _BROAD_FORMS, "broad_vec"
    # A small tile takes several steps at once, into sums of their own, since each FMA waits for the last on its sum.
    ways = min(max(8 // (rows * vectors), 1), 4)
    values = {"rows": rows, "vectors": vectors, "columns": columns, "ways": ways, "type": kind, "forms": forms}
    values |= {"offsets": offsets, "broad": broad, "sum_type": sum_type, "fit": fit}
    return Plan("tile", {**values, "turn": fit.turn or ways, "stride": stride}, 0, 0)


def tiles_needed(tile: Tile, rows: Size, columns: Size, lanes: int) -> list[tuple[str, int, int]]:
    """The rows and columns of each tile that a product needs, after the condition for its use, first choice first."""
    widths = {tile.columns}
    if isinstance(rows, int):
        heights = {min(rows, tile.rows), rows % tile.rows} - {0}
    else:  # each height costs compile time, so these are a few; but the tallest, which is fitted, never overhangs
        unit = math.gcd(tile.rows, *(factor for _, factor in rows.terms))
        heights = {round_up(height, unit) for height in (1, 2, 4, tile.rows - unit, tile.rows)} - {0}
    if isinstance(columns, int):
        widths = {round_up(width, lanes) for width in (min(columns, tile.columns), columns % tile.columns) if width}
    choices = []
    for width, height in itertools.product(sorted(widths), sorted(heights)):
        tests = {f"width - c <= {width}": width < max(widths), f"height - r <= {height}": height < max(heights)}
        choices.append((" && ".join(test for test, needed in tests.items() if needed), height, width))
    return choices
