"""Activations as layers."""

from __future__ import annotations

from typing import Any

from basalt_compile.frontend import functions
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.nn.module import Module


class ReLU(Module):
    """max(x, 0)."""

    def forward(self, x: Tensor) -> Any:
        """Apply the activation."""
        return functions.relu(x)


class GELU(Module):
    """x·Φ(x), where Φ is the normal distribution function."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Any:
        """Apply the activation."""
        return functions.gelu(x, self.approximate)


class SiLU(Module):
    """x·sigmoid(x)."""

    def forward(self, x: Tensor) -> Any:
        """Apply the activation."""
        return functions.silu(x)


class Sigmoid(Module):
    """1 / (1 + exp(-x))."""

    def forward(self, x: Tensor) -> Any:
        """Apply the activation."""
        return functions.sigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Tensor) -> Any:
        """Apply the activation."""
        return functions.tanh(x)
