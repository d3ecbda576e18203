"""Casts to the element types that Basalt lacks, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import basalt_compile as bc
from tests.importers.runtime import assert_like_runtime, model, normal, onnx

FLOATS = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT4E2M1"]


def test_every_tie_and_its_neighbours_round_as_they_should():
    halves = np.arange(1 << 16, dtype=np.uint32) << 16
    x = np.concatenate([halves - 1, halves, halves + 1]).view(np.float32)
    cases = [(getattr(onnx.TensorProto, name), saturate) for name in FLOATS for saturate in (0, 1)]
    lines = [f"y{at} = Cast<to={code}, saturate={saturate}>(x)" for at, (code, saturate) in enumerate(cases)]
    for found, (code, saturate) in zip(bc.compile(bc.from_onnx(model("float[n] x", lines, 24)))(x), cases, strict=True):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        most = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(found, x.clip(-most, most).astype(dtype).astype(np.float32), strict=True)


@pytest.mark.parametrize("zero", [np.array(0, ml_dtypes.float8_e4m3fn), np.array(-3, ml_dtypes.int4)])
def test_a_layer_between_small_activations(zero):
    lines = ["t_q = QuantizeLinear(x, s, z)", "t_d = DequantizeLinear(t_q, s, z)", "y = MatMul(t_d, w)"]
    source = model("float[n, 20] x", lines, s=np.float32(0.2), z=zero, w=normal(20, 9))
    assert_like_runtime(source, [{"x": normal(5, 20)}])


def test_arithmetic_on_them_is_refused():
    with pytest.raises(bc.UnsupportedError, match="float8_e4m3fn can only be cast"):
        bc.from_onnx(model("float[2] x", ["t_q = Cast<to=17>(x)", "y = Add(t_q, t_q)"]))
