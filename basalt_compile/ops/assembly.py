"""Primitives that put pieces together. Each piece is written in place by the kernel that computes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import views
from basalt_compile.ops.composite import like_first
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.views import PAD, Assembly

__all__ = ["CONCATENATE", "COPY", "PAD", "Assembly", "concatenate", "copy", "pad_axis", "pad_constant", "stack"]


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


def _valid_concatenate(*parts: Node, axis: int) -> None:
    for part in parts:
        rules.check_axis(part, axis)
    rules.expect(len({(shapes.replaced(part.shape, axis), part.dtype) for part in parts}) == 1, "the parts do not fit")


def _valid_copy(x: Node, *, tag: int | None) -> None:
    """Its types are all that there is to check."""


CONCATENATE = Assembly(
    "concatenate",
    Family.ASSEMBLY,
    _concatenated,
    reference=lambda *parts, axis: np.concatenate(parts, axis),
    gradient=_concatenate_gradient,
    pieces=_concatenate_pieces,
    valid=_valid_concatenate,
)
# A dense copy. `tag` keeps apart copies that must not be shared, such as two outputs with one value.
COPY = Assembly(
    "copy",
    Family.ASSEMBLY,
    like_first,
    reference=lambda x, tag: x,
    gradient=lambda g, y, x: g,
    pieces=lambda node: iter([(node.inputs[0], Layout.dense(node.shape))]),
    valid=_valid_copy,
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
