"""Losses as objects. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.frontend import functions
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.shapes import as_integer
from basalt_compile.nn.module import Module
from basalt_compile.ops import losses


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = losses.check_reduction(reduction)


class MSELoss(_Loss):
    """The squared error."""

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.mse(pred, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The absolute error."""

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.l1_loss(pred, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    """The squared error within `beta` of the target, and the absolute error beyond."""

    def __init__(self, beta: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.beta = losses.check_beta(beta)

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.smooth_l1_loss(pred, target, self.beta, reduction=self.reduction)


class CrossEntropyLoss(_Loss):
    """The cross-entropy of softmax(pred), for class indices or probabilities. `pred` is [batch, classes, ...]."""

    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean", axis: int = 1) -> None:
        super().__init__(reduction=reduction)
        self.ignore_index = as_integer(ignore_index, "CrossEntropyLoss: ignore_index")
        self.axis = as_integer(axis, "CrossEntropyLoss: axis")

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        axis = self.axis if np.ndim(pred) > 1 else -1
        return functions.cross_entropy(
            pred, target, axis=axis, ignore_index=self.ignore_index, reduction=self.reduction
        )


class BCEWithLogitsLoss(_Loss):
    """The binary cross-entropy of sigmoid(pred)."""

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.bce_with_logits(pred, target, reduction=self.reduction)
