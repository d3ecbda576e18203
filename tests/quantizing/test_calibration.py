import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.frontend.tensor import derived
from basalt_compile.ops import effects
from tests.quantizing.building import column, distance, meaning, mlp, nodes


class Residual(nn.Module):
    def __init__(self, rng):
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.depthwise, self.head = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Linear(16, 10)
        self.norm.weight.assign(rng.standard_normal(8))
        for tensor in (self.stem.bias, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            tensor.assign(rng.uniform(0.2, 1, 8))

    def forward(self, x):
        x = bc.max_pool2d(self.norm(self.stem(x)).relu(), 3, stride=2, padding=1)
        y = (x + self.depthwise(x)).clip(0, 6)
        return self.head(bc.dropout(bc.concatenate([x, y], 1).mean((2, 3)), 0.5))


def test_a_convolutional_network_holds_8_bits_between_its_layers(rng):
    x, data = bc.input("x", ("batch", 3, "side", "side")), rng.standard_normal((40, 3, 8, 8), np.float32)
    graph = bc.Graph([x], {"logits": Residual(rng)(x)})
    small = bc.quantize(graph, data)
    assert list(column(small, "format").items()) == [(f"{x}.weight", "int8") for x in ("stem", "depthwise", "head")]
    assert all(0 < error < 0.02 for error in column(small, "input_error").values())
    assert nodes(small, "state") == nodes(small, "multiply") == nodes(small, "round_rows") == []
    # The input, the stem, its pooling, the depthwise layer, the sum, the concatenation and its mean.
    assert len(nodes(small, "quantize")) == 7
    assert len(nodes(small, "guard")) <= 2
    function, other = bc.compile(small), data[:3, :, :7, :7].copy()
    assert distance(function(other)["logits"], meaning(graph, other)) < 0.03
    for value in (np.nan, np.inf):
        other[1, 2, 3, 4] = value
        with pytest.raises(bc.ParameterError, match="the input 'x' holds NaN or infinity"):
            function(other)


def test_a_nan_from_a_float_part_fails_the_call(rng):
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    first.weight.assign(np.eye(8))
    x, shift = bc.input("x", ("batch", 8)), bc.input("shift", ("batch", 1))
    data = rng.random((4, 8), np.float32), np.ones((4, 1))
    function = bc.compile(bc.quantize(bc.Graph([x, shift], second((first(x) + shift).sqrt())), data))
    assert np.isfinite(function(*data)).all()
    with pytest.raises(bc.ParameterError, match="an activation holds NaN"):
        function(data[0], -5 * data[1])


def test_a_sum_that_only_norms_read_stays_in_float(rng):
    x = y = bc.input("x", ("batch", 8))
    for _ in range(2):
        y = y + nn.Linear(8, 8)(bc.layer_norm(y, None, None))
    small = bc.quantize(bc.Graph([x], y), rng.standard_normal((9, 8)))
    assert [node.inputs[0].op.name for node in nodes(small, "quantize")] == ["normalize"] * 2


def test_a_loop_rounds_at_run_time(rng):
    x, data = bc.input("x", ("batch", "seq", 8)), rng.standard_normal((6, 5, 8), np.float32)
    graph = bc.Graph([x], nn.LSTM(8, 16)(x)[0])
    small = bc.quantize(graph, data)
    assert (len(nodes(small, "quantize")), len(nodes(small, "round_rows"))) == (1, 1)
    assert distance(bc.compile(small)(data), meaning(graph, data)) < 0.03


def test_calibration_follows_the_state_and_leaves_it_as_it_was():
    x, total, idle = bc.input("x", (1, 8)), bc.state(np.zeros((1, 8))), bc.state(np.full((1, 8), 1e-3))
    y = (total + x).relu() @ bc.constant(np.eye(8)) + (idle + x) @ bc.constant(-np.eye(8))
    graph = bc.Graph([x], derived(effects.with_update(y._node, total._node, (total + x)._node)))
    small = bc.quantize(graph, np.ones((4, 8)))
    assert [row.note for row in small.report.rows] == ["", "input rounded at run time"]
    assert not total.numpy().any()
    function = bc.compile(small)
    np.testing.assert_allclose([function(np.ones((1, 8)))[0, 0] for _ in range(4)], [0, 1, 2, 3], atol=0.02)
    assert (total.numpy() == 4).all()


BAD = {
    "is empty": [np.zeros((0, 8)), [], [np.zeros((0, 8))]],
    "gave no batches": [iter([])],
    r"not finite: the input 'x' holds (nan|inf) at \[0, 0\]": [np.full((2, 8), np.nan), [np.full((2, 8), 1e300)]],
    "activations are not finite": [np.full((2, 8), 3e38)],
    "must be a tuple of arrays": ["images.npy"],
    "2 values were given": [(np.ones((2, 8)), np.ones(2))],
}


@pytest.mark.parametrize(("message", "data"), [(message, data) for message in BAD for data in BAD[message]])
def test_bad_calibration_data_is_refused(message, data):
    graph, net = mlp(8, 8, 8)
    net[0].weight.assign(np.ones((8, 8)))
    with pytest.raises(bc.ParameterError, match=message):
        bc.quantize(graph, data)


def test_an_activation_that_was_always_zero_gets_no_scale(rng):
    graph, _ = mlp(8, 8, 8)
    small, x = bc.quantize(graph, np.zeros((4, 8))), rng.standard_normal((4, 8))
    assert distance(meaning(small, x), meaning(graph, x)) < 0.02


@pytest.mark.parametrize(("weights", "calibrated"), [("int4", False), ("int8", True)])
def test_an_adapter_trains_through_a_quantised_base(weights, calibrated, rng):
    graph, _ = mlp(32, 32, 8)
    data = rng.standard_normal((64, 32), np.float32)
    base = bc.quantize(graph, 1.5 * data if calibrated else None, weights=weights)
    wanted = meaning(base, data + data[:, :1] * rng.uniform(-0.5, 0.5, 32))
    x, y = bc.input("x", ("batch", 32)), bc.input("y", ("batch", 8))
    down, up = bc.parameter(rng.standard_normal((32, 2)) / 6), bc.parameter(np.zeros((2, 32)))
    step = bc.compile([x, y], bc.mse(base(x + x @ down @ up), y), optimizer=optim.Adam([down, up], lr=0.02))
    losses = [step(data, wanted) for _ in range(200)]
    assert losses[-1] < losses[0] / 10
