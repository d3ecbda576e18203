"""Large graphs and tensors: right within the limits that docs/limits.md states, and refused at once beyond them."""

import threading

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile.graph import validation


def test_rank():
    x = bc.input("x", (1,) * 30 + (2, 3))
    array = np.arange(6, dtype="f").reshape(x.shape)
    np.testing.assert_array_equal(bc.compile([x], (x.T * 2).sum(0))(array), (array.T * 2).sum(0))
    with pytest.raises(bc.UnsupportedError, match="at most 32 axes"):
        x[None]


@pytest.mark.parametrize("shape", [(2**45 + 1,), (2**32, 2**32), (0, 2**62, 2**62), ("n", 2**62), (10**30,)])
def test_bytes(shape):
    with pytest.raises(bc.UnsupportedError, match=r"2\*\*47 bytes"):
        bc.input("x", shape)


def test_named_sizes_whose_product_overflows():
    x = bc.input("x", ("n",))
    f = bc.compile([x], bc.broadcast_to(x, ("n",) * 4).sum())
    with pytest.raises(bc.OutOfMemoryError, match="use smaller inputs"):
        f(np.ones(2**16))
    assert f(np.ones(3)) == 81


def test_a_result_that_no_machine_holds():
    x = bc.input("x", ("n",))
    with pytest.raises(bc.OutOfMemoryError):
        bc.compile([x], x[:, None, None] * x[:, None] * x)(np.ones(30_000))


def test_nodes(monkeypatch):
    monkeypatch.setattr(validation, "MAX_NODES", 100)
    y = x = bc.input("x", ())
    for _ in range(100):
        y = y + x
    with pytest.raises(bc.UnsupportedError, match="101 nodes, over the limit of 100"):
        bc.compile([x], y)


def test_more_than_2_to_the_31_elements():
    x = bc.input("x", ("n",))
    table = x[:, None] + x
    total, corner = bc.compile([x], [table.max(1).sum(), bc.broadcast_to(x, ("n", "n"))[-1, -1]])(np.arange(47_000) % 3)
    assert (total, corner) == (46_999 + 2 * 47_000, 1)


def test_offsets_beyond_2_to_the_31():
    x = bc.input("x", ("n", 2**20), "uint8")
    array = np.zeros((2100, 2**20), np.uint8)  # its pages stay untouched
    array[-1, -2:] = 3, 4
    strided, gathered = bc.compile([x], [x[:, -2:].sum(), x[[-1]][0, -1]])(array)
    assert (strided, gathered) == (7, 4)


def test_depth(tmp_path):
    x, c = bc.input("x", ()), bc.input("c", ())
    y = x
    for _ in range(5000):
        y = y + c
    graph = bc.Graph([x, c], [y, bc.grad(y, c)])
    bc.save(tmp_path / "deep.basalt", graph)
    assert bc.compile(bc.load(tmp_path / "deep.basalt"))(0, 1) == (5000, 5000)


def test_a_large_constant_stays_out_of_the_source(rng):
    x, weight = bc.input("x", (2, 4096)), rng.standard_normal((4096, 4096), "f")
    f, array = bc.compile([x], x @ bc.constant(weight)), rng.standard_normal((2, 4096), "f")
    assert len(f.source) < 100_000
    np.testing.assert_allclose(f(array), array @ weight, atol=1e-3)


def test_a_large_temporary_on_a_small_stack():
    x = bc.input("x", (2048, 64))
    f, results = bc.compile([x], bc.softmax(x @ x.T) @ x, threads=1), []
    assert f.memory.workspace_bytes() >= 16 << 20
    usual = threading.stack_size(256 << 10)
    try:
        thread = threading.Thread(target=lambda: results.append(f(np.ones((2048, 64)))))
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    np.testing.assert_allclose(results[0], 1, rtol=1e-5)
