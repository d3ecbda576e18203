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
    """Multiplies each tile by a matrix on both sides. For integers, that is all."""

    template = "movement/winograd"
    header = "basalt_winograd.h"
    buffers: Buffers
    source: Square
    result: Square
    nest: Nest
    matrix: tuple[tuple[tuple[int, str], ...], ...]  # for each row, the columns that are not zero, and their values
    span: int
    lanes: str  # that a pixel's channels fill
    together: int  # the channels in a lane
    parts: tuple[Sweep, ...]


@dataclass(frozen=True)
class Inward(Transform):
    """It also sets a flag: whether the tile is fit for the method."""

    flag: str
    lengths: tuple[str, ...]


@dataclass(frozen=True)
class Outward(Transform):
    """It convolves directly where the flag is not set."""

    flag: str
    image: Square
    inputs: str
    filter_strides: tuple[str, ...]


def plan_transform(site: Site, node: Node) -> Transform:
    """The kernel of `TO_WINOGRAD` or `FROM_WINOGRAD`."""
    inward, side, size = node.op is lowered.TO_WINOGRAD, node.attrs["side"], site.size
    places, *others = lowered.results_of(node) if inward else node.inputs
    axes, channels = dict(zip(("item", "y", "x"), places.shape[1:], strict=False)), places.shape[-1]

    def in_image(x: Node) -> Square:
        item, row, pixel, _ = shapes.dense_strides(x.shape)
        return Square(size.index(zip(axes, (item, row * side, pixel * side), strict=True)), size(row), size(pixel))

    plane, *tiles, _ = shapes.dense_strides(places.shape)
    planes = Square(size.index(zip(axes, tiles, strict=True)), size(plane * (side + 2)), size(plane))
    method = (lowered.WINOGRAD if others else lowered.INTEGER_WINOGRAD)[side]
    matrix, together = method.input if inward else method.output, 4 // places.dtype.itemsize
    terms = tuple(tuple((j, spelling.literal(x, places.dtype)) for j, x in enumerate(row) if x) for row in matrix)
    nest = site.nest(axes, sizes.estimate(channels * places.shape[0] * SCALAR_WORK))
    result, pixels = (places, in_image(node.inputs[0])) if inward else (node, in_image(node))
    plain = Transform(
        site.buffers(result),
        pixels if inward else planes,
        planes if inward else pixels,
        nest,
        terms,
        span=side + 2,
        lanes=size(channels // together),
        together=together,
        parts=tuple(sweeps(channels // together, site.target.lanes)),
        tasks=nest.tasks,
        work=places.count * SCALAR_WORK,
        flops=places.count * 8,
    )
    if not others:
        return plain
    at = size.index(zip(axes, shapes.dense_strides(others[0].shape), strict=True))
    flag = f"{site.pointer(others[0], inward)}[{at}]"
    if inward:
        return Inward(**vars(plain), flag=flag, lengths=tuple(map(size, node.attrs["lengths"])))
    image, strides = others[1], tuple(map(size, site.group.members[0].operands[3].layout.strides))
    return Outward(
        **vars(plain), flag=flag, image=in_image(image), inputs=size(image.shape[-1]), filter_strides=strides
    )
