"""ONNX Runtime's GroupQueryAttention and RotaryEmbedding, of which its exports of language models are made.

Each item of a batch has its own number of cached keys, at the start of the past. The new keys follow those, and the
present is as long as the past or as `total_sequence_length`, whichever is more. So the past may be just long enough,
and grow, or be a buffer of a fixed length.
"""

from __future__ import annotations

from typing import NamedTuple

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.common.parts import cut
from basalt_compile.importers.onnx.converters.attention import attend, by_head, for_each_item, joined_heads
from basalt_compile.importers.onnx.extensions import REQUIRED, extension, refuse_inputs
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, assembly, effects, indexing, leaves, reductions, rotary, slicing, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast


def _rotated(x: Node, positions: Node, cos_cache: Node, sin_cache: Node, interleaved: bool) -> Node:
    """Turn pairs of each head's first elements by the angles of `positions`, which is [batch or 1, length]."""
    half, depth = known.fixed(cos_cache.shape[-1], "the width of cos_cache"), known.fixed(x.shape[3], "a head's size")
    if cos_cache.rank != 2 or sin_cache.rank != 2 or 2 * half > depth:
        raise ShapeError(f"cos_cache is {cos_cache.shape}, but must be [positions, at most {depth // 2}]")
    positions = views.fit_to(positions, (x.shape[0], x.shape[2]), "there must be a position for each token")
    positions = indexing.checked(positions, cos_cache.shape[0], "a rotary position", from_end=False)
    wide = cast(x, dtypes.computing(x.dtype))
    cos, sin = (views.expand_dims(indexing.take(cache, positions, 0), -3) for cache in (cos_cache, sin_cache))
    return cast(rotary.rotate(wide, cos, sin, bool(interleaved)), x.dtype)


@extension(
    "RotaryEmbedding", only={"scale": 1, "is_packed_batching": 0}, interleaved=0, num_heads=0, rotary_embedding_dim=0
)
def _rotary_embedding(call: Call, x: Node, position_ids: Node, cos_cache: Node, sin_cache: Node) -> Node:
    width = 2 * known.fixed(cos_cache.shape[-1], "the width of cos_cache")
    if call["rotary_embedding_dim"] not in (0, width):
        raise ShapeError(f"rotary_embedding_dim is {call['rotary_embedding_dim']}, but cos_cache is for {width}")
    heads = call["num_heads"] if call["rotary_embedding_dim"] else known.fixed(x.shape[-1], "the hidden size") // width
    split = by_head(x, heads)
    if position_ids.rank < 2:  # the first token's
        position_ids = views.reshape(position_ids, (1, 1)) + leaves.iota(split.shape[2])
    y = _rotated(split, position_ids, cos_cache, sin_cache, call["interleaved"])
    return joined_heads(y) if x.rank == 3 else y


class _Step(NamedTuple):
    """Where a call's tokens stand. The first two have a number for each item, in a shape that fits the scores."""

    cached: Node  # the tokens before the new ones
    ends: Node  # the tokens afterwards, without the padding of a first prompt
    total: Node
    first: Node  # whether this is a first prompt


class _Cache(NamedTuple):
    """The keys and values that a step attends to, and those that it hands on."""

    attended: list[Node]
    present: list[Node]
    start: Node | int = 0  # the position of the first attended key
    total: Size | None = None  # the tokens of the longest item, where that is known from shapes


def _step(seqlens_k: Node, total_sequence_length: Node, batch: Size, count: Size) -> _Step:
    """A first prompt may be padded at its end. After it, the new tokens are the last of each item's."""
    last = views.assume_shape(views.reshape(seqlens_k, (seqlens_k.count,)), (batch,), "seqlens_k")
    total, ends = views.reshape(cast(total_sequence_length, dtypes.INT64), ()), for_each_item(last) + 1
    first = equal(total, count)
    cached = where(first, 0, ends - count)
    sound = (cached >= 0) & (ends > 0) & (ends <= total)
    return _Step(_required(cached, sound, "seqlens_k does not fit total_sequence_length"), ends, total, first)


def _required(x: Node, holds: Node, fault: str) -> Node:
    return effects.guard(x, reductions.all(holds), f"GroupQueryAttention: {fault}")


def _rows(x: Node, places: Node) -> Node:
    """The rows of each item's heads at its own places, which are [batch, 1, 1, places]."""
    batch, heads, length, depth = x.shape
    starts = views.reshape(leaves.iota(batch * heads), (batch, heads, 1)) * length
    return indexing.take(views.reshape(x, (batch * heads * length, depth)), starts + views.squeeze(places, 2), 0)


def _appended(past: Node | None, new: Node, cached: Node, length: Size) -> Node:
    """For each item its `cached` rows of the past, then the new rows, then zeros."""
    batch, heads, count, depth = new.shape
    if past is None and length == count:
        return new
    rows = assembly.concatenate([*([past] if past else []), new, views.full((batch, heads, 1, depth), 0, new.dtype)], 2)
    places, before = leaves.iota(length), past.shape[2] if past else 0
    return _rows(rows, where(places < cached, places, before + arithmetic.minimum(places - cached, count)))


def _whole_cache(call: Call, pasts: list[Node | None], news: list[Node], step: _Step, given_total: Node) -> _Cache:
    """If `total_sequence_length` is data, the present is a buffer if the model declares it so, and grows otherwise."""
    before, count, wanted = pasts[0].shape[2] if pasts[0] else 0, news[0].shape[2], call.wants(1) or call.wants(2)
    total: Size | None
    try:
        total = known.size_list(given_total, "total_sequence_length")[0]
    except known.NotKnownError:
        total = None if pasts[0] and (call.declared_like(output=1, operand=3) or not wanted) else before + count
    length = sizes.maximum(total, before) if total is not None else before if wanted else before + count
    fits = step.total <= length if total is None else equal(step.total, total)
    cached = _required(step.cached, fits, "total_sequence_length is not the present's length: bind it with constants=")
    cached = _required(cached, cached <= before, "seqlens_k counts more keys than the past has")
    present = [_appended(past, new, cached, length) for past, new in zip(pasts, news, strict=True)]
    return _Cache(present if total is None else [views.slice_axis(x, 2, 0, total) for x in present], present, 0, total)


def _sliding_cache(pasts: list[Node | None], news: list[Node], step: _Step, window: int) -> _Cache:
    """A cache of a fixed capacity. When it overflows, all but the latest `window` positions go at once."""
    if pasts[0] is None or window <= 0:
        raise ParameterError("sliding_window_cache needs a past and a local_window_size")
    capacity = leaves.scalar(pasts[0].shape[2], dtypes.INT64)
    gap = _required(capacity - window + 1, capacity >= window, "the past is shorter than local_window_size")
    before, after = (
        arithmetic.floor_divide(arithmetic.maximum(tokens - capacity, 0) + gap - 1, gap) * gap
        for tokens in (step.cached, step.ends)
    )
    length = pasts[0].shape[2] + news[0].shape[2]
    staged = [_appended(past, new, step.cached - before, length) for past, new in zip(pasts, news, strict=True)]
    kept = arithmetic.minimum(after - before + leaves.iota(pasts[0].shape[2]), length - 1)
    return _Cache(staged, [_rows(x, kept) for x in staged], before)


def _with_sink(k: Node, v: Node, masks: list[Node], sink: Node) -> tuple[Node, Node, list[Node]]:
    """A first key that all queries see. Its score is the head's `sink`, and its value is zero."""
    total = k.shape[2]
    widened = (views.broadcast_to(mask, (*mask.shape[:-1], total)) for mask in masks)
    masks = [assembly.pad_axis(mask, mask.rank - 1, 1, 0, mask.dtype == dtypes.BOOL) for mask in widened]
    score = assembly.pad_axis(views.reshape(sink, (sink.count, 1, 1)), 2, 0, total)
    return assembly.pad_axis(k, 2, 1, 0), assembly.pad_axis(v, 2, 1, 0), [*masks, score]


@extension(
    "GroupQueryAttention",
    only={"qk_output": 0, "kv_cache_bit_width": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"},
    num_heads=REQUIRED,
    kv_num_heads=REQUIRED,
    causal=1,
    scale=0,
    softcap=0,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    sliding_window_cache=0,
    smooth_softmax=0,
)
def _group_query_attention(
    call: Call,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    seqlens_k: Node,
    total_sequence_length: Node,
    cos_cache: Node | None = None,
    sin_cache: Node | None = None,
    position_ids: Node | None = None,
    attention_bias: Node | None = None,
    head_sink: Node | None = None,
    k_scale: Node | None = None,
    v_scale: Node | None = None,
    q_norm_weight: Node | None = None,
    k_norm_weight: Node | None = None,
    query_seqlens: Node | None = None,
) -> list[Node]:
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    refuse_inputs(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if bool(key) != bool(value) or bool(past_key) != bool(past_value):
        raise ParameterError("key must come with value, and past_key with past_value")
    heads, groups = call["num_heads"], call["kv_num_heads"]
    if key and value:
        q, k, v = by_head(query, heads), by_head(key, groups), by_head(value, groups)
    else:
        q, k, v = cut(by_head(query, heads + 2 * groups), 1, [heads, groups, groups])
    batch, _, count, _ = q.shape
    k, v = (views.assume_shape(x, (batch, groups, count, x.shape[3]), "each query needs a new key") for x in (k, v))
    step = _step(seqlens_k, total_sequence_length, batch, count)
    queries = step.cached + views.expand_dims(leaves.iota(count), 1)
    if call["do_rotary"]:
        if cos_cache is None or sin_cache is None:
            raise ParameterError("do_rotary needs cos_cache and sin_cache")
        positions = views.reshape(queries, (batch, count))
        if position_ids is not None:
            start = slicing.getitem(position_ids, (slice(1), slice(1)))
            positions = where(step.first, views.reshape(start, ()) + positions, position_ids)
        q, k = (_rotated(x, positions, cos_cache, sin_cache, call["rotary_interleaved"]) for x in (q, k))
    if call["sliding_window_cache"]:
        refuse_inputs(attention_bias=attention_bias)
        cache = _sliding_cache([past_key, past_value], [k, v], step, call["local_window_size"])
    else:
        cache = _whole_cache(call, [past_key, past_value], [k, v], step, total_sequence_length)

    k, v = cache.attended
    keys, offset = leaves.iota(k.shape[2]) + cache.start, None
    masks = [keys < step.ends]
    if call["causal"] and cache.total is None:
        masks.append(keys <= queries)
    elif call["causal"]:
        # One offset serves the batch: a lone query of a shorter item sees all that item's keys, and no others.
        offset = k.shape[2] - count
        aligned = equal(step.cached, offset) | equal(leaves.scalar(count, dtypes.INT64), 1)
        masks[0] = _required(masks[0], aligned, "several new tokens after a past must end at total_sequence_length")
    if call["local_window_size"] >= 0:
        masks.append(keys > queries - call["local_window_size"])
    if attention_bias is not None:
        spare = sizes.maximum(k.shape[2] - attention_bias.shape[-1], 0) if cache.total is None else 0
        masks.append(views.slice_axis(assembly.pad_axis(attention_bias, 3, 0, spare), 3, 0, k.shape[2]))
    if head_sink is not None or call["smooth_softmax"] == 1:
        k, v, masks = _with_sink(k, v, masks, head_sink or views.full((1,), 0, q.dtype))
        offset = None if offset is None else offset + 1
    y = attend(q, k, v, masks, offset=offset, scale=call["scale"] or None, softcap=call["softcap"])
    return [joined_heads(y), *cache.present]
