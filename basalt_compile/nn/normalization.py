"""Normalisation layers. As in PyTorch, gamma is called `weight` and starts at 1; beta is `bias` and starts at 0."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ErrorCode, ParameterError, ShapeError
from basalt_compile.frontend import functions
from basalt_compile.frontend.leaves import parameter, state
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.nn.arguments import positive
from basalt_compile.nn.module import Module
from basalt_compile.nn.state_dicts import Entry
from basalt_compile.ops import effects, leaves, normalization, views
from basalt_compile.ops.elementwise import cast, in_floats
from basalt_compile.ops.transcendental import sqrt


def _with_channels(layer: str, x: Node, channels: int) -> Node:
    if x.rank < 2 or shapes.unify([x.shape[1], channels]) is None:
        raise ShapeError(f"{layer} takes [batch, {channels}, ...], but {x.describe('the input')}")
    return views.assume_shape(x, shapes.replaced(x.shape, 1, channels), f"{layer}: the channels")


@lift
def _layer_norm(x: Node, gamma: Node | None, beta: Node | None, shape: tuple[int, ...], eps: float) -> Node:
    x = views.assume_shape(x, (*x.shape[: -len(shape)], *shape), f"LayerNorm: the last axes must be {shape}")
    if gamma is None:
        return normalization.normalize(x, tuple(range(-len(shape), 0)), eps)
    return normalization.layer_norm(x, gamma, beta, eps)


@lift
def _batch_norm(
    x: Node,
    gamma: Node | None,
    beta: Node | None,
    running_mean: Node,
    running_var: Node,
    *,
    eps: float,
    momentum: float,
    switch: effects.Switch,
) -> Node:
    axes = (0, *range(2, x.rank))
    count = sizes.product(x.shape[axis] for axis in axes)

    def spread(values: Node) -> Node:
        return normalization.per_channel(values, x, "batch norm")

    def from_batch(x: Node) -> Node:
        y = normalization.normalize(x, axes, eps)
        y = y if gamma is None or beta is None else y * spread(gamma) + spread(beta)
        mean, _, variance = normalization.moments(x, axes)
        n = leaves.scalar(count, x.dtype)
        for running, seen in ((running_mean, mean), (running_var, variance * (n / (n - 1)))):
            latest = cast(views.reshape(seen, running.shape), running.dtype)
            y = effects.with_update(y, running, (1 - momentum) * running + momentum * latest)
        message = "batch norm needs more than one value of each channel to train on: use a larger batch, or eval()"
        return effects.guard(y, leaves.scalar(count, dtypes.INT64) > 1, message, ErrorCode.SHAPE_MISMATCH)

    def from_stored(x: Node) -> Node:
        # The scale and shift depend on no input, so they are worked out once, not in each call.
        scale = (1 if gamma is None else gamma) / sqrt(running_var + eps)
        return x * spread(scale) + spread((0 if beta is None else beta) - running_mean * scale)

    return in_floats(x, lambda x: effects.by_mode(from_batch(x), from_stored(x), switch))


_checked_channels = lift(_with_channels)


def _last_axes(layer: str, normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    if not lengths:
        raise ParameterError(f"{layer}: normalized_shape needs at least one axis")
    return tuple(positive(length, f"{layer}: normalized_shape") for length in lengths)


class LayerNorm(Module):
    """Normalises over the last axes, whose sizes are `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = _last_axes("LayerNorm", normalized_shape)
        self.eps, self.elementwise_affine = normalization.check_eps(eps), bool(elementwise_affine)
        self.weight = parameter(np.ones(self.normalized_shape)) if elementwise_affine else None
        self.bias = parameter(np.zeros(self.normalized_shape)) if elementwise_affine and bias else None

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return _layer_norm(x, self.weight, self.bias, self.normalized_shape, self.eps)


class RMSNorm(Module):
    """Divides by the root of the mean square over the last axes. `eps` is the dtype's precision by default."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape = _last_axes("RMSNorm", normalized_shape)
        self.eps, self.elementwise_affine = (
            None if eps is None else normalization.check_eps(eps),
            bool(elementwise_affine),
        )
        self.weight = parameter(np.ones(self.normalized_shape)) if elementwise_affine else None

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return functions.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Normalises each sample of [batch, channels, ...] over each group of channels."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.num_groups = positive(num_groups, "GroupNorm: num_groups")
        self.num_channels = positive(num_channels, "GroupNorm: num_channels")
        if self.num_channels % self.num_groups:
            raise ParameterError(f"GroupNorm: {num_groups} groups do not divide {num_channels} channels")
        self.eps, self.affine = normalization.check_eps(eps), bool(affine)
        self.weight = parameter(np.ones(self.num_channels)) if affine else None
        self.bias = parameter(np.zeros(self.num_channels)) if affine else None

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        x = _checked_channels("GroupNorm", x, self.num_channels)
        return functions.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Module):
    _ranks: tuple[int, ...]

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True) -> None:
        layer = type(self).__name__
        self.num_features = positive(num_features, f"{layer}: num_features")
        if not isinstance(momentum, float | numbers.Real) or not 0 <= momentum <= 1:
            raise ParameterError(f"{layer}: momentum must be from 0 to 1, not {momentum!r}")
        self.eps, self.momentum, self.affine = normalization.check_eps(eps), float(momentum), bool(affine)
        self.weight = parameter(np.ones(self.num_features)) if affine else None
        self.bias = parameter(np.zeros(self.num_features)) if affine else None
        self.running_mean = state(np.zeros(self.num_features))
        self.running_var = state(np.ones(self.num_features))

    def forward(self, x: Tensor) -> Any:
        """Normalise by the batch's statistics in training, which updates the running ones; by those in inference."""
        layer = type(self).__name__
        x = _checked_channels(layer, x, self.num_features)
        if x.ndim not in self._ranks:
            raise ShapeError(f"{layer} takes {' or '.join(map(str, self._ranks))} axes, but the input is {x.shape}")
        stored = self.weight, self.bias, self.running_mean, self.running_var
        return _batch_norm(x, *stored, eps=self.eps, momentum=self.momentum, switch=self._switch)

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        return entries | {"num_batches_tracked": Entry(())}


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of [batch, channels] or [batch, channels, length] over the rest."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of [batch, channels, height, width] over the rest."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of [batch, channels, depth, height, width] over the rest."""

    _ranks = (5,)
