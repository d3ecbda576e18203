"""What a compiled function takes and returns, sessions, and graphs applied as layers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import basalt_compile as bc
from basalt_compile.native import toolchain

TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def double():
    x = bc.input("x", ("batch", 3))
    return bc.compile([x], x * 2)


@pytest.fixture
def pair():
    a, b = bc.input("a", ("n",)), bc.input("b", ("n",), "int32")
    return bc.compile([a, b], {"sum": a + b, "less": a < b})


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(TABLE),
        TABLE[::-1, ::-1],
        np.broadcast_to(TABLE[0], (2, 3)),
        np.repeat(TABLE, 2, 1)[:, ::2],
        TABLE.astype(">f4"),
        TABLE.astype(np.float64),
        TABLE.astype(np.int64),
        np.frombuffer(TABLE.tobytes(), "f").reshape(2, 3),
        unaligned(TABLE),
        np.ma.masked_array(TABLE),
        memoryview(TABLE),
        TABLE.tolist(),
    ],
)
def test_any_array_gives_the_same_result(double, array):
    for _ in range(2):  # the second time, after a clean array of the same shape has been seen
        assert_array_equal(double(array), np.asarray(array, np.float32) * 2, strict=True)
        double(TABLE)


@pytest.mark.parametrize(
    ("arguments", "named", "error", "words"),
    [
        (([1], [1.5]), {}, bc.ParameterError, "'b' must be int32.* 1.5"),
        (([1], [2**31]), {}, bc.ParameterError, "'b' must be int32"),
        (([1], [np.nan]), {}, bc.ParameterError, "'b' must be int32"),
        (([2**24 + 1], [1]), {}, bc.ParameterError, "'a' must be float32.* 16777217"),
        ((["1"], [1]), {}, bc.ParameterError, "'a' must hold real numbers"),
        (([1j], [1]), {}, bc.ParameterError, "'a' must hold real numbers"),
        ((None, [1]), {}, bc.ParameterError, "'a' must hold real numbers"),
        (([[1], [1, 2]], [1]), {}, bc.ParameterError, "'a' is not an array"),
        ((np.ma.masked_invalid([np.nan]), [1]), {}, bc.ParameterError, "'a' has masked values"),
        (([[1]], [1]), {}, bc.ShapeError, r"'a' is \(n,\), but was given \(1, 1\)"),
        (([1], [1] * 5), {}, bc.ShapeError, "1 in the input 'a' but 5 in the input 'b'"),
        (([1],), {}, bc.ParameterError, "no value was given for 'b'"),
        (([1], [1], [1]), {}, bc.ParameterError, "3 values"),
        (([1], [1]), {"a": [1]}, bc.ParameterError, "'a' was given twice"),
        (([1],), {"c": [1]}, bc.ParameterError, "no input 'c'"),
    ],
)
def test_a_bad_feed_is_named(pair, arguments, named, error, words):
    with pytest.raises(error, match=words):
        pair(*arguments, **named)
    assert pair([1], b=[2]) == {"sum": [3], "less": [True]}


def test_sizes_that_cannot_be_proved_equal_are_checked_at_each_call():
    a, b = bc.input("a", ("n",)), bc.input("b", ("m",))
    f = bc.compile([a, b], [(a + b).reshape(-1, 2), a[3]])
    assert f(np.ones(4), np.ones(4))[0].shape == (2, 2)
    for lengths in ((4, 1), (5, 5), (2, 2)):
        with pytest.raises(bc.ShapeError, match=f"n = {lengths[0]}"):
            f(*map(np.ones, lengths))


def test_no_name_becomes_code():
    names = [
        "a:0",
        "a/0",
        "a_0",
        "int",
        "7",
        "expf",
        "a*/b",
        "输入",
        "out",
        "self",
        "task",
        "v0",
        'x"\\\n#error',
        "??/",
    ]
    inputs = [bc.input(name, (name, 1)) for name in names]
    f = bc.compile(inputs, sum(x.sum() * bc.parameter(2.0**index, x.name) for index, x in enumerate(inputs)))
    for index, chosen in enumerate(names):
        assert f(**{name: np.ones((int(name == chosen), 1)) for name in names}) == 2**index


def test_odd_outputs_are_each_an_array_of_their_own():
    x, unused, w = bc.input("x", (2, 3)), bc.input("unused", ("n",)), bc.parameter(TABLE)
    inner = x + 1
    f = bc.compile([x, unused], [x, x, x.reshape(6), w, bc.constant(TABLE), inner, inner, inner * 2])
    for _ in range(2):
        results = f(TABLE, [])
        for got, wanted in zip(results, [TABLE] * 5 + [TABLE + 1] * 2 + [TABLE * 2 + 2], strict=True):
            assert_array_equal(got.reshape(2, 3), wanted)
            got[...] = -1
        assert TABLE[0, 0] == 0


def test_results_belong_to_the_caller(double):
    first = double([[1, 1, 1]])
    double([[5, 5, 5]])
    assert_array_equal(first, [[2, 2, 2]])
    results = [double(np.full((1, 3), value, "f")) for value in range(4)]
    assert_array_equal(results, [[[2 * value] * 3] for value in range(4)])


def test_a_repeated_small_call_fails_and_recovers_like_a_first():
    index = bc.input("index", (1,), "int64")
    f = bc.compile([index], bc.constant(TABLE)[index])
    for _ in range(3):
        assert_array_equal(f(np.array([1])), TABLE[1:])
        with pytest.raises(bc.BasaltError, match="out of range"):
            f(np.array([2]))


def test_each_call_draws_another_mask():
    x = bc.input("x", (4000,))
    f = bc.compile([x], [bc.dropout(x, 0.25), bc.dropout(x, 0.25)], training=True)
    masks = [y != 0 for _ in range(2) for y in f(np.ones(4000))]
    assert np.allclose(np.mean(masks, 1), 0.75, atol=0.03)
    assert np.allclose(np.corrcoef(masks), np.eye(4), atol=0.06)


def test_out(double, pair):
    for out in (np.empty((2, 3), "f"), np.empty((3, 2), "f").T):
        assert double(TABLE, out=out) is out
        assert_array_equal(out, TABLE * 2)
    out = {"less": np.empty(1, bool), "sum": np.empty(1, "f")}
    pair([1], [2], out=out)
    assert out == {"sum": [3], "less": [True]}


def test_out_may_be_an_input():
    x, array = bc.input("x", (40, 40)), np.arange(1600, dtype="f").reshape(40, 40)
    wanted = array.T + 1
    bc.compile([x], x.T + 1)(array, out=array)
    assert_array_equal(array, wanted)


@pytest.mark.parametrize(
    "out", [np.empty((3, 3), "f"), np.empty((2, 3)), np.broadcast_to(TABLE, (2, 3)), [TABLE.copy()] * 2, [[0] * 3]]
)
def test_a_bad_out_is_refused(double, out):
    with pytest.raises((bc.ShapeError, bc.ParameterError), match="out"):
        double(TABLE, out=out)


def test_a_new_batch_size_compiles_nothing(rng, monkeypatch):
    x, w = bc.input("x", ("batch", 20)), rng.standard_normal((20, 30), "f")
    f = bc.compile([x], bc.relu(x @ bc.parameter(w)))
    monkeypatch.setattr(toolchain, "run_compiler", lambda *arguments: pytest.fail("it compiled again"))
    for batch in (*range(20), 1000):
        array = rng.standard_normal((batch, 20), "f")
        np.testing.assert_allclose(f(array), np.maximum(array @ w, 0), atol=1e-5)


def test_updates_see_the_old_values():
    a, b, m = bc.state([1.0, 2.0]), bc.state([3.0, 4.0]), bc.state(np.arange(400.0).reshape(20, 20))
    f = bc.compile([], a, updates={a: b, b: a + b, m: m.T})
    assert [f().tolist() for _ in range(3)] == [[1, 2], [3, 4], [4, 6]]
    assert_array_equal(m.numpy(), np.arange(400).reshape(20, 20).T)


def test_a_graph_that_cannot_run_is_refused():
    x, y = bc.input("x", (2,)), bc.input("y", (2,))
    for inputs, output, words in [
        ([x], x + y, "'y', missing"),
        ([x, bc.input("x", (2,))], x, "two inputs are named 'x'"),
        ([x * 2], x, "not a tensor made by input"),
        ([x], bc.arange("n"), "no input has an axis named 'n'"),
    ]:
        with pytest.raises(bc.GraphError, match=words):
            bc.compile(inputs, output)


def test_a_graph_applies_to_other_tensors_and_shares_its_parameters():
    x, w = bc.input("x", ("n", "m")), bc.parameter(2.0)
    graph = bc.Graph([x], (x * w).mean(0) + bc.arange("m"))
    swapped = bc.input("swapped", ("m", "n"))
    f = bc.compile([swapped], [graph(swapped), graph(x=swapped[1:].T)])
    w.assign(3.0)
    for got, array in zip(f(TABLE), (TABLE, TABLE[1:].T), strict=True):
        assert_array_equal(got, array.mean(0) * 3 + np.arange(array.shape[1]))
    with pytest.raises(bc.ShapeError, match="'x'"):
        graph(swapped[0])


def test_a_session_computes_what_is_fetched():
    assert bc.Session().run(bc.constant(4) * bc.constant(2)) == 8
    x, other = bc.input("x", ("n",)), bc.input("other", ())
    y = x + 1
    with bc.Session() as session:
        assert session.run({"y": y, "again": y}, {x: [1]}) == {"y": [2], "again": [2]}
        first, second = session.run((y, y), {"x": [2], other: 0})
        assert first is not second
        assert session.run([], {}) == []
        assert session.run(bc.arange(x.shape[0]), {other: 0, x: [5, 5]}).tolist() == [0, 1]
        for feeds, words in [({x: [1]}, "a feed for 'other'"), ({y: [1]}, "input"), ([1], "must map")]:
            with pytest.raises(bc.ParameterError, match=words):
                session.run(y * other, feeds)
    with pytest.raises(bc.ClosedError):
        session.run(y, {x: [1]})


def test_a_session_compiles_once_for_a_set_of_fetches(monkeypatch):
    x, session = bc.input("x", ("n",)), bc.Session()
    assert session.run([x + 1, x * 3], {x: [1]}) == [[2], [3]]
    monkeypatch.setattr(bc.Function, "__init__", lambda *arguments: pytest.fail("it compiled again"))
    assert_array_equal(session.run([x * 3, x + 1], {x: [1, 2]}), [[3, 6], [2, 3]])
