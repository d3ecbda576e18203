"""RNN, GRU and LSTM."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.native import cache
from tests.exporting.building import STRICT, self_test
from tests.support import needs_module

KINDS = ["RNN", "GRU", "LSTM"]


def listed(state):
    return list(state) if isinstance(state, tuple) else [state]


def packed(parts):
    return tuple(parts) if len(parts) > 1 else parts[0]


def randomised(layer, rng):
    layer.load_state_dict({name: rng.uniform(-0.4, 0.4, w.shape) for name, w in layer.state_dict().items()})
    return layer


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def numpy_step(kind, x, h, c, w_ih, w_hh, b_ih, b_hh):
    from_x, from_h = x @ w_ih + b_ih, h @ w_hh + b_hh
    if kind == "RNN":
        return np.tanh(from_x + from_h), c
    if kind == "GRU":
        r, z, _ = np.split(sigmoid(from_x + from_h), 3, -1)
        return (1 - z) * np.tanh(np.split(from_x, 3, -1)[2] + r * np.split(from_h, 3, -1)[2]) + z * h, c
    i, f, g, o = np.split(from_x + from_h, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def numpy_bidirectional(kind, weights, x, hidden):
    outputs = np.zeros((*x.shape[:2], 2, hidden))
    for direction, suffix in enumerate(["l0", "l0_reverse"]):
        own = [weights[f"{role}_{suffix}"] for role in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        h = c = np.zeros((len(x), hidden))
        for step in range(x.shape[1])[:: 1 - 2 * direction]:
            h, c = numpy_step(kind, x[:, step], h, c, *own)
            outputs[:, step, direction] = h
    return outputs.reshape(*x.shape[:2], 2 * hidden)


@pytest.mark.parametrize("kind", KINDS)
def test_one_compile_follows_the_equations_at_every_length(kind, rng, monkeypatch):
    layer, x = randomised(getattr(nn, kind)(3, 9, bidirectional=True), rng), bc.input("x", ("batch", "seq", 3))
    output, names = layer(x)[0], [name for name, _ in layer.named_parameters()]
    function = bc.compile([x], [output, *bc.grad(bc.sin(output).sum(), [x, *layer.parameters()])])
    monkeypatch.delattr(cache, "build")
    weights = layer.state_dict()
    for batch, length in [(2, 0), (0, 3), (1, 1), (7, 4), (2, 45)]:
        data = rng.normal(size=(batch, length, 3)).astype(np.float32)
        got, *gradients = function(data)
        np.testing.assert_allclose(got, numpy_bidirectional(kind, weights, data, 9), atol=1e-5)
        point = {"x": data, **weights}
        for name, gradient in zip(["x", *names], gradients, strict=True):
            direction = rng.normal(size=gradient.shape)
            ends = [point | {name: point[name] + step * direction} for step in (1e-6, -1e-6)]
            ahead, behind = (np.sin(numpy_bidirectional(kind, end, end["x"], 9)).sum() for end in ends)
            assert (gradient * direction).sum() == pytest.approx((ahead - behind) / 2e-6, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_match_pytorch(seed):
    torch, rng, kind = needs_module("torch"), np.random.default_rng(seed), KINDS[seed % 3]
    torch.manual_seed(seed)
    features, hidden, layers, batch, length = (int(rng.integers(1, top)) for top in (20, 40, 3, 9, 12))
    options = {"bias": bool(rng.integers(3)), "bidirectional": bool(rng.integers(2))}
    if kind == "RNN":
        options["nonlinearity"] = "relu" if seed % 2 else "tanh"
    theirs = getattr(torch.nn, kind)(features, hidden, layers, batch_first=True, **options)
    ours = getattr(nn, kind)(features, hidden, layers, batch_first=True, **options)
    ours.load_state_dict({name: w.numpy() for name, w in theirs.state_dict().items()}, layout="torch")
    stack = layers * (1 + options["bidirectional"])
    tensors = [torch.randn(batch, length, features, requires_grad=True)]
    tensors += [torch.randn(stack, batch, hidden, requires_grad=True) for _ in range(1 + (kind == "LSTM"))]
    output, state = theirs(tensors[0], packed(tensors[1:]))
    expected = [output, *listed(state)]
    incoming = [torch.randn_like(y) for y in expected]
    gradients = torch.autograd.grad(expected, [*tensors, *theirs.parameters()], incoming)
    expected += [g.T if g.ndim == 2 else g for g in gradients]

    inputs = [bc.input("x", ("batch", "seq", features) if seed % 4 else (batch, length, features))]
    inputs += [bc.input(name, (stack, inputs[0].shape[0], hidden)) for name in "hc"[: len(tensors) - 1]]
    output, state = ours(inputs[0], packed(inputs[1:]))
    results = [output, *listed(state)]
    loss = sum((y * g.numpy()).sum() for y, g in zip(results, incoming, strict=True))
    function = bc.compile(inputs, results + bc.grad(loss, [*inputs, *ours.parameters()]))
    for got, wanted in zip(function(*(t.detach().numpy() for t in tensors)), expected, strict=True):
        np.testing.assert_allclose(got, wanted.detach().numpy(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_a_stream_of_chunks_equals_one_pass(kind, rng):
    layer, x = randomised(getattr(nn, kind)(4, 8, 2), rng), bc.input("x", (1, "seq", 4))
    kept = [bc.state(np.zeros((2, 1, 8))) for _ in range(1 + (kind == "LSTM"))]
    output, state = layer(x, packed(kept))
    stream = bc.compile([x], output, updates=dict(zip(kept, listed(state), strict=True)))
    data = rng.normal(size=(1, 20, 4))
    chunks = [stream(chunk) for chunk in np.split(data, [1, 1, 8, 10], axis=1)]
    # The product with the input's weights picks its tile, and so the order of its sums, by the number of rows.
    np.testing.assert_allclose(np.concatenate(chunks, 1), bc.compile([x], layer(x)[0])(data), atol=1e-6)


def training_step(hidden, threads=None, **options):
    bc.seed(1)
    layer, x = nn.LSTM(8, hidden, **options), bc.input("x", ("batch", "seq", 8))
    loss = layer(x)[0][:, :, :8].mse(bc.tanh(bc.cumsum(x, 1)) / 2)
    return bc.compile([x], loss, optimizer=optim.Adam(layer.parameters(), 0.02), threads=threads), layer


def test_training_has_the_same_bits_on_any_number_of_threads(rng):
    data, runs = rng.normal(size=(32, 12, 8)), []
    for threads in (1, 3):
        step, layer = training_step(64, threads)
        runs.append(([step(data) for _ in range(40)], layer.weight_hh_l0.numpy()))
    np.testing.assert_equal(*runs)
    assert runs[0][0][-1] < runs[0][0][0] / 4


def test_a_saved_training_step_goes_on_bit_for_bit(rng, tmp_path):
    (step, _), data = training_step(8, num_layers=2, dropout=0.3), rng.normal(size=(3, 5, 8))
    step(data)
    bc.save(tmp_path / "step.basalt", step)
    loaded = bc.load(tmp_path / "step.basalt")
    assert [loaded(data) for _ in range(3)] == [step(data) for _ in range(3)]


def test_a_training_step_exports_as_strict_c(tmp_path):
    training_step(8)[0].export(tmp_path, name="lstm", max_dims={"batch": 4, "seq": 6})
    self_test(tmp_path, "-O1", *STRICT)


def test_a_step_of_an_lstm_is_two_kernels_and_packs_nothing():
    x = bc.input("x", ("batch", "seq", 24))
    program = bc.compile([x], nn.LSTM(24, 128)(x)[0])._executable.program
    assert [step.runs for step in program.run.steps].count("seq") == 2
    assert not any("pack" in step.kernel.name for step in program.run.steps)
    assert sum("pack" in step.kernel.name for step in program.prepare.steps) == 2


def test_a_layer_trains_through_backward(rng):
    with bc.Basalt(1) as b:
        layer, x = nn.GRU(2, 4, batch_first=True), b.tensor(rng.normal(size=(3, 5, 2)))
        optimizer, losses = b.adamw(layer.parameters(), 0.05), []
        for _ in range(20):
            loss = ((layer(x)[1] - 0.5) ** 2).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda x: nn.GRU(3, 0), bc.ParameterError, "hidden_size must be positive"),
        (lambda x: nn.GRU(3, 4, 0), bc.ParameterError, "num_layers must be positive"),
        (lambda x: nn.RNN(3, 4, nonlinearity="gelu"), bc.ParameterError, "'tanh' or 'relu'"),
        (lambda x: nn.GRU(5, 4)(x), bc.ShapeError, r"takes \[batch, seq, 5\]"),
        (lambda x: nn.GRU(3, 4)(x[0]), bc.ShapeError, r"takes \[batch, seq, 3\]"),
        (lambda x: nn.LSTM(3, 4)(x, bc.input("h", (1, 2, 4))), bc.ParameterError, "a pair"),
        (lambda x: nn.GRU(3, 4)(x, bc.input("h", (2, 4))), bc.ShapeError, r"must be \(1, 2, 4\)"),
    ],
)
def test_mistakes_are_named(build, error, words):
    with pytest.raises(error, match=words):
        build(bc.input("x", (2, "seq", 3)))


def test_a_profile_counts_every_step(rng):
    x = bc.input("x", (2, "seq", 8))
    function = bc.compile([x], nn.RNN(8, 16)(x)[0], profile=True)
    function(rng.normal(size=(2, 50, 8)))
    (kernel,) = (kernel for kernel in function.profile().kernels if kernel.layer == "weight_hh_l0")
    assert kernel.flops == 50 * 2 * (2 * 16 * 16)
