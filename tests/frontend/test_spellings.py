"""Ways of writing things that users bring from NumPy and PyTorch."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import basalt_compile as bc

TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_tensors_in_a_list_keep_their_gradients_and_stay_live():
    x, w = bc.input("x", ()), bc.parameter([1.0, 2.0])
    y = (w * [[w[0], x], [1, w[1]]]).sum()
    run = bc.compile([x], [y, bc.grad(y, w)])
    w.assign([3, 4])
    total, gradient = run(5)
    assert total == 9 + 20 + 3 + 16
    assert gradient.tolist() == [7, 13]


def test_any_sequence_is_an_index():
    keys = [(range(2), [2, 0]), ((0, 1), (1, 2)), (slice(None), (2, 1)), []]
    x = bc.input("x", TABLE.shape)
    for key, result in zip(keys, bc.compile([x], [x[key] for key in keys])(TABLE), strict=True):
        assert_array_equal(result, TABLE[key], strict=True)


@pytest.mark.parametrize("change", [operator.iadd, operator.isub, operator.imul, operator.itruediv])
def test_changing_a_parameter_in_place_is_refused(change):
    w = bc.parameter([1.0, 2.0])
    with pytest.raises(bc.ParameterError, match="assign"):
        change(w, w * 0.1)
    assert change(w, bc.input("x", ("batch", 2))).shape == ("batch", 2)


def test_a_loss_formats_as_a_number():
    loss = bc.constant(1.5)
    assert (f"{loss:.2f}", f"{loss}") == ("1.50", repr(loss))


def test_dtype_arguments_are_numpys():
    def results(module, x):
        return [
            x.sum(0, "float64"),
            (x * 40).astype("uint8").sum(dtype="uint8"),
            (x + 0.5).prod(1, dtype="int32"),
            (x > 1).mean(dtype="float64"),
            module.cumsum(x > 1, 1, "float32"),
            module.zeros_like(x, "int8"),
            module.ones_like(x, dtype=bool),
        ]

    x = bc.input("x", TABLE.shape)
    for result, expected in zip(bc.compile([x], results(bc, x))(TABLE), results(np, TABLE), strict=True):
        assert_array_equal(result, expected, strict=True)


def test_a_number_as_an_update_takes_its_states_dtype():
    total, small = bc.state(2.5), bc.state(0, dtype="uint8")
    bc.compile([], [], updates={total: 0, small: 200})()
    assert (total.numpy(), small.numpy()) == (0, 200)
    with pytest.raises(bc.ParameterError, match="300"):
        bc.compile([], [], updates={small: 300})


def test_arguments_of_the_wrong_kind_are_named():
    w = bc.parameter(1.0)
    with pytest.raises(bc.ParameterError, match="updates must map"):
        bc.compile([], w, updates=[(w, w + 1)])
    with pytest.raises(bc.ParameterError, match="not a class"):
        bc.compile([], w, optimizer=bc.optim.SGD)
    with pytest.raises(bc.ParameterError, match="wrt must be a tensor, not Linear"):
        bc.grad(w, bc.nn.Linear(1, 1))
    x = bc.input("x", ("batch",))
    with pytest.raises(bc.ParameterError, match="batch must be an integer"):
        bc.compile([x], x).memory.workspace_bytes(batch=True)
