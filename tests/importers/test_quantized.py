import numpy as np
import pytest

import basalt_compile as bc
from tests.importers.runtime import model, normal, session
from tests.support import needs_module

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
