"""Dropout as a layer."""

from __future__ import annotations

from basalt_compile.frontend import functions
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.nn.module import Module
from basalt_compile.ops import random


class Dropout(Module):
    """In training, zeroes each element with probability p and scales up the rest. Each use has its own masks."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = random.check_probability(p)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        return functions.dropout(x, self.p) if self.p else x
