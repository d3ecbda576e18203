"""The tiles that a product calls, and how closely each is fitted to it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from basalt_compile.codegen import prefetching, spelling, tiling
from basalt_compile.codegen.kernel import Plan
from basalt_compile.codegen.product import Product
from basalt_compile.codegen.statements import step_work
from basalt_compile.codegen.tiling import round_up
from basalt_compile.graph import sizes
from basalt_compile.graph.sizes import Size
from basalt_compile.targets import Tile

SHALLOW = 64  # steps of depth
WORTH_FITTING = 1 << 21  # multiply-adds
WORTH_FITTING_NAMED = 1 << 20  # at typical sizes, which a call may far exceed
BUSY_EDGE = 32  # an edge's tile is fitted too, if it takes one row in so many
_VECTOR_FORMS = {
    "zero": "vec_splat(0)",
    "splat": "vec_splat(%s)",
    "load": "vec_load(&%s)",
    "store": "vec_store(&%s, %s)",
    "add": "vec_add(%s, %s)",
    "fma": "tile_fma(%s, %s, %s)",
}
_BROAD_FORMS = {name: form.replace("vec_", "broad_").replace("tile_", "broad_") for name, form in _VECTOR_FORMS.items()}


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


def is_shallow(product: Product) -> bool:
    """Whether storing a tile's sums costs enough, against adding them up, to pay for a tile of the kernel's own."""
    tile, columns, lanes = product.tile, product.columns, product.lanes
    if not (product.passes.single and isinstance(columns, int) and product.site.target.macros):
        return False
    whole = columns >= tile.columns or columns % lanes == 0
    many = sizes.estimate(product.rows) >= 16 * tile.rows
    return whole and many and sizes.estimate(product.depth) <= SHALLOW and step_work(product.site.group, lanes) < 16


def choose_fit(product: Product, ahead: Sequence[prefetching.Ahead], streams: bool, inline: bool) -> Fit:
    """The fit of the busy tiles. With `streams`, finishing a tile goes through memory that is not in cache."""
    left, right = (step if isinstance(step, int) else 0 for step in product.steps)
    every, apart = prefetching.pace(product, ahead)
    turn, even = tiling.choose_turn(product.passes, product.tile, product.lanes)
    spacing, flat, target = product.spacing, not product.passes.nested, product.site.target
    if inline and even and tiling.is_small(product.tile, product.lanes):
        return Fit(left, right, spacing, every, apart, 0, tiling.TURN, even, flat, inline=True)
    if inline:
        return Fit(left, right, spacing, min(every, 1), flat=flat, inline=True)
    work = product.node.count * product.depth
    large = sizes.estimate(work) >= (WORTH_FITTING if isinstance(work, int) else WORTH_FITTING_NAMED)
    long = sizes.estimate(product.passes.axes[-1]) >= 2 * tiling.TURN
    if not (large and long and product.lanes > 1 and target.macros):
        return Fit(flat=flat)
    left = target.copied_rows if product.copies_rows else left
    right = product.tile.columns if product.copies_panels else right
    paced = min(prefetching.panel_lines(product), 2) if streams else 0
    return Fit(left, right, spacing, every, apart, paced, turn, even, flat)


def choose_tiles(product: Product, fit: Fit, stride: int) -> tuple[dict[str, Any], dict[str, Plan]]:
    """Which tile to call when, and their functions. Those write their rows of sums `stride` apart."""
    tile, height, helpers = product.tile, product.height, {}
    kind = "" if product.lanes > 1 else f"_{product.node.dtype.name}"

    def named(rows: int, columns: int, fit: Fit) -> str:
        part = f"of{stride}" if columns < stride else ""
        name = f"tile_{rows}x{columns}{part}{kind}{fit.suffix}"
        helpers[name] = _tile_plan(product, rows, columns, stride, fit)
        return name

    def fit_for(test: str, rows: int, columns: int) -> Fit:
        few = isinstance(height, int) and height <= BUSY_EDGE * rows
        busy = not test or (few and columns == tile.columns and 2 * rows > tile.rows)
        return fit if busy and not fit.inline else Fit(flat=fit.flat)

    needed = _tiles_needed(tile, height, product.columns, product.lanes)
    choices = [(test, named(rows, columns, fit_for(test, rows, columns))) for test, rows, columns in needed]
    _, rows, columns = needed[-1]
    inlined = {"name": named(rows, columns, fit), "columns": columns} if fit.inline else None
    return {"choices": choices, "inlined": inlined}, helpers


def _tiles_needed(tile: Tile, rows: Size, columns: Size, lanes: int) -> list[tuple[str, int, int]]:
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


def _tile_plan(product: Product, rows: int, columns: int, stride: int, fit: Fit) -> Plan:
    """The function for one tile; see runtime_c/basalt_tile.h."""
    dtype, lanes = product.node.dtype, product.lanes
    broad = product.tile == product.site.target.broad_tile and rows > 1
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
