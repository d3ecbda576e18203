"""Views, and the operators that join, repeat and pad."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp.decompositions import unfold_backward

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common.parts import cut
from basalt_compile.importers.torch.converters.elementwise import operand
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.ops import arithmetic, assembly, bits, effects, indexing, leaves, slicing, views, windows
from basalt_compile.ops.elementwise import as_node, cast

aten = torch.ops.aten


@converter(
    *("view.default", "view_as", "_unsafe_view", "reshape", "reshape_as", "_reshape_alias"),
    *("flatten.using_ints", "unflatten.int", "unsqueeze", "squeeze"),
    *("prims::collapse_view", "prims::split_dim", "prims::squeeze"),
)
def _reshape(call: Call, x: Node, *_: Any) -> Node:
    return views.reshape(x, call.shape)


@converter("view.dtype")
def _reinterpret(call: Call, x: Node, dtype: Any) -> Node:
    return bits.bitcast(effects.stop_gradient(x), call.dtype)


@converter("expand", "expand_as", "broadcast_to")
def _expand(call: Call, x: Node, size: Any, implicit: bool = False) -> Node:
    return views.broadcast_to(x, call.shape)


@converter("permute")
def _permute(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return views.transpose(x, dims)


@converter("transpose.int", "t")
def _transpose(call: Call, x: Node, first: int = 0, second: int = -1) -> Node:
    return views.swapaxes(x, first, second) if x.rank else x


@converter("slice")
def _slice(call: Call, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Node:
    axis = dim % x.rank
    if call.symbols.unknown_axes(call.results[0]):
        by_data = isinstance(start, Node) or isinstance(end, Node)
        return (slicing.slice_by_data if by_data else slicing.slice_range)(x, axis, start, end, step)
    if isinstance(start, Node) or isinstance(end, Node):  # PyTorch has worked out the length from what is asserted
        first = as_node(start or 0, dtypes.INT64)
        places = leaves.iota(call.shape[axis]) * step + arithmetic.where(first < 0, first + x.shape[axis], first)
        return indexing.take(x, places, axis)
    exact = slicing.slice_range(x, axis, start, end, step)
    if exact.op is not views.SLICE or exact.inputs[0] is not x or exact.shape == call.shape:
        return exact
    # PyTorch may know a simpler form of the length, from the limits of the sizes.
    first = start if start is not None and sizes.never_negative(start) else exact.attrs["start"]
    return views.slice_axis(x, axis, first, call.shape[axis], step)


@converter("select.int")
def _select(call: Call, x: Node, dim: int, index: Any) -> Node:
    return slicing.getitem(x, (*[slice(None)] * (dim % x.rank), index))


@converter("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(call: Call, x: Node, lengths: Any, dim: int = 0) -> list[Node]:
    axis = dim % x.rank
    return cut(x, axis, [call.symbols.shape(result)[axis] for result in call.results])


@converter("unbind.int")
def _unbind(call: Call, x: Node, dim: int = 0) -> list[Node]:
    x = views.assume_shape(x, shapes.replaced(x.shape, dim % x.rank, len(call.results)), "unbind")
    return [_select(call, x, dim, index) for index in range(len(call.results))]


def _places(shape: Shape, strides: Sequence[Size], offset: Size) -> Node:
    steps = [views.positions(shape, axis) * stride for axis, stride in enumerate(strides)]
    return arithmetic.add_all([leaves.scalar(offset, dtypes.INT64), *steps])


@converter("diagonal")
def _diagonal(call: Call, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    pair = [dim1 % x.rank, dim2 % x.rank]
    x = views.transpose(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    rows, columns = x.shape[-2:]
    flat = views.reshape(x, (*x.shape[:-2], rows * columns))
    places = _places(call.shape[-1:], [columns + 1], offset if offset > 0 else -offset * columns)
    return indexing.take(flat, places, -1)


@converter("unfold")
def _unfold(call: Call, x: Node, dim: int, size: Size, step: Size) -> Node:
    if not x.rank:
        return views.reshape(x, call.shape)
    axis = dim % x.rank
    if not (isinstance(size, int) and isinstance(step, int) and size):
        return views.moveaxis(indexing.take(x, _places((call.shape[axis], size), (step, 1), 0), axis), axis + 1, -1)
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    line = views.reshape(x, (sizes.product(outer), x.shape[axis], sizes.product(inner)))
    frames = windows.windows(line, windows.Window((size,), (step,), (1,)))
    return views.moveaxis(views.reshape(frames, (*outer, *frames.shape[1:3], *inner)), axis + 1, -1)


@decomposition("unfold_backward")
def _overlap_add(frames: torch.Tensor, input_sizes: Sequence[Any], dim: int, size: Any, step: Any) -> Any:
    """`istft` leaves its window to be broadcast, for which PyTorch's own rule takes each place of a frame in turn."""
    if not input_sizes or frames.ndim != len(input_sizes) + 1:
        return NotImplemented
    axis = dim % len(input_sizes)
    shape = [*input_sizes[:axis], frames.shape[axis], *input_sizes[axis + 1 :], size]
    return unfold_backward(frames.expand(shape), input_sizes, dim, size, step)


@converter("as_strided")
def _as_strided(call: Call, whole: Node, *_: Any) -> Node:
    """It reads the storage, so `whole` is the value of the tensor that owns that."""
    owner, result, number = call.memory.storage(call.arguments[0]).owner, call.results[0], call.symbols.number
    strides = [number(stride) for stride in owner.stride()]
    order = sorted(range(whole.rank), key=lambda axis: -sizes.estimate(strides[axis]) if strides[axis] != 0 else 0)
    laid = views.transpose(whole, order)
    dense = shapes.dense_strides(laid.shape)
    offset, steps = number(result.storage_offset()) - number(owner.storage_offset()), [*map(number, result.stride())]
    last = offset + sum((size - 1) * step for size, step in zip(call.shape, steps, strict=True))
    outside = any(isinstance(gap, int) and gap < 0 for gap in (offset, whole.count - 1 - last))
    if outside or any(
        whole.shape[axis] != 1 and strides[axis] != step for axis, step in zip(order, dense, strict=True)
    ):
        raise UnsupportedError("it reads memory that lies outside an input, or between its elements")
    return indexing.take(views.reshape(laid, (whole.count,)), _places(call.shape, steps, offset), 0)


def _writing_through(view: Any) -> Any:
    def scatter(x: torch.Tensor, source: torch.Tensor, *settings: Any) -> torch.Tensor:
        result = x.clone()
        view(result, *settings).copy_(source)
        return result

    return scatter


for _name in ("slice", "select", "diagonal"):
    decomposition(f"{_name}_scatter")(_writing_through(getattr(aten, _name)))


@converter("cat")
def _cat(call: Call, tensors: Sequence[Node], dim: int = 0) -> Node:
    # An empty vector may be joined to anything.
    return assembly.concatenate([cast(x, call.dtype) for x in tensors if x.count != 0], dim)


@converter("stack")
def _stack(call: Call, tensors: Sequence[Node], dim: int = 0) -> Node:
    return assembly.stack([cast(x, call.dtype) for x in tensors], dim)


@converter("flip")
def _flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return views.flip(x, dims) if x.rank else x


@converter("roll")
def _roll(call: Call, x: Node, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Node:
    y = x if dims and x.rank else views.reshape(x, (x.count,))
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis, length = dim % y.rank, y.shape[dim]
        kept = length - shift % length
        y = assembly.concatenate(
            [views.slice_axis(y, axis, kept, length - kept), views.slice_axis(y, axis, 0, kept)], axis
        )
    return views.reshape(y, x.shape)


@converter("repeat")
def _repeat(call: Call, x: Node, counts: Sequence[Size]) -> Node:
    return slicing.tile(x, counts)


@converter("repeat_interleave.self_int")
def _repeat_each(call: Call, x: Node, count: Size, dim: int | None = None, output_size: Any = None) -> Node:
    return slicing.repeat(x, count, dim if x.rank else None)


@converter("constant_pad_nd")
def _pad(call: Call, x: Node, widths: Sequence[Size], value: Any = 0) -> Node:
    """The widths start from the last axis, and a negative one crops."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * x.rank][: x.rank][::-1]
    added = [(sizes.maximum(before, 0), sizes.maximum(after, 0)) for before, after in pairs]
    y = assembly.pad_constant(x, added, operand(value, x.dtype))
    for axis, (before, after) in enumerate(pairs):
        y = views.slice_axis(y, axis, sizes.maximum(-before, 0), x.shape[axis] + before + after)
    return y


@converter("tril", "triu")
def _triangle(call: Call, x: Node, diagonal: Size = 0) -> Node:
    return getattr(slicing, call.name)(x, diagonal)
