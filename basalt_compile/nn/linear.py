"""The dense layer, and how weights start."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.leaves import parameter
from basalt_compile.frontend.tensor import StoredTensor, Tensor
from basalt_compile.graph.shapes import as_integer
from basalt_compile.native import context
from basalt_compile.nn.module import Module
from basalt_compile.nn.state_dicts import Entry


def positive(value: Any, what: str) -> int:
    """`value`, if it is a positive integer."""
    if as_integer(value, what) < 1:
        raise ParameterError(f"{what} must be positive, not {value}")
    return int(value)


def check_batch_first(batch_first: bool, layer: str) -> None:
    """PyTorch's argument is taken, so that its users' code carries over, but there is only one layout."""
    if not batch_first:
        raise ParameterError(f"{layer}: sequences are always batch-first: use x.swapaxes(0, 1) on one that is not")


def uniform_weight(shape: tuple[int, ...], fan_in: int, fan_out: int) -> StoredTensor:
    """A parameter drawn uniformly within ±sqrt(6 / (fan_in + fan_out))."""
    draws = context.current().generator().random(shape, np.float32)
    return parameter((2 * draws - 1) * math.sqrt(6 / (fan_in + fan_out)))


class Linear(Module):
    """x @ weight + bias, with a weight of [in_features, out_features]."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = positive(in_features, "Linear: in_features")
        self.out_features = positive(out_features, "Linear: out_features")
        self.weight = uniform_weight((self.in_features, self.out_features), self.in_features, self.out_features)
        self.bias = parameter(np.zeros(self.out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer along the last axis."""
        y: Tensor = x @ self.weight
        return y if self.bias is None else y + self.bias

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        return entries | {"weight": Entry((self.weight,), transposed=True)}
