"""Local rewrites that save work. None changes a result at NaN, an infinity or a signed zero."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from basalt_compile.graph import walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import arithmetic, leaves, reference, transcendental, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.passes.access import literal_value
from basalt_compile.passes.computation import Computation, Options


def _fold(node: Node) -> Node | None:
    """Only single numbers are folded, so that they become literals. Frozen tensors are computed by C, ahead of time."""
    if node.count != 1 or node.op.family is Family.LEAF or walk.dimension_names([node]):
        return None
    operands = [array for operand in node.inputs if (array := leaves.constant_value(operand)) is not None]
    if len(operands) < len(node.inputs) or node.op.family is Family.STANDALONE:  # whose indices may be out of range
        return None
    return leaves.constant(reference.apply(node, operands, {}), node.dtype)


def _power(base: Node, exponent: Any) -> Node | None:
    if exponent in (1, 2, 3):
        return base if exponent == 1 else base * base if exponent == 2 else base * base * base
    if base.dtype.kind != "f" or exponent not in (-1, 0.5, -0.5):
        return None
    if exponent == -1:
        return 1 / base
    root = where(equal(base, -math.inf), math.inf, arithmetic.absolute(transcendental.sqrt(base)))
    return root if exponent > 0 else 1 / root


def _identity(node: Node) -> Node | None:
    """An equal value that may lack some of the node's broadcasting."""
    op, operands = node.op, node.inputs
    if op in (arithmetic.multiply, arithmetic.divide) and literal_value(operands[1]) == 1:
        return operands[0]
    if op is arithmetic.multiply and literal_value(operands[0]) == 1:
        return operands[1]
    if op in (arithmetic.add, arithmetic.subtract) and node.dtype.kind != "f" and literal_value(operands[1]) == 0:
        return operands[0]
    if op is arithmetic.negative and operands[0].op is op:
        return operands[0].inputs[0]
    if op is where and (condition := literal_value(operands[0])) is not None:
        return operands[1 if condition else 2]
    if op is transcendental.power:
        return _power(operands[0], literal_value(operands[1]))
    return None


def _rule(node: Node) -> Node:
    if (folded := _fold(node)) is not None:
        return folded
    if node.op.family is Family.ELEMENTWISE:
        # Compute first and broadcast afterwards.
        narrow = node.with_inputs([x.inputs[0] if x.op is views.BROADCAST else x for x in node.inputs])
        return _broadcast(_fold(narrow) or _identity(narrow) or narrow, node)
    if node.op.family is Family.VIEW:
        (x,) = node.inputs
        if x.op is views.BROADCAST and (node.op is views.BROADCAST or x.inputs[0].count == 1):
            return _broadcast(x.inputs[0] if node.op is views.BROADCAST else views.reshape(x.inputs[0], ()), node)
        if node.op is views.RESHAPE and x.op is views.RESHAPE:
            return views.reshape(x.inputs[0], node.shape)
    return node


def _broadcast(x: Node, like: Node) -> Node:
    return x if x.shape == like.shape else views.BROADCAST.make(x, shape=like.shape)


def simplify(computation: Computation, options: Options) -> Computation:
    """Fold numbers, drop identities, and drop the checks that are known to hold."""
    simple = computation.rewritten(_rule)
    return replace(simple, checks=tuple(check for check in simple.checks if literal_value(check.holds) is not True))
