"""Reductions, norms of vectors, and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.converters.elementwise import log_add_exp
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.ops import arithmetic, indexing, reductions, views
from basalt_compile.ops.arithmetic import absolute, equal, isnan, where
from basalt_compile.ops.custom_gradients import with_gradient
from basalt_compile.ops.effects import stop_gradient
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.scan import scan
from basalt_compile.ops.transcendental import power, sqrt


def axes_of(x: Node, dim: Any) -> tuple[int, ...]:
    """The axes that `dim` names. None and an empty list mean all; a single number has none, whatever is named."""
    listed = dim if isinstance(dim, list | tuple) else [] if dim is None else [dim]
    return tuple(axis % x.rank for axis in listed) if listed and x.rank else tuple(range(x.rank))


def with_axis(x: Node, dim: int) -> tuple[Node, int]:
    """A tensor and one of its axes. PyTorch lets a single number have an axis."""
    x = x if x.rank else views.reshape(x, 1)
    return x, dim % x.rank


@converter("sum", "prod", "mean", "amax", "amin", "max.default", "min.default")
def _reduce(call: Call, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    reduce = getattr(reductions, {"amax": "max", "amin": "min"}.get(call.name, call.name))
    return reduce(call.working(cast(x, call.dtype)), axes_of(x, dim), keepdims=keepdim)


@converter("any", "all")
def _truth(call: Call, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    return getattr(reductions, call.name)(x, () if dim == [] else axes_of(x, dim), keepdims=keepdim)


@converter("argmax", "argmin")
def _position(call: Call, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    return getattr(reductions, call.name)(x, dim if x.rank else None, keepdims=keepdim)


def chosen(call: Call, x: Node, places: Node, axis: int) -> list[Node]:
    """The elements at one place along an axis, and those places. Only they get a gradient, even among ties."""
    values = indexing.take_along_axis(x, places, axis)
    return [views.reshape(node, call.shape) for node in (values, places)]


@converter("max.dim", "min.dim")
def _extreme(call: Call, x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    x, axis = with_axis(x, dim)
    return chosen(call, x, getattr(reductions, f"arg{call.name}")(x, axis, keepdims=True), axis)


def _root(x: Node, root: Callable[[Node], Node] = sqrt) -> Node:
    """At 0, where the slope is infinite, PyTorch's gradient is 0."""
    return where(equal(x, 0), 0, root(where(equal(x, 0), 1, x)))


@converter(*(f"{name}.correction" for name in ("var", "std", "var_mean", "std_mean")))
def _spread(call: Call, x: Node, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> list[Node]:
    x, axes = call.working(x), axes_of(x, dim)
    count, lost = sizes.product(x.shape[axis] for axis in axes), 1 if correction is None else correction
    if isinstance(lost, int) or lost.is_integer():
        variance = reductions.var(x, axes, ddof=int(lost), keepdims=keepdim)
    else:
        variance = (
            reductions.var(x, axes, keepdims=keepdim) * count / arithmetic.maximum(as_node(count, x.dtype) - lost, 0)
        )
    spread = _root(variance) if call.name.startswith("std") else variance
    return [spread, reductions.mean(x, axes, keepdims=keepdim)][: len(call.results)]


def vector_norm(x: Node, order: float, axes: tuple[int, ...], keepdim: bool = False) -> Node:
    """The p-norm over some axes. Zeros get no gradient."""
    if order == 0:
        return reductions.sum(cast(arithmetic.not_equal(x, 0), x.dtype), axes, keepdims=keepdim)
    if math.isinf(order):
        return (reductions.max if order > 0 else reductions.min)(absolute(x), axes, keepdims=keepdim)
    if order == 1:
        return reductions.sum(absolute(x), axes, keepdims=keepdim)
    if order == 2:
        return _root(reductions.sum(x * x, axes, keepdims=keepdim))
    total = reductions.sum(
        power(absolute(where(equal(x, 0), stop_gradient(x), x)), float(order)), axes, keepdims=keepdim
    )
    if order > 0:
        return _root(total, lambda total: power(total, 1 / order))
    return power(where(arithmetic.isinf(total), stop_gradient(total), total), 1 / order)


@converter("linalg_vector_norm", "norm")
def _norm(call: Call, x: Node, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Node:
    if x.count == 0:
        return views.full(call.shape, 0, call.dtype)
    return vector_norm(call.working(x), 2 if order is None else order, axes_of(x, dim), keepdim)


@decomposition("dist")
def _dist(a: torch.Tensor, b: torch.Tensor, order: float = 2) -> torch.Tensor:
    return torch.linalg.vector_norm(a - b, order)


@converter("cdist", "_cdist_forward")
def _cdist(call: Call, a: Node, b: Node, order: float = 2, mode: Any = None) -> Node:
    gaps = views.expand_dims(call.working(a), -2) - views.expand_dims(call.working(b), -3)
    if gaps.count == 0:
        return views.full(call.shape, 0, call.dtype)
    norm = vector_norm(gaps, order, (gaps.rank - 1,))
    if order != math.inf:
        return norm
    largest = equal(absolute(gaps), views.expand_dims(norm, -1))  # each of which gets the whole gradient
    return with_gradient(
        stop_gradient(norm), gaps, lambda g: where(largest, views.expand_dims(g, -1) * arithmetic.sign(gaps), 0)
    )


@decomposition("pdist", "_pdist_forward")
def _pdist(x: torch.Tensor, order: float = 2) -> torch.Tensor:
    rows, columns = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return torch.cdist(x, x, order)[rows, columns]


@converter("cumsum")
def _cumsum(call: Call, x: Node, dim: int) -> Node:
    return indexing.cumsum(*with_axis(cast(x, call.dtype), dim))


def _running(combine: Callable[[Node, Node], Node], x: Node, axis: int, start: Any) -> Node:
    steps = views.moveaxis(x, axis, 0)
    first = views.full(steps.shape[1:], start, x.dtype)
    _, (totals,) = scan(lambda carried, items: ([total := combine(carried[0], items[0])], [total]), [first], [steps])
    return views.moveaxis(totals, 0, axis)


@converter("cumprod")
def _cumprod(call: Call, x: Node, dim: int) -> Node:
    return _running(arithmetic.multiply, *with_axis(call.working(cast(x, call.dtype)), dim), 1)


@converter("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(call: Call, x: Node, dim: int) -> Node:
    return _running(log_add_exp, *with_axis(cast(x, dtypes.FLOAT64), dim), -math.inf)


@converter("cummax", "cummin")
def _running_extreme(call: Call, x: Node, dim: int) -> list[Node]:
    """Of equal values, the last is the one that is named."""
    x, axis = with_axis(call.working(x), dim)
    combine, end = (arithmetic.maximum, 0) if call.name == "cummax" else (arithmetic.minimum, 1)
    best = _running(combine, stop_gradient(x), axis, dtypes.extremes(x.dtype)[end])
    records = where(equal(x, best) | isnan(x), views.positions(x.shape, axis), 0)
    return chosen(call, x, _running(arithmetic.maximum, records, axis, 0), axis)
