import numpy as np
import pytest
from safetensors.numpy import save_file

import basalt_compile as bc
from basalt_compile import nn


def model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.MultiheadAttention(4, 2))


@pytest.mark.parametrize("layout", ["basalt", "torch"])
def test_through_safetensors(layout, tmp_path):
    first, second = model(), model()
    first[1].running_var.assign([1, 2, 3, 4])
    save_file(first.state_dict(layout), tmp_path / "weights")
    second.load_state_dict(tmp_path / "weights", layout)
    np.testing.assert_equal(second.state_dict(), first.state_dict())
    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes()[:-5])
    with pytest.raises(bc.ParameterError, match="weights cannot be read"):
        second.load_state_dict(tmp_path / "weights", layout)


def test_every_fault_is_listed_and_nothing_is_loaded():
    net, weights = model(), model().state_dict()
    before = net.state_dict()
    weights["stray"], weights["0.weight"] = weights.pop("1.bias"), np.zeros((1, 4))
    report = r"missing: 1.bias; extra: stray; misshapen: 0.weight is \(3, 4\) but was given \(1, 4\)"
    with pytest.raises(bc.ShapeError, match=report):
        net.load_state_dict(weights)
    np.testing.assert_equal(net.state_dict(), before)
    with pytest.raises(bc.ShapeError, match="check the layout"):
        net[0].load_state_dict(net[0].state_dict("torch"))


def test_a_shared_layer_is_trained_once_and_its_names_must_agree():
    layer = nn.Linear(1, 1, bias=False)
    net = nn.Sequential(layer, layer)
    assert (len(net.parameters()), list(net.state_dict())) == (1, ["0.weight", "1.weight"])
    net.load_state_dict({"1.weight": [[5]]})
    with pytest.raises(bc.ParameterError, match="one tensor"):
        net.load_state_dict({"0.weight": [[1]], "1.weight": [[2]]})
    assert layer.weight.numpy() == 5


def test_a_graph_used_as_a_layer_registers_its_parameters():
    x = bc.input("x", ("batch", 2))
    net = nn.Sequential(bc.Graph(x, nn.Linear(2, 2)(nn.Linear(2, 2)(x))), nn.Linear(2, 1))
    assert len(net.parameters()) == len(net.state_dict()) == 6


def test_repr_shows_the_tree_and_what_is_not_default():
    assert repr(nn.Sequential(nn.Conv2d(1, 2, 3, padding=1, bias=False), nn.Sequential(nn.ReLU()))).splitlines() == [
        "Sequential(",
        "  (0): Conv2d(in_channels=1, out_channels=2, kernel_size=(3, 3), padding=1, bias=False)",
        "  (1): Sequential(",
        "    (0): ReLU()",
        "  )",
        ")",
    ]
