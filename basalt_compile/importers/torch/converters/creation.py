"""New tensors, copies, changes of dtype, and the marks that steer gradients."""

from __future__ import annotations

from typing import Any

import torch

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.converters.elementwise import operand
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.ops import custom_gradients, effects, leaves, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import as_node, cast
from basalt_compile.ops.transcendental import power

_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


@converter("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor", *_EMPTY)
def _zeros(call: Call, *_: Any) -> Node:
    return views.full(call.shape, 0, call.dtype)


@converter("ones", "ones_like", "new_ones")
def _ones(call: Call, *_: Any) -> Node:
    return views.full(call.shape, 1, call.dtype)


@converter("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(call: Call, *arguments: Any) -> Node:
    return views.broadcast_to(operand(arguments[-1], call.dtype), call.shape)


@converter("arange")
def _arange(call: Call, *bounds: Any) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    wide = dtypes.FLOAT64 if dtypes.is_float(call.dtype) else dtypes.INT64
    if (start, step) == (0, 1):
        return leaves.iota(call.shape[0], wide if not dtypes.is_float(call.dtype) else dtypes.computing(call.dtype))
    return leaves.iota(call.shape[0], wide) * operand(step, wide) + operand(start, wide)


@converter("linspace", "logspace")
def _linspace(call: Call, start: Any, end: Any, steps: Any, base: float = 10.0) -> Node:
    first, last = (effects.stop_gradient(as_node(bound, dtypes.FLOAT64)) for bound in (start, end))
    if not dtypes.is_float(call.dtype):
        first, last = (cast(cast(bound, call.dtype), dtypes.FLOAT64) for bound in (first, last))
    at, count = leaves.iota(steps, dtypes.FLOAT64), as_node(steps, dtypes.FLOAT64)
    step = where(count > 1, (last - first) / (count - 1), 0)
    # The second half counts back from the end, which is then exact.
    values = where((2 * at + 1 < count) | equal(count, 1), first + step * at, last - step * (count - 1 - at))
    return values if call.name == "linspace" else power(base, values)


@converter("eye")
def _eye(call: Call, *_: Any) -> Node:
    return equal(views.positions(call.shape, 0), views.positions(call.shape, 1))


@converter("alias", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "_lazy_clone", "prims::view_of")
def _same(call: Call, x: Node) -> Node:
    return x


@converter("to", "_to_copy", "type_as", "prims::convert_element_type")
def _to(call: Call, x: Node, *_: Any, copy: bool = False) -> Node:
    if call.results[0].layout != torch.strided:
        raise UnsupportedError("sparse tensors are not supported")
    return x


@converter("copy")
def _copy(call: Call, target: Node, source: Any, non_blocking: bool = False) -> Node:
    return views.broadcast_to(operand(source, call.dtype), call.shape)


@decomposition("prims::copy_to")
def _copy_to(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return target.copy_(source)


@converter("detach")
def _detach(call: Call, x: Node) -> Node:
    return effects.stop_gradient(x) if dtypes.is_float(call.dtype) else x


@converter("basalt::incoming")
def _incoming(call: Call, y: Node) -> Node:
    return custom_gradients.INCOMING.make(y)


@converter("basalt::with_gradient")
def _with_gradient(call: Call, value: Node, x: Node, seed: Node, share: Node) -> Node:
    share = views.broadcast_to(share, x.shape) if share.rank <= x.rank and share.count == 1 else share
    return custom_gradients.with_gradient(value, x, lambda g: walk.substitute([share], {seed: g})[0])


@converter("basalt::no_gradient")
def _no_gradient(call: Call, value: Node, sources: list[Node], reason: str) -> Node:
    return custom_gradients.no_gradient(value, *sources, reason=reason)
