"""Winograd's convolution, for frozen 3×3 filters: a tile of m×m results takes (m + 2)² products instead of 9m².

Each tile of the input and each filter is transformed, one matrix product is taken for each of the (m + 2)² places, and
the products are transformed back. The filters grow by the same factor, so with few tiles it costs more than it saves.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import assembly, leaves, reference, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.contraction import CONTRACT, contract
from basalt_compile.ops.convolution import CONVOLUTION
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.lowered import (
    FROM_WINOGRAD,
    INTEGER_WINOGRAD,
    NARROW,
    TO_WINOGRAD,
    WIDENING,
    WINOGRAD,
    Winograd,
    results_of,
    round_between,
)
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.passes.freezing import frozen_nodes
from basalt_compile.passes.panels import unpacked
from basalt_compile.passes.products import choose_microkernel
from basalt_compile.targets import Target
from basalt_compile.targets.microkernels import FLOAT32, Formats, microkernels_for

# In multiply-adds that a core could do meanwhile.
FETCH_COST = 14  # an element of a filter, from beyond the core's own caches
TRANSFORM_COST = 30  # an element of a transformed tile, written and read back


def _best_side(positions: list[int], inputs: int, outputs: int, sides: Iterable[int]) -> int | None:
    """The side of the tile that saves most, if any saves a fifth. Products and fetches overlap."""
    batch, height, width = positions

    def cost(side: int) -> int:
        tiles, places = batch * -(-height // side) * -(-width // side), (side + 2) ** 2
        return places * (inputs * outputs * max(tiles, FETCH_COST) + tiles * (inputs + outputs) * TRANSFORM_COST)

    best = min(sides, key=cost)
    return best if cost(best) < 0.8 * 9 * inputs * outputs * max(batch * height * width, FETCH_COST) else None


def _side(node: Node, target: Target, sides: Iterable[int]) -> int | None:
    """A target that is short of memory keeps its filters small instead."""
    w, plain = node.inputs[1], sliding.Window((3, 3), (1, 1), (1, 1))
    if node.attrs["window"] != plain or w.shape[0] != 1 or node.count == 0 or target.minimises != "time":
        return None
    # A named batch is taken as 1: that is where the larger filters could make it slower.
    batch, inputs, outputs = node.shape[0] if isinstance(node.shape[0], int) else 1, *map(sizes.estimate, w.shape[-2:])
    return _best_side([batch, *map(sizes.estimate, node.shape[1:-1])], inputs, outputs, sides)


def _filters(w: Node, method: Winograd) -> Node:
    spread = leaves.constant(np.kron(method.filter, method.filter), dtypes.FLOAT32)
    return contract(spread, w, 0, 1)


def _float_filters(w: Node, side: int, target: Target) -> Node:
    """The taps are put in panels first, if they fill those. The larger result is then written only once."""
    (inputs, outputs), width = w.shape[-2:], choose_microkernel(target, FLOAT32, w.shape[-1]).columns
    if outputs % width != 0:
        return _filters(views.reshape(w, (9, inputs, outputs)), WINOGRAD[side])
    panels = assembly.copy(views.swapaxes(views.reshape(w, (9, inputs, outputs // width, width)), 1, 2))
    return unpacked(_filters(panels, WINOGRAD[side]))


def _convolve(node: Node, x: Node, filters: Node, side: int) -> Node:
    lengths = node.shape[1:-1]
    extra = [sizes.ceil_divide(length, side) * side - length for length in lengths]
    padded = sliding.pad_sides(
        x, tuple((a, b + more) for (a, b), more in zip(node.attrs["padding"], extra, strict=True))
    )
    transformed, *fit = results_of(TO_WINOGRAD.make(padded, side=side, lengths=lengths))
    products = (CONTRACT if fit else WIDENING).make(transformed, filters, batch=1, depth=1)
    direct = [*fit, padded, views.squeeze(node.inputs[1], 0)] if fit else []
    return sliding.crop_sides(FROM_WINOGRAD.make(products, *direct, side=side), tuple((0, more) for more in extra))


def _largest_weight_sum(w: Node) -> float:
    """The most that the magnitudes of one output's weights add up to, if they are constants."""
    if any(leaves.is_variable(node) for node in walk.ordered([w])):
        return 255 * 9 * sizes.estimate(w.shape[-2])
    return np.abs(reference.evaluate([w], {})[0]).sum((0, 1, 2, 3)).max()


def integer_convolution(node: Node, x: Node, w: Node, target: Target) -> Node | None:
    """The exact sums of a convolution of 9-bit integers, as float32, if that saves time. `x` is int16 and `w` int32.

    Sums may wrap on the way. The odd part of the gain is undone by its inverse modulo 2³², so only the result times
    the rest, a power of two, must fit in int32.
    """
    usable = microkernels_for(target, Formats("int16", "int16", "int32"))
    if not usable or w.shape[-2] % usable[0].depth != 0 or not _side(node, target, INTEGER_WINOGRAD):
        return None
    largest, twos = 255 * _largest_weight_sum(w), {side: x.gain & -x.gain for side, x in INTEGER_WINOGRAD.items()}
    if not (sides := [side for side in twos if largest * twos[side] < 2**31]) or not (
        side := _side(node, target, sides)
    ):
        return None
    taps = views.reshape(cast(w, dtypes.FLOAT32), (9, *w.shape[-2:]))
    filters = round_between(_filters(taps, INTEGER_WINOGRAD[side]), -(2**15), 2**15)
    sums = _convolve(node, x, NARROW.make(filters, dtype=x.dtype), side)
    inverse = np.uint32(pow(INTEGER_WINOGRAD[side].gain // twos[side], -1, 2**32)).view(np.int32)
    return cast(sums * int(inverse), dtypes.FLOAT32) * (1 / twos[side])


def use_winograd(computation: Computation, options: Options) -> Computation:
    """Use it wherever it saves time in float32."""
    frozen = frozen_nodes(computation, options)

    def rule(node: Node) -> Node:
        if node.op is not CONVOLUTION or node.dtype != dtypes.FLOAT32 or not frozen(node.inputs[1]):
            return node
        side = _side(node, options.target, WINOGRAD)
        return (
            _convolve(node, node.inputs[0], _float_filters(node.inputs[1], side, options.target), side)
            if side
            else node
        )

    return computation.rewritten(rule)
