"""Losses. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

import math
import numbers

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.ops import activations, arithmetic, indexing, leaves, reductions, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast


def check_reduction(reduction: str) -> str:
    """`reduction`, if it is one that losses know."""
    if reduction not in ("mean", "sum", "none"):
        raise ParameterError(f"a loss's reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return reduction


def check_beta(beta: float) -> float:
    """`beta`, if the smooth L1 loss can use it."""
    if not isinstance(beta, numbers.Real) or not 0 <= beta < math.inf:
        raise ParameterError(f"smooth_l1_loss: beta must be finite and not negative, not {beta!r}")
    return beta


def _reduced(losses: Node, reduction: str) -> Node:
    if check_reduction(reduction) == "none":
        return losses
    return reductions.mean(losses) if reduction == "mean" else reductions.sum(losses)


def _paired(name: str, pred: Node, target: Node) -> tuple[Node, Node]:
    """Both in one float dtype. Shapes must be equal: broadcasting (n, 1) against (n,) is a classic silent fault."""
    if pred.rank != target.rank or any(
        shapes.unify(pair) is None for pair in zip(pred.shape, target.shape, strict=True)
    ):
        raise ShapeError(
            f"{name}: the shapes must be equal, but {pred.describe('the prediction')} and "
            f"{target.describe('the target')}: reshape one of them"
        )
    dtype = dtypes.computing(dtypes.floating(dtypes.promote(pred.dtype, target.dtype)))
    return cast(pred, dtype), views.assume_shape(cast(target, dtype), pred.shape, name)


def mse(pred: Node, target: Node, *, reduction: str = "mean") -> Node:
    """The squared error."""
    return _reduced(arithmetic.square(arithmetic.subtract(*_paired("mse", pred, target))), reduction)


def l1_loss(pred: Node, target: Node, *, reduction: str = "mean") -> Node:
    """The absolute error."""
    return _reduced(arithmetic.absolute(arithmetic.subtract(*_paired("l1_loss", pred, target))), reduction)


def smooth_l1_loss(pred: Node, target: Node, beta: float = 1.0, *, reduction: str = "mean") -> Node:
    """error² / (2·beta) where |error| < beta, and |error| - beta / 2 elsewhere."""
    error = arithmetic.absolute(arithmetic.subtract(*_paired("smooth_l1_loss", pred, target)))
    if check_beta(beta) > 0:
        error = where(error < beta, error * error * (0.5 / beta), error - 0.5 * beta)
    return _reduced(error, reduction)


def bce_with_logits(logits: Node, target: Node, *, reduction: str = "mean") -> Node:
    """The binary cross-entropy of sigmoid(logits), without overflow."""
    logits, target = _paired("bce_with_logits", logits, target)
    # Two terms that are never negative, so nothing cancels when the prediction is confident.
    return _reduced(target * activations.softplus(-logits) + (1 - target) * activations.softplus(logits), reduction)


def cross_entropy(logits: Node, labels: Node, *, reduction: str = "mean") -> Node:
    """The cross-entropy of softmax(logits), with classes on the last axis. Labels are indices or probabilities."""
    if logits.rank == 0:
        raise ShapeError("cross_entropy: the logits need an axis of classes")
    if labels.dtype.kind == "f" and labels.rank == logits.rank - 1:
        raise ParameterError(f"cross_entropy: class indices must be integers, but they are {labels.dtype}: use int64")
    if labels.dtype.kind == "f":
        logits, labels = _paired("cross_entropy", logits, labels)
        scores = activations.log_softmax(logits)
        picked = labels * where(equal(labels, 0) & equal(scores, -math.inf), 0, scores)
    else:
        classes = logits.shape[-1]
        indices = indexing.checked(labels, classes, "cross_entropy: a class label", from_end=False)
        indices = views.assume_shape(indices, logits.shape[:-1], f"cross_entropy, with logits {logits.shape}")
        chosen = equal(views.expand_dims(cast(indices, dtypes.INT32), -1), leaves.iota(classes, dtypes.INT32))
        picked = where(chosen, activations.log_softmax(cast(logits, dtypes.computing(logits.dtype))), 0)
    return _reduced(-reductions.sum(picked, -1), reduction)
