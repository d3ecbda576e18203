"""The standard's attention and ONNX Runtime's, against ONNX Runtime."""

from unittest import mock

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile.ops import attention
from tests.importers.runtime import assert_like_runtime, model, normal, session

ANGLES = np.arange(40)[:, None] * 0.7 ** np.arange(8)
ROTARY = {"cos": np.cos(ANGLES, dtype="f4"), "sin": np.sin(ANGLES, dtype="f4")}


def padding(batch, total):
    """Holes anywhere but at the first key, which every causal query sees."""
    return ((normal(batch, total) > -0.5) | (np.arange(total) == 0)).astype(np.int32)


def test_the_standard_attention_with_a_past_and_grouped_heads():
    forms = ["is_causal = 1", "is_causal = 1, softcap = 1.5", "scale = 0.2, softmax_precision = 1"]
    source = model(
        "float[b,4,s,8] q, float[b,2,s,8] k, float[b,2,p,8] past, bool[b,1,s,t] mask",
        [f"y{n}, k{n}, v{n} = Attention<{form}>(q, k, k, mask, past, past)" for n, form in enumerate(forms)],
        opset=23,
    )
    calls = [
        {"q": normal(b, 4, s, 8), "k": normal(b, 2, s, 8), "past": normal(b, 2, p, 8, seed=1)}
        | {"mask": np.repeat(padding(b, p + s)[:, None, None] > 0, s, 2)}
        for b, s, p in ((2, 5, 3), (1, 1, 9))
    ]
    with mock.patch.object(attention, "attention", wraps=attention.attention) as primitive:
        assert_like_runtime(source, calls)
    assert [call.args[1].shape[1] for call in primitive.call_args_list] == [2, 2, 2]
    assert sorted(str(call.kwargs["offset"]) for call in primitive.call_args_list) == ["0", "p", "p"]


def test_attention_with_each_kind_of_mask():
    source = model(
        "float[b,s,12] x, int32[b] ends, int32[b] starts, int32[b,s] raw, int32[b,s,s] square, float[1,2,s,s] bias",
        [
            "plain = ms.Attention<num_heads = 2>(x, w, c)",
            "by_length = ms.Attention<num_heads = 2, scale = 0.5>(x, w, c, ends)",
            "t_both = Concat<axis = 0>(ends, starts) by_span = ms.Attention<num_heads = 4>(x, w, c, t_both)",
            'by_raw = ms.Attention<num_heads = 2, mask_filter_value = -2.0>(x, w, c, raw, "", bias)',
            "by_square = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, c, square)",
            "uneven = ms.Attention<num_heads = 2, qkv_hidden_sizes = [4, 4, 16]>(x, w, c, raw)",
        ],
        w=normal(12, 24) / 3,
        c=normal(24),
    )
    calls = [
        {"x": normal(b, s, 12), "ends": np.int32([s, s - 1, 2][:b]), "starts": np.int32([0, 2, 1][:b])}
        | {"raw": padding(b, s), "square": padding(b * s, s).reshape(b, s, s), "bias": normal(1, 2, s, s)}
        for b, s in ((3, 7), (1, 1))
    ]
    assert_like_runtime(source, calls)


def test_attention_of_a_decoder_with_a_past_and_padding_on_the_left():
    source = model(
        "float[b,s,12] x, int32[b,t] mask, float[2,b,2,p,4] past",
        [
            "y, present = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, c, mask, past)",
            "z, same = ms.Attention<num_heads = 2, unidirectional = 1, mask_filter_value = -3.4028234e38>"
            "(x, w, c, mask, past)",
        ],
        w=normal(12, 24) / 3,
        c=normal(24),
    )
    calls = [
        {"x": normal(2, s, 12), "mask": np.int32(np.arange(p + s) >= [[0], [2]]), "past": normal(2, 2, 2, p, 4)}
        for s, p in ((5, 0), (1, 5), (3, 6))
    ]
    assert_like_runtime(source, calls, atol=2e-3)  # a score beside -10000 keeps three decimals


def test_multi_head_attention():
    node = "ms.MultiHeadAttention<num_heads = 2"
    source = model(
        "float[b,s,8] q, float[b,n,8] k, float[b,n,12] v, float[b,2,p,4] past, int32[b,n] mask, int32[b] ends, "
        "int32[b,t] whole, float[b,1,s,n] bias",
        [
            f"cross = {node}>(q, k, v, c, mask, bias)",
            f'by_length = {node}, scale = 0.3>(q, k, v, "", ends)',
            f"cached = {node}>(q, past, past, d)",
            f'own, keys, values = {node}, unidirectional = 1>(q, q, q, d, whole, "", past, past)',
            f"first, first_keys, first_values = {node}, unidirectional = 1>(q, q, q, d)",
        ],
        c=normal(28),
        d=normal(24),
    )
    calls = [
        {"q": normal(b, s, 8), "k": normal(b, n, 8), "v": normal(b, n, 12), "past": normal(b, 2, p, 4)}
        | {"mask": padding(b, n), "ends": np.int32([n, 2][:b]), "whole": padding(b, p + s), "bias": normal(b, 1, s, n)}
        for b, s, n, p in ((2, 3, 6, 4), (1, 1, 2, 7))
    ]
    assert_like_runtime(source, calls)


def test_packed_inputs_give_what_separate_ones_do():
    """ONNX Runtime takes these only on a GPU."""
    node, x = "ms.MultiHeadAttention<num_heads = 2>", normal(2, 5, 2, 3, 4)
    source = model(
        "float[2,5,2,3,4] qkv, float[2,5,2,2,4] kv, float[2,5,8] q, float[2,5,8] k, float[2,5,8] v",
        [f"apart = {node}(q, k, v, c)", f'two = {node}(q, kv, "", c)', f'three = {node}(qkv, "", "", c)'],
        c=normal(24),
    )
    apart, *packed = bc.compile(bc.from_onnx(source))(x, x[..., 1:, :], *np.moveaxis(x, 3, 0).reshape(3, 2, 5, 8))
    np.testing.assert_allclose(packed, [apart, apart], atol=1e-6)


GROUPED = "ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2"
GROUPED_INPUTS = (
    "float[b,s,64] q, float[b,s,32] k, float[b,s,32] v, float[b,2,p,16] pk, float[b,2,p,16] pv, int32[b] last"
)
# The new tokens, the length of the past's arrays, and how many tokens each item has afterwards.
GROWING = [(6, 0, [6, 6]), (1, 6, [7, 4]), (3, 5, [8]), (1, 0, [1])]
BUFFERED = [(6, 12, [6, 6]), (1, 12, [7, 4]), (3, 12, [8]), (1, 12, [12])]


def grouped_feeds(new, past, totals):
    batch = len(totals)
    feeds = {name: normal(batch, new, width, seed=ord(name)) for name, width in (("q", 64), ("k", 32), ("v", 32))}
    return feeds | {
        "pk": normal(batch, 2, past, 16),
        "pv": normal(batch, 2, past, 16, seed=1),
        "last": np.int32(totals) - 1,
    }


@pytest.mark.parametrize(
    ("settings", "inputs"),
    [
        ("", "q, k, v, pk, pv, last, t_total"),
        (", do_rotary = 1, local_window_size = 3", 't_qkv, "", "", pk, pv, last, t_total, cos, sin'),
        (", do_rotary = 1, rotary_interleaved = 1, softcap = 2.0", "q, k, v, pk, pv, last, t_total, cos, sin, at"),
        (", scale = 0.1", 'q, k, v, pk, pv, last, t_total, "", "", "", bias, sink'),
        (", smooth_softmax = 1, causal = 0", "q, k, v, pk, pv, last, t_total"),
    ],
)
def test_group_query_attention_whose_total_is_the_length_of_a_mask(settings, inputs):
    source = model(
        f"{GROUPED_INPUTS}, float[b,1,s,t] bias, int64[b,s] at",
        [
            "t_shape = Shape(bias) t_size = Gather(t_shape, three) t_total = Cast<to = 6>(t_size)",
            f"t_qkv = Concat<axis = 2>(q, k, v) y, keys, values = {GROUPED}{settings}>({inputs})",
        ],
        three=np.int64(3),
        sink=normal(4),
        **ROTARY,
    )
    calls = [
        grouped_feeds(new, past, totals)
        | {
            "bias": normal(len(totals), 1, new, max(totals)),
            "at": 3 + 2 * np.arange(len(totals) * new).reshape(-1, new),
        }
        for new, past, totals in GROWING + BUFFERED
    ]
    assert_like_runtime(source, calls)


@pytest.mark.parametrize(("present", "steps"), [(None, GROWING), (["b", 2, "p", 16], BUFFERED)])
def test_group_query_attention_whose_total_is_an_input(present, steps):
    line = f"y, keys, values = {GROUPED}, do_rotary = 1>(q, k, v, pk, pv, last, total, cos, sin)"
    source = model(f"{GROUPED_INPUTS}, int32 total", [line], shapes={"keys": present, "values": present}, **ROTARY)
    assert_like_runtime(source, [grouped_feeds(*step) | {"total": np.array(max(step[2]), "i4")} for step in steps])
    with pytest.raises(bc.ParameterError, match="seqlens_k"):
        bc.compile(bc.from_onnx(source))(**grouped_feeds(1, 6, [9]), total=6 if present else 7)


def test_a_cache_that_holds_only_a_window():
    line = f"y, keys, values = {GROUPED}, do_rotary = 1, local_window_size = 4, sliding_window_cache = 1>"
    source = model(f"{GROUPED_INPUTS}, int32 total", [f"{line}(q, k, v, pk, pv, last, total, cos, sin)"], **ROTARY)
    theirs, ours = session(source), bc.compile(bc.from_onnx(source))
    for new, capacity, totals in (9, 6, [9]), (2, 4, [2]), (1, 6, [7, 3]), (1, 4, [20, 5]), (5, 6, [17]):
        feeds = grouped_feeds(new, capacity, totals) | {"total": np.array(max(totals), "i4")}
        (y, *present), (wanted, *kept) = ours(**feeds), theirs.run(None, feeds)
        np.testing.assert_allclose(y, wanted, atol=2e-5)
        for item, total in enumerate(totals):  # the rest of the cache is unspecified
            rows = min(total, 4 + (total - 4) % (capacity - 3))
            np.testing.assert_allclose(
                np.array(present)[:, item, :, :rows], np.array(kept)[:, item, :, :rows], atol=2e-5
            )


def test_a_prompt_that_is_padded_at_its_end():
    line = f'y, keys, values = {GROUPED}>(q, k, v, "", "", last, total)'
    source = model(f"{GROUPED_INPUTS}, int32 total", [line])
    assert_like_runtime(source, [grouped_feeds(6, 0, [6, 3]) | {"total": np.array(6, "i4")}])


def test_rotary_embedding():
    source = model(
        "float[b,s,64] x, float[b,2,s,16] split, int64[b,s] at, int64[1] start",
        [
            "whole = ms.RotaryEmbedding(x, at, cos, sin)",
            "pairs = ms.RotaryEmbedding<interleaved = 1>(split, start, cos, sin)",
            "part = ms.RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 16>(x, at, cos, sin)",
        ],
        **ROTARY,
    )
    calls = [
        {"x": normal(b, s, 64), "split": normal(b, 2, s, 16), "at": np.arange(b * s).reshape(b, s)[::-1].copy()}
        | {"start": np.int64([7])}
        for b, s in ((3, 5), (1, 1))
    ]
    assert_like_runtime(source, calls)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ms.Attention<num_heads = 2, do_rotary = 1>(x, x)", "do_rotary=1"),
        ("ms.Attention<num_heads = 2, past_present_share_buffer = 1>(x, x)", "past_present_share_buffer=1"),
        ("ms.Attention(x, x)", "'num_heads' is missing"),
        ('ms.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", "", "", "", "", x)', "cache_indirection"),
        (f'{GROUPED}, k_quant_type = "PER_TENSOR">(x)', "k_quant_type='PER_TENSOR'"),
        (f"{GROUPED}>(x)", "seqlens_k is missing"),
        ("ms.FastGelu<invented = 1>(x)", "invented=1"),
        ("ms.QuickGelu(x, x)", "first 1 inputs"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(line, cause):
    with pytest.raises(bc.BasaltError, match=cause):
        bc.from_onnx(model("float[1,2,8] x", [f"y = {line}"]))
