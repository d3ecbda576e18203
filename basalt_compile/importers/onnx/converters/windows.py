"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, convolution, indexing, leaves, pooling, reductions, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.arithmetic import absolute, equal, isnan, where
from basalt_compile.ops.elementwise import cast, in_floats
from basalt_compile.ops.transcendental import power
from basalt_compile.ops.windows import Padding, Window


def window_of(call: Call, kernel: Sequence[Size]) -> Window:
    """The window that a node's attributes describe."""
    taps = [known.fixed(size, "the kernel's size") for size in kernel]
    if not taps:
        raise ShapeError("the input must be [batch, channels, sides...], and the kernel must have a size for each side")
    return sliding.as_window(call.operator, len(taps), taps, call["strides"] or 1, call["dilations"] or 1)


def _halves(totals: Sequence[Size], extra_at_end: bool) -> Padding:
    pairs = [(total // 2, total - total // 2) for total in totals]
    return tuple(pairs if extra_at_end else [(after, before) for before, after in pairs])


def padding_of(call: Call, window: Window, sides: Shape) -> Padding:
    """(before, after) for each side, from `pads` or `auto_pad`."""
    mode = call["auto_pad"] or "NOTSET"
    if len(sides) != window.rank:
        raise ShapeError(f"the kernel has {window.rank} sides, but the input has {len(sides)}")
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        totals = [a + b for a, b in sliding.as_padding(call.operator, "same", window, sides)]
        return _halves(totals, mode == "SAME_UPPER")
    pads = (call["pads"] if mode == "NOTSET" else None) or [0] * 2 * window.rank
    if mode not in ("NOTSET", "VALID") or len(pads) != 2 * window.rank:
        raise ParameterError(f"auto_pad {mode!r} with the pads {pads} is not a padding of {window.rank} sides")
    return tuple(zip(pads[: window.rank], pads[window.rank :], strict=True))


@converter("Conv")
def convolve(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    """A convolution with the node's attributes."""
    known.fixed(weight.count, "the weight's shape")
    window = window_of(call, weight.shape[2:])
    padding = padding_of(call, window, x.shape[2:])
    return convolution.conv(
        x, weight, bias, stride=window.stride, padding=padding, dilation=window.dilation, groups=call["group"]
    )


@converter("ConvTranspose")
def _convolve_transposed(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    window = window_of(call, weight.shape[2:])
    padding, extra = padding_of(call, window, x.shape[2:]), call["output_padding"] or [0] * window.rank
    moves = list(zip(x.shape[2:], window.stride, window.spans, extra, strict=True))
    if call["output_shape"] or call["auto_pad"].startswith("SAME"):
        wanted = (call["output_shape"] or [side * step for side, step, _, _ in moves])[-window.rank :]
        totals = [
            (n - 1) * step + span + more - side for (n, step, span, more), side in zip(moves, wanted, strict=True)
        ]
        totals = [known.fixed(total, "the padding") for total in totals]
        # A result that is asked to be larger than the windows reach has zeros at its end.
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
        padding = _halves([max(total, 0) for total in totals], call["auto_pad"] == "SAME_UPPER")
    options = {"stride": window.stride, "dilation": window.dilation, "groups": call["group"]}
    return convolution.conv_transpose(x, weight, bias, padding=padding, output_padding=extra, **options)


def _pool_options(call: Call, x: Node) -> dict[str, Any]:
    window = window_of(call, call["kernel_shape"])
    return {
        "kernel": window.kernel,
        "stride": window.stride,
        "padding": padding_of(call, window, x.shape[2:]),
        "dilation": window.dilation,
        "ceil_mode": bool(call["ceil_mode"]) and call["auto_pad"] in ("NOTSET", ""),
    }


def _patches(call: Call, x: Node, fill: Any) -> tuple[Node, Window]:
    """[batch, positions..., taps..., channels]."""
    window, _, widths = pooling.plan(call.operator, x, **_pool_options(call, x))
    return sliding.windows(sliding.pad_sides(sliding.channels_last(x), widths, fill), window), window


def _peak_positions(call: Call, x: Node, peaks: Node) -> Node:
    """Where in the flattened input each window's first maximum is."""
    values, window = _patches(call, x, 0)
    places, _ = _patches(call, views.reshape(leaves.iota(x.count), x.shape), x.count)
    found = equal(values, views.expand_dims(sliding.channels_last(peaks), window.tap_axes)) | isnan(values)
    first = sliding.channels_first(reductions.min(where(found, places, x.count), window.tap_axes))
    if not call["storage_order"]:
        return first
    sides = x.shape[2:]
    steps = zip(sides, shapes.dense_strides(sides), shapes.dense_strides(sides[::-1])[::-1], strict=True)
    terms = [arithmetic.remainder(arithmetic.floor_divide(first, old), side) * new for side, old, new in steps]
    return arithmetic.add_all([first - arithmetic.remainder(first, sizes.product(sides)), *terms])


@converter("MaxPool")
def _max_pool(call: Call, x: Node) -> list[Node]:
    peaks = pooling.max_pool(x, **_pool_options(call, x))
    return [peaks, _peak_positions(call, x, peaks)] if call.wants(1) else [peaks]


@converter("AveragePool")
def _average_pool(call: Call, x: Node) -> Node:
    """What `ceil_mode` makes a window overhang is not counted, as in PyTorch and ONNX Runtime."""
    options = _pool_options(call, x)
    if call["count_include_pad"] and max(options["dilation"]) > 1:
        _, asked, whole = pooling.plan(call.operator, x, **options)
        if any(
            total != given and sizes.never_negative(total - given)
            for (_, given), (_, total) in zip(asked, whole, strict=True)
        ):
            raise UnsupportedError(
                "runtimes disagree on count_include_pad where a dilated window overhangs the padding"
            )
    return pooling.avg_pool(x, **options, count_include_pad=bool(call["count_include_pad"]))


@converter("LpPool")
def _lp_pool(call: Call, x: Node) -> Node:
    def norm(x: Node) -> Node:
        patches, window = _patches(call, power(absolute(x), call["p"]), 0)
        return sliding.channels_first(power(reductions.sum(patches, window.tap_axes), 1 / call["p"]))

    return in_floats(x, norm)


@converter("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call, x: Node) -> Node:
    pool = reductions.max if call.operator == "GlobalMaxPool" else reductions.mean
    return pool(x, range(2, x.rank), keepdims=True)


@converter("GlobalLpPool")
def _global_lp_pool(call: Call, x: Node) -> Node:
    p, sides = call["p"], range(2, x.rank)
    return in_floats(x, lambda x: power(reductions.sum(power(absolute(x), p), sides, keepdims=True), 1 / p))


@converter("MaxUnpool")
def _max_unpool(call: Call, x: Node, indices: Node, output_shape: Node | None = None) -> Node:
    window = window_of(call, call["kernel_shape"])
    moves = zip(x.shape[2:], window.stride, window.kernel, padding_of(call, window, x.shape[2:]), strict=True)
    shape = [*x.shape[:2], *((n - 1) * step + taps - before - after for n, step, taps, (before, after) in moves)]
    if output_shape is not None:
        shape = known.size_list(output_shape, "the output's shape")
    zeros = views.full((sizes.product(shape),), 0, x.dtype)
    places = indexing.checked(views.flatten(indices), zeros.count, "MaxUnpool: an index", from_end=False)
    return views.reshape(indexing.scatter(zeros, places, views.flatten(x), 0, "set"), shape)


@converter("Col2Im")
def _columns_to_image(call: Call, x: Node, image_shape: Node, block_shape: Node) -> Node:
    sides = tuple(known.size_list(image_shape, "the image's shape"))
    window = window_of(call, known.size_list(block_shape, "the block's shape"))
    padding = padding_of(call, window, sides)
    padded, rank = sliding.padded_sides(sides, padding), window.rank
    blocks = views.reshape(
        x, (x.shape[0], x.shape[1] // math.prod(window.kernel), *window.kernel, *window.positions(padded))
    )
    patches = views.transpose(blocks, [0, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank), 1])
    wide = cast(patches, dtypes.computing(x.dtype))
    image = sliding.crop_sides(sliding.overlap_add(wide, window, padded), padding)
    return cast(sliding.channels_first(image), x.dtype)
