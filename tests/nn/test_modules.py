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
