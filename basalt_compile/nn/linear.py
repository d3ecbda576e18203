"""The dense layer, and how weights start."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from basalt_compile.frontend.leaves import parameter
from basalt_compile.frontend.tensor import StoredTensor, Tensor
from basalt_compile.native import context
from basalt_compile.nn.arguments import positive
from basalt_compile.nn.module import Module
from basalt_compile.nn.state_dicts import Entry, transposed


def uniform_weight(shape: tuple[int, ...], fan_in: int, fan_out: int) -> StoredTensor:
    """A parameter drawn uniformly within ±sqrt(6 / (fan_in + fan_out))."""
    draws = context.current().generator().random(shape, np.float32)
    return parameter((2 * draws - 1) * math.sqrt(6 / (fan_in + fan_out)))


def dense_weight(inputs: int, outputs: int) -> StoredTensor:
    """A parameter of [inputs, outputs], of which PyTorch would hold the transpose."""
    weight = uniform_weight((inputs, outputs), inputs, outputs)
    weight._variable.role = "dense"
    return weight


def as_weight(value: Any, role: str, shape: tuple[int, int]) -> Any:
    """What a dense layer or a table of this shape holds when it is given a weight.

    Of the other kind's it takes the transpose, as PyTorch's layouts would have it, if that fits.
    """
    if not isinstance(value, StoredTensor):
        return value
    variable = value._variable
    variable.role = variable.role or role
    return value.T if variable.role != role and value.shape[::-1] == shape else value


class Linear(Module):
    """x @ weight + bias, with a weight of [in_features, out_features]. `head.weight = embedding.weight` ties it."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = positive(in_features, "Linear: in_features")
        self.out_features = positive(out_features, "Linear: out_features")
        self.weight = dense_weight(self.in_features, self.out_features)
        self.bias = parameter(np.zeros(self.out_features)) if bias else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            value = as_weight(value, "dense", (self.in_features, self.out_features))
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer along the last axis."""
        y: Tensor = x @ self.weight
        return y if self.bias is None else y + self.bias

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        return entries | transposed("weight", self.weight)
