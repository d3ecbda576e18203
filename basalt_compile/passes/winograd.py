"""Winograd's convolution, for frozen 3×3 filters: a tile of m×m results takes (m + 2)² products instead of 9m².

Each tile of the input and each filter is transformed, one matrix product is taken for each of the (m + 2)² places, and
the products are transformed back. The filters grow by the same factor, so with few tiles it costs more than it saves.
"""

from __future__ import annotations

import numpy as np

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.contraction import contract
from basalt_compile.ops.convolution import CONVOLUTION
from basalt_compile.ops.lowered import FROM_WINOGRAD, TO_WINOGRAD, WINOGRAD, results_of
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.passes.freezing import frozen_nodes

# In multiply-adds that a core could do meanwhile.
FETCH_COST = 14  # an element of a filter, from beyond the core's own caches
TRANSFORM_COST = 30  # an element of a transformed tile, written and read back


def _best_side(positions: list[int], inputs: int, outputs: int) -> int | None:
    """The side of the tile that saves most, if any saves a fifth. Products and fetches overlap."""
    batch, height, width = positions

    def cost(side: int) -> int:
        tiles, places = batch * -(-height // side) * -(-width // side), (side + 2) ** 2
        return places * (inputs * outputs * max(tiles, FETCH_COST) + tiles * (inputs + outputs) * TRANSFORM_COST)

    best = min(WINOGRAD, key=cost)
    return best if cost(best) < 0.8 * 9 * inputs * outputs * max(batch * height * width, FETCH_COST) else None


def _convolve(node: Node, side: int) -> Node:
    (x, w), lengths = node.inputs, node.shape[1:-1]
    tiles = [sizes.ceil_divide(length, side) for length in lengths]
    whole = zip(node.attrs["padding"], tiles, lengths, strict=True)
    padded = sliding.pad_sides(x, tuple((a, b + count * side - length) for (a, b), count, length in whole))
    spread = leaves.constant(np.kron(WINOGRAD[side].filter, WINOGRAD[side].filter), dtypes.FLOAT32)
    filters = contract(spread, views.reshape(w, (9, *w.shape[-2:])), 0, 1)
    transformed, fit = results_of(TO_WINOGRAD.make(padded, side=side, lengths=lengths))
    y = FROM_WINOGRAD.make(contract(transformed, filters, 1, 1), fit, padded, views.squeeze(w, 0), side=side)
    return sliding.crop_sides(
        y, tuple((0, count * side - length) for count, length in zip(tiles, lengths, strict=True))
    )


def use_winograd(computation: Computation, options: Options) -> Computation:
    """Use it wherever it saves time. A target that is short of memory keeps its filters small instead."""
    frozen = frozen_nodes(computation, options)

    def rule(node: Node) -> Node:
        if node.op is not CONVOLUTION or node.dtype != dtypes.FLOAT32 or node.count == 0:
            return node
        w, plain = node.inputs[1], sliding.Window((3, 3), (1, 1), (1, 1))
        if node.attrs["window"] != plain or w.shape[0] != 1 or not frozen(w) or options.target.minimises != "time":
            return node
        # A named batch is taken as 1: that is where the larger filters could make it slower.
        batch = node.shape[0] if isinstance(node.shape[0], int) else 1
        side = _best_side([batch, *map(sizes.estimate, node.shape[1:-1])], *map(sizes.estimate, w.shape[-2:]))
        return _convolve(node, side) if side else node

    return computation.rewritten(rule)
