import math

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim
from tests.nn.cases import DRAWS, Case, normal, placeholder

CHECKED = DRAWS | {"MultiheadAttention": lambda rng: Case("MultiheadAttention", (6, 2), (2, 5, 6))}


@pytest.mark.parametrize("kind", CHECKED)
def test_gradients_match_central_differences_along_a_random_direction(kind, rng):
    case = CHECKED[kind](rng)
    layer, point, direction = case.build(rng), rng.standard_normal(case.shape), rng.standard_normal(case.shape)
    x = placeholder("x", point, case.named)
    y = layer(x).flatten()
    total = (y * bc.sin(bc.arange(y.size).astype("float64") * 1.7)).sum()
    run = bc.compile([x], [total, *bc.grad(total, [x, *layer.parameters()])], training=True)
    _, of_input, *of_weights = run(point)
    slope = (run(point + 1e-6 * direction)[0] - run(point - 1e-6 * direction)[0]) / 2e-6
    assert slope == pytest.approx(np.sum(of_input * direction), rel=1e-5)
    for weight, gradient in zip(layer.parameters(), of_weights, strict=True):
        start, nudge, ends = weight.numpy(), 1e-3 * normal(rng, weight.shape), []
        for value in (start + nudge, start - nudge, start):
            weight.assign(value)
            ends.append(run(point)[0])
        moved = (start + nudge).astype(float) - (start - nudge)
        assert ends[0] - ends[1] == pytest.approx(np.sum(gradient * moved), rel=1e-3, abs=1e-7)


def test_first_weights():
    conv, norm = nn.Conv2d(8, 16, 3), nn.GroupNorm(2, 4)
    assert 0.98 < abs(conv.weight.numpy()).max() / math.sqrt(6 / (72 + 144)) <= 1
    assert not conv.bias.numpy().any()
    assert [p.numpy().tolist() for p in norm.parameters()] == [[1] * 4, [0] * 4]
    assert [p.shape for p in nn.DepthwiseSeparableConv2d(4, 6, 3).parameters()] == [(4, 1, 3, 3), (6, 4, 1, 1), (6,)]


def test_dropout_masks_differ_between_calls_and_uses():
    x, layer, ones = bc.input("x", (4000,)), nn.Dropout(0.25), np.ones(4000)
    run = bc.compile([x], [layer(x), layer(x)], training=True)
    masks = [*run(ones), *run(ones)]
    assert len({mask.tobytes() for mask in masks}) == 4
    for mask in masks:
        np.testing.assert_allclose(np.unique(mask), [0, 4 / 3])
        assert np.mean(mask == 0) == pytest.approx(0.25, abs=0.03)


def test_eval_pins_layers_plain_dropout_and_graphs_until_train(rng):
    x = bc.input("x", (64, 3))

    class Noisy(nn.Module):
        def __init__(self):
            self.norm, self.graph = nn.BatchNorm1d(3, eps=0), bc.Graph(x, nn.Dropout()(x))

        def forward(self, x):
            return bc.dropout(self.graph(self.norm(x)), 0.5)

    net, values = nn.Sequential(Noisy()), normal(rng, (64, 3))
    y = net(x)
    net.eval()
    np.testing.assert_array_equal(bc.compile([x], y, training=True)(values), values)
    assert not net[0].norm.running_mean.numpy().any()
    net.train()
    assert np.mean(bc.compile([x], y, training=True)(values) == 0) == pytest.approx(0.75, abs=0.1)
    np.testing.assert_allclose(net[0].norm.running_mean.numpy(), 0.1 * values.mean(0), atol=1e-6)


def test_batch_norm_refuses_to_train_on_one_value_and_keeps_its_statistics():
    x, layer = bc.input("x", ("batch", 2)), nn.BatchNorm1d(2, eps=0)
    with pytest.raises(bc.ShapeError, match="more than one value"):
        bc.compile([x], layer(x), training=True)([[1, 2]])
    assert bc.compile([x], layer(x))([[1, 2]]).tolist() == [[1, 2]]


def test_layers_can_be_read_without_compiling(rng):
    values, layer = normal(rng, (6, 2)), nn.BatchNorm1d(2)
    x = bc.input("x", (6, 2))
    graph = bc.Graph(x, x * 2)
    loss = layer(graph(bc.constant(values))).mse(bc.constant(values))
    loss.backward()
    assert math.isfinite(loss.item())
    np.testing.assert_allclose(layer.running_mean.numpy(), 0.2 * values.mean(0), atol=1e-6)


def test_an_index_out_of_range_fails_the_step_and_changes_nothing():
    x, table = bc.input("x", (2,), "int64"), nn.Embedding(3, 2)
    step, before = bc.compile([x], table(x).sum(), optimizer=optim.SGD(table.parameters(), 1)), table.weight.numpy()
    for bad in (3, -1):
        with pytest.raises(bc.ParameterError, match="out of range"):
            step([0, bad])
    np.testing.assert_array_equal(table.weight.numpy(), before)


def test_frozen_layers_cost_no_gradient_products(rng):
    x, net = bc.input("x", (16, 32)), nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16))
    products = []
    for frozen in (False, True):
        net[0].freeze(frozen)
        step = bc.compile([x], (net(x) ** 2).mean(), optimizer=optim.Adam(net.parameters()))
        products.append(sum(bool(kernel.group.contraction) for kernel in step._executable.program.run.steps))
    assert products == [5, 3]  # two forward and one for the last weight; then the hidden values and the first weight
    before = net.state_dict()
    step(normal(rng, (16, 32)))
    assert [name for name, value in net.state_dict().items() if (value != before[name]).any()] == ["2.weight", "2.bias"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Conv2d(6, 8, 3, groups=4), "4 groups do not divide the 6 in_channels"),
        (lambda: nn.Conv1d(8, 6, 3, groups=4), "4 groups do not divide the 6 out_channels"),
        (lambda: nn.Conv2d(1, 1, 0), "kernel size"),
        (lambda: nn.Conv2d(1, 1, 3, stride=(1, 2, 3)), "stride"),
        (lambda: nn.Conv2d(1, 1, 3, padding=-1), "padding"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, output_padding=-1), "output_padding"),
        (lambda: nn.DepthwiseSeparableConv2d(2, 0, 3), "out_channels"),
        (lambda: nn.GroupNorm(4, 6), "4 groups do not divide 6 channels"),
        (lambda: nn.LayerNorm(4, eps=-1), "eps"),
        (lambda: nn.BatchNorm2d(4, momentum=2), "momentum"),
        (lambda: nn.Dropout(1.5), "from 0 to 1"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "padding_idx"),
        (lambda: nn.MultiheadAttention(10, 4), "4 heads do not divide"),
        (lambda: nn.MaxPool2d(2, padding=2), "nothing but padding"),
    ],
)
def test_a_bad_configuration_names_its_cause_and_draws_no_seed(make, cause):
    with pytest.raises(bc.ParameterError, match=cause):
        make()
    after = nn.Linear(2, 2).weight.numpy()
    bc.seed(0)
    np.testing.assert_array_equal(after, nn.Linear(2, 2).weight.numpy())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.BatchNorm2d(3), (2, 3, 4)),
        (lambda: nn.BatchNorm1d(3, affine=False), (2, 1)),
        (lambda: nn.GroupNorm(1, 3, affine=False), (2, 4, 4)),
        (lambda: nn.LayerNorm(3, elementwise_affine=False), (2, 4)),
        (lambda: nn.LayerNorm((2, 3)), (3,)),
        (lambda: nn.Conv2d(3, 3, 1), (1, 2, 4, 4)),
    ],
)
def test_an_input_of_the_wrong_shape_is_refused(make, shape):
    with pytest.raises(bc.ShapeError):
        make()(bc.input("x", shape))


def test_attention_ignores_masked_keys(rng):
    x, real, layer = bc.input("x", (2, 5, 4)), bc.input("real", (2, 5), "bool"), nn.MultiheadAttention(4, 2)
    run = bc.compile([x, real], [layer(x, mask=real[:, None, :]), layer(x, x[:, :3]), layer(x)])
    masked, shortened, whole = run(normal(rng, (2, 5, 4)), np.arange(5) < [[3], [5]])
    np.testing.assert_allclose(masked, [shortened[0], whole[1]], atol=1e-5)
