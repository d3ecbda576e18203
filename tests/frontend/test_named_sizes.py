import operator

import numpy as np
import pytest

import basalt_compile as bc

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def test_comparing_a_named_size_compares_its_value():
    x, y = bc.input("x", ("n",)), bc.input("y", ("m",))

    def compared(x, y):
        n, m = x.shape[0], y.size
        pairs = [(n, 0), (2, n), (n, m), (n % 2, 1), (7 - 2 * n, -m), (n + 1, n), (n, 1.5), (n, np.int64(2))]
        return [compare(*pair) for pair in pairs for compare in COMPARISONS]

    function = bc.compile([x, y], bc.stack([bc.where(each, 1, 0) for each in compared(x, y)]))
    for lengths in [(0, 0), (1, 2), (2, 2), (5, 3)]:
        arrays = [np.ones(length) for length in lengths]
        assert function(*arrays).tolist() == compared(*arrays)


def test_a_named_size_has_a_truth_value_only_if_it_is_the_same_in_every_call():
    x = bc.input("x", ("n", 2))
    n = x.shape[0]
    for ask in (
        lambda: n,
        lambda: n == 1,
        lambda: x.size,
        lambda: x.shape == (3, 2),
        lambda: max(n, 3),
        lambda: 1 in x.shape,
    ):
        with pytest.raises(bc.GraphError, match="no truth value"):
            bool(ask())
    assert all([n + 1, n >= 0, n != -1, n == "n", n != "m", x.shape == (x + 1).shape == ("n", 2)])


def test_a_slice_of_one_broadcasts_along_a_named_axis(rng):
    x = bc.input("x", ("batch", "seq", 2))

    def results(x, library):
        parts = [x - x[:, :1], x * x[-1:, -1:], x[:, ::-1][:, :1] + x[:, 1:], x[:, :1] * x[:, -1:]]
        return [
            *parts,
            library.where(x[:1] > 0, x, 0),
            library.broadcast_to(x[:, :1], x.shape),
            x[:1] @ x.swapaxes(1, 2),
        ]

    function = bc.compile([x], [*results(x, bc), bc.grad((x - x[:, :1]).sum(), x)])
    for shape in [(2, 3, 2), (1, 1, 2), (3, 0, 2), (0, 2, 2)]:
        data = rng.standard_normal(shape, np.float32)
        slope = np.ones(shape, np.float32)
        slope[:, :1] -= shape[1]
        for got, wanted in zip(function(data), [*results(data, np), slope], strict=True):
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-6, strict=True)
    assert x[:, :1].squeeze().shape == ("batch", 2)


def test_a_slice_that_turns_out_empty_does_not_broadcast():
    x = bc.input("x", ("n",))
    function = bc.compile([x], x - x[2:3])
    assert function([1, 2, 3]).tolist() == [-2, -1, 0]
    with pytest.raises(bc.ShapeError):
        function([1, 2])
