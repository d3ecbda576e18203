"""Operators that only move elements. They move codes as they are."""

from __future__ import annotations

import itertools
from typing import Any

import tflite

from basalt_compile.errors import ShapeError, UnsupportedError
from basalt_compile.graph import shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.common.parts import cut
from basalt_compile.importers.tflite import coding
from basalt_compile.importers.tflite.converters.elementwise import activation
from basalt_compile.importers.tflite.converters.reductions import one_axis
from basalt_compile.importers.tflite.registry import converter
from basalt_compile.importers.tflite.scope import Call
from basalt_compile.ops import assembly, leaves, slicing, views
from basalt_compile.ops.elementwise import cast


def sizes_in(vector: Node, count: int, what: str) -> list[Size]:
    """The sizes in an input that must have this many."""
    if vector.count != count:
        raise ShapeError(f"{what} must be {count} numbers, but is {vector.shape}")
    return known.size_list(vector, what)


def _pairs(table: Node, count: int, what: str) -> list[tuple[Size, Size]]:
    flat = sizes_in(table, 2 * count, what)
    return list(zip(flat[::2], flat[1::2], strict=True))


@converter("RESHAPE", on_codes=True)
def _reshape(call: Call, x: Node, shape: Node | None = None) -> Node:
    if shape is not None and shape.rank == 1:
        return views.reshape(x, known.size_list(shape, "the shape"))
    return views.reshape(x, [] if call["NewShape"] in (0, [0]) else call["NewShape"])  # old files' scalar is [0]


@converter("SQUEEZE", on_codes=True)
def _squeeze(call: Call, x: Node) -> Node:
    return views.squeeze(
        x, sorted({shapes.as_axis(axis, x.rank, "SQUEEZE") for axis in call["SqueezeDims"] or ()}) or None
    )


@converter("EXPAND_DIMS", on_codes=True)
def _expand_dims(call: Call, x: Node, axis: Node) -> Node:
    return views.expand_dims(x, one_axis(axis, x.rank + 1, call))


@converter("TRANSPOSE", on_codes=True)
def _transpose(call: Call, x: Node, axes: Node) -> Node:
    return views.transpose(x, known.integers(axes, "the permutation"))


@converter("REVERSE_V2", on_codes=True)
def _reverse(call: Call, x: Node, axes: Node) -> Node:
    return views.flip(x, known.integers(axes, "the axes"))


@converter("BROADCAST_TO", on_codes=True)
def _broadcast(call: Call, x: Node, shape: Node) -> Node:
    return views.broadcast_to(x, known.size_list(shape, "the shape"))


@converter("FILL", on_codes=True)
def _fill(call: Call, shape: Node, value: Node) -> Node:
    return _broadcast(call, value, shape)


@converter("TILE", on_codes=True)
def _tile(call: Call, x: Node, multiples: Node) -> Node:
    return slicing.tile(x, sizes_in(multiples, x.rank, "the multiples"))


@converter("SHAPE", on_codes=True)
def _shape(call: Call, x: Node) -> Node:
    return cast(known.from_sizes(x.shape), call.output.dtype)


@converter("RANK", on_codes=True)
def _rank(call: Call, x: Node) -> Node:
    return leaves.scalar(x.rank, call.output.dtype)


@converter("BROADCAST_ARGS")
def _broadcast_shapes(call: Call, a: Node, b: Node) -> Node:
    first, second = (tuple(known.size_list(x, "a shape")) for x in (a, b))
    if (shape := shapes.broadcast(first, second)) is None:
        raise ShapeError(f"{first} and {second} do not broadcast")
    return known.from_sizes(shape)


@converter("RANGE")
def _range(call: Call, start: Node, stop: Node, step: Node) -> Node:
    def bound(x: Node) -> Any:
        return (
            sizes_in(x, 1, "a bound")[0] if x.dtype.kind == "i" else known.array(views.reshape(x, ()), "a bound").item()
        )

    return slicing.arange(bound(start), bound(stop), bound(step), dtype=start.dtype)


@converter("CONCATENATION", "PACK", on_codes=True)
def _join(call: Call, first: Node, *others: Node) -> Node:
    if activation(call) != "NONE":
        raise UnsupportedError("a fused activation is not supported here, as in LiteRT")
    parts = [coding.recoded(x, call.input(at), call.output) for at, x in enumerate((first, *others))]
    return (assembly.stack if call.operator.name == "PACK" else assembly.concatenate)(parts, call["Axis"])


@converter("UNPACK", on_codes=True)
def _unpack(call: Call, x: Node) -> list[Node]:
    axis = shapes.as_axis(call["Axis"], x.rank, "UNPACK")
    return [views.squeeze(part, axis) for part in slicing.split(x, len(call.operator.outputs), axis)]


@converter("SPLIT", on_codes=True)
def _split(call: Call, axis: Node, x: Node) -> list[Node]:
    return slicing.split(x, len(call.operator.outputs), one_axis(axis, x.rank, call))


@converter("SPLIT_V", on_codes=True)
def _split_unevenly(call: Call, x: Node, lengths: Node, axis: Node) -> list[Node]:
    along, given = one_axis(axis, x.rank, call), sizes_in(lengths, len(call.operator.outputs), "the lengths")
    rest = x.shape[along] - sum(length for length in given if length != -1)
    return cut(x, along, shapes.as_shape([rest if length == -1 else length for length in given]))


@converter("STRIDED_SLICE", on_codes=True)
def _strided_slice(call: Call, x: Node, begin: Node, end: Node, strides: Node) -> Node:
    steps, key = known.integers(strides, "the strides"), list[Any]()
    starts, stops = sizes_in(begin, len(steps), "the start"), sizes_in(end, len(steps), "the end")
    for at, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        masks = {
            name for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis") if call[f"{name}Mask"] >> at & 1
        }
        if masks & {"Ellipsis", "NewAxis"}:
            key.append(... if "Ellipsis" in masks else None)
        elif "ShrinkAxis" in masks:
            key.append(0 if "Begin" in masks else start)
        else:
            stop = start + stop if call["Offset"] else stop
            key.append(slice(None if "Begin" in masks else start, None if "End" in masks else stop, step))
    return slicing.getitem(x, tuple(key))


def _padded(call: Call, x: Node, widths: list[tuple[Size, Size]]) -> Node:
    zero = coding.parameters(call.output)[1] if call.output.is_quantized else 0
    return slicing.pad(x, widths, constant_values=zero)


@converter("PAD", "PADV2", on_codes=True)
def _pad(call: Call, x: Node, widths: Node, value: Node | None = None) -> Node:
    pairs = _pairs(widths, x.rank, "the padding")
    return _padded(call, x, pairs) if value is None else slicing.pad(x, pairs, constant_values=views.reshape(value, ()))


@converter("MIRROR_PAD", on_codes=True)
def _mirror_pad(call: Call, x: Node, widths: Node) -> Node:
    return slicing.pad(x, _pairs(widths, x.rank, "the padding"), call.choice("Mode", tflite.MirrorPadMode).lower())


def _image_and_block(call: Call, x: Node) -> tuple[Size, ...]:
    if x.rank != 4 or call["BlockSize"] < 1:
        raise ShapeError(f"it needs images and a positive block size, but has {x.shape} and {call['BlockSize']}")
    return (*x.shape, call["BlockSize"])


@converter("SPACE_TO_DEPTH", on_codes=True)
def _space_to_depth(call: Call, x: Node) -> Node:
    batch, height, width, channels, block = _image_and_block(call, x)
    blocks = views.swapaxes(views.reshape(x, (batch, height // block, block, width // block, block, channels)), 2, 3)
    return views.reshape(blocks, (*blocks.shape[:3], block * block * channels))


@converter("DEPTH_TO_SPACE", on_codes=True)
def _depth_to_space(call: Call, x: Node) -> Node:
    batch, height, width, channels, block = _image_and_block(call, x)
    blocks = views.swapaxes(views.reshape(x, (batch, height, width, block, block, channels // (block * block))), 2, 3)
    return views.reshape(blocks, (batch, height * block, width * block, blocks.shape[-1]))


def _blocks(x: Node, block: Node) -> list[int]:
    steps = known.integers(block, "the block's shape")
    if not 0 < len(steps) < x.rank or min(steps) < 1:
        raise ShapeError(f"blocks of {steps} do not suit {x.shape}")
    return steps


@converter("SPACE_TO_BATCH_ND", on_codes=True)
def _space_to_batch(call: Call, x: Node, block: Node, widths: Node) -> Node:
    count = len(steps := _blocks(x, block))
    x = _padded(call, x, [(0, 0), *_pairs(widths, count, "the padding"), *[(0, 0)] * (x.rank - 1 - count)])
    sides, rest = [side // step for side, step in zip(x.shape[1:], steps, strict=False)], x.shape[1 + count :]
    split = views.reshape(x, (x.shape[0], *itertools.chain(*zip(sides, steps, strict=True)), *rest))
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, split.rank)]
    return views.reshape(views.transpose(split, order), (sizes.product(steps) * x.shape[0], *sides, *rest))


@converter("BATCH_TO_SPACE_ND", on_codes=True)
def _batch_to_space(call: Call, x: Node, block: Node, crops: Node) -> Node:
    count = len(steps := _blocks(x, block))
    batch, sides = x.shape[0] // sizes.product(steps), [a * b for a, b in zip(x.shape[1:], steps, strict=False)]
    split = views.reshape(x, (*steps, batch, *x.shape[1:]))
    pairs = itertools.chain(*((count + 1 + at, at) for at in range(count)))
    joined = views.transpose(split, [count, *pairs, *range(2 * count + 1, split.rank)])
    cuts = zip(_pairs(crops, count, "the crops"), sides, strict=True)
    key = (slice(None), *(slice(before, side - after) for (before, after), side in cuts))
    return slicing.getitem(views.reshape(joined, (batch, *sides, *x.shape[1 + count :])), key)
