"""Checks on a whole graph. Shapes and dtypes are checked earlier, as each node is built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import networkx as nx

from basalt_compile.errors import GraphError, UnsupportedError
from basalt_compile.graph import walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Symbolic

MAX_NODES = 1_000_000


def to_networkx(roots: Sequence[Node]) -> nx.DiGraph[Node]:
    """The nodes that the roots need, with an edge from each operand to its user."""
    graph: nx.DiGraph[Node] = nx.DiGraph()
    for node in walk.ordered(roots):
        graph.add_node(node)
        graph.add_edges_from((operand, node) for operand in node.inputs)
    return graph


def input_dimensions(inputs: Sequence[Node]) -> tuple[str, ...]:
    """The named dimensions that the inputs' shapes give, in order of first appearance."""
    names = (size.name for node in inputs for size in node.shape if isinstance(size, Symbolic))
    return tuple(dict.fromkeys(name for name in names if name))


def validate(inputs: Sequence[Node], roots: Sequence[Node]) -> None:
    """Refuse a graph whose roots cannot be computed from these inputs."""
    for index, node in enumerate(inputs):
        if node.op.name != "input":
            raise GraphError(f"input {index} is a {node.op.name}, not a tensor made by input()")
    if repeated := [name for name, count in Counter(node.name for node in inputs).items() if count > 1]:
        raise GraphError(f"two inputs are named {repeated[0]!r}: give each its own name, and list it once")
    graph = to_networkx(roots)
    if len(graph) > MAX_NODES:
        raise UnsupportedError(f"the graph has {len(graph)} nodes, over the limit of {MAX_NODES}")
    sources = (node for node, degree in graph.in_degree if degree == 0)
    if missing := [repr(node.name) for node in sources if node.op.name == "input" and node not in inputs]:
        raise GraphError(f"the result depends on {', '.join(missing)}, missing from the inputs")
    if unknown := walk.dimension_names([*graph, *inputs]) - set(input_dimensions(inputs)):
        raise GraphError(f"no input has an axis named {min(unknown)!r}, so its size cannot be known")
