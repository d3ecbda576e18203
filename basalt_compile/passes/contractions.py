"""Deciding how each contraction is computed: as a loop, in parts, or in tiles over a packed operand."""

from __future__ import annotations

import functools
import math

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.ops import views
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.lowered import PACK, TILED
from basalt_compile.ops.reductions import SUM
from basalt_compile.passes.access import Accesses
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.passes.freezing import frozen_nodes
from basalt_compile.passes.reductions import ENOUGH_TASKS, with_leading_part
from basalt_compile.passes.sparsity import is_rectified
from basalt_compile.targets import SCALAR_TILE, Target, Tile

LONG_DEPTH = 2048
SMALL_OPERAND_BYTES = 1 << 15  # it stays in L1
WAY_BYTES = 4096  # addresses so far apart share a set of L1
CROWDED_STRIDE = 512  # bytes: multiples of it fall into an eighth of L1's sets, or fewer
REUSE_TO_PACK = 2.5  # rows for each column of a panel: with fewer, a copy costs more than reading in place
DEPTH_TO_HALVE = 4  # steps for each row: the weight must outweigh the result, which is then written twice
HALVED_WEIGHT_BYTES = 1 << 18  # a smaller one moves between cores in less time than another kernel takes
STREAMED_DEPTH = 512  # steps: operands so deep come from beyond L2
SMALL_GRADIENT_BYTES = 1 << 20  # the update of a larger weight needs long passes, in which to prefetch it
STREAMED_PASSES = 512  # adding up more would cost precision, so the passes grow, or are added up in rounds


def axes_of(node: Node) -> tuple[Shape, Shape, Shape, Shape]:
    """The batch, rows, depth and columns of a contraction."""
    a, batch = node.inputs[0], node.attrs["batch"]
    kept = a.rank - node.attrs["depth"]
    return a.shape[:batch], a.shape[batch:kept], a.shape[kept:], node.shape[kept:]


def keeps_passes_short(target: Target, node: Node) -> bool:
    """Whether a streamed product takes `streamed_pass` steps at a time however deep it is, so that it can copy them."""
    return bool(target.copied_rows) and node.dtype == dtypes.FLOAT32 and sizes.product(axes_of(node)[0]) == 1


def is_streamed(target: Target, node: Node, left_depth: Layout) -> bool:
    """Whether the depth is long, and each step is a row of the left operand, as the batch is in a weight's gradient."""
    walk, itemsize = left_depth.coalesced(), node.dtype.itemsize
    if len(walk.shape) != 1 or sizes.estimate(walk.strides[0]) < 16:
        return False
    # Copying pays sooner if the steps crowd L1. A named batch may be large; if not, only a large weight loses by it.
    crowded = walk.strides[0] * itemsize % CROWDED_STRIDE == 0
    open_ended = not isinstance(walk.count, int) and sizes.estimate(node.count) * itemsize <= SMALL_GRADIENT_BYTES
    least = target.streamed_pass + 1 if keeps_passes_short(target, node) and (crowded or open_ended) else STREAMED_DEPTH
    return sizes.estimate(walk.count) >= least


def _crowds_l1(steps: Size, stride_bytes: Size) -> bool:
    """Whether a panel's steps outnumber the lines of L1 that their stride lets them use."""
    apart = math.gcd(stride_bytes, WAY_BYTES) if isinstance(stride_bytes, int) and stride_bytes else 0
    return sizes.smallest(steps) * apart > SMALL_OPERAND_BYTES


def _pays_to_pack(rows: Shape, tile: Tile) -> Size:
    """1 where the rows read each panel often enough to pay for packing it in every call, and otherwise 0."""
    return sizes.reaches(sizes.product(rows), math.ceil(REUSE_TO_PACK * tile.columns))


def narrow_contractions(computation: Computation, options: Options) -> Computation:
    """A product with one column, or a depth of one, would waste a tile: it becomes a loop, which also fuses better."""

    def rule(node: Node) -> Node:
        if node.op is not CONTRACT:
            return node
        (a, b), (batch, rows, depth, columns) = node.inputs, axes_of(node)
        no_rows = (1,) * len(rows)
        if sizes.product(depth) == 1:
            return views.reshape(a, batch + rows + (1,) * len(columns)) * views.reshape(b, batch + no_rows + columns)
        if sizes.product(columns) == 1:
            products = a * views.reshape(b, batch + no_rows + depth)
            return views.reshape(SUM.make(products, axes=tuple(range(len(batch + rows), a.rank))), node.shape)
        return node

    return computation.rewritten(rule)


def _in_parts(node: Node, parts: Shape) -> Node:
    """A contraction whose depth is taken as `parts`, the first of which becomes a last axis of the batch."""
    (a, b), (batch, rows, _, columns) = node.inputs, axes_of(node)
    a = views.moveaxis(views.reshape(a, batch + rows + parts), len(batch + rows), len(batch))
    return CONTRACT.make(a, views.reshape(b, batch + parts + columns), batch=len(batch) + 1, depth=len(parts) - 1)


def split_contractions(computation: Computation, options: Options) -> Computation:
    """A long sum into few tiles, such as a small filter's gradient, becomes a batch of shorter ones and their sum."""

    def rule(node: Node) -> Node:
        if node.op is not CONTRACT:
            return node
        batch, rows, depth, columns = axes_of(node)
        stack, height, length, width = (sizes.estimate(sizes.product(part)) for part in (batch, rows, depth, columns))
        tile, parts = options.target.tile_for(width), with_leading_part(depth)
        tiles = stack * -(-height // tile.rows) * -(-width // tile.columns)
        if parts is None or length < LONG_DEPTH or tiles >= ENOUGH_TASKS:
            return node
        return views.reshape(SUM.make(_in_parts(node, parts), axes=(len(batch),)), node.shape)

    return computation.rewritten(rule)


def halve_contractions(computation: Computation, options: Options) -> Computation:
    """A few rows times a deep weight that is being trained become the sum of two halves of the depth.

    Threads share out the weight's update by its rows. Were they to share out this product's columns, each would read
    what the other has just written, and lines that move between cores can cost more than a small batch's arithmetic.
    """
    target, trained = options.target, {variable for variable, _ in computation.updates}

    def rule(node: Node) -> Node:
        if node.op is not CONTRACT or node.dtype != dtypes.FLOAT32 or node.inputs[1] not in trained:
            return node
        batch, rows, depth, columns = axes_of(node)
        height, length, width = (sizes.estimate(sizes.product(part)) for part in (rows, depth, columns))
        in_place = width % target.lanes == 0 and _pays_to_pack(rows, target.tile_for(width)) != 1
        # A named batch may be large, and then halves cost some time: only a larger weight is worth that risk.
        least = HALVED_WEIGHT_BYTES if isinstance(sizes.product(rows), int) else target.cache_bytes
        deep = length >= DEPTH_TO_HALVE * height and length * width * node.dtype.itemsize >= least
        if batch or len(depth) != 1 or length % 2 or not (in_place and deep):
            return node
        halves = _in_parts(node, (2, length // 2))
        return views.reshape(views.slice_axis(halves, 0, 0, 1) + views.slice_axis(halves, 0, 1, 1), node.shape)

    return computation.rewritten(rule)


def _tiled(node: Node, flat: Node, tile: Tile, packing: Size) -> Node:
    """A contraction in tiles, over a packed copy of its right operand `flat` where `packing` is 1."""
    batch, _, depth, columns = axes_of(node)
    tiled = functools.partial(TILED.make, node.inputs[0], columns=columns, tile=tile, **node.attrs)
    if isinstance(packing, Symbolic) and len(depth) == 1 and isinstance(flat.count, int):  # each call decides
        matrix = flat.shape[-2:]
        copies = views.broadcast_to(views.reshape(flat, (*batch, 1, *matrix)), (*batch, packing, *matrix))
        return tiled(flat, PACK.make(copies, width=tile.columns, batch=len(batch) + 1, depth=1), packed=False)
    packed = sizes.with_names_at(packing, sizes.TYPICAL_DIMENSION) == 1
    return tiled(PACK.make(flat, width=tile.columns, **node.attrs) if packed else flat, packed=packed)


def tile_contractions(computation: Computation, options: Options) -> Computation:
    """Give each contraction a tile, and a right operand whose columns load as whole vectors."""
    target, accesses, frozen = options.target, Accesses(), frozen_nodes(computation, options)

    def rule(node: Node) -> Node:
        if node.op is not CONTRACT:
            return node
        (a, b), (batch, rows, depth, columns) = node.inputs, axes_of(node)
        width, vectors = sizes.product(columns), node.dtype == dtypes.FLOAT32
        tile = target.tile_for(sizes.estimate(width)) if vectors else SCALAR_TILE
        if vectors and (broad := target.broad_tile) and width % broad.columns == 0:
            tile = broad
        lanes = target.lanes if vectors else 1
        flat = views.reshape(b, (*batch, *depth, width))
        access = accesses[flat]
        loadable = isinstance(width, int) and width % lanes == 0 and access.layout.strides[-1] == 1
        length = sizes.estimate(sizes.product(depth))
        small = length * sizes.estimate(width) * b.dtype.itemsize <= SMALL_OPERAND_BYTES
        small = small and not (depth and _crowds_l1(depth[-1], access.layout.strides[-2] * b.dtype.itemsize))
        one_panel = sizes.estimate(width) <= tile.columns
        # Short passes read a streamed operand well where it lies, or copy it bit by bit; strips do neither.
        few = isinstance(sizes.product(depth), int) and length <= target.streamed_pass * STREAMED_PASSES
        short = (few or keeps_passes_short(target, node)) and not (target.strip_vectors and is_rectified(b))
        left_depth = accesses[a].layout.select(range(len(batch + rows), a.rank))
        streamed = short and vectors and target.macros and is_streamed(target, node, left_depth)
        if loadable and (small or one_panel or (streamed and not frozen(b))):
            return _tiled(node, flat, tile, 0)
        return _tiled(node, flat, tile, _pays_to_pack(rows, tile) if loadable and not frozen(b) else 1)

    return computation.rewritten(rule)
