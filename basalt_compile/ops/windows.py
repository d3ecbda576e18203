"""Sliding windows over channels-last tensors, [batch, sides..., channels]: the view, and its adjoint."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import rules, shapes, sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import MAX_TENSOR_BYTES, Family, Node, Op
from basalt_compile.graph.shapes import Requirement, Shape
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.ops import assembly, views

Steps = tuple[int, ...]
Padding = tuple[tuple[Size, Size], ...]


@rules.record
@dataclass(frozen=True)
class Window:
    """How a window moves along each spatial axis."""

    kernel: Steps
    stride: Steps
    dilation: Steps

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel)

    @property
    def spans(self) -> Steps:
        """The lengths that one window covers."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    @property
    def tap_axes(self) -> Steps:
        """Where the taps are in [batch, positions..., taps..., channels]."""
        return tuple(range(1 + self.rank, 1 + 2 * self.rank))

    def check_fits(self, sides: Shape) -> None:
        """Refuse a saved file's window that cannot slide over these sides."""
        parts = (self.kernel, self.stride, self.dilation)
        rules.expect(sides and all(len(steps) == len(sides) for steps in parts), "the window's axes do not fit")
        steps = (step for steps in parts for step in steps)
        rules.expect(all(0 < step <= MAX_TENSOR_BYTES for step in steps), "a window's step is out of range")
        rules.check_shape(self.spans)

    def positions(self, sides: Shape) -> Shape:
        """How many windows fit along each side."""
        return tuple((side - span) // step + 1 for side, span, step in zip(sides, self.spans, self.stride, strict=True))

    def over(self, layout: Layout) -> Layout:
        """[batch, sides..., channels] as [batch, positions..., taps..., channels]."""
        (batch, *sides, channels), (outer, *strides, inner) = layout.shape, layout.strides
        moves = [
            stride * step for steps in (self.stride, self.dilation) for stride, step in zip(strides, steps, strict=True)
        ]
        return Layout(
            (batch, *self.positions(tuple(sides)), *self.kernel, channels), (outer, *moves, inner), layout.offset
        )

    def require(self, sides: Shape, op: str) -> Iterator[Requirement]:
        """That a window fits in the padded sides."""
        for side, span in zip(sides, self.spans, strict=True):
            yield Requirement(
                side, ">=", span, (f"{op}: a window of {self.spans} must fit in the padded input, ", sides)
            )


def per_axis(value: Any, rank: int, what: str) -> Steps:
    """A positive integer for each spatial axis, from one for all or from a sequence."""
    steps = tuple(shapes.as_integer(item, what) for item in (value if isinstance(value, Sequence) else [value] * rank))
    if len(steps) != rank or min(steps) < 1:
        raise ParameterError(f"{what} must be a positive integer, or {rank} of them, not {value!r}")
    return steps


def as_window(op: str, rank: int, kernel: Any, stride: Any, dilation: Any) -> Window:
    """The window that a user's arguments describe."""
    named = {"the kernel size": kernel, "the stride": stride, "the dilation": dilation}
    return Window(*(per_axis(value, rank, f"{op}: {what}") for what, value in named.items()))


def as_padding(op: str, padding: Any, window: Window, sides: Shape) -> Padding:
    """(before, after) for each axis, from 'valid', 'same', a number, or a number or a pair for each axis."""
    if padding == "same":
        reach = zip(sides, window.spans, window.stride, strict=True)
        totals = [
            sizes.maximum((sizes.ceil_divide(side, step) - 1) * step + span - side, 0) for side, span, step in reach
        ]
        return tuple((total // 2, total - total // 2) for total in totals)
    problem = f"{op}: the padding must be 'valid', 'same', or sizes that are not negative for {window.rank} axes"
    if isinstance(padding, str) and padding != "valid":
        raise ParameterError(f"{problem}, not {padding!r}")
    padding = 0 if padding == "valid" else padding
    items = padding if isinstance(padding, Sequence) else [padding] * window.rank
    pairs = [item if isinstance(item, Sequence) else (item, item) for item in items]
    if len(pairs) != window.rank or any(len(pair) != 2 for pair in pairs):
        raise ParameterError(f"{problem}, not {padding!r}")

    def width(value: Any) -> Size:
        if not isinstance(value, Symbolic) and shapes.as_integer(value, f"{op}: the padding") < 0:
            raise ParameterError(f"{problem}, not {padding!r}")
        return shapes.as_size(value)

    return tuple((width(before), width(after)) for before, after in pairs)


def padded_sides(sides: Shape, padding: Padding) -> Shape:
    """The sides once they are padded."""
    return tuple(before + side + after for side, (before, after) in zip(sides, padding, strict=True))


def check_fit(op: str, window: Window, sides: Shape) -> None:
    """Refuse a window that is known not to fit."""
    for requirement in window.require(sides, op):
        if (
            isinstance(requirement.left, int)
            and isinstance(requirement.right, int)
            and requirement.left < requirement.right
        ):
            raise ShapeError(requirement.reason)


def pad_sides(x: Node, padding: Padding, value: Any = 0) -> Node:
    """`x` padded along its spatial axes. A width that is a negative number crops."""
    cropped = [tuple(-min(width, 0) if isinstance(width, int) else 0 for width in pair) for pair in padding]
    added = [(before + first, after + last) for (before, after), (first, last) in zip(padding, cropped, strict=True)]
    return crop_sides(assembly.pad_constant(x, [(0, 0), *added, (0, 0)], value), tuple((a, b) for a, b in cropped))


def crop_sides(x: Node, padding: Padding) -> Node:
    """`x` without the padding of its spatial axes."""
    for axis, (before, after) in enumerate(padding, 1):
        x = views.slice_axis(x, axis, before, x.shape[axis] - before - after)
    return x


def _sources(shape: Any, window: Window) -> Array:
    """For each element of the windows, its position in the flattened tensor."""
    layout: Any = window.over(Layout.dense(shape))
    grids = np.indices(layout.shape, sparse=True)
    return np.broadcast_to(sum(grid * stride for grid, stride in zip(grids, layout.strides, strict=True)), layout.shape)


def _overlap_add_reference(x: Array, window: Window, sides: tuple[int, ...]) -> Array:
    result = np.zeros((x.shape[0], *sides, x.shape[-1]), np.float64 if x.dtype.kind == "f" else x.dtype)
    np.add.at(result.reshape(-1), _sources(result.shape, window), x)
    return result


def _valid_windows(x: Node, *, window: Window) -> None:
    window.check_fits(x.shape[1:-1])


WINDOWS = views.View(
    "windows",
    Family.VIEW,
    infer=lambda x, window: (window.over(Layout.dense(x.shape)).shape, x.dtype),
    reference=lambda x, window: x.reshape(-1)[_sources(x.shape, window)],
    gradient=lambda g, y, x: overlap_add(g, y.attrs["window"], x.shape[1:-1]),
    requires=lambda node: node.attrs["window"].require(node.inputs[0].shape[1:-1], "windows"),
    restride=lambda node, layout: node.attrs["window"].over(layout),
    valid=_valid_windows,
)


def _valid_overlap_add(x: Node, *, window: Window, sides: Shape) -> None:
    rules.check_computable(x)
    window.check_fits(sides)
    rules.expect(x.shape[1:-1] == (*window.positions(sides), *window.kernel), f"{x} is not the windows over {sides}")


OVERLAP_ADD = Op(
    "overlap_add",
    Family.STANDALONE,
    infer=lambda x, window, sides: ((x.shape[0], *sides, x.shape[-1]), x.dtype),
    reference=_overlap_add_reference,
    gradient=lambda g, y, x: windows(g, y.attrs["window"]),
    valid=_valid_overlap_add,
)


def windows(x: Node, window: Window) -> Node:
    """[batch, sides..., channels] as [batch, positions..., taps..., channels], with nothing copied."""
    return WINDOWS.make(x, window=window)


def overlap_add(x: Node, window: Window, sides: Shape) -> Node:
    """The adjoint of `windows`: each element is added where its window took it from."""
    if not window.kernel == window.stride == window.spans:
        return OVERLAP_ADD.make(x, window=window, sides=sides)
    # Windows that tile the tensor need only be put side by side.
    pairs = [axis for position, tap in enumerate(window.tap_axes, 1) for axis in (position, tap)]
    covered = [count * taps for count, taps in zip(x.shape[1:], window.kernel, strict=False)]
    tiled = views.reshape(views.transpose(x, [0, *pairs, x.rank - 1]), (x.shape[0], *covered, x.shape[-1]))
    return pad_sides(tiled, tuple((0, side - length) for side, length in zip(sides, covered, strict=True)))


def channels_last(x: Node) -> Node:
    """[batch, channels, sides...] as [batch, sides..., channels]."""
    return views.moveaxis(x, 1, -1)


def channels_first(x: Node) -> Node:
    """The inverse of `channels_last`."""
    return views.moveaxis(x, -1, 1)
