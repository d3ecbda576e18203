"""Contraction kernels: a task adds up one block of the product on its stack, tile by tile, and then finishes it.

The left operand is read in place, through a pointer to each row, so neither a transpose nor a convolution's windows
are ever stored. Tiles are functions that all kernels share, which keeps the C short and quick to compile.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from basalt_compile.codegen import spelling
from basalt_compile.codegen.kernel import SCALAR_WORK, TASK_WORK, Loop, Plan, Site
from basalt_compile.codegen.statements import Block, NoVectorFormError, Statement, Sweep, step_work, sweeps
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic
from basalt_compile.passes.contractions import axes_of
from basalt_compile.schedule.groups import Member
from basalt_compile.targets import Target, Tile

ENOUGH_TASKS = 8
BLOCK_COLUMNS = 64  # finishing a row has a fixed cost, which narrower blocks would pay too often


@dataclass(frozen=True)
class Blocking:
    """The part of each product that one task computes."""

    rows: int
    columns: int
    rows_first: bool  # consecutive tasks go down the rows, and so share the right operand's columns


@dataclass(frozen=True)
class Depth:
    """The walk over the depth: `loops`, and in them one axis in steps of `block`, each a call of a tile."""

    loops: list[Loop]
    size: str
    block: int
    inner: str  # the length of the axis inside the blocked one, which a tile walks too; empty if there is none
    left: list[str]  # an operand's offset, its stride between runs, and its stride within one
    right: list[str]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def choose_blocking(
    target: Target, tile: Tile, itemsize: int, stack: int, rows: int, depth: int, columns: int
) -> Blocking:
    """Blocks that fit the stack, that are many enough to share evenly, and that reread the smaller operand."""
    room = max(target.block_bytes // itemsize, tile.rows * tile.columns)
    all_rows, all_columns = _round_up(rows, tile.rows), _round_up(columns, tile.columns)
    wanted = max(BLOCK_COLUMNS, TASK_WORK // (min(rows, room // BLOCK_COLUMNS + 1) * depth))
    width = max(min(wanted, all_columns, room // tile.rows) // tile.columns, 1) * tile.columns
    across, down = -(-columns // width), -(-all_rows // (room // width // tile.rows * tile.rows))

    def height(blocks: int) -> int:
        return _round_up(-(-rows // blocks), tile.rows)

    def too_few(blocks: int) -> bool:
        tasks = stack * across * -(-rows // height(blocks))
        return tasks < ENOUGH_TASKS or (tasks % 2 == 1 and tasks < 3 * ENOUGH_TASKS)

    while too_few(down) and height(down) > tile.rows and height(down + 1) * width * depth >= TASK_WORK:
        down += 1
    left, right = rows * depth * itemsize, depth * columns * itemsize
    if min(left, right) <= target.cache_bytes:
        return Blocking(height(down), width, rows_first=right > left)
    return Blocking(
        height(down), width, rows_first=width * depth * itemsize <= target.cache_bytes and width >= height(down) // 2
    )


def _depth(site: Site, left: Layout, right: Layout, limit: int) -> Depth:
    """Cut the depth so that a tile takes about `limit` steps at a time, over at most two axes."""
    axes = axes_between([*left.cuts(), *right.cuts(), left.count]) or (1,)
    nested = len(axes) > 1 and sizes.estimate(axes[-1]) * 2 <= limit
    blocked = len(axes) - 1 - nested
    length, block = axes[blocked], limit // sizes.estimate(axes[-1]) if nested else limit
    if isinstance(length, int):
        block = -(-length // -(-length // block))
    loops = [Loop(f"d{axis}", "0", site.size(axes[axis])) for axis in range(blocked)]

    def steps(layout: Layout) -> list[str]:
        walk = layout.reshaped(axes)
        assert walk is not None
        offset = site.size.index(zip([*(loop.index for loop in loops), "k"], walk.strides, strict=False))
        return [offset, site.size(walk.strides[blocked] if nested else 0), site.size(walk.strides[-1])]

    return Depth(loops, site.size(length), block, site.size(axes[-1]) if nested else "", steps(left), steps(right))


def _tile_plan(rows: int, columns: int, dtype: DType, lanes: int) -> Plan:
    vectors, kind = columns // lanes, spelling.c_type(dtype)
    if lanes > 1:
        forms = {
            "zero": "vec_splat(0)",
            "splat": "vec_splat(%s)",
            "load": "vec_load(&%s)",
            "store": "vec_store(&%s, %s)",
        }
        forms |= {"add": "vec_add(%s, %s)", "fma": "vec_fma(%s, %s, %s)"}
    else:
        add, times = (f"({spelling.element(op, dtype, ['%s', '%s'])})" for op in (arithmetic.add, arithmetic.multiply))
        forms = {"zero": "0", "splat": "%s", "load": "%s", "store": "%s = %s", "add": add, "fma": add % (times, "%s")}
    # A small tile takes several steps at once, into sums of their own, since each FMA waits for the last on its sum.
    ways = min(max(8 // (rows * vectors), 1), 4)
    values = {"rows": rows, "vectors": vectors, "lanes": lanes, "ways": ways, "type": kind, "forms": forms}
    return Plan("tile", {**values, "sum_type": "vec" if lanes > 1 else kind}, 0, 0)


def _tiles(tile: Tile, rows: Size, columns: Size, lanes: int) -> list[tuple[str, int, int]]:
    """The tiles that a product needs, each with the condition for its use, in the order in which to try them."""
    heights = {tile.rows, (tile.rows + 1) // 2, 1}
    if isinstance(rows, int):
        heights = {min(rows, tile.rows), rows % tile.rows} - {0}
    widths = {tile.columns}
    if isinstance(columns, int):
        widths = {_round_up(width, lanes) for width in (min(columns, tile.columns), columns % tile.columns) if width}
    choices = []
    for width, height in itertools.product(sorted(widths), sorted(heights)):
        tests = [f"width - c <= {width}"] * (width < max(widths)) + [f"height - r <= {height}"] * (
            height < max(heights)
        )
        choices.append((" && ".join(tests), height, width))
    return choices


def _finish(site: Site, product: Member, width: int, lanes: int) -> list[tuple[Sweep, list[Statement]]]:
    """What follows the product, for one vector of a row."""
    group, columns = site.group, sizes.product(product.node.attrs["columns"])
    members = {member.node: member for member in group.members if member.region is None}
    outer = axes_between(cut // columns for cut in (*group.cuts, group.count) if cut != 1)
    assert outer is not None

    def place(layout: Layout) -> tuple[str, Size]:
        walk = layout.reshaped((*outer, columns))
        assert walk is not None
        terms = [*site.size.terms("row", walk.select(range(len(outer)))), ("column", walk.strides[-1])]
        return site.size.index(terms, walk.offset), walk.strides[-1] if lanes > 1 else 0

    bodies = []
    for sweep in sweeps(columns, lanes):
        block = Block(site, members, place)
        block.values[product.node] = block.load(
            "sums", f"r * {width} + (column - first_column)", int(lanes > 1), product.node.dtype
        )
        block.live = sweep.live
        block.store_all(group.stored)
        bodies.append((sweep, block.take()))
    return bodies


def plan_contraction(site: Site) -> Plan:
    """The kernel of a contraction and of what is fused after it."""
    product, size = site.group.contraction, site.size
    assert product is not None
    node, (left, right) = product.node, product.operands
    tile, dtype, packed = node.attrs["tile"], node.dtype, node.attrs["packed"]
    lanes = site.target.lanes if dtype == dtypes.FLOAT32 else 1
    parts = axes_of(node)
    stack, rows, depth, columns = map(sizes.product, parts)
    batch, kept = len(parts[0]), len(parts[0] + parts[1])
    blocking = choose_blocking(site.target, tile, dtype.itemsize, *map(sizes.estimate, (stack, rows, depth, columns)))
    blocks = {
        "row_block": sizes.ceil_divide(rows, blocking.rows),
        "column_block": sizes.ceil_divide(columns, blocking.columns),
    }
    counts = {"matrix": stack, **dict(reversed(blocks.items()) if blocking.rows_first else blocks.items())}
    digits = dict(zip(counts, size.digits("task", list(counts.values())), strict=True))

    left_start, right_start = site.pointer(left.source), site.pointer(right.source)
    left_terms = size.terms("matrix", left.layout.select(range(batch))) + size.terms(
        "row", left.layout.select(range(batch, kept))
    )
    right_terms = size.terms("matrix", right.layout.select(range(batch)))
    right_terms.append(
        (f"(first_column + c) / {tile.columns}", right.layout.strides[batch]) if packed else ("(first_column + c)", 1)
    )
    right_depth = right.layout.select(range(batch + packed, len(right.layout.shape) - 1))
    limit = site.target.panel_bytes // (min(tile.columns, _round_up(sizes.estimate(columns), lanes)) * dtype.itemsize)
    walk = _depth(site, left.layout.select(range(kept, len(left.layout.shape))), right_depth, min(limit, 512))
    try:
        finish, finish_lanes = _finish(site, product, blocking.columns, lanes if columns != 1 else 1), lanes
    except NoVectorFormError:
        finish, finish_lanes = _finish(site, product, blocking.columns, 1), 1

    suffix = "" if lanes > 1 else f"_{dtype.name}"
    choices = [(test, f"tile_{h}x{w}{suffix}", h, w) for test, h, w in _tiles(tile, rows, columns, lanes)]
    values = {
        "type": spelling.c_type(dtype),
        "tile": tile,
        "blocking": blocking,
        "digits": digits,
        "stacked": stack != 1,
        "rows": size(rows),
        "columns": size(columns),
        "may_be_empty": "" if isinstance(depth, int) else size(depth),
        "left": f"{left_start} + {size.index(left_terms, left.layout.offset)}",
        "right": f"{right_start} + {size.index(right_terms, right.layout.offset)}",
        "depth": walk,
        "choices": [(test, name) for test, name, _, _ in choices],
        "finish": finish,
    }
    work = node.count * (depth * (1 if lanes > 1 else SCALAR_WORK) + step_work(site.group, finish_lanes))
    helpers = {name: _tile_plan(height, width, dtype, lanes) for _, name, height, width in choices}
    return Plan("contraction", values, sizes.product(counts.values()), work, 2 * node.count * depth, helpers)
