import numpy as np
import pytest

import basalt_compile as bc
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
    model, path = onnx.parser.parse_model(NETWORK), tmp_path / "quantized.onnx"
    for name, shape in {"w": (4, 3, 3, 3), "b": (4,), "m": (144, 5)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    x = rng.standard_normal((7, 3, 6, 6), np.float32)
    # 7-bit weights, since ONNX Runtime's 8-bit products saturate on processors without VNNI.
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8, reduce_range=True)
    else:
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(model, path, Rows(x), quant_format=layout, per_channel=True, reduce_range=True)
    (wanted,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(bc.compile(bc.from_onnx(path))(x), wanted, rtol=0, atol=1e-4 * np.ptp(wanted))
