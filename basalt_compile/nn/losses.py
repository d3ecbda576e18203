"""Losses as objects. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.frontend import functions
from basalt_compile.frontend.leaves import constant
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph.shapes import as_integer
from basalt_compile.nn.module import Module
from basalt_compile.nn.state_dicts import Entry
from basalt_compile.ops import losses


def _factors(values: Any) -> Tensor | None:
    return values if values is None or isinstance(values, Tensor) else constant(values, "float64")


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


class _WeightedLoss(_Loss):
    weight: Tensor | None = None
    pos_weight: Tensor | None = None

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        return {"weight": Entry(()), "pos_weight": Entry(())} | entries


class NLLLoss(_WeightedLoss):
    """Minus the log-probability of each label. `pred` is [batch, classes, ...]; `weight` is by class."""

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean", axis: int = 1) -> None:
        super().__init__(reduction=reduction)
        loss = type(self).__name__
        self.weight = _factors(weight)
        if self.weight is not None and self.weight.ndim != 1:
            raise ShapeError(f"{loss}: weight must have one factor for each class, but is {self.weight.shape}")
        self.ignore_index = as_integer(ignore_index, f"{loss}: ignore_index")
        self.axis = as_integer(axis, f"{loss}: axis")

    def _options(self, pred: Tensor) -> dict[str, Any]:
        axis = self.axis if np.ndim(pred) > 1 else -1
        return {"weight": self.weight, "axis": axis, "ignore_index": self.ignore_index, "reduction": self.reduction}

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.nll_loss(pred, target, **self._options(pred))


class CrossEntropyLoss(NLLLoss):
    """The cross-entropy of softmax(pred), for class indices or probabilities. `pred` is [batch, classes, ...]."""

    label_smoothing = 0.0

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        axis: int = 1,
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction, axis=axis)
        self.label_smoothing = losses.check_smoothing(label_smoothing)

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.cross_entropy(pred, target, label_smoothing=self.label_smoothing, **self._options(pred))


class BCEWithLogitsLoss(_WeightedLoss):
    """The binary cross-entropy of sigmoid(pred). `weight` scales each loss, and `pos_weight` that of the positives."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.pos_weight = _factors(weight), _factors(pos_weight)

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.bce_with_logits(
            pred, target, self.weight, pos_weight=self.pos_weight, reduction=self.reduction
        )


class KLDivLoss(Module):
    """The Kullback-Leibler divergence, for `pred` of log-probabilities. That of a row is the reduction "batchmean"."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction, self.log_target = losses.check_reduction(reduction, "batchmean"), bool(log_target)

    def forward(self, pred: Tensor, target: Tensor) -> Any:
        """The loss."""
        return functions.kl_div(pred, target, reduction=self.reduction, log_target=self.log_target)
