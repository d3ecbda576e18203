"""Attention that never stores its weights: a task takes some panels of queries through the keys, a block at a time.

The forward kernel keeps a running maximum and total for each query. The backward one computes the weights again from
those. Both use the products' microkernel; runtime_c/basalt_attention.h has the layout, and the steps in between.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Plan
from basalt_compile.kernels.site import Site
from basalt_compile.kernels.tiles import Choice, Strides, choose_tiles, round_up
from basalt_compile.ops.attention import Operands, Settings, scores_shape
from basalt_compile.ops.lowered import results_of
from basalt_compile.passes.access import Access
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.targets.microkernels import FLOAT32, microkernels_for

KEY_BLOCK = 48  # a multiple of every tile's rows and of every vector's lanes; its keys and values stay in L1
FORWARD_PANELS = 8  # that share each reading of the keys and values
BACKWARD_PANELS = 4  # the same; their weights and slopes must stay near too
FEW_QUERIES = 2
SOFTMAX_WORK = 24  # for each score


class Matrix(NamedTuple):
    """One head of a tensor: its first element, and the distances between its rows and between its columns."""

    at: str
    row: str
    column: str


class Scoring(NamedTuple):
    """The operands of one head, and its `Settings`."""

    operands: Operands[Matrix]
    queries: str
    keys: str
    depth: int
    width: int  # of the values
    scale: str
    fill: str
    offset: str  # empty unless it is causal
    dropout: tuple[str, ...]  # the fields of `struct dropout` after the key, if there is one


@dataclass(frozen=True, kw_only=True)
class Streaming(Plan):
    """What both kernels have. Tiles are named for their left operand."""

    header = "basalt_attention.h"
    constants: tuple[tuple[str, str], ...]  # worked out from the task's number
    scoring: Scoring
    result: Matrix
    statistics: Matrix
    panels: int
    key_block: int
    tile_rows: int
    key_tiles: tuple[Choice, ...]  # the scores
    transposed_tiles: tuple[Choice, ...]  # forward, the values by the weights; backward, the keys by the slopes


@dataclass(frozen=True, kw_only=True)
class Forward(Streaming):
    """A task has one block of the queries of one head."""

    template = "attention/forward"
    zeros: str  # the test of a `total` for which a row is zeros
    few: int  # the queries in a panel that do without tiles; 0 if no panel has so few
    shown: Matrix | None  # for each query, the keys up to the last that it may see
    ceiling: str  # of the scores after those


@dataclass(frozen=True, kw_only=True)
class Backward(Streaming):
    """A task has one head of the keys, and one in `parts` of the blocks of all the queries that read it."""

    template = "attention/backward"
    gradient: Matrix
    of_q: Matrix
    of_k: Matrix
    of_v: Matrix
    group: str
    parts: int
    value_tiles: tuple[Choice, ...]  # the gradient of the weights
    weight_tiles: tuple[Choice, ...]  # the gradients of the keys and values


class _Planner:
    """In the C, `item` counts all the leading axes, `head` the heads of q, and `shared` those of k and v."""

    def __init__(self, site: Site, node: Node, first: int) -> None:
        self.site, self.size = site, site.size
        self.how = Settings(**{name: node.attrs[name] for name in Settings._fields})
        operands, count = site.group.members[0].operands[first:], 3 + len(self.how.optional)
        self.x, self.shown = Operands.of(operands[:count], self.how.optional), operands[count:]
        q, k, v = node.inputs[first : first + 3]
        self.scores, self.depth, self.width = (
            scores_shape(q, k),
            sizes.estimate(q.shape[-1]),
            sizes.estimate(v.shape[-1]),
        )
        *leading, self.heads, self.queries, self.keys = self.scores
        self.items, self.shared, self.group = sizes.product(leading), k.shape[-3], self.heads // k.shape[-3]
        self.panel = 2 * site.target.lanes
        self.tile = next(row for row in microkernels_for(site.target, FLOAT32) if row.columns == self.panel)
        self.key_block = KEY_BLOCK if site.target.minimises == "time" else KEY_BLOCK // 2

    def matrix(self, pointer: str, layout: Layout, head: str, start: str = "0") -> Matrix:
        *_, heads, row, column = layout.strides
        terms = [*self.size.terms("item", layout.select(range(len(layout.shape) - 3))), (head, heads), (start, 1)]
        return Matrix(f"{pointer} + {self.size.index(terms, layout.offset)}", self.size(row), self.size(column))

    def operand(self, access: Access, head: str = "head") -> Matrix:
        return self.matrix(self.site.pointer(access.source), access.layout, head)

    def heads_inside(self, pointer: str, layout: Layout, head: str = "head", start: str = "0") -> Matrix:
        rank = len(layout.shape)
        return self.matrix(pointer, layout.select([*range(rank - 3), rank - 2, rank - 3, rank - 1]), head, start)

    def scoring(self) -> Scoring:
        x, how, size = self.x, self.how, self.size
        mask, bias = (
            self.operand(Access(each.source, each.layout.broadcast(self.scores))) if each else None for each in x[3:5]
        )
        key = Matrix(self.site.start_of(x.key), "0", "0") if x.key else None
        operands = Operands(
            self.operand(x.q), self.operand(x.k, "shared"), self.operand(x.v, "shared"), mask, bias, key
        )
        scale, fill, rate, boost = (
            spelling.literal(each, dtypes.FLOAT32) for each in (how.scale, how.fill, how.dropout, how.boost)
        )
        position = size.index([("item", self.heads * self.queries * self.keys), ("head", self.queries * self.keys)])
        offset = "" if how.offset is None else size(how.offset)
        dropout = (position, size(self.keys), rate, boost) if key else ()
        return Scoring(
            operands, size(self.queries), size(self.keys), self.depth, self.width, scale, fill, offset, dropout
        )

    def tiles(self, rows: Size, length: Size, left: Size, right: Size, spacing: Size) -> tuple[Choice, ...]:
        strides = Strides.known(left, right, spacing) if self.site.target.minimises == "time" else None
        return choose_tiles(self.tile, rows, self.panel, length=length, strides=strides)

    def by_rows(self, x: Access) -> tuple[Choice, ...]:
        """Tiles for some rows of keys or values, times a panel. A causal mask may leave any even number of them."""
        (row, column), some = x.layout.strides[-2:], 2 * sizes.named("keys")
        return self.tiles(
            some, x.layout.shape[-1], column, self.panel, row if self.keys % 2 == 0 and not self.shown else 0
        )

    def by_columns(self, x: Access, right_step: int) -> tuple[Choice, ...]:
        """Tiles for their transpose, times a patch."""
        row, column = x.layout.strides[-2:]
        return self.tiles(x.layout.shape[-1], 1, row, right_step, column)

    def panels(self, most: int, floats: int, tasks: int = 1) -> int:
        """The panels of a block, if each query keeps so many floats on the stack, for at least so many blocks."""
        most = max(min(most, self.site.target.stack_bytes // (4 * floats * self.panel)), 1)
        count = -(-sizes.estimate(self.queries) // self.panel)
        return -(-count // max(-(-count // most), min(tasks, count)))

    def multiply_adds(self, length: int) -> Size:
        """Those of products that are so long for each score. A causal mask is taken to hide half."""
        count = sizes.product(self.scores) * length
        return count // 2 if self.how.offset == 0 and self.queries == self.keys else count


def plan_forward(site: Site, node: Node) -> Forward:
    """The kernel of `ATTEND`."""
    it, (result, statistics) = _Planner(site, node, 0), results_of(node)
    panels = it.panels(FORWARD_PANELS, it.depth + it.width, -(-ENOUGH_TASKS // sizes.smallest(it.items * it.heads)))
    counts = (it.items, it.heads, sizes.ceil_divide(it.queries, panels * it.panel))
    item, head, block = site.size.digits("task", counts)
    first = site.size.index([(block, panels * it.panel)])
    key_tiles, value_tiles = it.by_rows(it.x.k), it.by_columns(it.x.v, it.panel)
    # A backward kernel must find the same scores again, to the bit, and it has only tiles.
    loads = (access.source for phase in site.schedule.phases for group in phase for access in group.loads())
    rest = 0 if statistics in loads else it.queries % it.panel
    shown = [it.operand(Access(x.source, x.layout.broadcast((*it.scores[:-1], 1)))) for x in it.shown]
    by_mask = it.x.mask and (not it.x.bias or it.how.fill == -math.inf)
    return Forward(
        tasks=sizes.product(counts),
        work=it.multiply_adds(it.depth + it.width + SOFTMAX_WORK),
        flops=2 * it.multiply_adds(it.depth + it.width),
        helpers=tuple(choice.tile for choice in key_tiles + value_tiles),
        constants=(("item", item), ("head", head), ("shared", f"head / {site.size(it.group)}"), ("first", first)),
        scoring=it.scoring(),
        result=it.heads_inside(site.pointer(result, written=True), Layout.dense(result.shape)),
        statistics=it.matrix(site.pointer(statistics, written=True), Layout.dense(statistics.shape), "head"),
        panels=panels,
        key_block=it.key_block,
        tile_rows=it.tile.rows,
        key_tiles=key_tiles,
        transposed_tiles=value_tiles,
        zeros={"hidden": "total == 0", "all": "!(total > 0)", "none": f"{site.size(it.keys)} == 0"}[it.how.zeros],
        few=0 if isinstance(rest, int) and not 0 < rest <= FEW_QUERIES else FEW_QUERIES,
        shown=shown[0] if shown else None,
        ceiling="masks.fill" if by_mask else "HIDDEN_SCORE",
    )


def plan_backward(site: Site, node: Node) -> Backward:
    """The kernel of `ATTEND_BACKWARD`."""
    it, (of_q, of_k, of_v), parts = _Planner(site, node, 3), results_of(node), node.attrs["parts"]
    gradient, result, statistics = site.group.members[0].operands[:3]
    panels = it.panels(BACKWARD_PANELS, 3 * it.depth + 2 * it.width + 2 * it.key_block)
    counts, queries = (it.items, it.shared, parts), panels * it.panel

    def term(total: Node) -> Matrix:
        start = site.size.index([("part", total.count // parts)])
        return it.heads_inside(site.pointer(total, written=True), Layout.dense(total.shape[1:]), "shared", start)

    padded = {round_up(length, it.panel) for length in (it.depth, it.width)}
    key_tiles, value_tiles, transposed_tiles = it.by_rows(it.x.k), it.by_rows(it.x.v), it.by_columns(it.x.k, queries)
    weight_tiles = it.tiles(it.key_block, 1, 1, padded.pop() if len(padded) == 1 else 0, queries)
    return Backward(
        tasks=sizes.product(counts),
        work=it.multiply_adds(3 * it.depth + 2 * it.width + SOFTMAX_WORK),
        flops=2 * it.multiply_adds(3 * it.depth + 2 * it.width),
        helpers=tuple(choice.tile for choice in key_tiles + value_tiles + transposed_tiles + weight_tiles),
        constants=tuple(zip(("item", "shared", "part"), site.size.digits("task", counts), strict=True)),
        scoring=it.scoring(),
        result=it.heads_inside(site.pointer(result.source), result.layout),
        statistics=it.operand(statistics),
        panels=panels,
        key_block=it.key_block,
        tile_rows=it.tile.rows,
        key_tiles=key_tiles,
        transposed_tiles=transposed_tiles,
        gradient=it.operand(gradient),
        of_q=it.heads_inside(site.pointer(of_q, written=True), Layout.dense(of_q.shape)),
        of_k=term(of_k),
        of_v=term(of_v),
        group=site.size(it.group),
        parts=parts,
        value_tiles=value_tiles,
        weight_tiles=weight_tiles,
    )
