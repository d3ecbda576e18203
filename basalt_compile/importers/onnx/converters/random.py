"""Random draws and dropout. The draws are Basalt's own: a seed makes them repeat, but not those of another runtime."""

from __future__ import annotations

import numpy as np

from basalt_compile.frontend.leaves import state
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx import tensors
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.native import context
from basalt_compile.ops import leaves, random, slicing, views
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.elementwise import cast


def _uniform(call: Call, shape: Shape) -> Node:
    seed = context.current().next_seed() if call["seed"] is None else np.float64(call["seed"]).view(np.uint64)
    return random.uniform(state(seed, "random_key", "uint64")._node, shape)


def _draws(call: Call, like: Node | None, count: int) -> tuple[list[Node], dtypes.DType]:
    """Several independent tensors of uniform draws in the result's shape, and the result's dtype."""
    shape = tuple(call["shape"]) if like is None else like.shape
    dtype = tensors.dtype_of(call["dtype"]) if call["dtype"] or like is None else like.dtype
    draws = _uniform(call, (count, *shape))
    return [slicing.getitem(draws, index) for index in range(count)], dtype


@converter("RandomUniform", "RandomUniformLike")
def _random_uniform(call: Call, like: Node | None = None) -> Node:
    (draw,), dtype = _draws(call, like, 1)
    return cast(draw * (call["high"] - call["low"]) + call["low"], dtype)


@converter("RandomNormal", "RandomNormalLike")
def _random_normal(call: Call, like: Node | None = None) -> Node:
    (radius, turn), dtype = _draws(call, like, 2)
    return cast(random.gaussian(radius, turn) * call["scale"] + call["mean"], dtype)


@converter("Bernoulli")
def _bernoulli(call: Call, probabilities: Node) -> Node:
    (draw,), dtype = _draws(call, probabilities, 1)
    return cast(draw < probabilities, dtype)


@converter("Dropout")
def _dropout(call: Call, x: Node, ratio: Node | None = None, training: Node | None = None) -> list[Node]:
    if training is None or ((flag := known.value(training)) is not None and not flag):
        return [x, views.full(x.shape, 1, dtypes.BOOL if call.opset >= 10 else x.dtype)]
    ratio = where(views.reshape(training, ()), views.reshape(ratio or leaves.constant(0.5), ()), 0)
    kept = _uniform(call, x.shape) >= ratio
    return [x * cast(where(kept, 1 / (1 - ratio), 0), x.dtype), kept]
