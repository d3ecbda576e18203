"""Layer norm, GELU and softmax, recognised in the pieces that exporters cut them into."""

from __future__ import annotations

import math

from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node, Op
from basalt_compile.ops import activations, effects, leaves, normalization, reductions
from basalt_compile.ops.arithmetic import add, divide, equal, multiply, subtract
from basalt_compile.ops.elementwise import CAST, cast, in_floats
from basalt_compile.ops.transcendental import erf, exp, log, log1p, sqrt

ROUNDING = {"float32": 2e-7, "float64": 1e-15}  # how far a stored √2 may be from the true one


def _number(node: Node) -> float | None:
    array = leaves.constant_value(node)
    return float(array.item()) if array is not None and array.size == 1 else None


def _with_number(node: Node, op: Op) -> tuple[Node, float] | None:
    """(x, c), if the node is a commutative `op` of x and a number c."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op is op else ():
        if (number := _number(other)) is not None:
            return x, number
    return None


def _factors(node: Node, depth: int) -> tuple[list[Node], float]:
    """The node as a product of tensors and a number, looking through `depth` multiplications."""
    if (number := _number(node)) is not None:
        return [], number
    if depth and node.op is multiply:
        (left, a), (right, b) = (_factors(operand, depth - 1) for operand in node.inputs)
        return left + right, a * b
    if depth and node.op is divide and (number := _number(node.inputs[1])):
        tensors, scale = _factors(node.inputs[0], depth - 1)
        return tensors, scale / number
    return [node], 1.0


def _gelu(node: Node) -> Node | None:
    """0.5 * x * (1 + erf(x / √2)), multiplied in any order."""
    tensors, scale = _factors(node, 2)
    for x, gate in (tensors, tensors[::-1]) if scale == 0.5 and len(tensors) == 2 else ():
        shifted = _with_number(gate, add)
        if shifted and shifted[0].op is erf and shifted[1] == 1:
            inner, factor = _factors(shifted[0].inputs[0], 1)
            if inner == [x] and math.isclose(factor, math.sqrt(0.5), rel_tol=ROUNDING[node.dtype.name]):
                return activations.gelu(x)
    return None


def _layer_norm(node: Node) -> Node | None:
    """(x - mean) / sqrt(variance + eps), or the same with a reciprocal."""
    centred, root = node.inputs
    if node.op is multiply:
        if root.op is not divide or _number(root.inputs[0]) != 1:
            return None
        root = root.inputs[1]
    shifted = _with_number(root.inputs[0], add) if root.op is sqrt and centred.op is subtract else None
    if shifted is None or not 0 <= shifted[1] < math.inf:
        return None
    (x, mean), (variance, eps) = centred.inputs, shifted
    if mean.op is not divide or mean.inputs[0].op is not reductions.SUM:
        return None
    axes = mean.inputs[0].attrs["axes"]
    # Equal nodes are shared, so building the two statistics again is a test of their whole structure.
    if max(axes) < x.rank and [mean, variance] == [
        reductions.mean(values, axes, keepdims=True) for values in (x, centred * centred)
    ]:
        return normalization.normalize(x, axes, eps)
    return None


def log_softmax(x: Node, axis: int) -> Node:
    """The logarithm of the softmax, which the standard wants kept for a probability too near 1 to be told from it."""

    def logarithm(x: Node) -> Node:
        shifted = x - reductions.max(effects.stop_gradient(x), axis, keepdims=True)
        peaks = cast(equal(shifted, 0), x.dtype)
        others, count = (reductions.sum(terms, axis, keepdims=True) for terms in (exp(shifted) - peaks, peaks))
        return shifted - log1p(others + (count - 1))

    return in_floats(x, logarithm)


def _uncast(node: Node) -> Node:
    while node.op is CAST:
        node = node.inputs[0]
    return node


def _softmax(node: Node) -> Node | None:
    """exp(s) / sum(exp(s)) or s - log(sum(exp(s))), where s is x less its maximum along the same axis."""
    first = _uncast(_uncast(node).inputs[0])
    first = first.inputs[0] if first.op is exp else first
    if first.op is not subtract or (peak := _uncast(first.inputs[1])).op is not reductions.MAX:
        return None
    (x,), (axis, *others) = peak.inputs, peak.attrs["axes"]
    x = x.inputs[0] if x.op is CAST and node.dtype in dtypes.NARROW_FLOATS else x
    if others or x.dtype != node.dtype:
        return None
    shifted = x - reductions.max(x, axis, keepdims=True)
    total = reductions.sum(exp(shifted), axis, keepdims=True)
    if node is shifted - log(total):
        return log_softmax(x, axis)
    return activations.softmax(x, axis) if node is exp(shifted) / total else None


def recognised(node: Node) -> Node:
    """The native operation whose last step this node is, or else the node."""
    native = None
    if dtypes.is_float(node.dtype) and _uncast(node).op is subtract:
        native = _softmax(node)
    elif node.op in (multiply, divide) and node.dtype.name in ROUNDING:
        native = _layer_norm(node) or _gelu(node) or _softmax(node)
    return native if native is not None and native.shape == node.shape else node
