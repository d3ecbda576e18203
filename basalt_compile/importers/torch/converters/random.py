"""Dropout and random draws. The draws are Basalt's own, with the distributions of PyTorch's."""

from __future__ import annotations

import math
from typing import Any

from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.torch.registry import Call, converter
from basalt_compile.ops import activations, indexing, random, views
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.effects import by_mode, stop_gradient
from basalt_compile.ops.elementwise import cast

SELU_FLOOR = -1.7580993408473766  # the limit of selu far below 0, which alpha dropout puts in the place of a value


@converter("dropout")
def _dropout(call: Call, x: Node, p: float, training: bool) -> Node:
    return random.dropout(x, p, call.new_key()) if training and p else x


@converter("native_dropout")
def _native_dropout(call: Call, x: Node, p: float, training: bool | None) -> list[Node]:
    everything = views.full(x.shape, True)
    if training is False or not p:
        return [x, everything]
    kept = call.uniform(x.shape) >= p
    return [by_mode(x * cast(kept, x.dtype) * (1 / (1 - p) if p < 1 else 0), x), by_mode(kept, everything)]


@converter("feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _other_dropout(call: Call, x: Node, p: float, training: bool) -> Node:
    if not training or not p:
        return x
    if p == 1:
        return by_mode(x * 0, x)
    kept = call.uniform(x.shape[:2] + (1,) * (x.rank - 2) if "feature" in call.name else x.shape) >= p
    if "alpha" not in call.name:
        return by_mode(x * cast(kept, x.dtype) * (1 / (1 - p)), x)
    scale = 1 / math.sqrt((SELU_FLOOR**2 * p + 1) * (1 - p))  # which keeps the mean and the variance
    return by_mode((where(kept, x, SELU_FLOOR) - SELU_FLOOR * p) * scale, x)


@converter("rrelu")
def _rrelu(
    call: Call, x: Node, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None
) -> Node:
    mean = activations.leaky_relu(x, (low + high) / 2)
    if not training:
        return mean
    return by_mode(activations.leaky_relu(x, cast(call.uniform(x.shape) * (high - low) + low, x.dtype)), mean)


@converter("rand", "rand_like")
def _rand(call: Call, like: Any) -> Node:
    return random.below_one(call.uniform(call.shape), call.dtype)


@converter("uniform")
def _uniform(call: Call, like: Node, low: float = 0, high: float = 1) -> Node:
    return call.working(call.uniform(call.shape)) * (high - low) + low


def _gaussian(call: Call, shape: Shape) -> Node:
    return call.working(random.gaussian(call.uniform(shape), call.uniform(shape)))


@converter("randn", "randn_like")
def _randn(call: Call, like: Any) -> Node:
    return _gaussian(call, call.shape)


@converter("normal", "normal_functional")
def _normal(call: Call, *arguments: Any) -> Node:
    given = arguments[1:] if call.name == "normal_functional" else arguments
    mean, deviation = given[0] if given else 0, given[1] if len(given) > 1 else 1
    return stop_gradient(_gaussian(call, call.shape) * deviation + mean)


@converter("bernoulli")
def _bernoulli(call: Call, like: Node, p: Any = None) -> Node:
    if p is None:
        p = like if call.operator._overloadname == "default" else 0.5
    return call.uniform(call.shape) < p


@converter("randint", "randint_like")
def _randint(call: Call, *arguments: Any) -> Node:
    low, high = (0, *(arguments[:-1] if call.name == "randint" else arguments[1:]))[-2:]
    return random.integers(call.uniform(call.shape), call.uniform(call.shape), low, high)


@converter("randperm")
def _randperm(call: Call, count: Any) -> Node:
    coarse, fine = (cast(call.uniform(call.shape), dtypes.FLOAT64) for _ in range(2))
    return indexing.argsort(coarse + fine * 2.0**-24)
