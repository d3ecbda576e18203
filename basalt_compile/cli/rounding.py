"""The NumPy reference as another sound implementation might round it, to learn how much a result depends on that.

Only what implementations do differently is shaken: the order of sums, and approximations. Single additions, divisions
and comparisons are exact by IEEE 754, so a value on the wrong side of a threshold is never put down to rounding.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import indexing, pooling, reductions, reference, windows
from basalt_compile.ops.elementwise import CAST, Elementwise

TRIALS = 4
LAST_BITS = 4  # how far a value is moved, in units of its last place
APPROXIMATE_COST = 10  # an elementwise op of floats that takes so many cycles is a polynomial, or libm's


def _adds_up(node: Node) -> bool:
    if node.op.family in (Family.CONTRACTION, Family.COMPOSITE):
        return node.op is not pooling.FIRST_MAX
    return node.op in (reductions.SUM, reductions.PROD, indexing.CUMSUM, windows.OVERLAP_ADD)


def shaken(seed: int) -> reference.Apply:
    """What takes the place of `reference.apply`."""
    random = np.random.default_rng(seed)

    def moved(x: Array, places: float) -> Array:
        if not dtypes.is_float(x.dtype):
            return x
        with np.errstate(all="ignore"):
            factors = 1 + random.uniform(-places, places, x.shape) * float(dtypes.float_limits(x.dtype).eps)
            return np.where(x == np.rint(x), x, x * factors).astype(x.dtype)  # whole numbers may be counts or indices

    def apply(node: Node, operands: Sequence[Array], dims: Mapping[str, int]) -> Array:
        if _adds_up(node):  # its terms move too, since they may cancel
            operands = [moved(operands[0], LAST_BITS), *operands[1:]]
        result = reference.apply(node, operands, dims)
        if _adds_up(node) or (isinstance(node.op, Elementwise) and node.op.cost >= APPROXIMATE_COST):
            return moved(result, LAST_BITS)
        return moved(result, 1) if node.op is CAST and node.dtype in dtypes.NARROW_FLOATS else result

    return apply
