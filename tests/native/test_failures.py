"""A call that fails raises the right error, and changes neither weights nor the optimizer's state."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import errors
from basalt_compile.native import context


def training_step():
    words, labels, scale = (
        bc.input("words", ("n",), "int64"),
        bc.input("labels", ("n",), "int64"),
        bc.input("scale", ()),
    )
    rng = np.random.default_rng(0)
    weights = [bc.parameter(rng.standard_normal(shape)) for shape in ((10, 64), (64, 3))]
    loss = bc.cross_entropy(bc.dropout(weights[0][words], 0.1) @ weights[1] * scale, labels)
    return bc.compile([words, labels, scale], loss, optimizer=bc.optim.AdamW(weights, 0.1)), weights


@pytest.mark.parametrize(
    ("feeds", "error", "words"),
    [
        (([1, 10], [0, 0], 1), bc.ParameterError, "'words' is out of range.* below 10"),
        (([1, -11], [0, 0], 1), bc.ParameterError, "'words' is out of range"),
        (([1, -(2**63)], [0, 0], 1), bc.ParameterError, "'words' is out of range"),
        (([1, 2], [0, 3], 1), bc.ParameterError, "class label in 'labels'"),
        (([1, 2], [0, -1], 1), bc.ParameterError, "class label in 'labels'"),
        (([1, 2], [0, 2**32], 1), bc.ParameterError, "class label in 'labels'"),
        (([1, 2], [0, 0.5], 1), bc.ParameterError, "'labels' must be int64"),
        (([1, 2], [0], 1), bc.ShapeError, "must be equal"),
        (([1, 2], [0, 0], np.nan), bc.GraphError, "not finite"),
        (([1] * 10_000, [0] * 10_000, 1), bc.OutOfMemoryError, "memory_limit of 1000000"),
    ],
)
def test_a_failed_step_leaves_no_trace(feeds, error, words):
    def train(fail):
        with bc.Basalt(memory_limit=10**6):
            step, weights = training_step()
            step([1, 2], [0, 1], 1)
            if fail:
                with pytest.raises(error, match=words):
                    step(*feeds)
            step([3, 2], [2, 1], 1)
            return [weight.numpy().tobytes() for weight in weights]

    assert train(fail=True) == train(fail=False)


def test_memory_is_counted_and_limited():
    with bc.Basalt(memory_limit=10_000):
        kept, dropped = bc.parameter(np.zeros(1000)), bc.state(np.zeros(1000))
        assert context.current().usage() == (2, 8000, 8000)
        with pytest.raises(bc.OutOfMemoryError, match=r"big of shape \(1000,\).* 8000 bytes of the memory_limit"):
            bc.parameter(np.zeros(1000), "big")
        del dropped
        assert context.current().usage() == (1, 4000, 8000)
        owner = context.current()
    assert owner.usage()[:2] == (0, 0)
    with pytest.raises(bc.ClosedError):
        kept.numpy()


def test_an_idle_workspace_is_given_up_at_the_limit():
    with bc.Basalt(memory_limit=600_000):
        x = bc.input("x", ("n",))
        first, second = (bc.compile([x], x.cumsum().max()) for _ in range(2))
        assert first.memory.workspace_bytes(n=100_000) > 300_000
        assert [f(np.ones(100_000)) for f in (first, second, first)] == [100_000] * 3


def test_a_function_outlives_its_context_only_to_say_so():
    with bc.Basalt():
        step, weights = training_step()
        step([1], [1], 1)
    for use in (lambda: step([1], [1], 1), lambda: weights[1].assign(np.ones((64, 3)))):
        with pytest.raises(bc.ClosedError):
            use()
    with pytest.raises(bc.ParameterError, match="different Basalt contexts"):
        bc.parameter(1.0) * weights[0]


@pytest.mark.parametrize(
    ("status", "kind", "builtin"),
    [
        (-1, bc.ParameterError, ValueError),
        (-2, bc.ShapeError, ValueError),
        (-3, bc.BasaltError, Exception),
        (-4, bc.ClosedError, Exception),
        (-5, bc.GraphError, Exception),
        (-6, bc.BasaltError, Exception),
        (-7, bc.OutOfMemoryError, MemoryError),
        (-8, bc.UnsupportedError, NotImplementedError),
    ],
)
def test_each_status_has_its_error(status, kind, builtin):
    error = bc.BasaltError.from_status(status, " ")
    assert (type(error), error.code, str(error)) == (kind, status, f"{bc.ErrorCode(status).description} ({status})")
    assert isinstance(error, builtin)


def test_an_unknown_status_is_an_invalid_parameter():
    error = bc.BasaltError.from_status(-99, "words")
    assert (type(error), error.code, str(error)) == (bc.ParameterError, -1, "words")


def test_a_missing_package_names_its_extra():
    with pytest.raises(bc.UnsupportedError, match="'onnx' extra"):
        errors.import_extra("no_such_module", "onnx")
