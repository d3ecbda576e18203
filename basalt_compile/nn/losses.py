"""Losses as objects. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

from basalt_compile.frontend import functions
from basalt_compile.frontend.tensor import Tensor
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
    """The cross-entropy of softmax(pred), for class indices or probabilities."""

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.cross_entropy(pred, target, reduction=self.reduction)


class BCEWithLogitsLoss(_Loss):
    """The binary cross-entropy of sigmoid(pred)."""

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.bce_with_logits(pred, target, reduction=self.reduction)
