import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import optim
from basalt_compile.ml.predictions import walk_trees
from basalt_compile.ops import reference
from basalt_compile.ops.trees import Trees, tabulate
from tests.exporting.building import STRICT, self_test

EDGES = np.array([-np.inf, -1e300, -1, 0, 1e-320, 0.1, 1, 2, 3, 1e300, np.inf, np.nan])


def random_tree(rng, splits, features, output, sets):
    left, right = [-1], [-1]
    for _ in range(splits):
        leaf = rng.choice(np.flatnonzero(np.array(left) < 0))
        left[leaf], right[leaf] = len(left) + 1, len(left)
        left, right = [*left, -1, -1], [*right, -1, -1]
    count = len(left)
    listed = {node: rng.choice(4, 2) for node in range(count) if sets and left[node] > 0 and rng.random() < 0.4}
    tests = rng.integers(features, size=count), rng.choice(EDGES, count)
    links = np.array(left), np.array(right), rng.random(count) < 0.5
    return Trees(*tests, *links, rng.normal(size=(count, 2)), outputs=[output], sets=listed)


def by_hand(trees, row):
    result = np.zeros(3)
    for tree in trees:
        node = 0
        while tree.left[node] >= 0:
            value = float(row[tree.feature[node]])
            left = value in tree.sets[node] if node in tree.sets else value <= tree.threshold[node]
            node = (tree.left if (tree.missing_left[node] if np.isnan(value) else left) else tree.right)[node]
        result[tree.outputs[0] : tree.outputs[0] + 2] += tree.values[node]
    return result


def forest(rng, count=17, features=3, dtype="float64", sets=False, splits=12):
    trees = [random_tree(rng, rng.integers(splits + 1), features, index % 2, sets) for index in range(count)]
    return trees, tabulate(trees, features, dtype, np.zeros(3)), bc.input("x", ("batch", features), "float64")


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float32", "sets": True}, {"features": 300, "sets": True}, {"count": 1, "splits": 0}]
)
def test_against_a_plain_walk_on_both_sides_of_each_edge(rng, options):
    trees, tables, x = forest(rng, **options)
    y, rows = walk_trees(x, tables), rng.choice(EDGES, (273, x.shape[1]))
    with np.errstate(over="ignore"):
        expected = np.array([by_hand(trees, row) for row in rows.astype(options.get("dtype", "float64"))])
    function = bc.compile([x], y)
    for count in (0, 1, 15, 16, 17, 256, 273):
        np.testing.assert_array_equal(function(rows[:count]), expected[:count])
    np.testing.assert_array_equal(reference.evaluate([y._node], {x._node: rows})[0], expected)


def test_a_threshold_of_zero_in_a_training_step():
    stump = Trees(*map(np.array, ([0, 0, 0], [0.0, 0, 0], [1, -1, -1], [2, -1, -1], [True] * 3, [[0.0], [1], [2]])))
    x, weight = bc.input("x", (1, 1)), bc.parameter([1.0])
    loss = (walk_trees(x, tabulate([stump], 1, "float32", np.zeros(1, "float32"))) * weight).sum()
    assert bc.compile([x], loss, optimizer=optim.SGD([weight], 0.1))([[0]]) == 1


@pytest.mark.parametrize("table", ["roots", "links", "leaves", "sets"])
@pytest.mark.parametrize("column", [0, -1])
@pytest.mark.parametrize("value", [-1, 10**6])
def test_an_index_out_of_range_is_refused(rng, table, column, value):
    _, tables, x = forest(rng, sets=True)
    tables[table].reshape(len(tables[table]), -1)[3, column] = value
    with pytest.raises(bc.ParameterError, match="tables of a forest"):
        walk_trees(x, tables)


def test_paths_that_would_not_end_are_refused(rng):
    _, tables, x = forest(rng, sets=True)
    backwards = tables["links"].copy()
    backwards[-1, 1] = 0
    for damage in ({"links": backwards}, {"thresholds": np.zeros(len(backwards))}, {"members": ~tables["members"]}):
        with pytest.raises(bc.ParameterError, match="does not end"):
            walk_trees(x, tables | damage)


def test_the_c_does_not_depend_on_the_nodes(rng):
    first, second = (bc.compile([x], walk_trees(x, tables)) for _, tables, x in (forest(rng), forest(rng, splits=40)))
    assert first.source == second.source


def test_saves_and_exports_as_strict_c99(rng, tmp_path):
    _, tables, x = forest(rng, dtype="float32", sets=True)
    function, rows = bc.compile([x], walk_trees(x, tables)), rng.normal(size=(20, 3))
    bc.save(tmp_path / "forest.basalt", function)
    np.testing.assert_array_equal(bc.load(tmp_path / "forest.basalt")(rows), function(rows))
    function.export(tmp_path / "c", name="forest", max_dims={"batch": 20})
    self_test(tmp_path / "c", "-O1", *STRICT)
