import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import optim, program
from basalt_compile.ops import reference
from basalt_compile.targets import TARGETS


@pytest.mark.parametrize(
    ("target", "shape", "outputs", "padding", "places"),
    [
        ("avx512", ("batch", 50, 17, 22), 40, 1, 36),
        ("avx2", (2, 64, 15, 13), 37, ((0, 2), (1, 0)), 36),
        ("neon", (1, 200, 7, 6), 210, 1, 16),
        ("avx512", (1, 48, "height", "width"), 48, 0, 36),
    ],
)
def test_matches_the_direct_convolution(rng, target, shape, outputs, padding, places):
    x = bc.input("x", shape)
    weight = bc.parameter(rng.normal(size=(outputs, shape[1], 3, 3)))
    y = bc.conv2d(x, weight, rng.normal(size=outputs), padding=padding)
    with program.using(target=TARGETS[target]):
        function = bc.compile([x], y)
    assert f"to_winograd[{places}, " in function.source
    for size in (3, 10):
        weight.assign(rng.normal(size=weight.shape))
        values = rng.normal(1, 1, [size if length in ("batch", "height", "width") else length for length in shape])
        (expected,) = reference.evaluate([y._node], {x._node: values})
        np.testing.assert_allclose(function(values), expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_is_not_used_on_filters_that_train_or_on_the_portable_target(rng):
    x, weight = bc.input("x", (1, 64, 16, 16)), bc.parameter(rng.normal(size=(64, 64, 3, 3)))
    loss = bc.conv2d(x, weight).mean()
    with program.using(target=TARGETS["avx2"]):
        assert "winograd" not in bc.compile([x], loss, optimizer=optim.SGD([weight], 0.1)).source
    with program.using(target=TARGETS["portable"]):
        assert "winograd" not in bc.compile([x], loss).source
