"""The losses that PyTorch differentiates whole. It composes the others from operators that have converters."""

from __future__ import annotations

from typing import Any

import torch

from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.registry import Call, converter, decomposition
from basalt_compile.ops import arithmetic, effects, losses, reductions, views
from basalt_compile.ops.custom_gradients import with_gradient
from basalt_compile.ops.effects import stop_gradient
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import log, log1p

NONE, MEAN, SUM = range(3)
LOWEST_LOG = -100  # where binary_cross_entropy cuts off its logarithms
LEAST_VARIANCE = 1e-12  # and the divisor of its gradient


def _reduced(terms: Node, reduction: int) -> Node:
    return terms if reduction == NONE else reductions.mean(terms) if reduction == MEAN else reductions.sum(terms)


@converter("mse_loss")
def _mse(call: Call, x: Node, target: Node, reduction: int = MEAN) -> Node:
    return _reduced(arithmetic.square(call.working(x) - call.working(target)), reduction)


@converter("smooth_l1_loss", "huber_loss")
def _smooth_l1(call: Call, x: Node, target: Node, reduction: int = MEAN, width: float = 1.0) -> Node:
    error = call.working(x) - call.working(target)
    terms = losses.smooth_l1_loss(error, views.zeros_like(error), width, reduction="none")
    return _reduced(terms * width if call.name == "huber_loss" else terms, reduction)


@converter("binary_cross_entropy")
def _bce(call: Call, x: Node, target: Node, weight: Node | None = None, reduction: int = MEAN) -> Node:
    x, target = call.working(x), call.working(target)
    yes, no = (arithmetic.maximum(each, LOWEST_LOG) for each in (log(stop_gradient(x)), log1p(-stop_gradient(x))))
    terms = (target - 1) * no - target * yes
    terms = with_gradient(terms, x, lambda g: g * (x - target) / arithmetic.maximum(x * (1 - x), LEAST_VARIANCE))
    inside = ~reductions.any((x < 0) | (x > 1))
    terms = effects.guard(terms, inside, "binary_cross_entropy: each probability must be from 0 to 1")
    return _reduced(terms if weight is None else terms * weight, reduction)


@converter("binary_cross_entropy_with_logits")
def _bce_with_logits(
    call: Call, x: Node, target: Node, weight: Node | None = None, positive: Node | None = None, reduction: int = MEAN
) -> Node:
    terms = losses.bce_with_logits(call.working(x), call.working(target), pos_weight=positive, reduction="none")
    return _reduced(terms if weight is None else terms * weight, reduction)


@converter("nll_loss_nd", "nll_loss_forward", "nll_loss2d_forward")
def _nll(
    call: Call, scores: Node, target: Node, weight: Node | None = None, reduction: int = MEAN, ignored: Any = -100
) -> list[Node]:
    scores = views.moveaxis(call.working(scores), min(scores.rank - 1, 1), -1)
    target = views.reshape(cast(target, dtypes.INT64), scores.shape[:-1])
    terms, weights = losses.negative_picks("nll_loss", scores, target, weight, ignored)
    assert weights is not None
    total = reductions.sum(weights)
    loss = reductions.sum(terms) / total if reduction == MEAN else _reduced(terms, reduction)
    return [loss, total if reduction != NONE or scores.rank == 1 else total * 0][: len(call.results)]


def _reduced_tensor(terms: torch.Tensor, reduction: int) -> torch.Tensor:
    return terms if reduction == NONE else terms.mean() if reduction == MEAN else terms.sum()


@decomposition("multi_margin_loss")
def _multi_margin(
    x: torch.Tensor, target: torch.Tensor, p: Any = 1, margin: Any = 1, weight: Any = None, reduction: int = MEAN
) -> Any:
    """This and the next differ from PyTorch's decompositions in giving no gradient on the margin, as its kernels do."""
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    terms = (margin - rows.gather(1, labels) + rows).relu() ** p * (torch.arange(rows.shape[1]) != labels)
    terms = (terms if weight is None else terms * weight.reshape(-1)[labels]).mean(1)
    return _reduced_tensor(terms.reshape(target.shape), reduction)


@decomposition("multilabel_margin_loss")
def _multilabel_margin(x: torch.Tensor, target: torch.Tensor, reduction: int = MEAN) -> Any:
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    listed = (labels < 0).cumsum(1) == 0  # a row's labels end at its first -1
    named = ((labels[..., None] == torch.arange(rows.shape[1])) & listed[..., None]).any(1)
    terms = (1 - rows.gather(1, labels * listed)[..., None] + rows[:, None]).relu()
    terms = torch.where(listed[..., None] & ~named[:, None], terms, 0).sum(1).mean(1)
    return _reduced_tensor(terms.reshape(x.shape[:-1]), reduction)
