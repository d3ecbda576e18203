"""Sizes that depend on data."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn
from basalt_compile.ops import slicing
from basalt_compile.ops.scan import scan

EXPRESSIONS = [
    *("x[x > 0]", "x[x[:, 0] > 0]", "x[..., k.sum() % 2 == np.arange(4) % 2]", "x[k > 1, 2]", "x[None, k > 1, 1:]"),
    *("x[k > 0][k[k > 0] > 1]", "x[x > 0].sum()", "x[k > 1] @ x[k > 0].T", "x[k > 1] + x[k > 1][::-1]"),
    *("np.stack(np.nonzero(x > 0))", "np.concatenate([x[k > 1], x, x[k < 1]])", "np.unique(k)"),
    *("np.concatenate(np.unique(k, True, True, True))", "np.unique(x > 0, axis=0)", "np.repeat(x, k, 0)"),
    *("np.arange(k.sum())", "np.arange(k.sum(), 3, -2)", "x[: k.sum() - 9]", "x[k.sum() - 9 :]", "x[k.sum() : 1 : -2]"),
]


def arguments(rng, rows):
    return rng.standard_normal((rows, 4), np.float32), rng.integers(0, 4, rows)


def test_results_are_numpys_at_any_size(rng):
    x, k = bc.input("x", ("n", 4)), bc.input("k", ("n",), "int64")
    function = bc.compile([x, k], {text: eval(text, {"x": x, "k": k, "np": bc}) for text in EXPRESSIONS})
    loaded = pickle.loads(pickle.dumps(function))
    for rows in (7, 0, 1, 900, 3, 900):
        a, b = arguments(rng, rows)
        for each in (function, loaded):
            for text, found in each(a, b).items():
                wanted = eval(text, {"x": a, "k": b, "np": np})
                np.testing.assert_allclose(found, wanted, 1e-4, 1e-5, strict=True, err_msg=f"{text}, {rows} rows")


def test_tensors_that_can_be_read_have_plain_sizes():
    x = bc.parameter([[1.0, -2.0], [-3.0, 4.0]])
    picked = x[x > 0]
    assert picked.shape == (2,)
    np.testing.assert_array_equal(bc.grad((picked * picked).sum(), x).numpy(), [[2, 0], [0, 8]])
    assert x[np.array([False, True])].numpy().tolist() == [[-3, 4]]
    assert x[: (x[0] > 0).sum()].shape == (1, 2)


def test_a_layer_trains_on_chosen_rows_though_a_call_starts_again(rng):
    x, layer, calls = bc.input("x", ("n", 3)), nn.Linear(3, 1, bias=False), bc.state(np.zeros(2, np.float32))
    loss = layer(x[x[:, 0] > 0]).sum()
    optimizer = bc.optim.SGD(layer.parameters(), lr=0.5)
    step = bc.compile([x], loss, optimizer=optimizer, updates={calls: calls.at[1].add(1)}, profile=True)
    wanted = layer.weight.numpy()
    for rows in (10, 5000):
        data = rng.standard_normal((rows, 3), np.float32)
        step(data)
        wanted = wanted - 0.5 * data[data[:, 0] > 0].sum(0).reshape(wanted.shape)
    np.testing.assert_allclose(layer.weight.numpy(), wanted, 1e-4)
    assert calls.numpy().tolist() == [0, 2]
    assert step.profile().dims == {"n": 5000, "selected": (data[:, 0] > 0).sum()}


def test_a_size_from_an_updated_state_counts_the_update_once():
    k, counts = bc.input("k", (), "int64"), bc.state(np.zeros(300, np.int64))
    after = counts.at[3].add(k)
    function = bc.compile([k], bc.arange(after.sum()), updates={counts: after})
    assert [len(function(step)) for step in (5, 10_000, 1)] == [5, 10_005, 10_006]


def test_bad_sizes_fail_the_call_and_change_nothing():
    k, calls = bc.input("k", (2,), "int64"), bc.state(np.float32(0))
    function = bc.compile([k], (bc.arange(k[0]) + bc.arange(k[1])).max(), updates={calls: calls + 1})
    with pytest.raises(bc.ShapeError, match=r"add: \(\d,\) must be \(\d,\), where length = 3, length_2 = 4"):
        function([3, 4])
    with pytest.raises(bc.ShapeError, match="must not be empty"):
        function([0, 0])
    with pytest.raises(bc.OutOfMemoryError):
        function([2**62, 2**62])
    with pytest.raises(bc.ParameterError, match="out="):
        function([2, 2], out=np.empty((), np.int64))
    assert (function([4, 4]), calls.item()) == (6, 1)


def test_spare_room_gives_way_to_a_memory_limit():
    with bc.Basalt(memory_limit=900_000):
        k = bc.input("k", (), "int64")
        function = bc.compile([k], bc.cumsum(bc.arange(k))[-1])
        assert function(50_000) == 50_000 * 49_999 // 2
        with pytest.raises(bc.OutOfMemoryError):
            function(500_000)


def test_threads_find_sizes_of_their_own():
    k = bc.input("k", (), "int64")
    function, lengths = bc.compile([k], bc.arange(k)), [3, 70_000, 0, 900, 200_000, 5] * 4
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(function, lengths), map(np.arange, lengths)))


def test_a_size_in_a_loops_step_is_refused():
    x = bc.input("x", (3, 4))
    with pytest.raises(bc.UnsupportedError, match="loop's step"):
        scan(lambda _, rows: ([], [slicing.getitem(rows[0], rows[0] > 0)]), [], [x._node])


def test_a_named_size_is_not_silently_missing_from_a_set():
    with pytest.raises(bc.GraphError, match="compare it with =="):
        _ = bc.input("x", ("n",)).shape[0] in {0, 1}
