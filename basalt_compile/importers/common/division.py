"""Division as C has it, and so the formats' runtimes."""

from __future__ import annotations

from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.ops import arithmetic


def quotient(a: Node, b: Node) -> Node:
    """`a / b` in their own dtype. Integers are rounded towards zero, with no loss of precision."""
    return a / b if dtypes.is_float(a.dtype) else arithmetic.floor_divide(a - arithmetic.fmod(a, b), b)
