"""Operators that make a tensor, read its shape, or give its elements another arrangement."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.importers.common import broadcasting, known
from basalt_compile.importers.common.parts import cut
from basalt_compile.importers.onnx import tensors
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call, Value
from basalt_compile.ops import assembly, leaves, selection, slicing, views
from basalt_compile.ops.arithmetic import absolute, equal, floor_divide, maximum, where
from basalt_compile.ops.elementwise import as_node, cast


def listed(call: Call, name: str, given: Node | None) -> Any:
    """Integers that were an attribute in early opsets and are an input in later ones; None if there are neither."""
    return call[name] if given is None else known.integers(given, f"its input {name}")


def axes_of(axes: list[int] | None, x: Node, call: Call) -> tuple[int, ...]:
    """Axes counted from the first; None means all."""
    return shapes.as_axes(axes, x.rank, call.operator)


@converter("Identity")
def _identity(call: Call, x: Value) -> Value:
    return x


@converter("Constant")
def _constant(call: Call) -> Node:
    kinds = {"value": None, "sparse_value": None, "value_float": "f4", "value_floats": "f4"}
    for name, dtype in (kinds | {"value_int": "i8", "value_ints": "i8"}).items():
        if (value := call[name]) is not None:
            array = np.asarray(value, dtype)  # a large one is a weight, whose name tells of its layer
            return tensors.constant(array, call.node.output[0] if array.size > known.MAX_FOLDED else None)
    raise UnsupportedError("the element type string is not supported")


@converter("ConstantOfShape")
def _constant_of_shape(call: Call, shape: Node) -> Node:
    value = tensors.constant(call.get("value", np.zeros(1, np.float32)).reshape(()))
    return views.broadcast_to(value, known.lengths(shape, "the shape"))


@converter("EyeLike")
def _eye_like(call: Call, x: Node) -> Node:
    ones = equal(views.positions(x.shape, 1) - views.positions(x.shape, 0), call["k"])
    return cast(ones, tensors.dtype_of(call["dtype"]) if call["dtype"] else x.dtype)


@converter("Range")
def _range(call: Call, start: Node, limit: Node, delta: Node) -> Node:
    start, limit, delta = (views.reshape(node, ()) for node in (start, limit, delta))
    values = [known.value(node) for node in (start, limit, delta)]
    if values[2] == 0:
        raise ParameterError("the step must not be 0")
    count: Size
    if dtypes.is_float(start.dtype) and all(value is not None for value in values):
        first, last, step = np.array(values, dtypes.FLOAT64)  # in float32, 1 / 0.01 would round down to 100
        count = max(math.ceil((last - first) / step), 0)
    elif dtypes.is_float(start.dtype) and any(value is not None and value % 1 for value in values):
        count = selection.steps_between(start, limit, delta)
    else:
        match known.sizes_or_data(assembly.stack([start, limit, delta]), "the range"):
            case [int() | Symbolic() as first, int() | Symbolic() as last, int(step)]:
                count = sizes.ceil_divide(sizes.maximum(last - first if step > 0 else first - last, 0), abs(step))
            case _:
                count = selection.steps_between(start, limit, delta)
    working = dtypes.computing(start.dtype)
    return cast(leaves.iota(count, working) * cast(delta, working) + cast(start, working), start.dtype)


@converter("Shape")
def _shape(call: Call, x: Node) -> Node:
    return known.from_sizes(x.shape[call["start"] : call["end"]])


@converter("Size")
def _size(call: Call, x: Node) -> Node:
    return leaves.scalar(x.count, dtypes.INT64)


@converter("Reshape")
def _reshape(call: Call, x: Node, shape: Node) -> Node:
    wanted = known.sizes_or_data(shape, "the shape")
    if not call["allowzero"]:
        if 0 in wanted[x.rank :]:
            raise ShapeError(f"a 0 in {wanted} copies a size that {x.shape} does not have")
        for axis, (had, size) in enumerate(zip(x.shape, wanted, strict=False)):
            wanted[axis] = where(equal(size, 0), had, size) if isinstance(size, Node) else had if size == 0 else size
    if -1 not in wanted and any(isinstance(size, Node) for size in wanted):  # one of those may be
        others = functools.reduce(operator.mul, (absolute(as_node(size, dtypes.INT64)) for size in wanted))
        rest = floor_divide(x.count, others)
        wanted = [where(equal(size, -1), rest, size) if isinstance(size, Node) else size for size in wanted]
    return views.reshape(x, [known.length(size) for size in wanted])


@converter("Flatten")
def _flatten(call: Call, x: Node) -> Node:
    axis = x.rank if call["axis"] == x.rank else shapes.as_axis(call["axis"], x.rank, "Flatten")
    return views.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@converter("Squeeze")
def _squeeze(call: Call, x: Node, axes: Node | None = None) -> Node:
    if (chosen := listed(call, "axes", axes)) is None:
        known.fixed(x.count, "which axes have length 1")
    return views.squeeze(x, chosen)


@converter("Unsqueeze")
def _unsqueeze(call: Call, x: Node, axes: Node | None = None) -> Node:
    return views.expand_dims(x, listed(call, "axes", axes))


@converter("Transpose")
def _transpose(call: Call, x: Node) -> Node:
    return views.transpose(x, call["perm"])


@converter("Expand")
def _expand(call: Call, x: Node, shape: Node) -> Node:
    given, lengths = known.sizes_or_data(shape, "the shape"), []
    for axis, size in enumerate(given, x.rank - len(given)):
        if isinstance(size, Node) and axis >= 0 and x.shape[axis] != 1:
            size = known.length(where(equal(size, 1), x.shape[axis], size))
            x = x if isinstance(x.shape[axis], int) else broadcasting.stretched(x, axis, size, "Expand")
        lengths.append(known.length(size))
    (x,), wanted = broadcasting.together([x], "Expand", tuple(lengths))
    if (common := shapes.broadcast(x.shape, wanted)) is None:
        raise ShapeError(f"{x.describe('the input')}, which does not broadcast with {wanted}")
    return views.broadcast_to(x, common)


@converter("Tile")
def _tile(call: Call, x: Node, repeats: Node) -> Node:
    return slicing.tile(x, known.lengths(repeats, "the repeats"))


@converter("Concat")
def _concatenate(call: Call, *parts: Node) -> Node:
    # PyTorch starts a cache as a tensor of shape (0,), and joins it to tensors of any rank.
    return assembly.concatenate([part for part in parts if part.shape != (0,)] or parts[:1], call["axis"])


@converter("Split")
def _split(call: Call, x: Node, split: Node | None = None) -> list[Node]:
    axis, count = shapes.as_axis(call["axis"], x.rank, "Split"), len(call.node.output)
    if lengths := call["split"] if split is None else known.lengths(split, "the lengths"):
        return cut(x, axis, lengths)
    if call["num_outputs"] is None or sizes.exact_quotient(x.shape[axis], count) is not None:
        return slicing.split(x, count, axis)
    part = sizes.ceil_divide(x.shape[axis], count)
    return slicing.split(x, [part * index for index in range(1, count)], axis)


@converter("Slice")
def _slice(call: Call, x: Node, *given: Node | None) -> Node:
    starts, ends, axes, steps = (*given, None, None, None, None)[:4]
    bounds = [call["starts"], call["ends"]]
    if starts and ends:
        both = known.sizes_or_data(assembly.concatenate([starts, ends]), "the bounds")
        bounds = [both[: len(both) // 2], both[len(both) // 2 :]]
    count = len(bounds[0])
    chosen = axes_of(listed(call, "axes", axes) or list(range(count)), x, call)
    strides = listed(call, "steps", steps) or [1] * count
    if not count == len(chosen) == len(strides):
        raise ShapeError("starts, ends, axes and steps must be equally long")
    for axis, start, end, step in zip(chosen, *bounds, strides, strict=True):
        if isinstance(start, Node) or isinstance(end, Node):
            start = maximum(start, -sizes.maximum(x.shape[axis], 1)) if step < 0 else start
            x = slicing.slice_by_data(x, axis, start, end, step)
            continue
        if step < 0 and isinstance(start, int) and start < 0:  # unlike Python, ONNX clamps this to the first element
            start = sizes.maximum(x.shape[axis] + start, 0)
        x = slicing.slice_range(x, axis, start, end, step)
    return x


def _signed(element: Size | Node) -> Size:
    if not isinstance(element, Node):
        return element
    return known.length(maximum(element, 0)) - known.length(maximum(-element, 0))


@converter("Pad")
def _pad(call: Call, x: Node, pads: Node | None = None, value: Node | None = None, axes: Node | None = None) -> Node:
    amounts = call["pads"] if pads is None else [*map(_signed, known.sizes_or_data(pads, "the pads"))]
    chosen = axes_of(listed(call, "axes", axes), x, call)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(amounts)}")
    pairs = dict(zip(chosen, zip(amounts, amounts[len(chosen) :], strict=False), strict=True))
    widths = [pairs.get(axis, (0, 0)) for axis in range(x.rank)]
    added = [(sizes.maximum(before, 0), sizes.maximum(after, 0)) for before, after in widths]

    def cropped(x: Node) -> Node:
        """What negative pads leave."""
        for axis, ((before, after), (first, last)) in enumerate(zip(widths, added, strict=True)):
            length = x.shape[axis] + before - first + after - last
            if isinstance(length, int) and length < 0:
                raise ShapeError(f"the pads {amounts} crop more than there is of axis {axis}")
            x = views.slice_axis(x, axis, first - before, length)
        return x

    if call["mode"] != "constant" and widths:
        return slicing.pad(cropped(x), added, call["mode"])
    return cropped(assembly.pad_constant(x, added, value if value and value.count != 0 else call.get("value", 0)))


@converter("Trilu")
def _triangle(call: Call, x: Node, k: Node | None = None) -> Node:
    return (slicing.triu if call["upper"] else slicing.tril)(x, views.reshape(k, ()) if k else 0)


@converter("DepthToSpace")
def _depth_to_space(call: Call, x: Node) -> Node:
    (batch, depth, height, width), block = x.shape, call["blocksize"]
    channels = depth // block**2
    if call["mode"] == "CRD":
        blocks = views.transpose(views.reshape(x, (batch, channels, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    else:
        blocks = views.transpose(views.reshape(x, (batch, block, block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    return views.reshape(blocks, (batch, channels, height * block, width * block))


@converter("SpaceToDepth")
def _space_to_depth(call: Call, x: Node) -> Node:
    (batch, channels, height, width), block = x.shape, call["blocksize"]
    blocks = views.reshape(x, (batch, channels, height // block, block, width // block, block))
    blocks = views.transpose(blocks, (0, 1, 3, 5, 2, 4) if call["mode"] == "CRD" else (0, 3, 5, 1, 2, 4))
    return views.reshape(blocks, (batch, channels * block**2, height // block, width // block))
