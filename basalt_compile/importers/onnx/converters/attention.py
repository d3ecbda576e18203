"""The standard's Attention, and what ONNX Runtime's forms of it share with that."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, assembly, attention, contraction, leaves, transcendental, views
from basalt_compile.ops.elementwise import cast

_DOUBLE = 11  # the number of that element type


def by_head(x: Node, heads: int | None) -> Node:
    """[batch, heads, length, depth], from that or from [batch, length, heads * depth]."""
    if x.rank == 4:
        return x
    if x.rank != 3 or not heads or heads < 0:
        raise ShapeError(f"an input of shape {x.shape} must have 4 axes, or 3 and a number of heads")
    return views.swapaxes(views.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def joined_heads(y: Node) -> Node:
    """[batch, length, heads * depth], from [batch, heads, length, depth]."""
    batch, heads, length, depth = y.shape
    return views.reshape(views.swapaxes(y, 1, 2), (batch, length, heads * depth))


def for_each_item(values: Node) -> Node:
    """A number for each item of the batch, in a shape that broadcasts to the scores."""
    return views.reshape(cast(values, dtypes.INT64), (values.count, 1, 1, 1))


def extended(past_key: Node | None, past_value: Node | None, k: Node, v: Node) -> tuple[Node, Node, Size]:
    """The keys and the values after those of the past, and the past's length."""
    if past_key is None and past_value is None:
        return k, v, 0
    if past_key is None or past_value is None:
        raise ParameterError("past_key and past_value must be given together")
    return assembly.concatenate([past_key, k], 2), assembly.concatenate([past_value, v], 2), past_key.shape[2]


def _capped_scores(q: Node, k: Node, scale: float | None, cap: float) -> Node:
    (batch, heads, length, depth), groups = q.shape, k.shape[1]
    q, k = (cast(x, dtypes.computing(q.dtype)) for x in (q, k))
    grouped = views.reshape(q, (batch, groups, heads // groups * length, depth))
    scores = views.reshape(contraction.matmul(grouped, views.swapaxes(k, 2, 3)), (batch, heads, length, k.shape[2]))
    scale = 1 / math.sqrt(known.fixed(depth, "the size of a head")) if scale is None else scale
    return cap * transcendental.tanh(scores * (scale / cap))


def attend(
    q: Node,
    k: Node,
    v: Node,
    masks: Sequence[Node | None],
    *,
    offset: Size | None,
    scale: float | None,
    softcap: float = 0,
) -> Node:
    """Attention under several masks, each of truths or of numbers to add. With an `offset` it is causal too."""
    if sizes.exact_quotient(q.shape[1], k.shape[1]) is None:
        known.fixed(q.shape[1] // k.shape[1], "the heads")
    scores = (*q.shape[:3], k.shape[2])
    if any(mask and mask.rank > len(scores) for mask in masks):
        raise ShapeError(f"a mask has more axes than the scores, {scores}")
    given = [views.fit_to(mask, scores, "a mask must broadcast to the scores") for mask in masks if mask is not None]
    truths = [mask for mask in given if mask.dtype == dtypes.BOOL]
    terms = [cast(mask, dtypes.computing(q.dtype)) for mask in given if mask.dtype != dtypes.BOOL]
    if softcap:  # the primitive has no cap, so the scores come to it as a bias, and its own are zero
        terms.append(_capped_scores(q, k, scale, softcap))
        q, k, scale = views.slice_axis(q, 3, 0, 1), views.slice_axis(k, 3, 0, 1), 0
    mask = functools.reduce(operator.and_, truths) if truths else None
    bias = arithmetic.add_all(terms) if terms else None
    return attention.attention(
        q, k, v, mask=mask, bias=bias, causal=offset is not None, offset=offset or 0, scale=scale
    )


@converter("Attention")
def _attention(call: Call, query: Node, key: Node, value: Node, *optional: Node | None) -> list[Node]:
    mask, past_key, past_value, lengths = (*optional, None, None, None, None)[:4]
    q, k, v = by_head(query, call["q_num_heads"]), *(by_head(x, call["kv_num_heads"]) for x in (key, value))
    k, v, past = extended(past_key, past_value, k, v)
    if mask is not None and isinstance(short := k.shape[2] - mask.shape[-1], int) and short > 0 and call.opset >= 24:
        mask = mask if mask.dtype == dtypes.BOOL else cast(mask, q.dtype)
        mask = assembly.pad_axis(mask, mask.rank - 1, 0, short, False if mask.dtype == dtypes.BOOL else -math.inf)
    masks, causal = [mask], bool(call["is_causal"])
    keys, queries = leaves.iota(k.shape[2]), views.expand_dims(leaves.iota(q.shape[2]), 1) + past
    if lengths is not None:  # each item's queries are the last of its own keys, so no one offset serves them all
        if past_key is not None:
            raise ParameterError("nonpad_kv_seqlen cannot be given with a past")
        queries = queries + for_each_item(lengths) - q.shape[2]
        masks, causal = [mask, keys <= queries if causal else keys < for_each_item(lengths)], False
    if (left := call.get("left_window_size", -1)) >= 0:
        masks.append(keys >= queries - left)
    if (right := call.get("right_window_size", -1)) >= 0:
        masks.append(keys <= queries + right)
    wide = cast(q, dtypes.FLOAT64) if call["softmax_precision"] == _DOUBLE else q
    y = attend(wide, k, v, masks, offset=past if causal else None, scale=call["scale"], softcap=call["softcap"])
    results = [cast(joined_heads(y) if query.rank == 3 else y, query.dtype), k, v]
    return [*results, call.expand()[3]] if call.wants(3) else results
