"""From codes to codes with no floats: within a step of the reference, and exact by a table or with powers of two."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.ops import reference
from basalt_compile.targets import TARGETS
from tests.differential.scripts import QUANTISING

quantize, dequantize, *_ = QUANTISING.values()
A, B = bc.input("a", (2, 8, 12, 12), "int8"), bc.input("b", (2, 8, 12, 12), "uint8")


def differences(outputs, rng, target="cortex-m4"):
    """Each output less its reference, and whether a call computes any float."""
    with program.using(target=TARGETS[target]):
        function = bc.compile([A, B], outputs)
    arrays = [rng.integers(0, 256, A.shape).astype(x.dtype) for x in (A, B)]
    wanted = reference.evaluate([y._node for y in outputs], {A._node: arrays[0], B._node: arrays[1]})
    members = (member for step in function._executable.program.run.steps for member in step.group.members)
    floats = any(member.node.dtype.kind == "f" for member in members)
    return [got.astype(int) - expected for got, expected in zip(function(*arrays), wanted, strict=True)], floats


def weights(rng, *shape, scale):
    scales = scale * 2.0 ** -rng.integers(0, 6, (shape[0], *[1] * (len(shape) - 1)))
    return dequantize(bc.constant(rng.integers(-128, 128, shape, "int8")), scales)


def layers(rng, unit):
    a, b, bias = dequantize(A, unit, np.int8(-7)), dequantize(B, unit / 2, np.uint8(99)), rng.integers(-9, 9, 8) / 8
    return [
        bc.conv2d(a, weights(rng, 8, 8, 3, 3, scale=2**-8), bias, padding=1),
        bc.clip(bc.conv2d(b, weights(rng, 8, 1, 3, 3, scale=2**-6), bias, groups=8), -1, 2),
        bc.relu(a - b),
        bc.clip(a + b, bc.constant(0.0), bc.constant(6.0)),
        a * b,
        a.mean(1),
        bc.avg_pool2d(a, 2),
        bc.max_pool2d(b, 3, padding=1),
    ]


@pytest.mark.parametrize("target", ["cortex-m4", "portable"])
def test_few_results_are_a_step_off_and_none_is_further(target, rng):
    a = dequantize(A, 0.0391, np.int8(20))
    values = [*layers(rng, 0.0173), bc.avg_pool2d(a, 3, padding=1, count_include_pad=False)]
    outputs = [quantize(y, 0.0311, np.int8(-3)) for y in values]
    outputs += [quantize(bc.softmax(a, axes), 1 / 256, np.int8(-128)) for axes in (1, (2, 3))]
    found, floats = differences(outputs, rng, target)
    assert not floats
    for each in found:
        assert np.abs(each).max() <= 1
        assert np.mean(each != 0) < 0.005


def test_tables_and_powers_of_two_are_exact_even_at_ties(rng):
    b = dequantize(B, 0.05, np.uint8(100))
    outputs = [quantize(y, 2**-4, np.int8(-3)) for y in layers(rng, 2**-4)]
    outputs += [quantize(y, 0.02, np.uint8(50)) for y in (bc.tanh(b), b * bc.clip(b + 3, 0, 6) / 6, bc.log(b), b)]
    found, floats = differences(outputs, rng)
    assert not floats
    assert not any(each.any() for each in found)


def test_what_fixed_point_cannot_hold_is_still_right(rng):
    a, b = dequantize(A, 0.01, np.int8(0)), dequantize(B, 0.02, np.uint8(128))
    far = np.float32([1e30, -1e30, np.inf, -np.inf, np.nan, 3e3, -3e3, 0]).reshape(8, 1, 1)
    scales = (0.03, 1e-9, 1e9, -0.03)
    outputs = [quantize(a + b + offset, scale, np.int8(1)) for offset in (0, far) for scale in scales]
    outputs += [quantize(bc.relu(a + b) * -2, 0.03, np.int8(0)), quantize(a + b, bc.parameter(0.03), np.int8(0))]
    found, _ = differences(outputs, rng)
    assert [np.abs(each).max() <= 1 for each in found] == [True] * len(found)
