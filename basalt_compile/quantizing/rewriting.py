"""Putting the narrow weights and the rounded activations into a graph."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import numpy as np

from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import activations, arithmetic, effects, leaves, reductions, transcendental
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.convolution import CONVOLUTION
from basalt_compile.ops.custom_gradients import with_gradient
from basalt_compile.ops.elementwise import CAST
from basalt_compile.ops.indexing import GATHER
from basalt_compile.ops.normalization import NORMALIZE
from basalt_compile.ops.quantization import DEQUANTIZE, dequantize, quantize, round_rows
from basalt_compile.quantizing.activations import pooled
from basalt_compile.quantizing.calibration import Range
from basalt_compile.quantizing.fixed import Fixed, beneath_views, with_views

# These make no NaN from operands of a moderate size.
_TAME = {
    *(CONTRACT, CONVOLUTION, GATHER, reductions.SUM, reductions.MAX, reductions.MIN),
    *(arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.maximum, arithmetic.minimum),
    *(arithmetic.where, activations.relu, activations.sigmoid, activations.exact_gelu, transcendental.tanh),
}


class _Finite(dict[Node, bool]):
    """Whether each node is finite for any input. What is computed from 8-bit codes mostly is, and needs no check."""

    def __init__(self, fixed: Fixed) -> None:
        self._fixed = fixed

    def __missing__(self, root: Node) -> bool:
        for node in walk.ordered([root], stop_at=self):
            if node not in self:
                self[node] = self._is_finite(node)
        return self[root]

    def _is_finite(self, node: Node) -> bool:
        if node.dtype.kind in "biu" or (node.op is DEQUANTIZE and self._fixed[node.inputs[1]]):
            return True
        if (array := leaves.constant_value(node)) is not None:
            return bool(np.isfinite(array).all())
        if self._fixed[node]:  # calibration has seen its effect
            return all(self[x] for x in node.inputs)
        if node.op.family is Family.EFFECT:
            return self[node.inputs[0]]
        if source := pooled(node):  # whose padding may be -inf
            return self[source]
        if node.op is arithmetic.divide:
            return self[node.inputs[0]] and self._fixed[node.inputs[1]]
        tame = node.op in _TAME or node.op.family in (Family.VIEW, Family.ASSEMBLY)
        tame = (
            tame or (node.op is NORMALIZE and node.attrs["eps"] > 0) or (node.op, node.dtype) == (CAST, dtypes.FLOAT32)
        )
        return tame and all(self[x] for x in node.inputs)


def _rounded(x: Node, seen: Range, finite: bool) -> Node:
    """`x` in 8 bits. The gradient goes straight through, except where `x` is clipped."""
    scale, zero = leaves.scalar(seen.scale, dtypes.FLOAT32), leaves.constant(seen.zero, "int8")
    y = dequantize(quantize(x, scale, zero), scale, zero)
    y = with_gradient(y, x, lambda g: arithmetic.where(arithmetic.absolute(x - y) <= scale, g, 0))
    if finite:
        return y
    what = f"the input {x.name!r}" if x.op is leaves.INPUT else x.name or "an activation"
    message = f"{what} holds NaN or infinity, for which this quantised model has no 8-bit code: check the inputs"
    return effects.guard(y, reductions.all(arithmetic.isfinite(x)), message)


def rewritten(
    roots: Sequence[Node],
    replacements: Mapping[Node, Node],
    ranges: Mapping[Node, Range],
    *,
    calibrated: Container[Node],
    dynamic: Container[Node],
    kept: Container[Node],
    fixed: Fixed,
) -> list[Node]:
    """The graph with `calibrated` layers reading int8, `dynamic` ones rounded rows, and `kept` ones plain floats.

    Other readers of a rounded tensor share its codes, so that its floats are never stored. But an input or a state is
    stored anyway, and outputs and the next values of states keep their precision.
    """
    new, exact, rounded, finite = dict(replacements), dict[Node, Node](), dict[Node, Node](), _Finite(fixed)

    def version(x: Node, versions: Mapping[Node, Node]) -> Node:
        base, chain = beneath_views(x)
        return with_views(versions[base], chain) if base in versions else new[x]

    for node in walk.ordered(roots, stop_at=replacements):
        if node in new:
            continue
        operands = [new[x] for x in node.inputs]
        if node in calibrated:
            operands[0] = version(node.inputs[0], rounded)
        elif node in dynamic:
            operands[0] = round_rows(operands[0])
        elif node in kept or node.op is effects.WITH_UPDATE:
            operands = [version(x, exact) for x in node.inputs]
        new[node] = made = walk.rebuilt(node, new, operands)
        if node in ranges:
            exact[node], rounded[node] = made, _rounded(made, ranges[node], finite[made])
            new[node] = made if node.op.family is Family.LEAF else rounded[node]
    return [version(root, exact) for root in roots]
