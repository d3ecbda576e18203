"""Attention. Its usual forms go to the native operation, and the rest to the standard's function body."""

from __future__ import annotations

import math

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import assembly, attention, slicing, views
from basalt_compile.ops.arithmetic import where


def _is_usual(call: Call, q: Node, lengths: Node | None) -> bool:
    windowed = call.get("left_window_size", -1) >= 0 or call.get("right_window_size", -1) >= 0
    special = call["softcap"] or call["softmax_precision"] or call.wants(3) or lengths
    return not (windowed or special) and q.dtype != dtypes.FLOAT16


def _by_head(x: Node, heads: int | None) -> Node:
    if x.rank == 4:
        return x
    if x.rank != 3 or not heads:
        raise ShapeError(f"an input of shape {x.shape} must have 4 axes, or 3 and a number of heads")
    return views.swapaxes(views.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


@converter("Attention")
def _attention(call: Call, query: Node, key: Node, value: Node, *optional: Node | None) -> list[Node]:
    mask, past_key, past_value, lengths = (*optional, None, None, None, None)[:4]
    if not _is_usual(call, query, lengths) or (mask is not None and mask.dtype.kind not in "bf"):
        return call.expand()
    q, k, v = _by_head(query, call["q_num_heads"]), *(_by_head(x, call["kv_num_heads"]) for x in (key, value))
    causal = bool(call["is_causal"])
    if past_key and past_value:
        k, v = assembly.concatenate([past_key, k], 2), assembly.concatenate([past_value, v], 2)
    if mask is not None and isinstance(short := k.shape[2] - mask.shape[-1], int) and short > 0 and call.opset >= 24:
        mask = assembly.pad_axis(mask, mask.rank - 1, 0, short, False if mask.dtype == dtypes.BOOL else -math.inf)
    if causal and past_key:  # the queries stand after the cached keys
        scores = (q.shape[2], k.shape[2])
        seen, causal = views.positions(scores, 1) <= views.positions(scores, 0) + past_key.shape[2], False
        mask = seen if mask is None else where(seen, mask, False if mask.dtype == dtypes.BOOL else -math.inf)
    sharing = sizes.exact_quotient(q.shape[1], k.shape[1]) or known.fixed(q.shape[1] // k.shape[1], "the heads")
    shared = (x if sharing == 1 else slicing.repeat(x, sharing, 1) for x in (k, v))
    y = attention.attention(q, *shared, mask=mask, causal=causal, scale=call["scale"])
    if query.rank == 3:
        y = views.reshape(views.swapaxes(y, 1, 2), (*query.shape[:2], y.shape[1] * y.shape[3]))
    return [y, k, v]
