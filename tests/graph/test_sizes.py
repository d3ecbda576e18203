"""Symbolic sizes and layouts, against plain integers and NumPy's strides."""

import contextlib
import operator
import pickle

import numpy as np
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import basalt_compile as bc
from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout

repeatable = settings(derandomize=True, deadline=None, max_examples=300, database=None)
OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, sizes.maximum, sizes.minimum]
trees = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-4, 6),
    lambda branches: st.tuples(st.sampled_from(OPERATORS), branches, branches),
    max_leaves=7,
)


def value(tree, names):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    return tree[0](value(tree[1], names), value(tree[2], names))


@repeatable
@given(trees)
def test_algebra_agrees_with_integers(tree):
    try:
        size = value(tree, {"n": sizes.named("n"), "m": sizes.named("m")})
    except ZeroDivisionError:
        reject()
    assert pickle.loads(pickle.dumps(size)) == size
    for dims in ({"n": n, "m": m} for n in (0, 1, 2, 7) for m in (0, 1, 5)):
        with contextlib.suppress(ZeroDivisionError):
            assert sizes.evaluate(size, dims) == value(tree, dims)
            assert value(tree, dims) >= 0 or not sizes.never_negative(size)


def test_equal_sizes_compare_equal():
    n, m = sizes.named("n"), sizes.named("m")
    assert (n + 1) * (m - 1) == m * n + m - n - 1
    assert (6 * n * m) // (2 * m) == 3 * n
    assert (2 * n + 1) // 2 == n == "n"


def test_repeated_slices_do_not_nest():
    x = bc.input("x", ("n",))
    for _ in range(500):
        x = x[1:]
    assert repr(x.shape[0]) == "max(n - 500, 0)"


def positions(layout):
    grids = np.indices(layout.shape)
    return (layout.offset + sum(grid * stride for grid, stride in zip(grids, layout.strides, strict=True))).ravel()


@repeatable
@given(
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 4, 6, 12, -1, -2])), min_size=1, max_size=4),
    st.data(),
)
def test_a_reshaped_layout_is_the_same_walk(axes, data):
    layout = Layout(*zip(*axes, strict=True), 100)
    reshaped = layout.reshaped(tuple(data.draw(st.permutations(layout.shape))))
    assert reshaped is None or np.array_equal(positions(reshaped), positions(layout))
    assert np.array_equal(positions(layout.coalesced().reshaped(layout.shape)), positions(layout))
