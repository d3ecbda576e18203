"""Giving attention its streaming kernels. What they cannot take is left to be expanded into products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves, reductions, views
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.attention import ATTENTION, ATTENTION_GRADIENT, Operands
from basalt_compile.ops.lowered import ATTEND, ATTEND_BACKWARD, results_of
from basalt_compile.ops.reductions import SUM
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.passes.reductions import ENOUGH_TASKS

WIDEST_HEAD = 512  # a panel of queries lies on the stack
WIDEST_ON_A_MICROCONTROLLER = 48  # and there the backward kernel's panels would not fit at all
HIDDEN = -1e30  # a bias below this; see `survey` in runtime_c/basalt_attention.h
QUERIES_IN_A_PART = 256  # fewer do not pay for clearing and adding up another gradient of the keys and values


def _streams(operands: Sequence[Node], widest: int) -> bool:
    q, k, v = operands
    narrow = all(isinstance(x.shape[-1], int) and x.shape[-1] <= widest for x in (q, v))
    return narrow and q.dtype == dtypes.FLOAT32 and 0 not in (q.count, k.count, v.count)


def _parts(q: Node, k: Node) -> int:
    """The tasks that share each head of the keys, if the heads are too few. Each adds up a gradient of its own."""
    queries = q.shape[-3] // k.shape[-3] * q.shape[-2]
    most = queries // QUERIES_IN_A_PART if isinstance(queries, int) else 2
    return max(min(ENOUGH_TASKS // sizes.smallest(sizes.product(k.shape[:-2])), most), 1)


def _is_zero(x: Node) -> bool:
    """Whether this is the gradient that `by_mode` gives the mode that was not chosen."""
    return x.op is views.BROADCAST and x.inputs[0] is leaves.scalar(0, x.dtype)


def _shown(node: Node) -> list[Node]:
    """For a cache, if one mask serves all the heads: how many keys there are up to the last that each query may see."""
    x = Operands.of(node.inputs, node.attrs["optional"])
    mask = x.mask if x.bias is None or (x.mask and node.attrs["fill"] == -math.inf) else None
    given = mask or x.bias
    while given and given.op is views.BROADCAST:
        given = given.inputs[0]
    keys = x.k.shape[-2]
    if not given or keys == x.q.shape[-2] or given.shape[-1:] != (keys,) or given.shape[-3:-2] not in ((), (1,)):
        return []
    if not isinstance(keys, int) or keys >= 1 << 24:
        return []
    counts = where(given if mask else ~(given < HIDDEN), leaves.iota(keys, dtypes.FLOAT32) + 1, 0)
    return [reductions.MAX.make(counts, axes=(counts.rank - 1,))]


def stream_attention(computation: Computation, options: Options) -> Computation:
    """The gradients of q, k and v come from one kernel, which reads the results of the forward one."""
    differentiated = any(node.op is ATTENTION_GRADIENT for node in walk.ordered(computation.roots))
    widest = WIDEST_HEAD if options.target.threads else 0 if differentiated else WIDEST_ON_A_MICROCONTROLLER

    def rule(node: Node) -> Node:
        if node.op is ATTENTION and _streams(node.inputs[:3], widest):
            shown = [] if differentiated else _shown(node)
            return views.swapaxes(results_of(ATTEND.make(*node.inputs, *shown, **node.attrs))[0], -2, -3)
        if node.op is not ATTENTION_GRADIENT or not _streams(node.inputs[1:4], widest):
            return node
        (g, *operands), attrs = node.inputs, dict(node.attrs)
        if _is_zero(g):
            return views.zeros_like(node)
        index, parts = "qkv".index(attrs.pop("of")), _parts(*operands[:2])
        forward = results_of(ATTEND.make(*operands, **attrs))
        gradient = results_of(ATTEND_BACKWARD.make(g, *forward, *operands, parts=parts, **attrs))[index]
        return views.swapaxes(views.squeeze(SUM.make(gradient, axes=(0,)), 0) if index else gradient, -2, -3)

    return computation.rewritten(rule)
