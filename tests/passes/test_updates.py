"""Indexed updates: their values, their gradients, and that those of state write nothing else."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile.kernels.movement.indexed import Scatter
from tests.support import plans_of, writes_in_place

ROWS, COLUMNS = np.array([2, -1, 0]), np.array([1, 4, 3])
KEYS = [
    np.s_[1],
    np.s_[:, 1:3],
    np.s_[1, 2:, ::2],
    np.s_[..., ::-1],
    np.s_[ROWS],
    np.s_[:, :, COLUMNS],
    np.s_[ROWS, :, COLUMNS],
    np.s_[1:, ROWS, COLUMNS],
    np.s_[2, :, COLUMNS],
    np.s_[None, 1:3, ROWS[:, None]],
]


def test_values_and_gradients_are_numpys(rng):
    start, pull = rng.standard_normal((2, 4, 4, 5), np.float32)
    x, given, outputs, expected = bc.input("x", start.shape), {}, [], []
    for number, key in enumerate(KEYS):
        new = rng.standard_normal(start[key].shape, np.float32)
        given[values := bc.input(f"values{number}", new.shape)] = new
        after, kept, total = start.copy(), pull.copy(), start.copy()
        after[key], kept[key] = new, 0
        np.add.at(total, key, new)
        y = x.at[key].set(values)
        outputs += [y, *bc.grad((y * pull).sum(), [x, values]), x.at[key].add(values)]
        expected += [after, kept, pull[key], total]
    outputs.append(x.at[[1, 1, 2]].add(1))
    expected.append(start.copy())
    np.add.at(expected[-1], [1, 1, 2], 1)
    for result, wanted in zip(bc.compile([x, *given], outputs)(start, *given.values()), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_state_is_updated_in_place(rng):
    expected = rng.standard_normal((4, 4, 5), np.float32)
    cache, x = bc.state(expected.copy(), "cache"), bc.input("x", ())
    value, keys = cache, [key for key in KEYS if cache[key].size < cache.size]
    for key in keys:
        value = value.at[key].set(value[key].sum() * 0.25 + x)
    value = value.at[2].set(value[2].at[:, COLUMNS].add(x))
    step = bc.compile([x], value[1].sum(), updates={cache: value})
    for number in (1, 2):
        for key in keys:
            expected[key] = expected[key].sum() * 0.25 + number
        expected[2][:, COLUMNS] += number
        np.testing.assert_allclose(step(number), expected[1].sum(), rtol=1e-4)
        np.testing.assert_allclose(cache.numpy(), expected, rtol=1e-4)
    assert writes_in_place(step, cache.size)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_failed_call_changes_nothing(dtype):
    """The look-up is checked only after the cache has been written."""
    cache, held = bc.state(np.zeros((2, 6, 3)), "cache", dtype), bc.state(0, "held", "int64")
    x = bc.input("x", (2, "tokens", 3), dtype)
    new = cache.at[:, held + bc.arange(x.shape[1])].set(x).at[0, 0].add(1)
    y = bc.take(bc.constant([10, 20, 30]), new[1, :, 0].sum().astype("int64"))
    step = bc.compile([x], y, updates={cache: new, held: held + x.shape[1]})
    assert step(np.ones((2, 2, 3))) == 30
    before = cache.numpy()
    for bad in (np.zeros((2, 5, 3)), np.ones((2, 1, 3))):
        with pytest.raises(bc.ParameterError, match="out of range"):
            step(bad)
        np.testing.assert_array_equal(cache.numpy(), before)
        assert held.numpy() == 2
    assert step(np.full((2, 4, 3), -0.5)) == 10
    assert writes_in_place(step, cache.size)


def test_the_old_value_is_kept_while_it_is_needed():
    cache, at = bc.state(np.arange(4.0), "cache"), bc.input("at", (), "int64")
    new = cache.at[at].set(9)
    step = bc.compile([at], [new, bc.sort(new) - cache], updates={cache: new})
    np.testing.assert_array_equal(step(1), [[0, 9, 2, 3], [0, 1, 1, 6]])
    np.testing.assert_array_equal(step(0), [[9, 9, 2, 3], [2, -6, 7, 6]])
    assert any(plan.copies for plan in plans_of(step, Scatter))


def test_values_that_do_not_fit_are_refused():
    x = bc.input("x", (4, 3), "int32")
    with pytest.raises(bc.ParameterError, match="int32 cannot hold"):
        x.at[0].set(0.5)
    with pytest.raises(bc.ShapeError, match="must fit"):
        x.at[:2].set(np.zeros((3, 3), np.int32))
