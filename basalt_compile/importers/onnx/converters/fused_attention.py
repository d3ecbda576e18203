"""ONNX Runtime's Attention and MultiHeadAttention, which its optimisers make of encoders' and decoders' layers."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import ShapeError, UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.common.parts import cut
from basalt_compile.importers.onnx.converters.attention import attend, by_head, extended, for_each_item, joined_heads
from basalt_compile.importers.onnx.extensions import REQUIRED, extension, refuse_inputs
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import assembly, contraction, leaves, reductions, slicing, views
from basalt_compile.ops.arithmetic import where

MASK_FILTER = -10000.0
_LOWEST = float(np.finfo(np.float32).min)


def _unpadded(mask: Node, batch: Size, total: Size) -> Node:
    """Which keys are not padding."""
    keys = leaves.iota(total)
    if mask.rank == 1 and mask.shape[0] == 2 * batch:
        ends, starts = map(for_each_item, cut(mask, 0, [batch, batch]))
        seen = (keys < ends) & (keys >= starts)
    elif mask.rank == 1:
        seen = keys < for_each_item(views.assume_shape(mask, (batch,), "the mask must have a length for each item"))
    elif mask.rank in (2, 3):
        seen = views.expand_dims(mask > 0, (1, 2) if mask.rank == 2 else 1)
    else:
        raise UnsupportedError(f"a padding mask of {mask.rank} axes is not supported")
    return seen


def _attended(call: Call, q: Node, k: Node, v: Node, past: Size, mask: Node | None, bias: Node | None) -> Node:
    causal = call["unidirectional"] and q.shape[2] != 1
    if causal:
        reason = "unidirectional attention needs a new key for each query"
        k, v = (views.assume_shape(x, (*x.shape[:2], past + q.shape[2], x.shape[3]), reason) for x in (k, v))
    # What padding adds to a score is finite, so a query that sees only padding attends to that.
    seen, filtered = mask and _unpadded(mask, q.shape[0], k.shape[2]), call["mask_filter_value"]
    masks = [seen and where(seen, 0, leaves.scalar(filtered, dtypes.FLOAT32)), bias]
    y = attend(q, k, v, masks, offset=past if causal else None, scale=call["scale"] or None)
    if causal and seen and filtered == _LOWEST:  # the score that later keys get too, so all keys count alike
        first = reductions.min(where(seen, leaves.iota(seen.shape[3]), k.shape[2]), 3, keepdims=True)
        first = views.fit_to(first, (*q.shape[:3], 1), "the mask must have a row for each query")
        blind = first > views.expand_dims(leaves.iota(q.shape[2]), 1) + past
        y = where(blind, reductions.mean(v, 2, keepdims=True), y)
    return joined_heads(y)


def _taken(x: Node, axis: int, count: int) -> list[Node]:
    if x.rank != 5 or x.shape[axis] != count:
        raise ShapeError(f"an input of shape {x.shape} must have 5 axes, and {count} parts along axis {axis}")
    return [views.squeeze(part, axis) for part in slicing.split(x, count, axis)]


@extension(
    "Attention",
    only={"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0},
    num_heads=REQUIRED,
    qkv_hidden_sizes=None,
    unidirectional=0,
    scale=0,
    mask_filter_value=MASK_FILTER,
)
def _attention(
    call: Call,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask_index: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_sequence_length: Node | None = None,
) -> list[Node]:
    refuse_inputs(past_sequence_length=past_sequence_length)
    projected = contraction.matmul(x, weights)
    return self_attention(call, projected + bias if bias else projected, mask_index, past, attention_bias)


def self_attention(call: Call, projected: Node, mask: Node | None, past: Node | None, bias: Node | None) -> list[Node]:
    """The outputs of Attention, from queries, keys and values that lie side by side."""
    widths = call["qkv_hidden_sizes"] or [known.fixed(projected.shape[-1], "the weights' shape") // 3] * 3
    q, k, v = (by_head(part, call["num_heads"]) for part in cut(projected, 2, widths))
    past_key, past_value = _taken(past, 0, 2) if past else (None, None)
    k, v, length = extended(past_key, past_value, k, v)
    y = _attended(call, q, k, v, length, mask, bias)
    return [y, assembly.stack([k, v])] if call.wants(1) else [y]


@extension("MultiHeadAttention", num_heads=REQUIRED, unidirectional=0, scale=0, mask_filter_value=MASK_FILTER)
def _multi_head_attention(
    call: Call,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    key_padding_mask: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    past_sequence_length: Node | None = None,
    cache_indirection: Node | None = None,
) -> list[Node]:
    refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None:  # packed as [batch, length, heads, 3, depth]
        parts = [views.swapaxes(part, 1, 2) for part in _taken(query, 3, 3)]
    elif value is None:
        parts = [query, *(views.swapaxes(part, 1, 2) for part in _taken(key, 3, 2))]
    else:
        parts = [query, key, value]
    parts = [by_head(part, call["num_heads"]) for part in parts]
    if bias is not None:
        biases = cut(bias, 0, [part.shape[1] * part.shape[3] for part in parts])
        # Keys and values that come split into heads are a cache, and have their bias already.
        for index in range(1 if key is not None and key.rank == 4 else 3):
            parts[index] = parts[index] + views.reshape(biases[index], (call["num_heads"], 1, parts[index].shape[3]))
    k, v, past = extended(past_key, past_value, parts[1], parts[2])
    return [_attended(call, parts[0], k, v, past, key_padding_mask, attention_bias), k, v]
