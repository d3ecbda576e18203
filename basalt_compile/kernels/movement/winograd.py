"""The transforms of Winograd's convolution; see passes/winograd.py."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from basalt_compile.graph import shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Buffers, Nest, Plan
from basalt_compile.kernels.site import SCALAR_WORK, Site
from basalt_compile.kernels.statements import Sweep, sweeps
from basalt_compile.ops import lowered


class Square(NamedTuple):
    """Where the tile at `item`, `y` and `x` starts in a tensor, and the distances within it."""

    start: str
    down: str
    across: str


class Direct(NamedTuple):
    """What it takes to convolve a tile directly; see runtime_c/basalt_winograd.h."""

    image: Square
    magnitudes: Square
    channels: str
    filter_strides: tuple[str, ...]
    height: str
    width: str


@dataclass(frozen=True)
class Transform(Plan):
    """Multiplies each tile by a matrix on both sides."""

    template = "movement/winograd"
    header = "basalt_winograd.h"
    buffers: Buffers
    nest: Nest
    source: Square
    result: Square
    matrix: tuple[tuple[tuple[int, str], ...], ...]  # for each row, the columns that are not zero, and their values
    span: int
    channels: str
    parts: tuple[Sweep, ...]
    direct: Direct | None


def plan_transform(site: Site, node: Node) -> Transform:
    """The kernel of `TO_WINOGRAD` or `FROM_WINOGRAD`."""
    inward, side, size = node.op is lowered.TO_WINOGRAD, node.attrs["side"], site.size
    image, places = (node.inputs[0], node) if inward else (node, node.inputs[0])
    axes, channels = dict(zip(("item", "y", "x"), places.shape[1:4], strict=True)), places.shape[4]

    def in_image(x: Node) -> Square:
        item, row, pixel, _ = shapes.dense_strides(x.shape)
        return Square(size.index(zip(axes, (item, row * side, pixel * side), strict=True)), size(row), size(pixel))

    plane, *tiles, _ = shapes.dense_strides(places.shape)
    squares = [
        in_image(image),
        Square(size.index(zip(axes, tiles, strict=True)), size(plane * (side + 2)), size(plane)),
    ]
    matrix, direct = lowered.WINOGRAD[side].input, None
    if not inward:
        (_, padded, magnitudes, _), (height, width) = node.inputs, map(size, node.attrs["lengths"])
        strides = tuple(map(size, site.group.members[0].operands[-1].layout.strides))
        direct = Direct(in_image(padded), in_image(magnitudes), size(padded.shape[-1]), strides, height, width)
        matrix, squares = lowered.WINOGRAD[side].output, squares[::-1]
    nest = site.nest(axes, sizes.estimate(channels * places.shape[0] * SCALAR_WORK))
    return Transform(
        site.buffers(node),
        nest,
        source=squares[0],
        result=squares[1],
        matrix=tuple(tuple((j, spelling.literal(x, node.dtype)) for j, x in enumerate(row) if x) for row in matrix),
        span=side + 2,
        channels=size(channels),
        parts=tuple(sweeps(channels, site.target.lanes)),
        direct=direct,
        tasks=nest.tasks,
        work=places.count * SCALAR_WORK,
        flops=places.count * 8,
    )
