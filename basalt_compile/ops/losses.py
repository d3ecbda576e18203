"""Losses. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

import math
import numbers
from typing import Any

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.ops import activations, arithmetic, indexing, leaves, reductions, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import exp, log


def check_reduction(reduction: str, *others: str) -> str:
    """`reduction`, if it is one that all losses know, or one of these."""
    if reduction not in (*others, "mean", "sum", "none"):
        known = ", ".join(map(repr, (*others, "mean", "sum")))
        raise ParameterError(f"a loss's reduction must be {known} or 'none', not {reduction!r}")
    return reduction


def check_smoothing(label_smoothing: float) -> float:
    """`label_smoothing`, if it is a share."""
    if not isinstance(label_smoothing, numbers.Real) or not 0 <= label_smoothing <= 1:
        raise ParameterError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}")
    return float(label_smoothing)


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


def bce_with_logits(
    logits: Node, target: Node, weight: Node | None = None, *, pos_weight: Node | None = None, reduction: str = "mean"
) -> Node:
    """The binary cross-entropy of sigmoid(logits), without overflow.

    `weight` scales each element's loss, and `pos_weight` its part for the positive class. Both broadcast to the logits.
    """
    logits, target = _paired("bce_with_logits", logits, target)

    def times(factor: Node | None, terms: Node, name: str) -> Node:
        if factor is None:
            return terms
        return terms * views.fit_to(cast(factor, terms.dtype), terms.shape, f"bce_with_logits: {name}")

    # Two terms that are never negative, so nothing cancels when the prediction is confident.
    positive = times(pos_weight, target * activations.softplus(-logits), "pos_weight")
    return _reduced(times(weight, positive + (1 - target) * activations.softplus(logits), "weight"), reduction)


def kl_div(pred: Node, target: Node, *, reduction: str = "mean", log_target: bool = False) -> Node:
    """Target · (log(target) - pred), where `pred` is log-probabilities. The divergence of a row is "batchmean"."""
    pred, target = _paired("kl_div", pred, target)
    if log_target:
        terms = exp(target) * (target - pred)
    else:
        terms = target * log(where(equal(target, 0), 1, target)) - target * pred
    if check_reduction(reduction, "batchmean") == "batchmean":
        return reductions.sum(terms) / (terms.shape[0] if terms.rank else 1)
    return _reduced(terms, reduction)


def one_hot(labels: Node, num_classes: Any = -1) -> Node:
    """A new last axis of int64, which is 1 at each label and 0 elsewhere."""
    if isinstance(classes := shapes.as_size(num_classes), int) and classes < 1:
        raise ParameterError("one_hot needs num_classes, since a shape cannot depend on the labels")
    indices = indexing.checked(labels, classes, "one_hot: a class", from_end=False)
    return cast(equal(views.expand_dims(indices, -1), leaves.iota(classes)), dtypes.INT64)


def _classes_last(name: str, logits: Node, labels: Node, axis: int | None) -> tuple[Node, Node]:
    if logits.rank == 0:
        raise ShapeError(f"{name}: the logits need an axis of classes")
    soft = dtypes.is_float(labels.dtype)
    if soft and labels.rank == logits.rank - 1:
        raise ParameterError(f"{name}: class indices must be integers, but they are {labels.dtype}: use int64")
    if axis is None and soft and logits.rank > 2:
        raise ParameterError(
            f"{name}: probabilities of {labels.shape} do not show which axis holds the classes: "
            "pass axis=1, as in PyTorch, or axis=-1"
        )
    axis = shapes.as_axis(-1 if axis is None else axis, logits.rank, name)
    if soft:
        logits, labels = _paired(name, logits, labels)
        return views.moveaxis(logits, axis, -1), views.moveaxis(labels, axis, -1)
    fitting = [other for other in range(logits.rank) if shapes.replaced(logits.shape, other) == labels.shape]
    if fitting and axis not in fitting:
        raise ShapeError(
            f"{name}: the classes are along axis {axis} of the logits, {logits.shape}, but labels of "
            f"{labels.shape} need them along another: pass axis={fitting[-1]}"
        )
    return views.moveaxis(logits, axis, -1), labels


def _class_weights(name: str, weight: Node | None, scores: Node) -> Node | None:
    what = f"{name} needs a weight for each class"
    return weight and views.assume_shape(cast(weight, scores.dtype), scores.shape[-1:], what)


def negative_picks(
    name: str, scores: Node, labels: Node, weight: Node | None, ignore_index: Any, smoothing: float = 0
) -> tuple[Node, Node | None]:
    """Minus each label's score along the last axis, weighted; and its share of the mean, unless all are 1."""
    classes, counted, weight = scores.shape[-1], None, _class_weights(name, weight, scores)
    what = f"{name}: a class label"
    if ignore_index is None:
        what = f"{name}, which skips none unless it is given ignore_index: a class label"
    elif labels.dtype.kind in "iu":
        counted = ~equal(cast(labels, dtypes.INT64), shapes.as_size(ignore_index))
        what += f" in {labels.name!r}" if labels.name else ""
    indices = indexing.checked(where(counted, labels, 0) if counted else labels, classes, what, from_end=False)
    indices = cast(where(counted, indices, -1) if counted else indices, dtypes.INT32)
    indices = views.assume_shape(indices, scores.shape[:-1], f"{name}, with scores of {scores.shape}")
    # A selection, unlike a gather, fuses with the softmax before it, and so does its gradient.
    chosen = equal(views.expand_dims(indices, -1), leaves.iota(classes, dtypes.INT32))
    weighted = scores * weight if weight else scores
    losses = -reductions.sum(where(chosen, weighted, 0), -1)
    if smoothing:
        spread = -reductions.sum(weighted, -1) / classes
        losses = (1 - smoothing) * losses + smoothing * (where(indices >= 0, spread, 0) if counted else spread)
    if weight:
        return losses, reductions.sum(where(chosen, weight, 0), -1)
    return losses, counted and cast(counted, losses.dtype)


def _averaged(losses: Node, shares: Node | None, reduction: str) -> Node:
    if shares and reduction == "mean":
        return reductions.sum(losses) / reductions.sum(shares)
    return _reduced(losses, reduction)


def cross_entropy(
    logits: Node,
    labels: Node,
    weight: Node | None = None,
    *,
    axis: int | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Node:
    """The cross-entropy of softmax(logits) along an axis, by default the last. Labels are indices or probabilities.

    A label that is `ignore_index` has no loss, and does not count in the mean. `weight` has a factor for each class.
    `label_smoothing` is the share of each label that is spread over all classes.
    """
    logits, labels = _classes_last("cross_entropy", logits, labels, axis)
    scores = activations.log_softmax(cast(logits, dtypes.computing(logits.dtype)))
    smoothing = check_smoothing(label_smoothing)
    if not dtypes.is_float(labels.dtype):
        return _averaged(*negative_picks("cross_entropy", scores, labels, weight, ignore_index, smoothing), reduction)
    if smoothing:
        labels = labels * (1 - smoothing) + smoothing / leaves.scalar(scores.shape[-1], scores.dtype)
    if weight := _class_weights("cross_entropy", weight, scores):
        labels = labels * weight
    picked = labels * where(equal(labels, 0) & equal(scores, -math.inf), 0, scores)
    return _reduced(-reductions.sum(picked, -1), reduction)


def nll_loss(
    scores: Node,
    labels: Node,
    weight: Node | None = None,
    *,
    axis: int | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> Node:
    """Minus the log-probability of each label. The classes are along an axis, by default the second, as in PyTorch."""
    if dtypes.is_float(labels.dtype):
        raise ParameterError(f"nll_loss: class indices must be integers, but they are {labels.dtype}: use int64")
    scores, labels = _classes_last("nll_loss", scores, labels, min(scores.rank - 1, 1) if axis is None else axis)
    scores = cast(scores, dtypes.computing(dtypes.floating(scores.dtype)))
    return _averaged(*negative_picks("nll_loss", scores, labels, weight, ignore_index), reduction)
