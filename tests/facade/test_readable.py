import gc
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import basalt_compile as bc
from basalt_compile import nn, optim, program


@pytest.fixture
def b():
    with bc.Basalt(1) as context:
        yield context


@pytest.fixture
def compiles(monkeypatch):
    made, generate = [], program.generate
    monkeypatch.setattr(program, "generate", lambda *args, **kwargs: made.append(1) or generate(*args, **kwargs))
    return made


def test_values_match_numpy(b, rng):
    a, c = rng.normal(size=(4, 6)).astype("float32"), rng.normal(size=(6, 3)).astype("float32")
    x = b.tensor(a)
    y = bc.concatenate([(x @ c).tanh() * 2.5, x[::-1, 1:4], x.T.T[[0, 0, 3, 1], :3] ** 2], 1) + bc.arange(9)
    expected = np.concatenate([np.tanh(a @ c) * 2.5, a[::-1, 1:4], a[[0, 0, 3, 1], :3] ** 2], 1) + np.arange(9)
    assert (y.shape, y.dtype, y.ndim, y.size) == ((4, 9), np.float32, 2, 36)
    assert_allclose(y.numpy(), expected, atol=1e-5)
    assert_allclose(bc.compile([], y)(), expected, atol=1e-5)


def test_a_read_belongs_to_the_caller(b):
    source = np.ones(3, "float32")
    x = b.tensor(source)
    y = x + source
    source[:] = 5
    y.numpy()[:] = 7
    np.asarray(y)[:] = 7
    assert_array_equal(y, [2, 2, 2])
    assert (float(b.tensor(2.5)), int(b.tensor([3])), bool(b.tensor(0))) == (2.5, 3, False)


def test_numbers_are_run_time_arguments_and_keep_their_bits(b, compiles):
    x = b.tensor([1.0, -2.0])
    for scale in (0.25, 0.0, -0.0, 1.0, 3, 1e-30, np.inf):
        assert (x * scale).numpy().tobytes() == (np.float32([1, -2]) * np.float32(scale)).tobytes()
    assert len(compiles) == 1


def test_slices_at_other_positions_share_a_program(b, compiles):
    rows = np.arange(40.0).reshape(20, 2)
    x = b.tensor(rows)
    for start in range(16):
        assert_array_equal(x[start : start + 4].numpy(), rows[start : start + 4])
    assert len(compiles) == 1


def test_what_cannot_be_read_says_why(b):
    y = bc.input("x", (3,)) * b.parameter([1, 2, 3])
    for use in (y.numpy, y.item, y.backward, lambda: bool(y), bc.arange("n").numpy):
        with pytest.raises(bc.GraphError, match="depends on an input"):
            use()
    for use in (b.zeros(2).item, (b.parameter([1, 2]) * 2).backward):
        with pytest.raises(bc.ShapeError, match="one element"):
            use()
    with pytest.raises(bc.GraphError, match="no parameter"):
        b.zeros(2).sum().backward()
    with pytest.raises(bc.ShapeError, match=r"weight is \(4, 2\)"):
        b.linear(4, 2)(b.zeros(3, 5))
    with pytest.raises(bc.ParameterError, match="out of range"):
        bc.take(b.zeros(3), b.tensor([3])).numpy()


def test_a_tensor_keeps_its_snapshot_and_compile_reads_live_values(b):
    w = b.parameter([1.0, 2.0])
    old = w * 2
    bc.compile([], [], updates={w: w + 1})()
    middle = w * 2
    w.assign([10, 20])
    assert_array_equal((middle - old).numpy(), [2, 2])
    assert_array_equal((old + w).numpy(), [12, 24])
    assert_array_equal(bc.compile([], old)(), [20, 40])


def test_gradients_accumulate_over_calls_and_snapshots(b):
    w, unused = b.parameter([1.0, 2.0]), b.parameter([0.0])
    squares = w * w
    w.assign([5, 7])
    loss = (squares + w * w).sum()
    assert_array_equal(bc.grad(loss, w), [12, 18])
    for count in (1, 2):
        loss.backward()
        assert_array_equal(w.grad, [12 * count, 18 * count])
    assert unused.grad is None
    assert loss.grad is None
    w.grad = [3, 4]
    assert b.clip_grad_norm([w, unused], 1) == 5
    assert_allclose(w.grad, [0.6, 0.8], rtol=1e-5)
    b.sgd([w], 1).zero_grad()
    assert w.grad is None


def test_a_parameter_alone_can_be_differentiated(b):
    w = b.parameter(3.0)
    w.backward()
    assert w.grad.item() == 1


def test_frozen_and_stopped_parameters_get_no_gradient(b):
    first, second, scale = b.linear(2, 2).freeze(), b.linear(2, 1), b.parameter(2.0)
    (second(first(b.randn(3, 2))) * bc.stop_gradient(scale)).sum().backward()
    assert (first.weight.grad, scale.grad) == (None, None)
    assert second.bias.grad.item() == 6


def test_one_dropout_mask_serves_the_value_and_the_gradient(b):
    w, layer = b.parameter(np.ones(200)), nn.Dropout(0.5)
    y, other = layer(w), layer(w)
    first = y.numpy()
    y.sum().backward()
    assert set(first) == {0, 2}
    assert_array_equal(w.grad, first)
    assert_array_equal(bc.grad(y.sum(), w), first)
    assert not np.array_equal(other.numpy(), first)
    assert_array_equal(layer.eval()(w), np.ones(200))


def test_statistics_are_updated_once_for_each_tensor(b, rng):
    layer, rows = nn.BatchNorm1d(3), rng.normal(5, 1, (8, 3))
    first, second = layer(b.tensor(rows)), layer(b.tensor(rows))
    for _ in range(2):
        first.numpy()
        first.sum().backward()
    assert_allclose(layer.running_mean.numpy(), 0.1 * rows.mean(0), rtol=1e-5)
    second.sum().backward()
    assert_allclose(layer.running_mean.numpy(), 0.19 * rows.mean(0), rtol=1e-5)
    expected = (rows - layer.running_mean.numpy()) / np.sqrt(layer.running_var.numpy() + 1e-5)
    assert_allclose(layer.eval()(b.tensor(rows)), expected, rtol=1e-4)


def test_a_graph_is_applied_to_readable_tensors(b, compiles):
    x, w = bc.input("x", ("n",)), b.parameter(2.0)
    graph = bc.Graph([x], (x * w).sum())
    for total in (3.0, 4.0):
        loss = graph(b.tensor([1, total - 1], dtype="float32"))
        w.grad = None
        loss.backward()
        assert (loss.item(), w.grad.item()) == (2 * total, total)
    assert len(compiles) == 1


def test_a_graph_tells_apart_two_snapshots_of_one_expression(b):
    w, p, q = b.parameter([1.0]), bc.input("p", (1,)), bc.input("q", (1,))
    old = w * 2
    w.assign([5])
    assert bc.Graph([p, q], q - p)(old, w * 2).item() == 8


def _train(make_model, shape, classes, steps, compiled):
    rng = np.random.default_rng(1)
    batches = [(rng.normal(size=shape), rng.integers(classes, size=shape[0])) for _ in range(steps)]
    with bc.Basalt(1, seed=3) as b:
        model = make_model()
        optimizer = b.adamw(model.parameters(), 1e-2, max_grad_norm=1.0)
        scheduler, losses = b.cosine_annealing_lr(optimizer, steps), []
        if compiled:
            x, labels = bc.input("x", shape), bc.input("labels", shape[:1], "int64")
            step = bc.compile([x, labels], bc.cross_entropy(model(x), labels), optimizer=optimizer)
        for images, targets in batches:
            if compiled:
                loss = step(images, targets)
            else:
                optimizer.zero_grad()
                loss = b.cross_entropy()(model(b.tensor(images)), b.tensor(targets))
                loss.backward()
                optimizer.step()
            scheduler.step()
            losses.append(loss.item())
    return losses


def _convolutional():
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3))


class _Recurrent(nn.Module):
    def __init__(self):
        self.gru, self.head = nn.GRU(2, 2, num_layers=2, batch_first=True), nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


@pytest.mark.parametrize(("make_model", "shape"), [(_convolutional, (5, 1, 4, 4)), (_Recurrent, (5, 3, 2))])
def test_a_loop_follows_the_compiled_step(make_model, shape, compiles):
    losses = _train(make_model, shape, 3, 6, compiled=False)
    assert len(compiles) <= 3  # what needs no gradient, the backward pass, and the step
    assert_allclose(losses, _train(make_model, shape, 3, 6, compiled=True), rtol=1e-4)


def test_a_gradient_that_is_not_finite_updates_nothing(b):
    first, second = b.parameter([1.0]), b.parameter([1.0])
    optimizer = b.sgd([first, second], 0.5)
    optimizer.step()
    first.grad, second.grad = [1], [np.nan]
    with pytest.raises(bc.GraphError, match="not finite"):
        optimizer.step()
    assert first.item() == 1
    second.grad = None
    optimizer.step()
    assert (first.item(), second.item()) == (0.5, 1)


def test_only_the_rate_of_an_optimizer_can_be_set(b):
    with pytest.raises(bc.ParameterError, match="weight_decay is fixed"):
        optim.AdamW([b.parameter([1.0])]).weight_decay = 0


def test_a_long_chain_is_read_in_pieces(b, compiles):
    total, one = b.tensor(0.0), b.tensor(1.0)
    for _ in range(5000):
        total = total + one
    assert total.item() == 5000
    assert len(compiles) == 2


def test_threads_add_up_their_gradients(b):
    w = b.parameter([1.0])

    def work():
        for _ in range(200):
            (w * 2).sum().backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert w.grad.item() == 1600


def test_ten_thousand_steps_compile_at_first_and_hold_steady_memory(b, compiles, rng):
    hidden, output, truth = b.linear(8, 16), b.linear(16, 1), rng.normal(size=(8, 1))
    optimizer, losses = b.adamw([*hidden.parameters(), *output.parameters()], 1e-2), np.zeros(10_000)

    def train(steps):
        for step in steps:
            rows = rng.normal(size=(32, 8))
            optimizer.zero_grad()
            loss = output(hidden(b.tensor(rows)).relu()).mse(b.tensor(rows @ truth))
            loss.backward()
            optimizer.step()
            losses[step] = loss.item()
        del loss
        gc.collect()
        return b.stats(), len(compiles)

    early = train(range(1))
    assert train(range(1, 9000)) == early
    tracemalloc.start()
    try:
        train(range(9000, 9100))
        before = tracemalloc.get_traced_memory()[0]
        assert train(range(9100, 10_000)) == early
        assert tracemalloc.get_traced_memory()[0] - before < 10_000
    finally:
        tracemalloc.stop()
    assert len(compiles) == 2
    assert losses[-100:].mean() < losses[0] / 100


def test_a_view_of_a_parameter_follows_it(b):
    w = b.parameter([[1.0, 2.0]])
    column, kept = w.T[::-1], w.T.detach()
    assert_array_equal(column.numpy(), [[2], [1]])
    doubled = column * 2
    w.assign([[3, 4]])
    assert_array_equal(bc.concatenate([column, kept, doubled], 1).numpy(), [[4, 1, 4], [3, 2, 2]])
    b.clear_graph()
    (column * column).sum().backward()
    assert_array_equal(w.grad, [[6, 8]])


def test_a_weight_that_a_module_derives_follows_its_source_but_a_kept_result_does_not(b):
    class Scaled(nn.Module):
        def __init__(self):
            self.source = bc.parameter([1.0])
            self.weights, self.last = [self.source * 2], 0

        def forward(self, x):
            self.last = x * self.weights[0] + self.last
            return self.last

    layer = Scaled()
    assert layer(b.tensor([1.0])).item() == 2
    layer.source.assign([5])
    assert layer(b.tensor([1.0])).item() == 10 + 2
