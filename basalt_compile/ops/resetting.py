"""The value that a state starts from, kept in the graph so that a saved copy can be reset too."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from basalt_compile.graph import rules, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.ops import leaves
from basalt_compile.ops.composite import like_first


def _valid(x: Node, state: Node, start: Node) -> None:
    rules.expect(state.op is leaves.STATE and start.op is leaves.CONSTANT, f"{state} cannot be reset to {start}")
    rules.expect(start.dtype == state.dtype and start.shape in ((), state.shape), f"{start} does not fill {state}")


# The operands are a value that is passed through, a state, and a constant: the state's start, or each element's.
STARTS_AT = Op(
    "starts_at", Family.EFFECT, like_first, lambda x, state, start: x, lambda g, y, *_: (g, None, None), valid=_valid
)


def starts_at(x: Node, state: Node, start: Array) -> Node:
    """`x`; and a graph that holds it resets `state` to `start`."""
    bits = start.reshape(-1).view(f"u{start.itemsize}")
    uniform = bits.size and (bits == bits[0]).all()  # a cache of zeros need not be kept twice
    return STARTS_AT.make(x, state, leaves.constant(start.flat[0] if uniform else start, start.dtype))


def starts_in(roots: Iterable[Node]) -> dict[Node, Array]:
    """The states that these values can reset, and the value of each afterwards."""
    pairs = (node.inputs[1:] for node in walk.ordered(roots) if node.op is STARTS_AT)
    return {state: np.broadcast_to(start.attrs["data"].array, state.attrs["variable"].shape) for state, start in pairs}
