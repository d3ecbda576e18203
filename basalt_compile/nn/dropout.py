"""Dropout as a layer."""

from __future__ import annotations

from typing import Any

from basalt_compile.frontend.leaves import state
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.native import context
from basalt_compile.nn.module import Module
from basalt_compile.ops import random

_dropout = lift(random.dropout)


class Dropout(Module):
    """In training, zeroes each element with probability p and scales up the rest. Each use has its own masks."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = random.check_probability(p)

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        if self.p == 0:
            return x
        with (x._context or context.current()).as_current():
            key = state(context.current().next_seed(), "dropout_key", "uint64")
        return _dropout(x, self.p, key, self._switch)
