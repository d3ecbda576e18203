"""Values at which compilers tend to go wrong. Most are pinned here, not asked of a reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import basalt_compile as bc

INT32_MIN, INT64_MIN = -(2**31), -(2**63)


def run(function, *arrays):
    arrays = [np.asarray(array, np.float32 if isinstance(array, list | float) else None) for array in arrays]
    inputs = [bc.input(f"x{index}", array.shape, array.dtype) for index, array in enumerate(arrays)]
    return bc.compile(inputs, function(*inputs))(*arrays)


def test_literals_come_back_bit_for_bit():
    values = [*np.float32([np.inf, -np.inf, np.nan, -0.0, 0.0, 1e-45, 0.1, np.finfo("f").min]), -np.float32(np.nan)]
    values += [*np.float64([np.pi, 1e-20, -0.0, np.nan, 5e-324]), np.int64(INT64_MIN), np.uint64(2**64 - 1)]
    values += [np.int32(INT32_MIN), np.float16(-6e-8), np.True_]
    values += [np.array([value] * 3) for value in values]
    results = bc.compile([], [bc.constant(value, value.dtype) for value in values])()
    assert [(y.dtype, y.tobytes()) for y in results] == [(value.dtype, value.tobytes()) for value in values]


def test_rank_0_and_length_0():
    assert_array_equal(run(lambda a, b: a * b, [1, 2], 3.0), [3, 6])
    assert run(bc.matmul, np.ones((1, 0, 4), "f"), np.ones((4, 3), "f")).shape == (1, 0, 3)
    assert_array_equal(run(bc.matmul, np.ones((2, 0), "f"), np.ones((0, 3), "f")), np.zeros((2, 3), "f"), strict=True)
    x, w = bc.input("x", ("batch", 4)), bc.parameter(np.ones((4, 3)))
    y = bc.softmax(x @ w)
    rows, total, gradient = bc.compile([x], [y, y.sum(), bc.grad((x @ w).sum(), w)])(np.ones((0, 4)))
    assert (rows.shape, total.shape, total) == ((0, 3), (), 0)
    assert_array_equal(gradient, np.zeros((4, 3)))


def test_a_nan_at_each_position(rng):
    x = np.where(np.eye(17), np.nan, rng.standard_normal((17, 17))).astype("f")

    def functions(m, x):
        reduced = [f(x, axis) for f in (m.max, m.min, m.argmax, m.argmin) for axis in (0, 1)]
        return [m.maximum(x, 0), m.maximum(0, x), m.minimum(x, x[::-1]), m.clip(x, -1, 1), *reduced]

    relu, *results = run(lambda x: [bc.relu(x), *functions(bc, x)], x)
    for got, wanted in zip([relu, *results], [np.maximum(x, 0), *functions(np, x)], strict=True):
        assert_array_equal(got, wanted, strict=True)


def test_infinities(rng):
    assert_array_equal(run(lambda x: bc.logsumexp(x, 1), [[-np.inf, -np.inf], [np.inf, 1]]), [-np.inf, np.inf])

    def attended(q, mask):
        y = bc.attention(q, q, q, mask=mask)
        return y, bc.grad(y.sum(), q)

    y, gradient = run(attended, rng.standard_normal((2, 4), "f"), np.array([[False, False], [True, False]]))
    assert_array_equal(y[0], 0)
    assert np.isfinite(gradient).all()


def test_norms_of_rows_whose_mean_dwarfs_their_spread(rng):
    x = (1e4 + rng.standard_normal((4, 6, 300)) * 0.1).astype("f")
    wide = x.astype(np.float64)
    layer, group, variance = run(lambda x: [bc.layer_norm(x, None, None), bc.group_norm(x, 1, None, None), x.var(2)], x)
    for got, axes in ((layer, 2), (group, (1, 2))):
        wanted = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)
        assert_allclose(got, wanted, atol=1e-5)
    assert_allclose(variance, wide.var(2), rtol=1e-5)


def test_sums_of_many_millions():
    x = bc.input("x", ("n", 2))
    f = bc.compile([x], [x.sum(), x.sum(0), x.mean(), x.cumsum(0)[-1], x[:, 0] @ x[:, 1]])
    count, tenth = 10_000_000, float(np.float32(0.1))
    exact = [2 * count * tenth, count * tenth, tenth, count * tenth, count * tenth**2]
    results = f(np.full((count, 2), 0.1, "f"))
    assert_allclose([y.flat[0] for y in results], exact, rtol=1e-5)


@pytest.mark.parametrize("depth", [4_000, 4_000_000])
def test_the_error_of_a_deep_product_stays_within_its_bound(depth):
    """Tiles add up blocks of some hundred terms, and then the blocks, all in float32."""
    x = bc.input("x", ("n", 2))
    result = bc.compile([x], x.T @ x)(np.full((depth, 2), 0.1, "f"))
    assert_allclose(result, depth * float(np.float32(0.1)) ** 2, rtol=(512 + depth / 512) * 2.0**-24)


@pytest.mark.parametrize(("dtype", "lowest"), [("int32", INT32_MIN), ("int64", INT64_MIN)])
def test_integer_division_never_traps(dtype, lowest):
    a, b = np.array([7, -7, 0, lowest, lowest, -7], dtype), np.array([0, 0, 0, -1, 0, 2], dtype)
    quotient, remainder, by_literal = run(lambda a, b: [a // b, a % b, a // 0 + a % -1], a, b)
    assert_array_equal(quotient, [0, 0, 0, lowest, 0, -4])
    assert_array_equal(remainder, [0, 0, 0, 0, 0, 1])
    assert_array_equal(by_literal, 0)


def test_casts_saturate():
    x = [np.nan, np.inf, -np.inf, 3e9, -1.9, 255.9]
    wide, byte = run(lambda x: [x.astype("int32"), x.astype("uint8")], x)
    assert wide.tolist() == [0, 2**31 - 1, INT32_MIN, 2**31 - 1, -1, 255]
    assert byte.tolist() == [0, 255, 0, 255, 0, 255]


def test_folding_agrees_with_running():
    def results(a, b, x):
        return [a % 3, b // 1, bc.sqrt(x**2)]

    values = np.int64(-5), np.int64(2**53 + 1), np.float32(-3)
    folded = bc.compile([], results(*map(bc.constant, values)))()
    assert [y.item() for y in folded] == [y.item() for y in run(results, *values)] == [1, 2**53 + 1, 3]


def test_gradients_at_kinks():
    def gradients(a, b, far, x):
        saturated = [bc.grad(f(far), far) for f in (bc.sigmoid, bc.tanh, bc.softplus, bc.gelu, bc.silu)]
        return sum(bc.grad(bc.minimum(a, b), [a, b])), bc.stack(saturated), bc.grad((x**2).sum(), x)

    shared, saturated, square = run(gradients, 1.0, 1.0, -100.0, [-1, 0])
    assert shared == 1
    assert_allclose(saturated, 0, atol=1e-30)
    assert_array_equal(square, [-2, 0])


def test_only_training_flushes_subnormals():
    x, w = bc.input("x", ()), bc.parameter(1.0)
    assert bc.compile([x], x * w)(1e-40) == np.float32(1e-40)
    step = bc.compile([x], x * w, optimizer=bc.optim.SGD([w], 0.1))
    assert step(1e-40) == 0
    assert np.float32(1e-40) * np.float32(1) != 0  # the caller's mode is back


def test_a_very_deep_weight_gradient_keeps_its_precision():
    rows = np.full((1_000_003, 16), 0.1, np.float32)
    x = bc.input("x", rows.shape)
    np.testing.assert_allclose(bc.compile([x], x.T @ x)(rows), len(rows) * float(rows[0, 0]) ** 2, rtol=4e-5)


def test_so_does_one_whose_named_depth_was_planned_as_short():
    rows = np.full((125_001, 8, 16), 0.1, np.float32)
    x = bc.input("x", ("n", 8, 16))
    flat = x.reshape(-1, 16)
    wanted = 8 * len(rows) * float(rows[0, 0, 0]) ** 2
    np.testing.assert_allclose(bc.compile([x], flat.T @ flat)(rows), wanted, rtol=4e-5)
