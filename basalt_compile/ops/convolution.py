"""Convolution over any number of spatial axes. Users' tensors are channels-first; the work is done channels-last."""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.ops import assembly, reductions, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.composite import Composite
from basalt_compile.ops.contraction import contract
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.windows import Padding, Window, channels_first, channels_last

# Here x is [batch, sides..., groups * inputs], and a filter w is [groups, taps..., inputs, outputs].


def _by_group(x: Node, groups: Any) -> Node:
    """[..., groups * channels] as [groups, ..., channels]."""
    return views.moveaxis(views.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups)), -2, 0)


def _from_groups(x: Node) -> Node:
    return views.reshape(views.moveaxis(x, 0, -2), (*x.shape[1:-1], x.shape[0] * x.shape[-1]))


def is_depthwise(w: Node) -> bool:
    """Whether each of a filter's groups has one input and one output."""
    return w.shape[0] != 1 and w.shape[-2:] == (1, 1)


def depthwise_taps(w: Node) -> Node:
    """[taps..., channels], copied so that the channels can be loaded as vectors."""
    return assembly.copy(views.moveaxis(views.reshape(w, w.shape[:-2]), 0, -1))


def _convolve(x: Node, w: Node, window: Window, padding: Padding) -> Node:
    patches = sliding.windows(sliding.pad_sides(x, padding), window)
    if is_depthwise(w):
        return reductions.reduce(reductions.SUM, patches * depthwise_taps(w), window.tap_axes)
    return _from_groups(contract(_by_group(patches, w.shape[0]), w, 1, window.rank + 1))


def _transposed(g: Node, w: Node, window: Window, padding: Padding, sides: Shape) -> Node:
    """The adjoint of a convolution of an input with these sides."""
    if set(window.stride) == {1} and shapes.is_static(width for pair in padding for width in pair):
        flipped = views.swapaxes(views.flip(w, range(1, 1 + window.rank)), -1, -2)
        full = tuple((span - 1 - a, span - 1 - b) for span, (a, b) in zip(window.spans, padding, strict=True))
        return CONVOLUTION.make(g, flipped, window=window, padding=full)
    if is_depthwise(w):
        patches = views.expand_dims(g, window.tap_axes) * depthwise_taps(w)
    else:
        patches = _from_groups(contract(_by_group(g, w.shape[0]), views.moveaxis(w, -1, 1), 1, 1))
    return sliding.crop_sides(sliding.overlap_add(patches, window, sliding.padded_sides(sides, padding)), padding)


def _gradient(g: Node, y: Node, x: Node, w: Node) -> tuple[Node, Node]:
    window, padding = y.attrs["window"], y.attrs["padding"]
    patches, leading = sliding.windows(sliding.pad_sides(x, padding), window), window.rank + 1
    if is_depthwise(w):
        sums = reductions.reduce(reductions.SUM, patches * views.expand_dims(g, window.tap_axes), range(leading))
        of_filter = views.reshape(views.moveaxis(sums, -1, 0), w.shape)
    else:
        order = [0, *range(1 + leading, 1 + 2 * leading), *range(1, 1 + leading)]
        rows = views.transpose(_by_group(patches, w.shape[0]), order)
        of_filter = contract(rows, _by_group(g, w.shape[0]), 1, leading)
    return _transposed(g, w, window, padding, x.shape[1:-1]), of_filter


def _infer(x: Node, w: Node, window: Window, padding: Padding) -> tuple[Shape, DType]:
    positions = window.positions(sliding.padded_sides(x.shape[1:-1], padding))
    return (x.shape[0], *positions, w.shape[0] * w.shape[-1]), x.dtype


def _reference(x: Array, w: Array, window: Window, padding: Any) -> Array:
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    x = np.pad(x.astype(wide), [(0, 0), *np.maximum(padding, 0), (0, 0)])
    x = x[(slice(None), *(slice(-min(before, 0), min(after, 0) or None) for before, after in padding))]
    positions: Any = window.positions(x.shape[1:-1])
    result = np.zeros((x.shape[0], *positions, w.shape[0], w.shape[-1]), wide)
    for tap in np.ndindex(*window.kernel):
        moves = zip(tap, window.dilation, window.stride, positions, strict=True)
        seen = x[(slice(None), *(slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, gap, step, n in moves))]
        grouped = seen.reshape(*seen.shape[:-1], w.shape[0], w.shape[-2])
        result += np.einsum("...gi,gio->...go", grouped, w[(slice(None), *tap)].astype(wide), optimize=True)
    return result.reshape(*result.shape[:-2], w.shape[0] * w.shape[-1])


def _valid_convolution(x: Node, w: Node, *, window: Window, padding: Padding) -> None:
    rules.check_computable(x, w)
    window.check_fits(x.shape[1:-1])
    rules.expect(len(padding) == window.rank, "the padding has the wrong number of axes")
    rules.expect(
        w.rank == window.rank + 3 and w.shape[1:-2] == window.kernel, f"the filter {w} does not fit the window"
    )
    rules.expect(
        shapes.is_static(w.shape) and w.shape[0] * w.shape[-2] == x.shape[-1], f"{w} does not fit the channels"
    )
    rules.expect(w.shape[0] != 0, "there are no groups")


CONVOLUTION = Composite(
    "convolution",
    Family.COMPOSITE,
    _infer,
    _reference,
    _gradient,
    requires=lambda node: node.attrs["window"].require(
        sliding.padded_sides(node.inputs[0].shape[1:-1], node.attrs["padding"]), "convolution"
    ),
    expand=_convolve,
    valid=_valid_convolution,
)


def _as_filter(op: str, x: Node, weight: Node, groups: int) -> Node:
    """A user's [groups * outputs, inputs, taps...] as [groups, taps..., inputs, outputs]."""
    if x.rank < 3 or weight.rank != x.rank or not shapes.is_static(weight.shape):
        raise ShapeError(
            f"{op}: the input must be [batch, channels, sides...] and the weight of the same rank, with fixed sizes, "
            f"but {x.describe('the input')} and {weight.describe('the weight')}"
        )
    if shapes.as_integer(groups, f"{op}: groups") < 1 or weight.shape[0] % groups:
        raise ParameterError(f"{op}: {groups} groups do not divide the {weight.shape[0]} channels of the weight")
    grouped = views.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    return views.transpose(grouped, [0, *range(3, grouped.rank), 2, 1])


def _with_channels(op: str, x: Node, weight: Node, channels: Any) -> Node:
    if shapes.unify([x.shape[1], channels]) is None:
        raise ShapeError(
            f"{op}: {weight.describe('the weight')}, which takes {channels} channels, but {x.describe('the input')}"
        )
    return channels_last(views.assume_shape(x, shapes.replaced(x.shape, 1, channels), op))


def _finish(op: str, y: Node, bias: Node | None, dtype: DType) -> Node:
    if bias is not None:
        y = y + views.assume_shape(bias, y.shape[-1:], f"{op}: the bias needs a value for each output channel")
    return channels_first(cast(y, dtype) if y.dtype == dtypes.computing(dtype) else y)


def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    """Convolve [batch, in, sides...] with a weight of [out, in / groups, taps...]. Padding may be uneven."""
    op, stored = f"conv{x.rank - 2}d", dtypes.promote(x.dtype, weight.dtype)
    w = cast(_as_filter(op, x, weight, groups), dtypes.computing(stored))
    x = cast(_with_channels(op, x, weight, groups * weight.shape[1]), w.dtype)
    window = sliding.as_window(op, x.rank - 2, weight.shape[2:], stride, dilation)
    widths = sliding.as_padding(op, padding, window, x.shape[1:-1])
    sliding.check_fit(op, window, sliding.padded_sides(x.shape[1:-1], widths))
    return _finish(op, CONVOLUTION.make(x, w, window=window, padding=widths), bias, stored)


def conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    """The adjoint of `conv`, with a weight of [in, out / groups, taps...]. `padding` is cut from the result."""
    op, stored = f"conv_transpose{x.rank - 2}d", dtypes.promote(x.dtype, weight.dtype)
    w = cast(_as_filter(op, x, weight, groups), dtypes.computing(stored))
    x = cast(_with_channels(op, x, weight, weight.shape[0]), w.dtype)
    window = sliding.as_window(op, x.rank - 2, weight.shape[2:], stride, dilation)
    if padding == "same":
        raise ParameterError(f"{op}: give the padding as numbers")
    widths, extra = (sliding.as_padding(op, value, window, ()) for value in (padding, output_padding))
    reach = tuple(
        (n - 1) * step + span for n, step, span in zip(x.shape[1:], window.stride, window.spans, strict=False)
    )
    # What output_padding adds is first taken back from the padding; the rest is zeros.
    cut = tuple((before, after - more) for (before, after), (_, more) in zip(widths, extra, strict=True))
    zeros = tuple((0, -min(after, 0) if isinstance(after, int) else 0) for _, after in cut)
    cut = tuple((before, after + more) for (before, after), (_, more) in zip(cut, zeros, strict=True))
    sides = tuple(length - before - after for length, (before, after) in zip(reach, cut, strict=True))
    if any(isinstance(side, int) and side < 1 for side in sides):
        raise ShapeError(f"{op}: a padding of {padding} leaves nothing of the result, whose sides are {reach}")
    return _finish(op, sliding.pad_sides(_transposed(x, w, window, cut, sides), zeros), bias, stored)


def check_sides(op: str, x: Node, count: int) -> Node:
    """`x`, if it has this many spatial axes."""
    if x.rank != count + 2:
        raise ShapeError(f"{op}: the input must have {count + 2} axes, [batch, channels, sides...], but is {x.shape}")
    return x


def conv1d(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    """Convolve [batch, in, length] with a weight of [out, in / groups, taps]."""
    return conv(
        check_sides("conv1d", x, 1), weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def conv2d(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    """Convolve [batch, in, height, width] with a weight of [out, in / groups, kh, kw]."""
    return conv(
        check_sides("conv2d", x, 2), weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def conv3d(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    """Convolve [batch, in, depth, height, width] with a weight of [out, in / groups, kd, kh, kw]."""
    return conv(
        check_sides("conv3d", x, 3), weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def conv_transpose2d(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    """The adjoint of `conv2d`, with a weight of [in, out / groups, kh, kw]."""
    options = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    return conv_transpose(check_sides("conv_transpose2d", x, 2), weight, bias, groups=groups, **options)
