"""Seeing through views, to the node whose elements they show."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node
from basalt_compile.ops.leaves import CONSTANT
from basalt_compile.ops.views import View


@dataclass(frozen=True)
class Access:
    """A walk over the elements of a node that is not a view."""

    source: Node
    layout: Layout

    @property
    def is_whole(self) -> bool:
        """Whether it visits each element once, in order."""
        return self.layout.offset == 0 and self.layout.count == self.source.count and self.layout.is_contiguous


def is_literal(node: Node) -> bool:
    """Whether the node is a single number, which can be written into the C."""
    return node.op is CONSTANT and node.count == 1


def literal_value(node: Node) -> Any:
    """The number that a literal is; None for any other node."""
    return node.attrs["data"].array.item() if is_literal(node) else None


class Accesses(dict[Node, Access]):
    """Each node's access, worked out on first use. A view that strides cannot express counts as its own source."""

    def __missing__(self, node: Node) -> Access:
        chain = [node]
        while isinstance(chain[-1].op, View) and chain[-1].inputs[0] not in self:
            chain.append(chain[-1].inputs[0])
        for link in reversed(chain):
            self[link] = Access(link, Layout.dense(link.shape))
            if isinstance(link.op, View):
                below = self[link.inputs[0]]
                if (layout := link.op.restride(link, below.layout)) is not None:
                    self[link] = Access(below.source, layout)
        return self[node]
