"""Primitives that put pieces together. Each piece is written in place by the kernel that computes it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Requirement, Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import leaves, views
from basalt_compile.ops.composite import like_first
from basalt_compile.ops.elementwise import as_node, cast


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Assembly(Op):
    """`pieces(node)` gives operands and the regions that they are broadcast to. The regions tile the result."""

    pieces: Callable[[Node], Iterator[tuple[Node, Layout]]]


def _starts(node: Node) -> Iterator[Size]:
    lengths = [part.shape[node.attrs["axis"]] for part in node.inputs[:-1]]
    return itertools.accumulate(lengths, initial=0)


def _concatenated(*parts: Node, axis: int) -> tuple[Shape, DType]:
    return shapes.replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype


def _concatenate_pieces(node: Node) -> Iterator[tuple[Node, Layout]]:
    strides = shapes.dense_strides(node.shape)
    for part, start in zip(node.inputs, _starts(node), strict=True):
        yield part, Layout(part.shape, strides, start * strides[node.attrs["axis"]])


def _concatenate_gradient(g: Node, y: Node, *parts: Node) -> list[Node]:
    axis = y.attrs["axis"]
    return [views.slice_axis(g, axis, start, part.shape[axis]) for part, start in zip(parts, _starts(y), strict=True)]


def _padded(x: Node, value: Node, widths: tuple[tuple[Size, Size], ...]) -> tuple[Shape, DType]:
    return tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)), x.dtype


def _pad_pieces(node: Node) -> Iterator[tuple[Node, Layout]]:
    x, value = node.inputs
    strides = shapes.dense_strides(node.shape)
    inner = node.shape
    offset: Size = 0
    for axis, (before, after) in enumerate(node.attrs["widths"]):
        for start, width in ((0, before), (before + x.shape[axis], after)):
            yield value, Layout(shapes.replaced(inner, axis, width), strides, offset + start * strides[axis])
        inner, offset = shapes.replaced(inner, axis, x.shape[axis]), offset + before * strides[axis]
    yield x, Layout(x.shape, strides, offset)


def _pad_gradient(g: Node, y: Node, x: Node, value: Node) -> tuple[Node, Node]:
    inside = g
    for axis, (before, _) in enumerate(y.attrs["widths"]):
        inside = views.slice_axis(inside, axis, before, x.shape[axis])
    return inside, g - PAD.make(inside, leaves.scalar(0, g.dtype), **y.attrs)


def _widths_not_negative(node: Node) -> Iterator[Requirement]:
    for width in itertools.chain(*node.attrs["widths"]):
        yield Requirement(width * sizes.minimum(node.count, 1), ">=", 0, "pad: a width must not be negative")


CONCATENATE = Assembly(
    "concatenate",
    Family.ASSEMBLY,
    _concatenated,
    reference=lambda *parts, axis: np.concatenate(parts, axis),
    gradient=_concatenate_gradient,
    pieces=_concatenate_pieces,
)
PAD = Assembly(
    "pad",
    Family.ASSEMBLY,
    _padded,
    reference=lambda x, value, widths: np.pad(x, widths, constant_values=value),
    gradient=_pad_gradient,
    requires=_widths_not_negative,
    pieces=_pad_pieces,
)
# A dense copy. `tag` keeps apart copies that must not be shared, such as two outputs with one value.
COPY = Assembly(
    "copy",
    Family.ASSEMBLY,
    like_first,
    reference=lambda x, tag: x,
    gradient=lambda g, y, x: g,
    pieces=lambda node: iter([(node.inputs[0], Layout.dense(node.shape))]),
)


def copy(x: Node, tag: int | None = None) -> Node:
    """`x` in dense memory of its own."""
    return COPY.make(x, tag=tag)


def concatenate(tensors: Sequence[Node], axis: int = 0) -> Node:
    """Tensors joined along an axis that they already have."""
    if not tensors:
        raise ParameterError("concatenate needs at least one tensor")
    axis = shapes.as_axis(axis, tensors[0].rank, "concatenate")
    others = [shapes.replaced(part.shape, axis, 0) for part in tensors]
    common: list[Any] = [shapes.unify(column) for column in zip(*others, strict=False)]
    if None in common or any(part.rank != tensors[0].rank for part in tensors):
        listed = ", ".join(str(part.shape) for part in tensors)
        raise ShapeError(f"concatenate: the shapes may differ only along axis {axis}, but they are {listed}")
    dtype = dtypes.promote(*(part.dtype for part in tensors))
    parts = [
        views.assume_shape(cast(part, dtype), shapes.replaced(tuple(common), axis, part.shape[axis]), "concatenate")
        for part in tensors
    ]
    return parts[0] if len(parts) == 1 else CONCATENATE.make(*parts, axis=axis)


def stack(tensors: Sequence[Node], axis: int = 0) -> Node:
    """Tensors of one shape, joined along a new axis."""
    return concatenate([views.expand_dims(part, axis) for part in tensors], axis)


def pad_constant(x: Node, widths: Sequence[tuple[Size, Size]], value: Any = 0) -> Node:
    """`x` with (before, after) elements of `value` added along each axis."""
    if all(pair == (0, 0) for pair in widths):
        return x
    return PAD.make(x, views.reshape(as_node(value, x.dtype), ()), widths=tuple(widths))


def pad_axis(x: Node, axis: int, before: Size, after: Size, value: Any = 0) -> Node:
    """`x` padded along one axis."""
    return pad_constant(x, [(before, after) if index == axis else (0, 0) for index in range(x.rank)], value)


def dilate(x: Node, axis: int, step: int) -> Node:
    """`x` with step - 1 zeros between neighbours along an axis."""
    if step == 1:
        return x
    length = x.shape[axis] * step
    spaced = pad_axis(views.expand_dims(x, axis + 1), axis + 1, 0, step - 1)
    merged = views.reshape(spaced, shapes.replaced(x.shape, axis, length))
    return views.slice_axis(merged, axis, 0, sizes.maximum(length - step + 1, 0))
