"""What the formats' branches and loops share."""

from __future__ import annotations

from collections.abc import Container, Sequence

from basalt_compile.graph import walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import effects

MAX_UNROLLED = 1024  # steps of a loop whose shapes differ from step to step


def only_if(condition: Node, results: Sequence[Node], outer: Container[Node]) -> list[Node]:
    """A subgraph's results, whose guards fail a call only where the rank-0 condition says that they are wanted."""

    def rule(node: Node) -> Node:
        return node.with_inputs([node.inputs[0], node.inputs[1] | ~condition]) if node.op is effects.GUARD else node

    return walk.rewrite(results, rule, stop_at=outer)
