"""ONNX Runtime's fused norms, activations and products, against ONNX Runtime."""

import numpy as np
import pytest

import basalt_compile as bc
from tests.importers.runtime import assert_like_runtime, model, normal, onnx, session

SIZES = ((3, 5), (1, 1))


@pytest.mark.parametrize(("dtype", "atol"), [("float", 2e-5), ("float16", 2e-2)])
def test_norms_and_activations(dtype, atol):
    kind = np.float32 if dtype == "float" else np.float16
    source = model(
        f"{dtype}[b,s,8] x, {dtype}[b,s,8] skip, {dtype}[s,8] shared",
        [
            'norm, "", "", total = ms.SkipLayerNormalization<epsilon = 0.1>(x, skip, g, c, d)',
            "bare = ms.SkipLayerNormalization(x, shared, g)",
            'rms, "", "", rms_total = ms.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, skip, g, d)',
            "simple = SimplifiedLayerNormalization<epsilon = 0.1, axis = -1, stash_type = 1>(x, g)",
            "early = LayerNormalization(x, g, c)",
            "exact = ms.Gelu(x) biased = ms.BiasGelu(x, c) fast = ms.FastGelu(x) fast_biased = ms.FastGelu(x, c)",
            "quick = ms.QuickGelu(x) silu = ms.QuickGelu<alpha = 1.0>(x)",
        ],
        opset=14,
        **{name: normal(8, seed=ord(name)).astype(kind) for name in "gcd"},
    )
    calls = [{"x": normal(b, s, 8), "skip": normal(b, s, 8, seed=1), "shared": normal(s, 8)} for b, s in SIZES]
    assert_like_runtime(source, [{name: a.astype(kind) for name, a in call.items()} for call in calls], atol)


def test_embeddings():
    source = model(
        "int32[b,s] ids, int32[b,s] segments, int32[b,s] mask, int32[b,s] at",
        [
            "y, lengths, total = ms.EmbedLayerNormalization(ids, segments, words, places, kinds, g, c, mask, at)",
            'bare, zeros = ms.EmbedLayerNormalization<epsilon = 0.1>(ids, "", words, places, "", g, c)',
        ],
        words=normal(20, 8),
        places=normal(9, 8),
        kinds=normal(2, 8),
        g=normal(8),
        c=normal(8) / 2,
    )
    ids = [np.arange(b * s, dtype="i4").reshape(b, s) for b, s in SIZES]
    assert_like_runtime(source, [{"ids": a, "segments": a % 2, "mask": np.int32(a < 12), "at": a % 9} for a in ids])


def test_products():
    source = model(
        "float[b,s,8] x, float[s,8] m",
        [
            "scaled = ms.FusedMatMul<alpha = 0.5, transB = 1>(x, x) turned = ms.FusedMatMul<transA = 1>(x, m)",
            "batched = ms.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
            'leaky = ms.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, beta = 2.0, transB = 1>(m, w, c)',
            'hard = ms.FusedGemm<activation = "HardSigmoid", activation_alpha = 0.3, activation_beta = 0.4>(m, w)',
            'soft = ms.FusedGemm<activation = "Softsign">(m, w)',
        ],
        w=normal(8, 8),
        c=normal(8),
    )
    assert_like_runtime(source, [{"x": normal(b, s, 8), "m": normal(s, 8)} for b, s in SIZES])


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_products_with_weights_of_few_bits(bits):
    random, node = np.random.default_rng(bits), f"ms.MatMulNBits<K = 40, N = 5, block_size = 16, bits = {bits}>"
    gather = f"ms.GatherBlockQuantized<block_size = 16, bits = {bits}>"
    source = model(
        "float[b,s,40] x, int64[b,s] ids",
        [
            f'centred = {node}(x, w, scales) shifted = {node}(x, w, scales, zeros, "", c)',
            f"t_rows = Flatten(w) rows = {gather}(t_rows, ids, scales) more = {gather}(t_rows, ids, scales, zeros)",
        ],
        w=random.integers(0, 256, (5, 3, 2 * bits), np.uint8),
        zeros=random.integers(0, 256, (5, -(-3 * bits // 8)), np.uint8),
        scales=normal(5, 3) / 2**bits,
        c=normal(5),
    )
    assert_like_runtime(source, [{"x": normal(b, s, 40), "ids": random.integers(0, 5, (b, s))} for b, s in SIZES])


@pytest.mark.parametrize("kind", ["INT4", "UINT4"])
def test_an_embedding_of_four_bit_elements(kind):
    source = model(
        "int64[s] ids", ["y = ms.GatherBlockQuantized<block_size = 16>(w, ids, scales)"], scales=normal(3, 2)
    )
    source.graph.initializer.append(
        onnx.helper.make_tensor("w", getattr(onnx.TensorProto, kind), (3, 32), bytes(range(100, 148)), True)
    )
    assert_like_runtime(source, [{"ids": np.int64([2, 0, -1])}])


def test_a_convolutional_network_that_a_session_has_saved(tmp_path):
    convolved = "Conv<pads = [1, 1, 1, 1]>"
    source = model(
        "float[b,3,6,6] x",
        [
            f"t_a = {convolved}(x, w, c) t_b = Clip(t_a, low, high)",
            f"t_c = {convolved}(t_b, w) t_d = HardSigmoid<alpha = 0.3>(t_c)",
            f"t_e = {convolved}(t_d, w, c) t_f = Relu(t_e) t_g = Flatten(t_f) t_h = Gemm(t_g, m, c) y = Tanh(t_h)",
        ],
        w=normal(3, 3, 3, 3) / 4,
        c=normal(3),
        m=normal(108, 3) / 20,
        low=np.float32(0),
        high=np.float32(1),
    )
    session(source, optimised=tmp_path / "fused.onnx")
    fused = onnx.load(tmp_path / "fused.onnx")
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in fused.graph.node}
    assert_like_runtime(fused, [{"x": normal(2, 3, 6, 6)}])


def test_a_layout_for_one_cpu_is_refused_with_the_remedy():
    with pytest.raises(bc.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        bc.from_onnx(model("float[1,8,2,2] x", ["y = ms.nchwc.ReorderInput(x)"]))
