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
@pytest.mark.parametrize(
    ("depth", "rows", "columns"), [(1024, 512, 512), (515, 505, 522), (700, 640, 328), (65, 512, 512), ("n", 505, 522)]
)
def test_weight_gradients_whose_rows_crowd_the_cache(target, depth, rows, columns, rng):
    x, y = bc.input("x", (depth, -(-rows // 128) * 128)), bc.input("y", (depth, columns))
    with program.using(target=target):
        function = bc.compile([x, y], x[:, -rows:].T @ y)
    assert ("left_copy" in function.source) == bool(target.copied_rows)
    for count in (0, 1, 63, 64, 65, 700) if depth == "n" else (depth,):
        left, right = integers(rng, count, x.shape[1]), integers(rng, count, columns)
        np.testing.assert_array_equal(function(left, right), left[:, -rows:].T @ right)


def momentum_step(target, batch, rows, columns, rng, rectified=False):
    """A function that gives `x @ w` and steps `w` by the gradient `x.T @ g`, and a check of one call of it."""
    x, g = bc.input("x", (batch, rows)), bc.input("g", (batch, columns))
    w, velocity = (bc.parameter(integers(rng, rows, columns)) for _ in range(2))
    moved = x.T @ (bc.where(g <= 0, 0, g) if rectified else g) - velocity
    with program.using(target=target):
        function = bc.compile([x, g], x @ w, updates={velocity: moved, w: bc.clip(w - moved, -9, 9)})

    def check(count):
        left, right, start = integers(rng, count, rows), integers(rng, count, columns), w.numpy()
        wanted = left.T @ (np.maximum(right, 0) if rectified else right) - velocity.numpy()
        np.testing.assert_array_equal(function(left, right), left @ start)
        np.testing.assert_array_equal(velocity.numpy(), wanted)
        np.testing.assert_array_equal(w.numpy(), np.clip(start - wanted, -9, 9))

    return function, check


@each_target
@pytest.mark.parametrize(("batch", "rows", "columns"), [(2, 7, 5), (13, 205, 100), (64, 263, 256), (24, 33, 2100)])
def test_a_small_batch_updates_a_weight_in_bands(target, batch, rows, columns, rng):
    function, check = momentum_step(target, batch, rows, columns, rng)
    assert ("isize band = task *" in function.source) == bool(target.macros)
    check(batch)


@each_target
@pytest.mark.parametrize(("rows", "columns"), [(7, 5), (205, 100), (263, 272), (33, 2100), (700, 304)])
def test_a_named_batch_trains_on_both_sides_of_every_choice(target, rows, columns, rng):
    _, check = momentum_step(target, "n", rows, columns, rng)
    for count in (0, 1, 2, 19, 20, 29, 30, 39, 40, 64, 65, 79, 80, 119, 120, 159, 160, 1, 600):
        check(count)


def test_a_trained_weight_is_packed_only_for_a_large_batch(rng):
    function, _ = momentum_step(TARGETS["avx512"], "n", 256, 512, rng)
    assert function.memory.workspace_bytes(n=8) < 256 * 512 * 4 <= function.memory.workspace_bytes(n=160)


@pytest.mark.parametrize(("stride", "packed"), [(384, True), (400, False)])
def test_a_small_operand_is_packed_if_its_rows_crowd_the_cache(stride, packed, rng):
    x, w = bc.input("x", (128, 128)), bc.input("w", (128, stride))
    with program.using(target=TARGETS["avx2"]):
        function = bc.compile([x, w], x @ w[:, 32:64])
    assert ("/* pack(" in function.source) == packed
    left, right = integers(rng, *x.shape), integers(rng, *w.shape)
    np.testing.assert_array_equal(function(left, right), left @ right[:, 32:64])


@each_target
def test_a_stack_of_inputs_is_packed_for_many_named_rows(target, rng):
    x, w = bc.input("x", (3, "n", 150)), bc.input("w", (3, 150, 160))
    with program.using(target=target):
        function = bc.compile([x, w], bc.relu(x @ w[::-1, :, 16:]))
    for rows in (0, 1, 19, 50, 170):
        left, right = integers(rng, 3, rows, 150), integers(rng, *w.shape)
        np.testing.assert_array_equal(function(left, right), np.maximum(left @ right[::-1, :, 16:], 0))


def masks(length):
    query, key = np.ogrid[:length, :length]
    corners = (query % (length - 1) == 0) & (key % (length - 1) == 0)
    for mask in (key <= query, key > query, abs(key - query) < 9, key < length // 3, key < 0, key >= 0, corners):
        yield np.broadcast_to(mask, (2, length, length))


def masked_products(target, length, width):
    """Weights that are `x` where a mask is 0 and 0 where it is -inf, times `v`: as they lie, and transposed."""
    mask, x = bc.input("mask", (2, length, length)), bc.input("x", (2, length, length))
    v, weights = bc.input("v", (2, length, width)), bc.exp(mask) * x
    with program.using(target=target):
        function = bc.compile([mask, x, v], [weights @ v, weights.transpose(0, 2, 1) @ v])
    assert function.source.count("without_zeros(&depth") == (2 if target.macros else 0)
    return lambda mask, x, v: function(np.where(mask, 0, -np.inf), x, v)


@each_target
@pytest.mark.parametrize(("length", "width"), [(64, 32), (50, 25), (640, 80), (531, 19), ("n", 20)])
def test_only_the_zeros_of_masked_weights_are_skipped(target, length, width, rng):
    function = masked_products(target, length, width)
    for n in (2, 15, 17, 33, 300) if length == "n" else (length,):
        for mask in masks(n):
            x, v = integers(rng, 2, n, n), integers(rng, 2, n, width)
            plain, transposed = function(mask, x, v)
            np.testing.assert_array_equal(plain, (x * mask) @ v)
            np.testing.assert_array_equal(transposed, (x * mask).transpose(0, 2, 1) @ v)


@each_target
@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
@np.errstate(invalid="ignore")
def test_a_masked_weight_times_what_is_not_finite_is_still_nan(target, spoiler, rng):
    function, causal = masked_products(target, 50, 25), next(masks(50))
    x, v = integers(rng, 2, 50, 50), integers(rng, 2, 50, 25)
    v[0, 49, 24] = v[0, 0, 3] = x[1, 3, 45] = spoiler
    for got, left in zip(function(causal, x, v), (x * causal, (x * causal).transpose(0, 2, 1)), strict=True):
        np.testing.assert_array_equal(got, (left[..., None] * v[:, None]).sum(2))


@each_target
@pytest.mark.parametrize(("rows", "depth", "columns"), [((5,), 1402, 48), ((2, 7), 1026, 80)])
def test_a_deep_weight_that_is_trained_is_taken_in_halves(target, rows, depth, columns, rng):
    start, x = integers(rng, depth, columns), bc.input("x", (*rows, depth))
    w = bc.parameter(start)
    y = bc.relu(x @ w + 1)
    updates = {w: w - bc.grad(y.sum(), w)}
    with program.using(target=target):
        function = bc.compile([x], y, updates=updates)
        with program.using(skipped={"halve_contractions"}):
            assert bc.compile([x], y, updates=updates).source != function.source
    left = integers(rng, *x.shape)
    wanted = np.maximum(left @ start + 1, 0)
    np.testing.assert_array_equal(function(left), wanted)
    np.testing.assert_array_equal(w.numpy(), start - left.reshape(-1, depth).T @ (wanted > 0).reshape(-1, columns))


@pytest.mark.parametrize(("columns", "halved"), [(128, False), (256, True)])
def test_a_named_batch_is_taken_in_halves_only_for_a_weight_beyond_the_cache(columns, halved):
    x, w = bc.input("x", ("n", 1024)), bc.parameter(np.ones((1024, columns), "f"))
    y = bc.relu(x @ w)
    updates = {w: w - bc.grad(y.sum(), w)}
    with program.using(target=TARGETS["avx512"]):
        function = bc.compile([x], y, updates=updates)
        with program.using(skipped={"halve_contractions"}):
            assert (bc.compile([x], y, updates=updates).source != function.source) == halved
