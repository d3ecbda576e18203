"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import leaves, random, slicing, views
from basalt_compile.ops.activations import SOFTMAX
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.effects import Switch
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import sqrt


def _shared(x: Node, q: Node) -> Node:
    """Keys or values with each head repeated for its group of the queries' heads."""
    group = sizes.exact_quotient(q.shape[-3], x.shape[-3]) if min(q.rank, x.rank) > 2 and x.shape[-3] != 1 else None
    return slicing.repeat(x, group, x.rank - 3) if isinstance(group, int) and group > 1 else x


def attention_weights(
    q: Node, k: Node, *, mask: Node | None = None, causal: bool = False, offset: Size = 0, scale: Any = None
) -> Node:
    """softmax(q·kᵀ·scale) over the keys that each query may see; zeros for a query that may see none."""
    if q.rank < 2 or k.rank < 2 or shapes.unify([q.shape[-1], k.shape[-1]]) is None:
        raise ShapeError(
            f"attention: q and k must be [..., seq, head_dim] with one head_dim, but "
            f"{q.describe('q')} and {k.describe('k')}"
        )
    dtype = dtypes.computing(dtypes.floating(dtypes.promote(q.dtype, k.dtype)))
    scores = matmul(cast(q, dtype), views.swapaxes(cast(_shared(k, q), dtype), -1, -2))
    scores = scores * (1 / sqrt(leaves.scalar(q.shape[-1], dtype)) if scale is None else scale)
    if mask is not None:
        if mask.dtype.kind not in "bf":
            raise ParameterError(f"attention: a mask is bool (True attends) or floats to add, not {mask.dtype}")
        if mask.rank > scores.rank:
            raise ShapeError(
                f"attention: {mask.describe('the mask')}, which has more axes than the scores, {scores.shape}"
            )
        mask = views.fit_to(mask, scores.shape, "attention: the mask must broadcast to the scores")
        scores = where(mask, scores, -math.inf) if mask.dtype == dtypes.BOOL else scores + cast(mask, dtype)
    if causal:
        query, key = (views.positions(scores.shape, axis, dtypes.INT32) for axis in (-2, -1))
        scores = where(key <= query + offset, scores, -math.inf)
    return SOFTMAX.make(scores, axes=(scores.rank - 1,), masked=True)


def attention(
    q: Node,
    k: Node,
    v: Node,
    *,
    mask: Node | None = None,
    causal: bool = False,
    offset: Size = 0,
    scale: Any = None,
    dropout: float = 0.0,
    key: Node | None = None,
    switch: Switch | None = None,
) -> Node:
    """Attention on [..., heads, seq, head_dim]. Each head of k and v may serve a group of adjacent heads of q.

    True in `mask` means attend; a float mask is added to the scores. With `causal`, query i sees keys 0 to i + offset.
    `scale` is 1 / sqrt(head_dim) by default. In training, `dropout` drops weights, with draws from the state `key`.
    """
    weights = attention_weights(q, k, mask=mask, causal=causal, offset=offset, scale=scale)
    result = matmul(weights if key is None else random.dropout(weights, dropout, key, switch), _shared(v, q))
    return cast(result, dtypes.floating(dtypes.promote(q.dtype, k.dtype, v.dtype)))
