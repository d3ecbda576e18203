"""What a contraction's tiles prefetch, and at what pace; see `struct fetch` in runtime_c/basalt_tile.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from basalt_compile.codegen import tiling
from basalt_compile.codegen.kernel import Site
from basalt_compile.codegen.product import Product
from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.sizes import Size

CACHE_LINE = 64
PREFETCHED_BYTES = 1 << 17  # a smaller tensor is likely to be near already


class Ahead(NamedTuple):
    """Something to prefetch, if `test` holds at run time, and the bytes by which it moves on at each step."""

    what: str
    step: Size
    test: str = ""


class NextPass(NamedTuple):
    """The cache lines that one step of both operands may touch, and the tiles that share each column of those."""

    lines: int
    shares: int


def panel_lines(product: Product) -> int:
    """The cache lines in a row of a tile."""
    return -(-product.tile.columns * product.itemsize // CACHE_LINE)


def _is_near(site: Site, node: Node) -> bool:
    small = sizes.estimate(node.count) * node.dtype.itemsize < PREFETCHED_BYTES
    return small or (site.chain is not None and node in site.chain.near(site.group))


def for_later_tiles(product: Product) -> list[Ahead]:
    """Packed panels, unless there is far more of the left operand. Streamed tiles fetch the next pass instead."""
    if product.passes.streamed:
        return []
    step = product.steps[0] * product.itemsize
    if product.steps[0] != 1 and sizes.estimate(step) >= CACHE_LINE:
        return [Ahead("columns", step)]
    far = product.left.layout.is_contiguous and not _is_near(product.site, product.left.source)
    rows, many = Ahead("rows", product.tile.rows * product.itemsize if far else 0), 2 * sizes.estimate(product.columns)
    near, stored = _is_near(product.site, product.right.source), product.right.source.op.family is Family.LEAF
    if (near and not stored) or not product.packed or sizes.smallest(product.rows) >= many:
        return [rows]
    tiles = product.blocking.rows // product.tile.rows // panel_lines(product)  # for each line in a row of the panel
    step = CACHE_LINE // (1 if tiles < 2 else 2 if tiles < 4 else 4)
    if isinstance(product.rows, int):
        return [Ahead("panel", step)]
    count, few = product.site.size(product.rows), 2 * product.tile.rows * panel_lines(product)
    options = [Ahead("panel", step, f"{count} < {many}"), rows]
    least = sizes.smallest(product.rows)
    if not near and least < few and (panel_lines(product) > 1 or least > 1):
        options.insert(0, Ahead("panel", CACHE_LINE, f"{count} < {few}"))  # so few tiles must each fetch all they can
    return options


def next_pass(product: Product) -> NextPass:
    """How the tiles of a streamed pass share out the fetching of the next: as thinly as there are tiles for."""
    rows, columns, line = product.blocking.rows, product.blocking.columns, CACHE_LINE // product.itemsize
    tiles, lines = rows // product.tile.rows * (columns // product.tile.columns), -(-rows // line) - (-columns // line)
    turn, _ = tiling.choose_turn(product.passes, product.tile, product.lanes)
    return NextPass(lines + 1, max(n for n in (1, 2, 4, turn) if n == 1 or n * lines <= tiles))


def pace(product: Product, ahead: Sequence[Ahead]) -> tuple[int, int]:
    """The steps between prefetches that miss no cache line, 0 for none; and the bytes between them, 0 if unknown."""
    if product.passes.streamed:
        return next_pass(product).shares, 0
    steps = {each.step for each in ahead}
    longest = max((step if isinstance(step, int) and step >= 0 else CACHE_LINE for step in steps), default=0)
    every = longest and max(count for count in (1, 2, 4) if count == 1 or count * longest <= CACHE_LINE)
    return every, longest * every if steps == {longest} else 0


def for_finishing(site: Site) -> list[tuple[Node, Layout]]:
    """The walks over tensors that are not in cache, which finishing a tile makes, or which its chain makes next."""
    group, loads = site.group, set(site.group.loads())
    reads = (x for member in group.members for x in member.reads if x in loads)
    walks = [(x.source, x.layout) for x in reads if site.schedule.home_of(x.source) not in site.lone_elements]
    walks += [(each.node, each.region or Layout.dense(each.node.shape)) for each in group.stored]
    walks += [(node, Layout.dense(node.shape)) for node in (site.chain.onward(group) if site.chain else ())]
    return [(node, walk) for node, walk in walks if node.op.family is not Family.VIRTUAL and not _is_near(site, node)]
