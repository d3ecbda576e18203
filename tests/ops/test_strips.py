"""Products that skip a relu's zeros. The operands are small integers, so every sum is exact."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.targets import TARGETS
from tests.ops.test_products import integers, momentum_step

AVX2 = TARGETS["avx2"]


def compiled(*arguments, **options):
    with program.using(target=AVX2):
        return bc.compile(*arguments, **options)


def in_strips(function):
    return function.source.count("uint64_t needed =")


def three_products(rows, depth, columns):
    """Zeros on the left, on the left of a transpose and on the right; and a check of one call."""
    a, b = bc.input("a", (rows, depth)), bc.input("b", (depth, columns))
    turned = bc.input("turned", (depth, rows))
    function = compiled([a, b, turned], [bc.relu(a) @ b + 1, bc.relu(turned).T @ b, b.T @ bc.relu(turned) * 2])

    def check(left, right):
        with np.errstate(invalid="ignore"):
            wanted = sum((np.maximum(x, 0)[:, None] * y for x, y in zip(left.T, right, strict=True)), 0)
        wanted = np.broadcast_to(wanted, (len(left), columns))
        for got, each in zip(function(left, right, left.T), (wanted + 1, wanted, wanted.T * 2), strict=True):
            np.testing.assert_array_equal(got, each)

    return function, check


@pytest.mark.parametrize("sizes", [(24, 32, 64), (50, 65, 100), (199, 127, 251), (301, 600, 96), (39, 130, 784)])
def test_any_share_of_zeros_gives_the_exact_product(sizes, rng):
    (rows, depth, columns), (function, check) = sizes, three_products(*sizes)
    assert in_strips(function) == 3
    for shift in (-5, -3, 0, 5):
        check(integers(rng, rows, depth) + shift, integers(rng, depth, columns))


@pytest.mark.parametrize("spoiler", [np.nan, np.inf, -np.inf])
def test_a_zero_times_what_is_not_finite_is_still_nan(spoiler, rng):
    _, check = three_products(53, 150, 190)
    for step, column, row in [(0, 0, 0), (63, 95, 1), (64, 96, 52), (149, 189, 9)]:
        left, right = integers(rng, 53, 150), integers(rng, 150, 190)
        left[0] = 0
        right[step, column] = spoiler
        check(left, right)
        left[row, step] = spoiler
        check(left, integers(rng, 150, 190))


@pytest.mark.parametrize(("rows", "depth"), [("n", 100), (70, "n"), ("n", "m")])
def test_named_sizes_on_both_sides_of_every_choice(rows, depth, rng):
    function, check = three_products(rows, depth, 160)
    assert in_strips(function) == 3
    counts = (0, 1, 23, 24, 31, 32, 39, 40, 64, 65, 129, 400)
    for count, other in zip(counts, counts[5:] + counts[:5], strict=True):
        height, length = (count if rows == "n" else rows), {"n": count, "m": other}.get(depth, depth)
        check(integers(rng, height, length), integers(rng, length, 160))


@pytest.mark.parametrize("depth", [70_001, "n"])
def test_a_very_deep_product_is_added_up_in_rounds(depth, rng):
    a, b = bc.input("a", (depth, 139)), bc.input("b", (depth, 64))
    function = compiled([a, b], [bc.relu(a).T @ b, a.T @ bc.relu(b), a.T @ b, a[:, :3].T @ b[:, :21]])
    assert in_strips(function) == 2
    for count in (32768, 32769, 65536, 70_001) if depth == "n" else (depth,):
        x, y = integers(rng, count, 139), integers(rng, count, 64)
        wanted = [np.maximum(x, 0).T @ y, x.T @ np.maximum(y, 0), x.T @ y, x[:, :3].T @ y[:, :21]]
        for got, each in zip(function(x, y), wanted, strict=True):
            np.testing.assert_array_equal(got, each)


@pytest.mark.parametrize("activation", [bc.relu, bc.abs])
def test_tasks_take_fewer_rows_where_the_totals_would_not_fit(activation, rng):
    x, rows = bc.input("x", ("n", 384)), integers(rng, 32_800, 384)
    function = compiled([x], bc.concatenate([x, x], 1).T @ activation(x))
    assert "size_min(384 - first_strip, (" in function.source or "size_min(768 - first_row, (" in function.source
    wanted = rows.T @ (np.maximum(rows, 0) if activation is bc.relu else np.abs(rows))
    np.testing.assert_array_equal(function(rows), np.tile(wanted, (2, 1)))


def test_very_deep_strips_keep_their_precision():
    x, rows = bc.input("x", ("n", 64)), np.full((1_000_003, 64), 0.1, np.float32)
    function = compiled([x], x.T @ bc.relu(x))
    assert in_strips(function)
    np.testing.assert_allclose(function(rows), len(rows) * float(rows[0, 0]) ** 2, rtol=1e-5)


@pytest.mark.parametrize("batch", [128, "n"])
def test_a_relu_layer_is_updated_in_strips(batch, rng):
    function, check = momentum_step(AVX2, batch, 777, 300, rng, rectified=True)
    assert in_strips(function) == 1
    for count in (0, 1, 31, 32, 65, 300) if batch == "n" else (batch,):
        check(count)


@pytest.mark.parametrize("batch", [2, "n"])
def test_strips_take_part_in_a_chain_and_write_into_padding(batch, rng):
    x = bc.input("x", (batch, 64, 56, 56))
    filters = [integers(rng, *shape) for shape in ((192, 64, 1, 1), (96, 192, 1, 1), (96, 1, 3, 3))]
    wide, narrow, depthwise = map(bc.parameter, filters)
    y = bc.conv2d(bc.conv2d(bc.relu(bc.conv2d(x, wide)), narrow), depthwise, padding=1, groups=96)
    function, image = compiled([x], y), integers(rng, 2, 64, 56, 56)
    assert in_strips(function) == 1
    assert function._executable.program.run.schedule.chains
    with program.using(target=TARGETS["portable"]):
        np.testing.assert_array_equal(function(image), bc.compile([x], y)(image))


@pytest.mark.parametrize(
    ("activation", "products"),
    [
        (bc.relu, 2),
        (lambda x: bc.clip(x, 0, 6), 2),
        (lambda x: bc.relu(x) * x.sum(0), 2),
        (lambda x: bc.relu(x + bc.relu(x[::-1])), 0),
        (lambda x: bc.clip(x, -1, 1), 0),
        (bc.leaky_relu, 0),
        (bc.gelu, 0),
    ],
)
def test_strips_are_for_activations_that_leave_many_zeros(activation, products):
    x, first, second = bc.input("x", (128, 96)), bc.input("first", (96, 160)), bc.input("second", (160, 64))
    y = activation(x @ first) @ second
    assert in_strips(compiled([x, first, second], [y, bc.grad((y * y).sum(), second)])) == products
