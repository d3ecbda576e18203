"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.common import known
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import convolution, leaves, pooling, reductions, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.elementwise import cast


def _each(values: Any, rank: int) -> list[Any]:
    """A setting for each side, from one for all."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * rank if len(listed) == 1 else listed


def _rank(call: Call) -> int:
    return next(int(letter) for letter in call.name if letter.isdigit())


def _batched(x: Node, rank: int) -> Node:
    return views.reshape(x, (1,) * (rank + 2 - x.rank) + x.shape)


def _unbatched(y: Node, x: Node) -> Node:
    return views.reshape(y, y.shape[y.rank - x.rank :])


@converter("convolution", "_convolution")
def _convolution(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *tuning: Any,
) -> Node:
    rank = weight.rank - 2
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    options = {name: _each(value, rank) for name, value in given.items()}
    if transposed:
        return convolution.conv_transpose(
            x, weight, bias, output_padding=_each(output_padding, rank), groups=groups, **options
        )
    return convolution.conv(x, weight, bias, groups=groups, **options)


@converter("conv1d", "conv2d", "conv3d")
def _conv(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    rank = _rank(call)
    if call.operator._overloadname == "padding":
        padding = "same" if padding == "same" else 0
    options: dict[str, Any] = {"stride": _each(stride, rank), "dilation": _each(dilation, rank), "groups": groups}
    widths = padding if padding == "same" else _each(padding, rank)
    return _unbatched(convolution.conv(_batched(x, rank), weight, bias, padding=widths, **options), x)


def _window(rank: int, kernel: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    taps = [known.fixed(size, "the kernel's size") for size in _each(kernel, rank)]
    return {
        "kernel": taps,
        "stride": _each(stride or taps, rank),
        "padding": _each(padding, rank),
        "ceil_mode": ceil_mode,
    }


@converter(*(f"max_pool{rank}d{suffix}" for rank in (1, 2, 3) for suffix in ("", "_with_indices")))
def _max_pool(
    call: Call, x: Node, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Node]:
    rank = _rank(call)
    options, images = _window(rank, kernel, stride, padding, ceil_mode), _batched(x, rank)
    options["dilation"] = _each(dilation, rank)
    results = [pooling.max_pool(images, **options)]
    if len(call.results) == 2:
        window, _, widths = pooling.plan(call.name, images, **options)
        numbered = views.reshape(leaves.iota(sizes.product(x.shape[-rank:])), (1, 1, *x.shape[-rank:]))
        values, places = (
            sliding.windows(sliding.pad_sides(sliding.channels_last(each), widths, fill), window)
            for each, fill in ((images, dtypes.extremes(x.dtype)[0]), (numbered, -1))
        )
        results.append(sliding.channels_first(pooling.peak_places(numbered.count, values, places, window.tap_axes)))
    return [_unbatched(result, x) for result in results]


@converter("avg_pool1d", "avg_pool2d", "avg_pool3d")
def _avg_pool(
    call: Call,
    x: Node,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Node:
    rank = _rank(call)
    options, images = _window(rank, kernel, stride, padding, ceil_mode), _batched(x, rank)
    if divisor is None:
        wide = images if dtypes.is_float(x.dtype) else cast(images, dtypes.FLOAT64)
        return _unbatched(pooling.avg_pool(wide, count_include_pad=count_include_pad, **options), x)
    window, _, widths = pooling.plan(call.name, images, dilation=1, **options)
    patches = sliding.windows(sliding.pad_sides(sliding.channels_last(images), widths), window)
    return _unbatched(sliding.channels_first(reductions.sum(patches, window.tap_axes) / divisor), x)


def _sides(call: Call) -> Shape:
    return call.shape[-_rank(call) :]


@converter(*(f"{prefix}adaptive_avg_pool{rank}d" for rank in (1, 2, 3) for prefix in ("", "_")))
def _adaptive_avg_pool(call: Call, x: Node, size: Any) -> Node:
    return pooling.adaptive_avg_pool(call.working(x), _sides(call))


@converter("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, x: Node, size: Any) -> list[Node]:
    return pooling.adaptive_max_pool(x, _sides(call))
