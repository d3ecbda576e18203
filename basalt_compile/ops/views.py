"""Primitives that only change strides, and the shape functions that are built from them.

Padding is here too, since it and slicing are each other's gradients.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes, sizes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import MAX_TENSOR_BYTES, Family, Node, Op
from basalt_compile.graph.shapes import Axes, Requirement, Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import leaves


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class View(Op):
    """A view. `restride(node, layout of its operand)` gives its layout, or None if the operand must be copied."""

    restride: Callable[[Node, Layout], Layout | None]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Assembly(Op):
    """`pieces(node)` gives operands and the regions that they are broadcast to. The regions tile the result."""

    pieces: Callable[[Node], Iterator[tuple[Node, Layout]]]


def _same_count(node: Node) -> Iterator[Requirement]:
    yield Requirement(
        node.inputs[0].count, "==", node.count, ("reshape: ", node.inputs[0].shape, " cannot become ", node.shape)
    )


def _same_sizes(node: Node) -> Iterator[Requirement]:
    for had, wanted in zip(node.inputs[0].shape, node.shape, strict=True):
        yield Requirement(
            had, "==", wanted, (node.attrs["reason"], ": ", node.inputs[0].shape, " must be ", node.shape)
        )


def _slice_in_range(node: Node) -> Iterator[Requirement]:
    axis, start, length, step = (node.attrs[key] for key in ("axis", "start", "length", "step"))
    last, size = start + (length - 1) * step, node.inputs[0].shape[axis]
    low, high = (start, last) if step > 0 else (last, start)
    present = sizes.minimum(length, 1)  # an empty slice may start anywhere
    reason = (f"an index is out of range for axis {axis} of ", node.inputs[0].shape)
    yield Requirement(low * present, ">=", 0, reason)
    yield Requirement(size * present, ">=", (high + 1) * present, reason)


def _slice_reference(x: Array, axis: int, start: int, length: int, step: int) -> Array:
    return np.take(x, start + step * np.arange(length), axis)


def _slice_layout(node: Node, layout: Layout) -> Layout:
    axis = node.attrs["axis"]
    stride = layout.strides[axis]
    strides = shapes.replaced(layout.strides, axis, stride * node.attrs["step"])
    return Layout(node.shape, strides, layout.offset + stride * node.attrs["start"])


def _zero_padded(x: Node, axis: int, before: Size, after: Size) -> Node:
    widths = tuple((before, after) if index == axis else (0, 0) for index in range(x.rank))
    return x if (before, after) == (0, 0) else PAD.make(x, leaves.scalar(0, x.dtype), widths=widths)


def _dilated(x: Node, axis: int, step: int) -> Node:
    """`x` with step - 1 zeros between neighbours along an axis."""
    if step == 1:
        return x
    length = x.shape[axis] * step
    spaced = _zero_padded(expand_dims(x, axis + 1), axis + 1, 0, step - 1)
    merged = reshape(spaced, shapes.replaced(x.shape, axis, length))
    return slice_axis(merged, axis, 0, sizes.maximum(length - step + 1, 0))


def _slice_gradient(g: Node, y: Node, x: Node) -> Node:
    axis, start, length, step = (y.attrs[key] for key in ("axis", "start", "length", "step"))
    if length == 0:
        return zeros_like(x)
    if step < 0:
        # A slice that turns out empty has no last element to start from.
        g, start, step = flip(g, axis), (start + (length - 1) * step) * sizes.minimum(length, 1), -step
    spread = _dilated(g, axis, step)
    return _zero_padded(spread, axis, start, x.shape[axis] - start - spread.shape[axis])


def _valid_reshape(x: Node, *, shape: Shape) -> None:
    """Its types are all that there is to check."""


def _valid_assume(x: Node, *, shape: Shape, reason: str) -> None:
    rules.expect(len(shape) == x.rank, f"{x} cannot be {shape}")


def _valid_transpose(x: Node, *, axes: tuple[int, ...]) -> None:
    rules.expect(sorted(axes) == list(range(x.rank)), f"{axes} is not an order of {x.rank} axes")


def _valid_broadcast(x: Node, *, shape: Shape) -> None:
    rules.check_broadcast(x, shape)


def _valid_slice(x: Node, *, axis: int, start: Size, length: Size, step: int) -> None:
    rules.check_axis(x, axis)
    rules.expect(0 < abs(step) <= MAX_TENSOR_BYTES, f"the step is {step}")
    rules.expect(not isinstance(start, int) or abs(start) <= MAX_TENSOR_BYTES, f"the start is {start}")


RESHAPE = View(
    "reshape",
    Family.VIEW,
    infer=lambda x, shape: (shape, x.dtype),
    reference=lambda x, shape: x.reshape(shape),
    gradient=lambda g, y, x: reshape(g, x.shape),
    requires=_same_count,
    restride=lambda node, layout: layout.reshaped(node.shape),
    valid=_valid_reshape,
)
# Renames sizes that must be equal but are not provably so.
ASSUME = View(
    "assume_shape",
    Family.VIEW,
    infer=lambda x, shape, reason: (shape, x.dtype),
    reference=lambda x, shape, reason: x,
    gradient=lambda g, y, x: assume_shape(g, x.shape, y.attrs["reason"]),
    requires=_same_sizes,
    restride=lambda node, layout: Layout(
        node.shape, shapes.dense_strides(node.shape) if layout.is_contiguous else layout.strides, layout.offset
    ),
    valid=_valid_assume,
)
TRANSPOSE = View(
    "transpose",
    Family.VIEW,
    infer=lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    reference=lambda x, axes: x.transpose(axes),
    gradient=lambda g, y, x: transpose(g, shapes.inverse(y.attrs["axes"])),
    restride=lambda node, layout: layout.select(node.attrs["axes"]),
    valid=_valid_transpose,
)
BROADCAST = View(
    "broadcast",
    Family.VIEW,
    infer=lambda x, shape: (shape, x.dtype),
    reference=lambda x, shape: np.broadcast_to(x, shape),
    gradient=lambda g, y, x: g,
    restride=lambda node, layout: layout.broadcast(node.shape),
    valid=_valid_broadcast,
)
SLICE = View(
    "slice",
    Family.VIEW,
    infer=lambda x, axis, start, length, step: (shapes.replaced(x.shape, axis, length), x.dtype),
    reference=_slice_reference,
    gradient=_slice_gradient,
    requires=_slice_in_range,
    restride=_slice_layout,
    valid=_valid_slice,
)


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
        inside = slice_axis(inside, axis, before, x.shape[axis])
    return inside, g - PAD.make(inside, leaves.scalar(0, g.dtype), **y.attrs)


def _widths_not_negative(node: Node) -> Iterator[Requirement]:
    for width in itertools.chain(*node.attrs["widths"]):
        yield Requirement(width * sizes.minimum(node.count, 1), ">=", 0, "pad: a width must not be negative")


def _valid_pad(x: Node, value: Node, *, widths: tuple[tuple[Size, Size], ...]) -> None:
    rules.expect(len(widths) == x.rank > 0 and value.shape == () and value.dtype == x.dtype, "the padding does not fit")
    for pair in widths:
        for width in pair:
            rules.check_shape([width])


PAD = Assembly(
    "pad",
    Family.ASSEMBLY,
    _padded,
    reference=lambda x, value, widths: np.pad(x, widths, constant_values=value),
    gradient=_pad_gradient,
    requires=_widths_not_negative,
    pieces=_pad_pieces,
    valid=_valid_pad,
)


def reshape(x: Node, shape: Any) -> Node:
    """The same elements in another shape. One size may be -1, and is then worked out."""
    wanted = shapes.as_sizes(shape)
    problem = f"reshape: {x.describe('the tensor')}, which cannot become {wanted}"
    if wanted.count(-1) == 1:
        known = sizes.product(size for size in wanted if size != -1)
        if known == 0:
            raise ShapeError(problem)
        wanted = shapes.replaced(wanted, wanted.index(-1), sizes.floor_divide(x.count, known))
    if any(isinstance(size, int) and size < 0 for size in wanted):
        raise ShapeError(f"{problem}: only one size may be negative, and it must be -1")
    if shapes.unify([x.count, sizes.product(wanted)]) is None:
        raise ShapeError(f"{problem}: the numbers of elements differ")
    return x if wanted == x.shape else RESHAPE.make(x, shape=wanted)


def assume_shape(x: Node, shape: Shape, reason: str) -> Node:
    """`x` under sizes that must equal its own; what cannot be proved is checked when the function is called."""
    if x.shape == shape:
        return x
    if x.rank != len(shape) or any(shapes.unify(pair) is None for pair in zip(x.shape, shape, strict=True)):
        raise ShapeError(f"{reason}: {x.describe()}, but must be {shape}")
    return ASSUME.make(x, shape=shape, reason=reason)


def _stretchable(x: Node, axis: int, target: Size, reason: str) -> Node:
    """A slice of one, whose length is 0 or 1, with the length 1. It may be empty only where the target is."""
    x = assume_shape(x, shapes.replaced(x.shape, axis, sizes.minimum(x.shape[axis], 1)), reason)
    present = sizes.minimum(target, 1)
    x = slice_axis(x, axis, 0, present)
    return _zero_padded(x, axis, 0, 1 - present)


def fit_to(x: Node, shape: Shape, reason: str) -> Node:
    """`x` with each size either 1 or exactly that of `shape`, counted from the last axis."""
    tail = shape[len(shape) - x.rank :]
    for axis, (had, size) in enumerate(zip(x.shape, tail, strict=True)):
        if had != size and sizes.is_single(had) and not sizes.is_single(size):
            x = _stretchable(x, axis, size, reason)
    return assume_shape(x, tuple(1 if had == 1 else size for had, size in zip(x.shape, tail, strict=True)), reason)


def broadcast_to(x: Node, shape: Any) -> Node:
    """`x` repeated to fill `shape`."""
    wanted = shapes.as_shape(shape)
    if x.rank > len(wanted):
        raise ShapeError(f"broadcast_to: {x.describe('the tensor')}, which has more axes than {wanted}")
    x = fit_to(x, wanted, "broadcast_to")
    return x if x.shape == wanted else BROADCAST.make(x, shape=wanted)


def transpose(x: Node, axes: Sequence[int] | None = None) -> Node:
    """`x` with its axes in the given order; by default, reversed."""
    order = tuple(reversed(range(x.rank))) if axes is None else shapes.as_axes(axes, x.rank, "transpose")
    if len(order) != x.rank:
        raise ShapeError(f"transpose: {x.describe('the tensor')}, so {axes} must list all {x.rank} axes")
    if x.op is TRANSPOSE:
        x, order = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in order)
    return x if order == tuple(range(x.rank)) else TRANSPOSE.make(x, axes=order)


def moveaxis(x: Node, source: int, destination: int) -> Node:
    """`x` with one axis moved, and the others in their order."""
    order = list(range(x.rank))
    order.insert(shapes.as_axis(destination, x.rank, "moveaxis"), order.pop(shapes.as_axis(source, x.rank, "moveaxis")))
    return transpose(x, order)


def swapaxes(x: Node, axis1: int, axis2: int) -> Node:
    """`x` with two axes exchanged."""
    order = list(range(x.rank))
    first, second = (shapes.as_axis(axis, x.rank, "swapaxes") for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(x, order)


def expand_dims(x: Node, axis: int | Sequence[int]) -> Node:
    """`x` with new axes of length 1 at these positions of the result."""
    rank = x.rank + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = shapes.as_axes(axis, rank, "expand_dims"), iter(x.shape)
    return reshape(x, [1 if index in new else next(old) for index in range(rank)])


def unsqueeze(x: Node, dim: int) -> Node:
    """`x` with a new axis of length 1 at this position of the result."""
    return expand_dims(x, shapes.as_axis(dim, x.rank + 1, "unsqueeze"))


def flatten(x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    """`x` with the axes from `start_dim` to `end_dim`, inclusive, as one: by default, all of them."""
    first, last = (shapes.as_axis(axis, max(x.rank, 1), "flatten") for axis in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim} in {x.shape}")
    return reshape(x, (*x.shape[:first], sizes.product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def squeeze(x: Node, axis: Axes = None) -> Node:
    """`x` without some axes of length 1; by default, without all of them."""
    ones = [index for index, size in enumerate(x.shape) if size == 1 or sizes.is_single(size)]
    dropped = shapes.as_axes(ones if axis is None else axis, x.rank, "squeeze")
    x = assume_shape(x, tuple(1 if index in dropped else size for index, size in enumerate(x.shape)), "squeeze")
    return reshape(x, [size for index, size in enumerate(x.shape) if index not in dropped])


def slice_axis(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` elements along one axis, from `start`. Nothing is clamped: all of them must exist."""
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    return SLICE.make(x, axis=axis, start=start, length=length, step=step)


def flip(x: Node, axis: Axes = None) -> Node:
    """`x` in reverse order along some axes; by default, along all."""
    for index in shapes.as_axes(axis, x.rank, "flip"):
        x = slice_axis(x, index, x.shape[index] - 1, x.shape[index], -1)
    return x


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Node:
    """One value, repeated."""
    if isinstance(fill_value, Node):
        if dtype is not None and dtypes.as_dtype(dtype) != fill_value.dtype:
            raise ParameterError(f"full: the value is {fill_value.dtype}, not {dtype}: convert it with astype")
        return broadcast_to(fill_value, shape)
    if isinstance(fill_value, sizes.Symbolic):
        return broadcast_to(leaves.scalar(fill_value, dtypes.as_dtype(dtypes.INT64 if dtype is None else dtype)), shape)
    number = dtype is not None and np.ndim(fill_value) == 0
    value = leaves.scalar(fill_value, dtypes.as_dtype(dtype)) if number else leaves.constant(fill_value, dtype)
    return broadcast_to(value, shape)


def zeros_like(x: Node, dtype: Any = None) -> Node:
    """Zeros in the shape of `x`, and by default in its dtype."""
    return full(x.shape, 0, x.dtype if dtype is None else dtype)


def ones_like(x: Node, dtype: Any = None) -> Node:
    """Ones in the shape of `x`, and by default in its dtype."""
    return full(x.shape, 1, x.dtype if dtype is None else dtype)


def positions(shape: Shape, axis: int, dtype: dtypes.DType = dtypes.INT64) -> Node:
    """Each element's index along `axis`, in a form that broadcasts to `shape`."""
    return reshape(leaves.iota(shape[axis], dtype), (shape[axis],) + (1,) * (len(shape) - 1 - axis % len(shape)))


def unviewed(x: Node) -> Node:
    """The node whose elements `x` shows."""
    while x.op.family is Family.VIEW:
        x = x.inputs[0]
    return x
