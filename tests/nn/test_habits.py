"""What a user of PyTorch reaches for first: it works, or its error says what to write."""

import copy
import io

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim


class Tied(nn.Module):
    def __init__(self, width=3):
        self.table, self.blocks, self.head = nn.Embedding(5, width), nn.ModuleList(), nn.Linear(width, 5)
        self.blocks.append(nn.BatchNorm1d(width)).append(nn.Linear(width, width))
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](self.table(x))))


@pytest.mark.parametrize("width", [3, 5])
def test_a_head_is_tied_as_in_pytorch(width):
    net = copy.deepcopy(Tied(width))
    nn.init.normal_(net.head.weight)
    weights = net.state_dict("torch")
    np.testing.assert_equal(weights["head.weight"], weights["table.weight"])
    np.testing.assert_equal(net.head.weight.numpy(), net.table.weight.numpy().T)
    assert [name for name, _ in net.named_parameters() if "blocks" not in name] == ["table.weight", "head.bias"]


def test_a_table_serves_as_a_dense_weight_of_its_own_shape():
    table, soft = nn.Embedding(5, 3), nn.Linear(5, 3)
    soft.weight = table.weight
    assert soft.weight is table.weight


def test_a_loaded_model_goes_back_into_a_module_or_a_part_of_one():
    net, fresh, tokens = Tied(), Tied(), bc.input("tokens", ("batch",), "int64")
    nn.init.uniform_(net.blocks[0].running_mean)
    bc.save(file := io.BytesIO(), bc.Graph(tokens, net(tokens)))
    loaded = bc.load(io.BytesIO(file.getvalue()))
    assert fresh.load_state_dict(loaded) == ([], [])
    np.testing.assert_equal(fresh.state_dict(), net.state_dict())

    other = Tied()
    other.probe = nn.Linear(5, 1, bias=False)
    del other.head
    with pytest.raises(bc.ParameterError, match=r"missing: probe\.weight; extra: head\.bias"):
        other.load_state_dict(loaded)
    assert other.load_state_dict(loaded, strict=False) == (["probe.weight"], ["head.bias"])
    np.testing.assert_equal(other.blocks.state_dict(), net.blocks.state_dict())
    with pytest.raises(bc.ShapeError, match="misshapen"):
        Tied(4).load_state_dict(loaded, strict=False)


def test_modules_are_visited_in_pytorchs_order():
    net, visited = nn.ModuleDict({"a": nn.Sequential(nn.ReLU()), "b": nn.Tanh()}), []
    assert [name for name, _ in net.named_modules()] == ["", "a", "a.0", "b"]
    assert net.apply(visited.append) is net
    assert visited == [net.a[0], net["a"], net.b, net]


@pytest.mark.parametrize(
    ("start", "deviation"),
    [
        (nn.init.xavier_uniform_, (2 / 500) ** 0.5),
        (lambda w: nn.init.xavier_normal_(w, nn.init.calculate_gain("tanh")), 5 / 3 * (2 / 500) ** 0.5),
        (nn.init.kaiming_uniform_, (2 / 100) ** 0.5),
        (lambda w: nn.init.kaiming_normal_(w, mode="fan_out", nonlinearity="linear"), 1 / 20),
        (nn.init.trunc_normal_, 0.8796),
        (nn.init.orthogonal_, 1 / 20),
    ],
)
def test_fans_are_those_of_pytorchs_layout(start, deviation):
    for layer in (nn.Linear(100, 400), nn.Conv1d(100, 400, 1)):
        assert start(layer.weight).numpy().std() == pytest.approx(deviation, rel=0.02)


def test_random_tensors_are_drawn_anew_in_each_call_but_read_once():
    x = bc.input("x", ("batch", 2))
    draw = bc.compile([x], [bc.rand_like(x), bc.randn(x.shape[0], 2), bc.randint(2, 5, x.shape)])
    first, second = draw(np.zeros((5000, 2))), draw(np.zeros((5000, 2)))
    moments = [[0.5, 12**-0.5], [0, 1], [3, (2 / 3) ** 0.5]]
    np.testing.assert_allclose([[each.mean(), each.std()] for each in first], moments, atol=0.03)
    assert np.abs(np.corrcoef([each.ravel() for each in (*first, *second)]) - np.eye(6)).max() < 0.05
    noise = bc.randn(3)
    np.testing.assert_equal(noise.numpy(), bc.parameter(noise).numpy())


@pytest.mark.parametrize(
    ("habit", "advice"),
    [
        (lambda x: x.__setitem__(0, 1), r"x\.at\[key\]\.set"),
        (lambda x: x.view(-1), "reshape"),
        (lambda x: x.masked_fill(x > 0, 0), "where"),
        (lambda x: x.sum(dim=1), "write axis="),
        (lambda x: x.transpose(1, 2), "swapaxes"),
        (lambda x: bc.cat([x, x]), "concatenate"),
        (lambda x: bc.pad(x, 1, "replicate"), "'edge'"),
        (lambda x: bc.one_hot(x.argmax()), "num_classes"),
        (lambda x: bc.randint(1, 10), r"randint\(0, 10, \(3,\)\)"),
        (lambda x: nn.Parameter(x), "bc.parameter"),
        (lambda x: nn.functional, "bc.relu"),
        (lambda x: nn.Linear(1, 1).to("cpu"), "leave it out"),
        (lambda x: nn.Linear(1, 1).load_state_dict({}, False), "strict=False"),
        (lambda x: setattr(nn.Module(), "table", bc.randn(3)), "wrap it in bc.parameter"),
        (lambda x: optim.SGD(nn.Linear(1, 1)), r"\.parameters\(\)"),
    ],
)
def test_an_error_says_what_to_write(habit, advice):
    with pytest.raises((bc.ParameterError, AttributeError), match=advice):
        habit(bc.input("x", (2, 3, 4)))
