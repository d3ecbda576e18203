"""What holds for any module: its modes, its copies, and graphs as its layers."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import basalt_compile as bc
from basalt_compile import nn

ONES = np.ones((8, 16), np.float32)


def test_each_use_of_a_graph_has_its_own_dropout_masks():
    x = bc.input("x", ONES.shape)
    layer = bc.Graph(x, bc.dropout(x, 0.5))
    results = bc.compile([x], [*layer.outputs, layer(x), layer(x)], training=True)(ONES)
    assert len({result.tobytes() for result in results}) == 3


def test_eval_reaches_the_dropout_of_a_graph_that_a_module_applies():
    x = bc.input("x", ONES.shape)
    net = nn.Sequential(bc.Graph(x, bc.dropout(x, 0.5)))
    y = net(x)
    assert not bc.compile([x], y, training=True)(ONES).all()
    net.eval()
    assert_array_equal(bc.compile([x], y, training=True)(ONES), ONES)


def test_calling_forward_directly_keeps_to_eval():
    class Noisy(nn.Module):
        def forward(self, x):
            return bc.dropout(x, 0.5)

    for layer in (Noisy(), nn.Dropout()):
        assert_array_equal(layer.eval().forward(bc.constant(ONES)).numpy(), ONES)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_its_own_weights_and_keeps_ties_and_modes(duplicate):
    net = nn.Sequential(nn.Linear(16, 16).freeze(), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 16)).eval()
    net[3].bias, net.table = net[1].bias, bc.constant(np.pi, "float64")
    twin, x = duplicate(net), bc.input("x", ONES.shape)
    assert twin[3].bias is twin[1].bias
    assert twin.table.item() == np.pi
    assert [name for name, _ in twin.named_parameters()] == [name for name, _ in net.named_parameters()]
    run = bc.compile([x], [net(x), twin(x)], training=True)
    before, same = run(ONES)
    assert_array_equal(before, same)
    twin[3].weight.assign(np.zeros((16, 16)))
    after, changed = run(ONES)
    assert_array_equal(before, after)
    assert not changed.any()
    with pytest.raises(bc.GraphError, match="frozen"):
        bc.compile([x], twin(x).sum(), optimizer=bc.optim.SGD(twin[0].parameters(), 0.1))


def test_a_computed_tensor_is_copied_unless_it_follows_a_weight():
    layer = nn.Linear(2, 2)
    layer.mask = bc.tril(bc.ones(2, 2, dtype="float64"))
    assert_array_equal(copy.deepcopy(layer).mask.numpy(), np.tri(2), strict=True)
    layer.doubled = layer.weight * 2
    with pytest.raises(bc.ParameterError, match="cannot be copied alone"):
        copy.deepcopy(layer)


def test_a_slice_of_a_sequential_is_one_over_the_same_layers():
    net = nn.Sequential(nn.Linear(16, 3), nn.ReLU(), nn.Linear(3, 1))
    assert net[:-1](bc.input("x", ONES.shape)).shape == (8, 3)
    assert net[2:][0] is net[2]
    assert [tensor.name for tensor in net.parameters()] == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_a_copy_keeps_a_tie_to_a_graph_inside_it():
    layer, x = nn.Linear(2, 2), bc.input("x", ("batch", 2))
    twin = copy.deepcopy(nn.Sequential(layer, bc.Graph(x, layer(x))))
    assert twin[0].weight is twin[1].parameters()[0] is not layer.weight
