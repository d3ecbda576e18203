"""Large products at the edges of their tiles and blocks. The operands are small integers, so every sum is exact."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.kernels.movement.packing import Pack
from basalt_compile.kernels.product.plans import ByPanels, ByRows, Product
from basalt_compile.targets import TARGETS
from tests.support import plans_of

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
    (plan,) = plans_of(function, ByRows)
    assert bool(plan.left_copy) == (target.minimises == "time")
    for count in (0, 1, 63, 64, 65, 700) if depth == "n" else (depth,):
        left, right = integers(rng, count, x.shape[1]), integers(rng, count, columns)
        np.testing.assert_array_equal(function(left, right), left[:, -rows:].T @ right)


def momentum_step(target, batch, rows, columns, rng):
    """A function that gives `x @ w` and steps `w` by the gradient `x.T @ g`, and a check of one call of it."""
    x, g = bc.input("x", (batch, rows)), bc.input("g", (batch, columns))
    w, velocity = (bc.parameter(integers(rng, rows, columns)) for _ in range(2))
    moved = x.T @ g - velocity
    with program.using(target=target):
        function = bc.compile([x, g], x @ w, updates={velocity: moved, w: bc.clip(w - moved, -9, 9)})

    def check(count):
        left, right, start = integers(rng, count, rows), integers(rng, count, columns), w.numpy()
        wanted = left.T @ right - velocity.numpy()
        np.testing.assert_array_equal(function(left, right), left @ start)
        np.testing.assert_array_equal(velocity.numpy(), wanted)
        np.testing.assert_array_equal(w.numpy(), np.clip(start - wanted, -9, 9))

    return function, check


@each_target
@pytest.mark.parametrize(("batch", "rows", "columns"), [(2, 7, 5), (13, 205, 100), (64, 263, 256), (24, 33, 2100)])
def test_a_small_batch_updates_a_weight_by_rows(target, batch, rows, columns, rng):
    function, check = momentum_step(target, batch, rows, columns, rng)
    assert len(plans_of(function, ByRows)) == (rows >= 16)
    check(batch)


@each_target
@pytest.mark.parametrize(("rows", "columns"), [(7, 5), (205, 100), (263, 272), (33, 2100), (700, 304)])
def test_a_named_batch_trains_on_both_sides_of_every_choice(target, rows, columns, rng):
    _, check = momentum_step(target, "n", rows, columns, rng)
    for count in (0, 1, 2, 19, 20, 29, 30, 39, 40, 64, 65, 79, 80, 119, 120, 159, 160, 1, 600):
        check(count)


@pytest.mark.parametrize(("batch", "packed", "copied"), [(8, False, False), (160, True, False), ("n", False, True)])
def test_a_weight_that_changes_is_packed_or_copied_only_for_many_rows(batch, packed, copied):
    x, w = bc.input("x", (batch, 256)), bc.input("w", (256, 512))
    with program.using(target=TARGETS["avx2"]):
        function = bc.compile([x, w], x @ w)
    (plan,) = plans_of(function, ByPanels)
    assert (bool(plans_of(function, Pack)), plan.rows_to_copy > 8) == (packed, copied)


@pytest.mark.parametrize(("side", "prefetched"), [(64, False), (512, True)])
def test_only_a_large_frozen_weight_is_prefetched(side, prefetched):
    x = bc.input("x", (32, side))
    (plan,) = plans_of(bc.compile([x], x @ bc.parameter(np.ones((side, side))).T), ByPanels)
    assert bool(plan.next_panel) == prefetched
    assert all(bool(choice.tile.prefetch_every) == prefetched for choice in plan.tiles)


@each_target
@pytest.mark.parametrize("depth", [70_001, "n"])
def test_a_very_deep_product_carries_its_sums(target, depth, rng):
    a, b = bc.input("a", (depth, 139)), bc.input("b", (depth, 64))
    with program.using(target=target):
        function = bc.compile([a, b], [a.T @ b, a[:, :3].T @ b[:, :21]])
    assert all(plan.depth.carry_period for plan in plans_of(function, Product))
    for count in (32768, 32769, 32768 + 129, 65536, 70_001) if depth == "n" else (depth,):
        x, y = integers(rng, count, 139), integers(rng, count, 64)
        for got, each in zip(function(x, y), [x.T @ y, x[:, :3].T @ y[:, :21]], strict=True):
            np.testing.assert_array_equal(got, each)


def test_very_deep_products_keep_their_precision():
    x, rows = bc.input("x", ("n", 64)), np.full((1_000_003, 64), 0.1, np.float32)
    function = bc.compile([x], [x.T @ x, x.reshape(64, -1) @ x])
    plans = plans_of(function, Product)
    assert [type(plan) for plan in plans] == [ByRows, ByPanels]
    for plan, got in zip(plans, function(rows), strict=True):
        in_turn = plan.depth.steps + plan.depth.carry_period  # the terms added one after another, whatever the depth
        np.testing.assert_allclose(got, len(rows) * float(rows[0, 0]) ** 2, rtol=in_turn * np.finfo("f").eps / 8)


@each_target
@pytest.mark.parametrize("columns", [12, 17, 48])
def test_a_named_depth_of_whole_unrolled_loops_loses_no_step_between_blocks(target, columns):
    a, b = bc.input("a", (24, "n", 8)), bc.input("b", (columns, "n", 8))
    with program.using(target=target):
        function = bc.compile([a, b], a.reshape(24, -1) @ b.reshape(columns, -1).T)
    np.testing.assert_array_equal(function(np.ones((24, 301, 8)), np.ones((columns, 301, 8))), 301 * 8)


@each_target
def test_a_stack_of_inputs_is_packed_for_many_named_rows(target, rng):
    x, w = bc.input("x", (3, "n", 150)), bc.input("w", (3, 150, 160))
    with program.using(target=target):
        function = bc.compile([x, w], bc.relu(x @ w[::-1, :, 16:]))
    for rows in (0, 1, 19, 50, 170):
        left, right = integers(rng, 3, rows, 150), integers(rng, *w.shape)
        np.testing.assert_array_equal(function(left, right), np.maximum(left @ right[::-1, :, 16:], 0))


def is_halved(function):
    return any("matrix" in dict(plan.task.constants) for plan in plans_of(function, Product))


@each_target
@pytest.mark.parametrize(("rows", "depth", "columns"), [((5,), 1402, 48), ((2, 7), 1026, 80)])
def test_a_deep_weight_that_is_trained_is_taken_in_halves(target, rows, depth, columns, rng):
    start, x = integers(rng, depth, columns), bc.input("x", (*rows, depth))
    w = bc.parameter(start)
    y = bc.relu(x @ w + 1)
    updates = {w: w - bc.grad(y.sum(), w)}
    with program.using(target=target):
        function = bc.compile([x], y, updates=updates)
    assert is_halved(function) == target.threads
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
    assert is_halved(function) == halved
