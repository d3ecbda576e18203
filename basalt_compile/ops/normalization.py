"""Layer, RMS and group norm, and the statistics that batch norm shares with them."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, rules, shapes, sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Axes
from basalt_compile.ops import reductions, slicing, views
from basalt_compile.ops.activations import relu
from basalt_compile.ops.composite import composite
from basalt_compile.ops.elementwise import cast, in_floats
from basalt_compile.ops.reductions import SUM
from basalt_compile.ops.transcendental import sqrt


def _average(x: Node, axes: tuple[int, ...], share: int) -> Node:
    """The mean over `axes` and over each run of `share` channels. It is given per channel, to load as vectors."""
    total, count = SUM.make(x, axes=axes), sizes.product(x.shape[axis] for axis in axes)
    if share == 1:
        return total / count
    runs = SUM.make(views.reshape(total, (x.shape[0], x.shape[1] // share, share)), axes=(2,))
    return views.reshape(slicing.repeat(runs / (count * share), share, 2), total.shape)


def moments(x: Node, axes: tuple[int, ...], share: int = 1) -> tuple[Node, Node, Node]:
    """The mean, `x` less the mean, and the variance.

    A mean that dwarfs the spread is not exact in float32, so what it leaves over is measured and taken off too.
    """
    rough = _average(x, axes, share)
    near = x - rough
    rest = _average(near, axes, share)
    return rough + rest, near - rest, relu(_average(near * near, axes, share) - rest * rest)


def _parts(x: Node, axes: tuple[int, ...], share: int, eps: float) -> tuple[Node, Node]:
    _, centred, variance = moments(x, axes, share)
    return centred, 1 / sqrt(variance + eps)


def _normalize(x: Node, **attrs: Any) -> Node:
    centred, scale = _parts(x, **attrs)
    return centred * scale


def _gradient(g: Node, y: Node, x: Node) -> Node:
    axes, share = y.attrs["axes"], y.attrs["share"]
    return _parts(x, **y.attrs)[1] * (g - _average(g, axes, share) - y * _average(g * y, axes, share))


def _reference(x: Array, axes: tuple[int, ...], share: int, eps: float) -> Any:
    wide = x.astype(np.float64)
    if share != 1:
        wide = wide.reshape(x.shape[0], x.shape[1] // share, share, *x.shape[2:])
        axes = (2, *(axis + 1 for axis in axes))
    if not x.size:
        return x
    return ((wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + eps)).reshape(x.shape)


def _valid_normalize(x: Node, *, axes: tuple[int, ...], share: int, eps: float) -> None:
    rules.check_float_reduction(x, axes=axes)
    rules.expect(0 <= eps < math.inf, f"eps is {eps}")
    if share != 1:
        rules.expect(x.rank >= 2 and axes == tuple(range(2, x.rank)), "groups of channels need all the spatial axes")
        rules.expect(share > 1 and x.shape[1] % share == 0, f"runs of {share} do not divide the channels")


NORMALIZE = composite("normalize", _normalize, reference=_reference, gradient=_gradient, valid=_valid_normalize)


def check_eps(eps: float) -> float:
    """`eps`, if a norm can use it."""
    if not isinstance(eps, numbers.Real) or not 0 <= eps < math.inf:
        raise ParameterError(f"eps must be finite and not negative, not {eps!r}")
    return float(eps)


def normalize(x: Node, axis: Axes, eps: float, share: int = 1) -> Node:
    """(x - mean) / sqrt(variance + eps) over some axes, and over each run of `share` channels along axis 1."""
    axes = tuple(sorted(shapes.as_axes(axis, x.rank, "normalize")))
    return in_floats(x, lambda x: NORMALIZE.make(x, axes=axes, share=share, eps=check_eps(eps)))


def per_channel(values: Node, x: Node, what: str) -> Node:
    """A value for each channel, in a form that broadcasts to [batch, channels, ...]."""
    values = views.assume_shape(values, x.shape[1:2], f"{what} needs a value for each channel")
    return views.reshape(values, x.shape[1:2] + (1,) * (x.rank - 2))


def layer_norm(x: Node, gamma: Node | None, beta: Node | None, eps: float = 1e-5) -> Node:
    """Normalise over as many last axes as `gamma` has, then scale by `gamma` and shift by `beta`."""
    count = next((given.rank for given in (gamma, beta) if given is not None), 1)
    if not 1 <= count <= x.rank:
        raise ShapeError(f"layer_norm: gamma has {count} axes, but {x.describe('the input')}")
    y = normalize(x, tuple(range(x.rank - count, x.rank)), eps)
    reason = "layer_norm: gamma and beta must match the input's last axes"
    y = y if gamma is None else y * views.assume_shape(gamma, x.shape[-count:], reason)
    return y if beta is None else y + views.assume_shape(beta, x.shape[-count:], reason)


def inverse_rms(x: Node, axis: int, eps: float) -> Node:
    """One over the root of the mean square, along the axes from this one on, in the dtype of arithmetic."""
    wide = cast(x, dtypes.computing(x.dtype))
    return 1 / sqrt(reductions.mean(wide * wide, range(axis, x.rank), keepdims=True) + eps)


def rms_norm(x: Node, normalized_shape: Any, weight: Node | None = None, eps: float | None = None) -> Node:
    """`x` over the root of its mean square along the last axes, times `weight`. `eps` is the dtype's by default."""
    shape = shapes.as_shape(normalized_shape)
    if not 1 <= len(shape) <= x.rank:
        raise ShapeError(f"rms_norm: the last axes must be {shape}, but {x.describe('the input')}")

    def scaled(x: Node) -> Node:
        y = x * inverse_rms(x, x.rank - len(shape), float(np.finfo(x.dtype).eps) if eps is None else check_eps(eps))
        return y if weight is None else y * views.assume_shape(weight, shape, "rms_norm: the weight")

    x = views.assume_shape(x, (*x.shape[: -len(shape)], *shape), f"rms_norm: the last axes must be {shape}")
    return in_floats(x, scaled)


def group_norm(x: Node, groups: int, gamma: Node | None, beta: Node | None, eps: float = 1e-5) -> Node:
    """Normalise [batch, channels, ...] over each group of channels, then scale and shift each channel."""
    channels = x.shape[1] if x.rank >= 2 else None
    if not isinstance(channels, int):
        raise ShapeError(f"group_norm: the input must be [batch, channels, ...] with fixed channels, not {x.shape}")
    if shapes.as_integer(groups, "group_norm: groups") < 1 or channels % groups:
        raise ParameterError(f"group_norm: {groups} groups do not divide {channels} channels")
    y = normalize(x, tuple(range(2, x.rank)), eps, max(channels // groups, 1))
    y = y if gamma is None else y * per_channel(gamma, x, "group_norm: gamma")
    return y if beta is None else y + per_channel(beta, x, "group_norm: beta")
