import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import optim, program
from basalt_compile.kernels.movement.winograd import Transform
from basalt_compile.ops import reference
from basalt_compile.targets import TARGETS
from tests.support import plans_of


@pytest.mark.parametrize(
    ("target", "shape", "outputs", "padding", "places"),
    [
        ("avx512", ("batch", 50, 17, 22), 40, 1, 36),
        ("avx2", (2, 64, 15, 13), 37, ((0, 2), (1, 0)), 36),
        ("avx2", (1, 70, 14, 14), 128, 1, 36),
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
    assert [plan.span**2 for plan in plans_of(function, Transform)] == [places] * 2
    for size in (3, 10):
        weight.assign(rng.normal(size=weight.shape))
        values = rng.normal(1, 1, [size if length in ("batch", "height", "width") else length for length in shape])
        (expected,) = reference.evaluate([y._node], {x._node: values})
        np.testing.assert_allclose(function(values), expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_is_not_used_on_filters_that_train_or_on_the_portable_target(rng):
    x, weight = bc.input("x", (1, 64, 16, 16)), bc.parameter(rng.normal(size=(64, 64, 3, 3)))
    loss = bc.conv2d(x, weight).mean()
    with program.using(target=TARGETS["avx2"]):
        assert not plans_of(bc.compile([x], loss, optimizer=optim.SGD([weight], 0.1)), Transform)
    with program.using(target=TARGETS["portable"]):
        assert not plans_of(bc.compile([x], loss), Transform)


@pytest.mark.parametrize(("shape", "outputs", "span"), [((2, 50, 17, 22), 43, 6), ((1, 200, 7, 6), 210, 4)])
def test_an_outlying_pixel_changes_only_the_results_that_see_it(rng, shape, outputs, span):
    x, weight = bc.input("x", shape), bc.parameter(rng.normal(size=(outputs, shape[1], 3, 3)) / 24)
    y = bc.conv2d(x, weight, padding=1)
    with program.using(target=TARGETS["avx2"]):
        function = bc.compile([x], y)
    assert plans_of(function, Transform)[0].span == span
    for scale in (0, 1e-9, 1):
        for marker in (np.nan, np.inf, -3.4e38, 1e20, -9999 * (scale or 1)):
            image = rng.normal(0, scale, shape).astype("f")
            row, column = rng.integers(shape[2:])
            image[0, : rng.choice([1, shape[1]]), row, column] = marker
            got, (wanted,) = function(image), reference.evaluate([y._node], {x._node: image})
            near = np.s_[0, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
            if abs(marker) < 1e30:
                np.testing.assert_allclose(got[near], wanted[near], rtol=0, atol=1e-5 * abs(marker))
            assert np.isnan(got[near]).all() or not np.isnan(marker)
            got[near] = wanted[near] = 0
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * scale)
