import numpy as np
import pytest
from ml_dtypes import int4, uint4

import basalt_compile as bc
from tests.importers.runtime import model, normal, session
from tests.support import needs_module, plans_of

onnx = needs_module("onnx")
onnxruntime = needs_module("onnxruntime")
quantization = needs_module("onnxruntime.quantization")

NETWORK = """<ir_version: 10, opset_import: ["" : 18]> main (float[N, 3, 6, 6] x) => (float[N, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(a)  f = Flatten(r)  y = MatMul(f, m) }"""


class Rows(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.rows = iter([{"x": x}])

    def get_next(self):
        return next(self.rows, None)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_file_from_onnx_runtimes_quantiser_gives_its_answers(form, rng, tmp_path):
    source, path = onnx.parser.parse_model(NETWORK), tmp_path / "quantized.onnx"
    for name, shape in {"w": (4, 3, 3, 3), "b": (4,), "m": (144, 5)}.items():
        source.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    x = rng.standard_normal((7, 3, 6, 6), np.float32)
    # 7-bit weights, since ONNX Runtime's 8-bit products saturate on processors without VNNI.
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8, reduce_range=True)
    else:
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(source, path, Rows(x), quant_format=layout, per_channel=True, reduce_range=True)
    (wanted,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(bc.compile(bc.from_onnx(path))(x), wanted, rtol=0, atol=1e-4 * np.ptp(wanted))


def test_zero_points_by_channel_that_are_all_zero_cost_nothing():
    def kernels(zero):
        lines = [f"t_x = DequantizeLinear(x, step)  t_w = DequantizeLinear<axis=0>(w, steps{zero})  y = Conv(t_x, t_w)"]
        steps = np.linspace(1, 2, 16, dtype="f")
        given = {"w": codes(16, 8, 1, 1, dtype="int8"), "step": steps[0], "steps": steps, "zeros": np.zeros(16, "int8")}
        return [type(plan) for plan in plans_of(bc.compile(bc.from_onnx(model("uint8[1, 8, 5, 5] x", lines, **given))))]

    assert kernels(", zeros") == kernels("")


def codes(*shape, dtype="uint8", seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def assert_codes_like_runtime(source, feeds):
    """Floats agree, and codes differ only where a tie falls the other way: by one step, and rarely."""
    graph = bc.from_onnx(source)
    results = zip(source.graph.output, bc.compile(graph)(**feeds), session(source).run(None, feeds), strict=True)
    for output, found, wanted in results:
        rounded = wanted.dtype.itemsize == 1
        np.testing.assert_allclose(found.astype(float), wanted, 1e-5, 1 if rounded else 2e-5, err_msg=output.name)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), output.name
        assert not rounded or np.mean(found != wanted) < 0.02, output.name


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_onnx_runtimes_operators_on_codes(dtype):
    window = "kernel_shape = [3, 2], pads = [1, 0, 1, 1], strides = [2, 1]"
    source = model(
        f"{dtype}[n,4,5,6] a, {dtype}[4,1,6] b, bool[5,6] c",
        [
            "added = ms.QLinearAdd(a, s, z, b, t, u, r, z) multiplied = ms.QLinearMul(a, s, z, b, t, u, r, u)",
            "sigmoid = ms.QLinearSigmoid(a, s, z, p, low) leaky = ms.QLinearLeakyRelu<alpha = 0.2>(a, s, z, t, u)",
            "softmax = ms.QLinearSoftmax<axis = 1, opset = 13>(a, s, z, p, low)",
            "flat_softmax = ms.QLinearSoftmax<axis = 2, opset = 11>(a, s, z, p, low)",
            "chosen = ms.QLinearWhere(c, a, s, z, b, t, u, r, z)",
            "joined = ms.QLinearConcat<axis = -1>(t, u, a, s, z, a, t, u)",
            "means = ms.QLinearGlobalAveragePool(a, s, z, t, u)",
            "last_means = ms.QLinearGlobalAveragePool<channels_last = 1>(a, s, z, t, u)",
            f"pooled = ms.QLinearAveragePool<{window}>(a, s, z, t, u)",
            f"last_pooled = ms.QLinearAveragePool<{window}, channels_last = 1, count_include_pad = 1>(a, s, z, t, u)",
            f"peaks = ms.NhwcMaxPool<{window}>(a)",
            f"convolved = ms.QLinearConv<{window}, channels_last = 1>(a, s, z, w, ws, wz, r, u, bias)",
            "values = ms.DequantizeLinear(a, s, z) again = ms.QuantizeLinear(values, t, u)",
        ],
        **{name: np.float32(scale) for name, scale in {"s": 0.0313, "t": 0.0171, "r": 0.0937, "p": 1 / 256}.items()},
        z=np.array(100, dtype),
        u=np.array(7, dtype),
        low=np.array(np.iinfo(dtype).min, dtype),
        w=codes(3, 6, 3, 2, dtype="int8") // 2,
        ws=np.float32([0.003, 0.001, 0.002]),
        wz=np.int8([0, 0, 0]),
        bias=np.int32([4000, -9000, 1]),
    )
    feeds = {"a": codes(3, 4, 5, 6, dtype=dtype), "b": codes(4, 1, 6, dtype=dtype), "c": normal(5, 6) > 0}
    assert_codes_like_runtime(source, feeds)


def test_onnx_runtimes_products_of_codes():
    source = model(
        "uint8[n,6] a, float[2,n,6] x",
        [
            "plain = ms.QGemm(a, s, z, w, ws, wz) t_a = Transpose(a) t_w = Transpose(w)",
            "turned = ms.QGemm<transA = 1, transB = 1, alpha = 0.5>(t_a, s, z, t_w, ws, wz, c, s, z)",
            "floats = ms.MatMulIntegerToFloat(a, w, s, ws, z, wz, bias) bare = ms.MatMulIntegerToFloat(a, w, s, s)",
            "dynamic = ms.DynamicQuantizeMatMul(x, w, ws, wz, bias)",
            "t_zeros = Sub(x, x) q, scale, zero = DynamicQuantizeLinear(t_zeros)",
        ],
        s=np.float32(0.0313),
        z=np.uint8(100),
        w=codes(6, 5, dtype="int8") // 2,
        ws=np.abs(normal(5)) / 100,
        wz=np.int8([0, 3, -2, 1, 9]),
        c=np.int32([4000, -9000, 1, 0, 77]),
        bias=normal(5),
    )
    assert_codes_like_runtime(source, {"a": codes(40, 6), "x": normal(2, 40, 6)})


def test_quantised_attention_and_embeddings():
    tables = {"words": (9, 8), "places": (7, 8), "kinds": (2, 8), "gamma": (8,), "beta": (8,)}
    source = model(
        "int32[n,l] ids, int32[n,l] segments, int32[n,l] mask, uint8[n,l,8] x, float[2,n,2,p,4] past",
        [
            "embedded, lengths = ms.QEmbedLayerNormalization"
            "(ids, segments, words, places, kinds, gamma, beta, mask, s, t, s, t, s, z, u, z, u, z)",
            "masked = ms.QAttention<num_heads = 2>(x, w, b, s, ws, mask, z, wz)",
            'causal, present = ms.QAttention<num_heads = 2, unidirectional = 1>(x, w, b, s, t, "", z, "", past)',
        ],
        **{name: codes(*shape, seed=len(name)) for name, shape in tables.items()},
        s=np.float32(0.01),
        t=np.float32(0.007),
        z=np.uint8(100),
        u=np.uint8(140),
        w=codes(8, 24, dtype="int8") // 2,
        ws=np.abs(normal(24)) / 100,
        wz=codes(24, dtype="int8") // 32,
        b=normal(24),
    )
    ids, mask = np.int32(codes(2, 5) % 9), np.int32([[1, 1, 1, 0, 0], [1] * 5])
    feeds = {"ids": ids, "segments": ids % 2, "mask": mask, "x": codes(2, 5, 8), "past": normal(2, 2, 2, 3, 4)}
    assert_codes_like_runtime(source, feeds)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(per_channel, tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 18]> main (float[5,n,8] x) => (float[5,2,n,4] y, float[2,n,4] h) {
        y, h = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b) }"""
    source = with_weights(text, w=normal(2, 16, 8), r=normal(2, 16, 4), b=normal(2, 32))
    quantization.quantize_dynamic(source, tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True)
    quantised = onnx.load(tmp_path / "q.onnx")
    assert [node.op_type for node in quantised.graph.node] == ["DynamicQuantizeLSTM"]
    assert_codes_like_runtime(quantised, {"x": normal(5, 3, 8)})


def with_weights(text, **weights):
    source = onnx.parser.parse_model(text)
    source.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return source


def test_blocks_of_every_width_and_along_any_axis():
    def nibbles(*shape, dtype):
        return (codes(*shape, dtype="int8" if dtype is int4 else "uint8") >> 4).astype(dtype)

    source = model(
        "float[n,40] x, int64[n] ids",
        [
            "signed = DequantizeLinear<axis = 0, block_size = 16>(i, rows, iz)",
            "unsigned = DequantizeLinear<axis = 1, block_size = 16>(u, columns, uz)",
            "odd = DequantizeLinear<axis = 0>(iz3, three) whole = DequantizeLinear<axis = 0>(sums, three)",
            "t_short = QuantizeLinear(x, small, z16) short = DequantizeLinear(t_short, small, z16)",
            "blocked = QuantizeLinear<axis = 0, block_size = 16>(signed, rows, z8)",
            "taken = ms.GatherBlockQuantized<block_size = 16, quantize_axis = 0, gather_axis = 1>(i, ids, rows, iz)",
            "fractional = ms.MatMulNBits<K = 40, N = 6, block_size = 16>(x, packed, scales, zeros)",
            "fp4 = ms.MatMulBnb4<K = 40, N = 7, block_size = 16, quant_type = 0>(x, flat, absmax)",
            "nf4 = ms.MatMulBnb4<K = 40, N = 7, block_size = 16, quant_type = 1>(x, flat, absmax)",
        ],
        i=nibbles(40, 6, dtype=int4),
        iz=nibbles(3, 6, dtype=int4),
        iz3=nibbles(3, 5, dtype=int4),
        u=nibbles(3, 32, dtype=uint4),
        uz=nibbles(3, 2, dtype=uint4),
        rows=np.abs(normal(3, 6)),
        columns=normal(3, 2),
        three=normal(3),
        sums=codes(3, 2, dtype="int32"),
        small=np.float32(2**-14),
        z16=np.uint16(30000),
        z8=codes(3, 6),
        packed=codes(6, 3, 8),
        scales=normal(6, 3) / 16,
        zeros=normal(6, 3) + 8,
        flat=codes(140),
        absmax=normal(18),
    )
    assert_codes_like_runtime(source, {"x": normal(3, 40), "ids": np.int64([5, 0, -2])})


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_four_bit_weights_stay_packed(form, tmp_path):
    text = (
        """<ir_version: 10, opset_import: ["" : 21]> main (float[n,256] x) => (float[n,128] y) { y = MatMul(x, w) }"""
    )
    nbits = needs_module("onnxruntime.quantization.matmul_nbits_quantizer")
    source = with_weights(text, w=normal(256, 128))
    quantiser = nbits.MatMulNBitsQuantizer(source, block_size=64, quant_format=quantization.QuantFormat[form])
    quantiser.process()
    onnx.save(quantiser.model.model, tmp_path / "q.onnx")
    graph, x = bc.from_onnx(tmp_path / "q.onnx"), normal(3, 256)
    bc.save(tmp_path / "q.basalt", graph)
    assert (tmp_path / "q.basalt").stat().st_size < 0.75 * 256 * 128
    (wanted,) = session(quantiser.model.model).run(None, {"x": x})
    np.testing.assert_allclose(bc.compile(bc.load(tmp_path / "q.basalt"))(x), wanted, atol=1e-4)


def test_scales_that_do_not_fit_are_refused():
    for attributes, scales in {"axis = 1": normal(2), "axis = 1, block_size = 4": normal(3, 4)}.items():
        with pytest.raises(bc.ShapeError, match="fit"):
            bc.from_onnx(model("int8[3,8] x", [f"y = DequantizeLinear<{attributes}>(x, s)"], s=scales))
