"""Activations as layers. PyTorch's `inplace` has no effect, since the compiler decides where a result goes."""

from __future__ import annotations

import math
import numbers
from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import functions
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.shapes import as_integer
from basalt_compile.nn.module import Module


class ReLU(Module):
    """max(x, 0)."""

    def __init__(self, inplace: bool = False) -> None:
        pass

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

    def __init__(self, inplace: bool = False) -> None:
        pass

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


class LeakyReLU(Module):
    """x where it is positive, and negative_slope·x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        if not isinstance(negative_slope, numbers.Real) or not math.isfinite(negative_slope):
            raise ParameterError(f"LeakyReLU: negative_slope must be a finite number, not {negative_slope!r}")
        self.negative_slope: float = negative_slope

    def forward(self, x: Tensor) -> Any:
        """Apply the activation."""
        return functions.leaky_relu(x, self.negative_slope)


class _AlongAnAxis(Module):
    def __init__(self, dim: int | None = None) -> None:
        self.dim = as_integer(dim, f"{type(self).__name__}: dim")


class Softmax(_AlongAnAxis):
    """exp(x), scaled to sum to 1 along the axis `dim`."""

    def forward(self, x: Tensor) -> Any:
        """Apply the activation."""
        return functions.softmax(x, self.dim)


class LogSoftmax(_AlongAnAxis):
    """The logarithm of the softmax along the axis `dim`."""

    def forward(self, x: Tensor) -> Any:
        """Apply the activation."""
        return functions.log_softmax(x, self.dim)
