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


@dataclass(frozen=True)
class Transform(Plan):
    """Multiplies each tile by a matrix on both sides."""

    template = "movement/winograd"
    header = "basalt_winograd.h"
    buffers: Buffers
    source: Square
    result: Square
    nest: Nest
    matrix: tuple[tuple[tuple[int, str], ...], ...]  # for each row, the columns that are not zero, and their values
    span: int
    channels: str
    parts: tuple[Sweep, ...]
    flag: str  # whether the tile is fit for the method


@dataclass(frozen=True)
class Inward(Transform):
    """It also sets each tile's flag."""

    lengths: tuple[str, ...]


@dataclass(frozen=True)
class Outward(Transform):
    """It convolves directly where the flag is not set."""

    image: Square
    inputs: str
    filter_strides: tuple[str, ...]


def plan_transform(site: Site, node: Node) -> Transform:
    """The kernel of `TO_WINOGRAD` or `FROM_WINOGRAD`."""
    inward, side, size = node.op is lowered.TO_WINOGRAD, node.attrs["side"], site.size
    places, flags = lowered.results_of(node) if inward else node.inputs[:2]
    axes, channels = dict(zip(("item", "y", "x"), flags.shape, strict=True)), places.shape[-1]

    def in_image(x: Node) -> Square:
        item, row, pixel, _ = shapes.dense_strides(x.shape)
        return Square(size.index(zip(axes, (item, row * side, pixel * side), strict=True)), size(row), size(pixel))

    plane, *tiles, _ = shapes.dense_strides(places.shape)
    planes = Square(size.index(zip(axes, tiles, strict=True)), size(plane * (side + 2)), size(plane))
    matrix = lowered.WINOGRAD[side].input if inward else lowered.WINOGRAD[side].output
    terms = tuple(tuple((j, spelling.literal(x, places.dtype)) for j, x in enumerate(row) if x) for row in matrix)
    nest = site.nest(axes, sizes.estimate(channels * places.shape[0] * SCALAR_WORK))
    flag = f"{site.pointer(flags, inward)}[{size.index(zip(axes, shapes.dense_strides(flags.shape), strict=True))}]"
    common = nest, terms, side + 2, size(channels), tuple(sweeps(channels, site.target.lanes)), flag
    work, flops = places.count * SCALAR_WORK, places.count * 8
    if inward:
        pixels, lengths = in_image(node.inputs[0]), tuple(map(size, node.attrs["lengths"]))
        return Inward(site.buffers(places), pixels, planes, *common, lengths, tasks=nest.tasks, work=work, flops=flops)
    image, strides = node.inputs[2], tuple(map(size, site.group.members[0].operands[3].layout.strides))
    direct = in_image(image), size(image.shape[-1]), strides
    return Outward(
        site.buffers(node), planes, in_image(node), *common, *direct, tasks=nest.tasks, work=work, flops=flops
    )
