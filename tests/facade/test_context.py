import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.facade import Activation, OptimizerKind


def test_the_loss_is_the_one_from_before_the_step():
    with bc.Basalt(4) as b:
        x, y = b.randn(32, 8), b.randn(32, 1)
        hidden, output = b.linear(8, 16), b.linear(16, 1)
        optimizer = b.adamw(output.parameters(), 1e-3)
        predicted = np.maximum(x.numpy() @ hidden.weight.numpy(), 0) @ output.weight.numpy()
        loss = output(hidden(x).relu()).mse(y)
        loss.backward()
        optimizer.step()
        assert_allclose(loss.item(), np.mean((predicted - y.numpy()) ** 2), rtol=1e-5)
        assert output(hidden(x).relu()).mse(y).item() < loss.item()


@pytest.mark.parametrize("arguments", [{"threads": -1}, {"threads": 257}, {"memory_limit": -1}, {"seed": 0.5}])
def test_bad_settings_are_refused(arguments):
    with pytest.raises(bc.ParameterError):
        bc.Basalt(**arguments)


def test_everything_refuses_a_closed_context():
    with bc.Basalt() as b:
        x, w = b.tensor([1.0]), b.parameter([2.0])
        y, optimizer, graph = x * w, b.sgd([w], 0.1), b.graph()
        y.backward()
    b.close()
    assert b.threads == 0
    makers = [lambda: b.zeros(1), lambda: b.randn(1), lambda: b.linear(1, 1), lambda: b.activation("relu"), b.mse]
    for use in (x.numpy, y.item, w.numpy, y.backward, optimizer.step, graph.size, b.stats, b.context, *makers):
        with pytest.raises(bc.ClosedError):
            use()
    assert b.metrics().memory.live_bytes == 0


def test_only_the_outermost_block_closes():
    with bc.Basalt() as b:
        with b:
            w = bc.parameter([1.0])
        assert w.item() == 1
    assert bc.parameter([1.0]).item() == 1
    with pytest.raises(bc.ClosedError):
        w.item()


def test_contexts_do_not_mix():
    first, second = bc.Basalt(), bc.Basalt()
    w, layer = first.parameter([1.0]), first.linear(1, 1)
    for use in (
        lambda: w + second.tensor([1.0]),
        lambda: layer(second.zeros(1, 1)),
        lambda: second.sgd([w], 0.1),
        lambda: second.sequential(layer),
        lambda: second.step_lr(first.sgd([w], 0.1), 1, 0.5),
        lambda: second.clip_grad_norm([w], 1),
        lambda: second.graph().backward(w * 2),
    ):
        with pytest.raises(bc.ParameterError, match="different Basalt contexts"):
            use()


def test_memory_is_counted_limited_and_given_back():
    with bc.Basalt(memory_limit=10_000) as b:
        assert b.stats() == (0, 0, 0)
        x, w = b.zeros(1000), b.parameter(shape=(10, 100))
        assert b.stats() == (2, 8000, 0)
        for make in (lambda: b.randn(1000), lambda: b.linear(100, 100), lambda: b.zeros(2**40)):
            with pytest.raises(bc.OutOfMemoryError, match="memory_limit"):
                make()
        assert b.metrics().memory.live_bytes == 8000
        del x, w
        gc.collect()
        assert b.stats() == (0, 0, 0)


def test_the_graph_is_counted_and_cleared():
    with bc.Basalt() as b:
        w = b.parameter([2.0])
        square = w * w
        loss = square * w
        assert b.graph().size() == b.stats().graph_nodes == 2
        del loss
        assert b.graph().size() == 1
        b.clear_graph()
        assert b.graph().size() == 0
        with pytest.raises(bc.GraphError, match="cleared"):
            square.backward()
        b.graph().backward(square * w)
        assert w.grad.item() == square.item() == 4


def test_seeds_repeat_and_are_shared_out_among_threads():
    assert_array_equal(bc.Basalt(seed=1).randn(2, 3), bc.Basalt(seed=1).randn((2, 3)))
    b, draws = bc.Basalt(seed=1), []
    threads = [threading.Thread(target=lambda: draws.extend(b.randn().item() for _ in range(50))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    serial = bc.Basalt(seed=1)
    assert sorted(draws) == sorted(serial.randn().item() for _ in range(200))


def test_tensors_take_a_shape():
    b = bc.Basalt()
    assert_array_equal(b.tensor([1, 2, 3, 4], (2, 2)), [[1, 2], [3, 4]])
    assert_array_equal(b.parameter(shape=[2]).numpy(), np.zeros(2, "float32"), strict=True)
    assert b.parameter([1, 2], (2, 1)).dtype == np.float32
    for make in (lambda: b.tensor([1, 2, 3], (2, 2)), lambda: b.zeros(-1), lambda: b.zeros("n")):
        with pytest.raises(bc.ShapeError):
            make()
    with pytest.raises(bc.ParameterError, match="data or a shape"):
        b.parameter()


def test_kinds_are_enums_or_their_names():
    b = bc.Basalt()
    assert isinstance(b.activation(Activation.SILU), nn.SiLU)
    assert isinstance(b.activation("GELU"), nn.GELU)
    for kind in (Activation.SOFTMAX, "none", None):
        with pytest.raises(bc.ParameterError, match=r"softmax\(x, axis\)"):
            b.activation(kind)
    parameters = b.conv2d(1, 2, 3).parameters()
    assert [type(b.optimizer(kind, parameters, 0.1)) for kind in OptimizerKind] == [optim.SGD, optim.Adam, optim.AdamW]
    with pytest.raises(bc.ParameterError, match="sgd, adam, adamw"):
        b.optimizer("lion", parameters, 0.1)


def test_classical_models_are_a_call_away(rng):
    features = rng.normal(size=(40, 2))
    targets = features @ [2.0, -1.0]
    model = bc.Basalt.fit("linear_regression", features, targets)
    assert_allclose(bc.Basalt.predict(model, features), targets, atol=1e-4)
    assert bc.Basalt.cross_validate("linear_regression", features, targets, 2, "r2") > 0.999
