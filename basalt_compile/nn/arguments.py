"""The checks on arguments that several layers share."""

from __future__ import annotations

from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.shapes import as_integer


def positive(value: Any, what: str) -> int:
    """`value`, if it is a positive integer."""
    if as_integer(value, what) < 1:
        raise ParameterError(f"{what} must be positive, not {value}")
    return int(value)


def is_batch_first(chosen: bool | None, x: Tensor, layer: str) -> bool:
    """Whether a batch of sequences is [batch, seq, features]. If the layer was not told, the axes' names must say."""
    if chosen is not None:
        return chosen
    first, second = (str(size).lower() for size in x.shape[:2])
    batch_first = "batch" in first or "seq" in second or "time" in second
    seq_first = "batch" in second or "seq" in first or "time" in first
    if batch_first == seq_first:
        raise ParameterError(
            f"{layer}: an input of {x.shape} could be [batch, seq, features] or, as PyTorch has it by default, "
            "[seq, batch, features]: make the layer with batch_first=True or batch_first=False"
        )
    return batch_first
