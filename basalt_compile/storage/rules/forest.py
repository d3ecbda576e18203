"""The rule for a forest in a saved graph."""

from __future__ import annotations

from basalt_compile.graph.node import Node
from basalt_compile.ops.forest import FOREST
from basalt_compile.storage.checks import rule


@rule(FOREST)
def _forest(x: Node, *tables: Node, combine: str) -> None:
    """Only the types need checking here: the primitive checks its tables whenever a node is made."""
