"""A graph's meaning in NumPy. It serves constant folding and tests; no compiled function ever falls back on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.graph import sizes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Symbolic


def apply(node: Node, operands: Sequence[Array], dims: Mapping[str, int]) -> Array:
    """One node's value, from those of its operands."""
    assert node.op.reference is not None, f"{node} has no value"
    attrs = {key: walk.map_sizes(value, lambda size: sizes.evaluate(size, dims)) for key, value in node.attrs.items()}
    with np.errstate(all="ignore"):
        return np.asarray(node.op.reference(*operands, **attrs)).astype(node.dtype, copy=False)


def evaluate(outputs: Sequence[Node], feeds: Mapping[Node, Any]) -> list[Array]:
    """The outputs' values in inference, given those of the inputs, or of any other nodes."""
    values = {node: np.asarray(value, node.dtype) for node, value in feeds.items()}
    dims = {
        size.name: length
        for node, value in values.items()
        for size, length in zip(node.shape, value.shape, strict=True)
        if isinstance(size, Symbolic) and size.name
    }
    for node in walk.ordered(outputs, stop_at=feeds):
        if node not in values:
            values[node] = apply(node, [values[operand] for operand in node.inputs], dims)
    return [values[node] for node in outputs]
