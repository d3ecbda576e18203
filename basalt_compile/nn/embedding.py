"""A table of vectors that is looked up by integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.leaves import parameter
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import as_integer
from basalt_compile.native import context
from basalt_compile.nn.arguments import positive
from basalt_compile.nn.linear import as_weight
from basalt_compile.nn.module import Module
from basalt_compile.nn.state_dicts import Entry, tied_to
from basalt_compile.ops import effects, indexing, views
from basalt_compile.ops.arithmetic import equal, where


@lift
def _look_up(table: Node, indices: Node, padding: int | None) -> Node:
    # A negative token is a fault in the data, so it does not count from the end as it would in `take`.
    indices = indexing.checked(indices, table.shape[0], f"an index into {table.name or 'an embedding'}", from_end=False)
    rows = indexing.GATHER.make(table, indices, axis=0)
    if padding is None:
        return rows
    return where(views.expand_dims(equal(indices, padding), -1), effects.stop_gradient(rows), rows)


class Embedding(Module):
    """Turns integers of any shape into vectors, which start as standard normal draws.

    The row `padding_idx` starts as zeros and gets no gradient.
    """

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings = rows = positive(num_embeddings, "Embedding: num_embeddings")
        self.embedding_dim = positive(embedding_dim, "Embedding: embedding_dim")
        if padding_idx is not None and not -rows <= as_integer(padding_idx, "Embedding: padding_idx") < rows:
            raise ParameterError(f"Embedding: padding_idx is {padding_idx}, but there are only {rows} embeddings")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        table = context.current().generator().standard_normal((rows, self.embedding_dim), np.float32)
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        self.weight = parameter(table)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            value = as_weight(value, "table", (self.num_embeddings, self.embedding_dim))
        super().__setattr__(name, value)

    def forward(self, indices: Tensor) -> Any:
        """The vector of each index, along a new last axis. An index out of range fails the call."""
        return _look_up(self.weight, indices, self.padding_idx)

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        source = tied_to(self.weight)
        return entries if source is None else entries | {"weight": Entry((source,), transposed=True)}
