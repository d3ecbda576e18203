"""Operators whose results jump with a rounding, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import basalt_compile as bc
from tests.support import needs_module

onnx, runtime = needs_module("onnx"), needs_module("onnxruntime")
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def both(lines, x, **weights):
    """Basalt's and ONNX Runtime's results of the nodes y0, y1, ..., joined along their last axis."""
    names = ", ".join(f"y{index}" for index in range(len(lines)))
    body = " ".join(f"y{index} = {line}" for index, line in enumerate(lines))
    shape = "[" + ",".join("n" * x.ndim) + "]"
    text = f"(float{list(x.shape)} x) => (float{shape.replace('n', '?')} y) {{ {body} y = Concat<axis = -1>({names}) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return bc.compile(bc.from_onnx(model))(x), runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[
        0
    ]


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_resize_picks_the_same_pixels(rounding):
    scales = {f"s{index}": np.float32([1, scale]) for index, scale in enumerate([1 / 3, 0.8, 0.3, 1.2, 1.02])}
    given = [*(f'"", {name}' for name in scales), '"", "", size']
    lines = [
        f'Resize<coordinate_transformation_mode = "{mode}", nearest_mode = "{rounding}">(x, {inputs})'
        for mode, inputs in itertools.product(COORDINATES, given)
    ]
    np.testing.assert_array_equal(*both(lines, np.arange(26, dtype="f4")[None], size=np.int64([1, 8]), **scales))


def test_a_float32_range_has_as_many_elements():
    numbers = {"zero": np.float32(0), "one": np.float32(1), "up": np.float32(0.01), "down": np.float32(-0.01)}
    found, wanted = both(["Range(zero, one, up)", "Range(one, zero, down)", "Identity(x)"], np.ones(1, "f4"), **numbers)
    assert len(wanted) == 203
    np.testing.assert_allclose(found, wanted, atol=1e-6)
