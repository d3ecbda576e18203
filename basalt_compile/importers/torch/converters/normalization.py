"""Layer, group, instance and batch norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from basalt_compile.errors import ErrorCode
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import effects, leaves, normalization, reductions, views
from basalt_compile.ops.effects import by_mode, stop_gradient
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.normalization import normalize, per_channel
from basalt_compile.ops.transcendental import sqrt


def _affine(y: Node, weight: Node | None, bias: Node | None) -> Node:
    y = y if weight is None else y * cast(weight, y.dtype)
    return y if bias is None else y + cast(bias, y.dtype)


def _by_channel(y: Node, weight: Node | None, bias: Node | None) -> Node:
    return _affine(y, *(None if each is None else per_channel(each, y, "a norm") for each in (weight, bias)))


def _statistics(call: Call, x: Node, axes: Sequence[int], eps: float) -> list[Node]:
    """The mean and the inverse of the deviation, which the native forms of the operators return for their backward."""
    if len(call.results) == 1:
        return []
    mean, _, variance = normalization.moments(x if "group" in call.name else stop_gradient(x), tuple(axes))
    return [views.reshape(each, call.symbols.shape(call.results[1])) for each in (mean, 1 / sqrt(variance + eps))]


@converter("layer_norm", "native_layer_norm")
def _layer_norm(
    call: Call,
    x: Node,
    shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    *tuning: Any,
) -> list[Node]:
    x, axes = call.working(x), range(x.rank - len(shape), x.rank)
    return [_affine(_normalized(x, axes, eps), weight, bias), *_statistics(call, x, axes, eps)]


def _normalized(x: Node, axes: Sequence[int], eps: float, share: int = 1) -> Node:
    """PyTorch also takes a negative eps."""
    if eps >= 0 or share != 1:
        return normalize(x, tuple(axes), eps, share)
    _, centred, variance = normalization.moments(x, tuple(axes))
    return centred / sqrt(variance + eps)


@converter("rms_norm")
def _rms_norm(call: Call, x: Node, shape: Any, weight: Node | None = None, eps: float | None = None) -> Node:
    return normalization.rms_norm(call.working(x), shape, weight, eps)


@converter("group_norm")
def _group_norm(
    call: Call,
    x: Node,
    groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    *tuning: Any,
) -> Node:
    x, share = call.working(x), x.shape[1] // groups
    if x.rank > 2 and eps >= 0 and isinstance(share, int):
        return _by_channel(normalize(x, tuple(range(2, x.rank)), eps, share), weight, bias)
    grouped = views.reshape(x, (x.shape[0], groups, sizes.product(x.shape[1:]) // groups))
    return _by_channel(views.reshape(_normalized(grouped, [2], eps), x.shape), weight, bias)


@converter("native_group_norm")
def _native_group_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: Any,
    channels: Any,
    area: Any,
    groups: int,
    eps: float,
) -> list[Node]:
    grouped = views.reshape(call.working(x), (batch, groups, channels * area // groups))
    return [_group_norm(call, x, groups, weight, bias, eps), *_statistics(call, grouped, [2], eps)]


def _from_stored(x: Node, weight: Node | None, bias: Node | None, stored: Sequence[Node], eps: float) -> Node:
    """The scale and the shift depend on no input, so they are worked out once, and not in each call."""
    mean, variance = (cast(stop_gradient(each), x.dtype) for each in stored)
    scale = _affine(1 / sqrt(variance + eps), weight, None)
    return _by_channel(x, scale, _affine(-mean * scale, None, bias))


def _tracked(
    x: Node,
    axes: Sequence[int],
    weight: Node | None,
    bias: Node | None,
    stored: Sequence[Any],
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Node, list[Node]]:
    """A norm that may keep running statistics, and their next values. One that is training follows the mode."""
    if not training:
        return _from_stored(x, weight, bias, stored, eps), []
    y = _by_channel(_normalized(x, axes, eps), weight, bias)
    if None in stored:
        return y, []
    count = sizes.product(x.shape[axis] for axis in axes)
    if not isinstance(count, int):
        message = "a norm needs more than one value of each channel to train on: use a larger batch, or eval()"
        y = effects.guard(y, leaves.scalar(count, dtypes.INT64) > 1, message, ErrorCode.SHAPE_MISMATCH)
    mean, _, variance = normalization.moments(x, tuple(axes))
    unbiased = variance * (leaves.scalar(count, x.dtype) / (count - 1))
    latest = [stop_gradient(reductions.mean(each, (0, *range(2, x.rank)))) for each in (mean, unbiased)]
    moved = [cast((1 - momentum) * old + momentum * new, old.dtype) for old, new in zip(stored, latest, strict=True)]
    return by_mode(y, _from_stored(x, weight, bias, stored, eps)), list(map(by_mode, moved, stored))


@converter(
    "batch_norm",
    "instance_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
)
def _batch_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    *tuning: Any,
) -> list[Node]:
    x, axes = call.working(x), [*([] if call.name == "instance_norm" else [0]), *range(2, x.rank)]
    y, moved = _tracked(x, axes, weight, bias, [mean, variance], training, momentum, eps)
    if training:
        saved = _statistics(call, x, axes, eps)
    else:
        saved = [views.full(call.symbols.shape(each), 0, x.dtype) for each in call.results[1:3]]
    if call.name.endswith("functional"):
        return [y, *saved, *(moved or [mean, variance])]
    for tensor, value in zip(call.arguments[3:5], moved, strict=False):
        call.memory.write(tensor, value)
    return [y, *saved]


@converter("_native_batch_norm_legit.no_stats")
def _batch_norm_untracked(call: Call, x: Node, weight: Any, bias: Any, *settings: Any) -> list[Node]:
    return _batch_norm(call, x, weight, bias, None, None, *settings)


@converter("_native_batch_norm_legit_no_training")
def _batch_norm_stored(
    call: Call, x: Node, weight: Any, bias: Any, mean: Node, variance: Node, *settings: Any
) -> list[Node]:
    return _batch_norm(call, x, weight, bias, mean, variance, False, *settings)


@converter("_batch_norm_with_update")
def _batch_norm_updating(
    call: Call, x: Node, weight: Any, bias: Any, mean: Node, variance: Node, *settings: Any
) -> list[Node]:
    return [*_batch_norm(call, x, weight, bias, mean, variance, True, *settings), views.full(0, 0, "uint8")]
