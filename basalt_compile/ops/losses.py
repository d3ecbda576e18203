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
    if not isinstance(beta, numbers.Real) or isinstance(beta, bool) or not 0 <= beta < math.inf:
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


def _classes_last(logits: Node, labels: Node, axis: int | None) -> tuple[Node, Node]:
    if logits.rank == 0:
        raise ShapeError("cross_entropy: the logits need an axis of classes")
    soft = dtypes.is_float(labels.dtype)
    if soft and labels.rank == logits.rank - 1:
        raise ParameterError(f"cross_entropy: class indices must be integers, but they are {labels.dtype}: use int64")
    if axis is None and soft and logits.rank > 2:
        raise ParameterError(
            f"cross_entropy: probabilities of {labels.shape} do not show which axis holds the classes: "
            "pass axis=1, as in PyTorch, or axis=-1"
        )
    axis = shapes.as_axis(-1 if axis is None else axis, logits.rank, "cross_entropy")
    if soft:
        logits, labels = _paired("cross_entropy", logits, labels)
        return views.moveaxis(logits, axis, -1), views.moveaxis(labels, axis, -1)
    fitting = [other for other in range(logits.rank) if shapes.replaced(logits.shape, other) == labels.shape]
    if fitting and axis not in fitting:
        raise ShapeError(
            f"cross_entropy: the classes are along axis {axis} of the logits, {logits.shape}, but labels of "
            f"{labels.shape} need them along another: pass axis={fitting[-1]}"
        )
    return views.moveaxis(logits, axis, -1), labels


def cross_entropy(
    logits: Node, labels: Node, *, axis: int | None = None, ignore_index: int | None = None, reduction: str = "mean"
) -> Node:
    """The cross-entropy of softmax(logits) along an axis, by default the last. Labels are indices or probabilities.

    A label that is `ignore_index` has no loss, and does not count in the mean.
    """
    logits, labels = _classes_last(logits, labels, axis)
    scores = activations.log_softmax(cast(logits, dtypes.computing(logits.dtype)))
    if dtypes.is_float(labels.dtype):
        picked = labels * where(equal(labels, 0) & equal(scores, -math.inf), 0, scores)
        return _reduced(-reductions.sum(picked, -1), reduction)
    classes, counted = logits.shape[-1], None
    if ignore_index is not None and labels.dtype.kind in "iu":
        counted = ~equal(cast(labels, dtypes.INT64), shapes.as_integer(ignore_index, "ignore_index"))
    what = "cross_entropy: a class label" + (f" in {labels.name!r}" if counted and labels.name else "")
    indices = indexing.checked(where(counted, labels, 0) if counted else labels, classes, what, from_end=False)
    indices = cast(where(counted, indices, -1) if counted else indices, dtypes.INT32)
    indices = views.assume_shape(indices, logits.shape[:-1], f"cross_entropy, with logits {logits.shape}")
    chosen = equal(views.expand_dims(indices, -1), leaves.iota(classes, dtypes.INT32))
    losses = -reductions.sum(where(chosen, scores, 0), -1)
    if counted and reduction == "mean":
        return reductions.sum(losses) / reductions.sum(cast(counted, losses.dtype))
    return _reduced(losses, reduction)
