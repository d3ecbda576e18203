import numpy as np

import basalt_compile as bc
from basalt_compile import nn
from basalt_compile.graph import walk
from basalt_compile.ops import reference


def nodes(graph, name):
    return [node for node in walk.ordered(graph._output_nodes) if node.op.name == name]


def meaning(graph, *arrays):
    """The first output by the primitives' definitions, which needs no compiler."""
    return reference.evaluate(graph._output_nodes, dict(zip(graph._input_nodes, arrays, strict=True)))[0]


def distance(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))


def column(graph, field):
    return {row.name: getattr(row, field) for row in graph.report.rows}


def mlp(*sizes):
    x = bc.input("x", ("batch", sizes[0]))
    net = nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))
    return bc.Graph([x], net(x)), net
