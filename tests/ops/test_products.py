"""Large products at the edges of their tiles and passes. The operands are small integers, so every sum is exact."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.targets import TARGETS

each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def integers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


@each_target
def test_any_number_of_rows_may_be_left_over(target, rng):
    weights = [integers(rng, 604, columns) for columns in (20, 40, 104)]
    x = bc.input("x", ("n", 604))
    with program.using(target=target):
        function = bc.compile([x], [bc.relu(x @ bc.parameter(w)) for w in weights])
    for rows in (*range(10), *range(140, 148)):
        left = integers(rng, rows, 604)
        for got, w in zip(function(left), weights, strict=True):
            np.testing.assert_array_equal(got, np.maximum(left @ w, 0))


@each_target
def test_any_number_of_steps_may_be_left_over(target, rng):
    x, w = bc.input("x", (64, "n")), bc.input("w", ("n", 1024))
    with program.using(target=target):
        function = bc.compile([x, w], [x @ w, bc.concatenate([x] * 4, 1) @ bc.concatenate([w] * 4)])
    for depth in (*range(10), 255, 256, 257, 1029):
        left, right = integers(rng, 64, depth), integers(rng, depth, 1024)
        once, four_times = function(left, right)
        np.testing.assert_array_equal(once, left @ right)
        np.testing.assert_array_equal(four_times, 4 * left @ right)


@each_target
@pytest.mark.parametrize(("depth", "rows", "columns"), [(1024, 512, 512), (515, 505, 522), (700, 640, 328)])
def test_weight_gradients_whose_rows_crowd_the_cache(target, depth, rows, columns, rng):
    x, y = bc.input("x", (depth, -(-rows // 128) * 128)), bc.input("y", (depth, columns))
    with program.using(target=target):
        function = bc.compile([x, y], x[:, -rows:].T @ y)
    assert ("left_copy" in function.source) == bool(target.copied_rows)
    left, right = integers(rng, *x.shape), integers(rng, *y.shape)
    np.testing.assert_array_equal(function(left, right), left[:, -rows:].T @ right)
