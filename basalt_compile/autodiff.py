"""Reverse-mode differentiation, from a graph to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import arithmetic, reductions, views


def pull_back(seeds: Mapping[Node, Node], wrt: Sequence[Node]) -> list[Node | None]:
    """The gradients of `wrt`, given those of some results. None stands for a node that no result depends on."""
    order, wanted = walk.ordered(seeds), set(wrt)
    active: set[Node] = set()
    for node in order:
        if node.dtype.kind == "f" and (node in wanted or not active.isdisjoint(node.inputs)):
            active.add(node)

    arriving = {node: [seed] for node, seed in seeds.items() if node in active}
    gradients: dict[Node, Node] = {}
    for node in reversed(order):
        if node not in arriving:
            continue
        gradients[node] = arithmetic.add_all(arriving.pop(node))
        if active.isdisjoint(node.inputs):
            continue
        if node.op.gradient is None:
            raise UnsupportedError(f"{node.op.name} has no gradient: put stop_gradient around it")
        shares = node.op.gradient(gradients[node], node, *node.inputs)
        for operand, share in zip(node.inputs, shares if isinstance(shares, Sequence) else [shares], strict=True):
            if share is not None and operand in active:
                arriving.setdefault(operand, []).append(reductions.sum_to(share, operand.shape))
    return [gradients.get(node) for node in wrt]


def gradients(y: Node, wrt: Sequence[Node]) -> list[Node | None]:
    """The gradients of the scalar `y`. None stands for a node that it does not depend on."""
    if y.count != 1:
        raise ShapeError(f"a gradient needs a scalar, but {y.describe('the value')}: take its sum or mean")
    for node in (y, *wrt):
        if node.dtype.kind != "f":
            raise ParameterError(f"gradients are of floats, but {node.name or 'a tensor'} is {node.dtype}")
    return pull_back({y: views.ones_like(y)}, wrt)


def grad(y: Node, wrt: Sequence[Node]) -> list[Node]:
    """The gradients of the scalar `y`, with zeros for a node that it does not depend on."""
    return [g or views.zeros_like(node) for node, g in zip(wrt, gradients(y, wrt), strict=True)]
