"""SGD, Adam, AdamW, RMSprop and Muon, by PyTorch's formulas."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.ops import arithmetic, reductions, slicing, views
from basalt_compile.ops.contraction import matmul
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import expm1, log, sqrt
from basalt_compile.optim.bounds import harmless, largest
from basalt_compile.optim.groups import Group
from basalt_compile.optim.optimizer import Optimizer
from basalt_compile.optim.settings import CHECKS


def _has_momentum(group: Group) -> bool:
    return group.cycled or group.momentum > 0


def _decayed(group: Group, parameter: Node, gradient: Node) -> Node:
    """A gradient with weight decay added."""
    return gradient + group["weight_decay"] * cast(parameter, gradient.dtype) if group["weight_decay"] else gradient


def _decayed_bound(group: Group, parameters: Sequence[Node], gradient: Node) -> Node:
    return gradient + group["weight_decay"] * largest(parameters, gradient.dtype) if group["weight_decay"] else gradient


def _squarable(x: Node) -> float:
    """The largest magnitude of which an average of squares is sure to be finite."""
    return math.sqrt(float(np.finfo(x.dtype).max) / 2)


class _BuiltIn(Optimizer):
    _built_in = True

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {name: CHECKS[name](value, name) for name, value in settings.items()}

    def _largest(self, parameters: Sequence[Node], slot: str) -> Node:
        return largest([self._slot_for(parameter, slot) for parameter in parameters], parameters[0].dtype)


class SGD(_BuiltIn):
    """Stochastic gradient descent, with momentum. Weight decay is added to the gradient."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0,
        *unnamed: float,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        if any(unnamed):
            raise ParameterError(
                "SGD: name the arguments after momentum, as in weight_decay=0.01. In PyTorch the fourth is dampening"
            )
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov, "maximize": maximize}, **shared)

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        settings = super()._checked(settings)
        if settings["nesterov"] and (not settings["momentum"] or settings["dampening"]):
            raise ParameterError("SGD: nesterov needs a momentum, and no dampening")
        return settings

    def _rule(self, group: Group, gradients: Mapping[Node, Node]) -> dict[Node, Node]:
        dampens = group["dampening"] and _has_momentum(group)
        counts, places = self._counted(group, gradients) if dampens else ({}, {})
        updates = dict(counts)
        for parameter, gradient in gradients.items():
            step = g = _decayed(group, parameter, gradient)
            if _has_momentum(group):
                velocity, momentum = self._slot_for(parameter, "velocity"), group.momentum_in(g.dtype)
                for steps in counts:  # the first gradient is taken whole
                    step = g * (1 - group["dampening"] * cast(slicing.getitem(steps, places[parameter]) > 0, g.dtype))
                updates[velocity] = momentum * velocity + step
                step = g + momentum * updates[velocity] if group["nesterov"] else updates[velocity]
            updates[parameter] = parameter - cast(group.rate, step.dtype) * step
        return updates

    def _is_safe(self, group: Group, parameters: Sequence[Node], gradient: Node, lr: Node) -> Node | None:
        step, momentum = _decayed_bound(group, parameters, gradient), group.momentum_in(lr.dtype)
        if _has_momentum(group):
            step += momentum * self._largest(parameters, "velocity")
        if group["nesterov"]:
            step *= 1 + momentum
        return lr * (2 * step) <= harmless(lr.dtype)  # doubled, so that a step within rounding of overflow fails too


class Adam(_BuiltIn):
    """Adam. Weight decay is added to the gradient."""

    _decoupled = False

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        if "decoupled_weight_decay" in shared:
            raise ParameterError("in place of decoupled_weight_decay, choose between Adam and AdamW")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"amsgrad": amsgrad, "maximize": maximize}, **shared)

    def _rule(self, group: Group, gradients: Mapping[Node, Node]) -> dict[Node, Node]:
        (updates, places), lr, second = self._counted(group, gradients), group.rate, group["betas"][1]
        taken = cast(next(iter(updates.values())), lr.dtype)
        # 1 - beta**steps, without the cancellation.
        warm = [
            -expm1(taken * (log(beta) if isinstance(beta, Node) else math.log(beta) if beta else -math.inf))
            for beta in (group.momentum_in(lr.dtype), second)
        ]
        rates, floors = lr * sqrt(warm[1]) / warm[0], group["eps"] * sqrt(warm[1])
        for parameter, gradient in gradients.items():
            g, kept, first = gradient, cast(parameter, gradient.dtype), group.momentum_in(gradient.dtype)
            if not self._decoupled:
                g = _decayed(group, parameter, g)
            elif group["weight_decay"]:
                kept = kept * cast(1 - lr * group["weight_decay"], g.dtype)
            mean, square = self._slot_for(parameter, "mean"), self._slot_for(parameter, "square")
            updates[mean] = first * mean + (1 - first) * g
            power = updates[square] = second * square + (1 - second) * g * g
            if group["amsgrad"]:
                highest = self._slot_for(parameter, "max_exp_avg_sq")
                power = updates[highest] = arithmetic.maximum(highest, power)
            rate, floor = (cast(slicing.getitem(each, places[parameter]), g.dtype) for each in (rates, floors))
            updates[parameter] = kept - rate * updates[mean] / (sqrt(power) + floor)
        return updates

    def _is_safe(self, group: Group, parameters: Sequence[Node], gradient: Node, lr: Node) -> Node | None:
        # Each moment is an average of gradients, or of their squares, that passed this check.
        (first, second), most, tiny = group["betas"], _squarable(lr), float(np.finfo(lr.dtype).tiny)
        floor, decay = group["eps"] * math.sqrt(1 - second), group["weight_decay"]
        if floor < tiny or (not group.cycled and _steepest(first, second, floor, tiny) * most > harmless(lr.dtype)):
            return None
        if not self._decoupled:
            gradient = _decayed_bound(group, parameters, gradient)
        stable = 2 / decay if decay and self._decoupled else math.inf  # beyond this, decay makes weights grow
        if not group.cycled:
            return (gradient <= most) & (lr < min(most * (1 - first), stable))
        # Nothing is known of the earlier betas, so the means are measured.
        mean = arithmetic.maximum(gradient, self._largest(parameters, "mean"))
        step = lr / (1 - group.momentum_in(lr.dtype)) * mean / floor
        return (gradient <= most) & (lr < stable) & (step <= harmless(lr.dtype))


def _steepest(first: float, second: float, floor: float, tiny: float) -> float:
    """A bound on Adam's |mean| / (sqrt(square) + floor) after any gradients, where squares below `tiny` are lost."""
    if first**2 >= second:
        return math.inf
    ratio = (1 - first) / math.sqrt((1 - second) * (1 - first**2 / second))  # by the Cauchy-Schwarz inequality
    return ratio * (1 + math.sqrt(2 * tiny / (1 - second)) / floor)


class AdamW(Adam):
    """Adam, with weight decay applied to the weights themselves."""

    _decoupled = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, **shared)


class RMSprop(_BuiltIn):
    """Gradients divided by the root of their mean square, or if `centered` of their variance."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, defaults | {"centered": centered, "maximize": maximize}, **shared)

    def _rule(self, group: Group, gradients: Mapping[Node, Node]) -> dict[Node, Node]:
        (updates, _), alpha = self._counted(group, gradients), group["alpha"]  # PyTorch's state has the counts
        for parameter, gradient in gradients.items():
            g, square = _decayed(group, parameter, gradient), self._slot_for(parameter, "square_avg")
            power = updates[square] = alpha * square + (1 - alpha) * g * g
            if group["centered"]:
                mean = self._slot_for(parameter, "grad_avg")
                updates[mean] = alpha * mean + (1 - alpha) * g
                power = arithmetic.maximum(power - updates[mean] * updates[mean], 0)  # which rounding can make negative
            step = g / (sqrt(power) + group["eps"])
            if _has_momentum(group):
                velocity = self._slot_for(parameter, "velocity")
                step = updates[velocity] = group.momentum_in(g.dtype) * velocity + step
            updates[parameter] = parameter - cast(group.rate, g.dtype) * step
        return updates

    def _is_safe(self, group: Group, parameters: Sequence[Node], gradient: Node, lr: Node) -> Node | None:
        if group["eps"] < float(np.finfo(lr.dtype).tiny):
            return None
        gradient = _decayed_bound(group, parameters, gradient)
        step = gradient / group["eps"]
        if _has_momentum(group):
            step += group.momentum_in(lr.dtype) * self._largest(parameters, "velocity")
        return (gradient <= _squarable(lr)) & (lr * (2 * step) <= harmless(lr.dtype))


def _orthogonalised(x: Node, group: Group) -> Node:
    """A matrix with its singular values brought near 1, by Newton-Schulz iterations on its shorter side."""
    if sizes.estimate(x.shape[0]) > sizes.estimate(x.shape[1]):
        return views.transpose(_orthogonalised(views.transpose(x), group))
    a, b, c = group["ns_coefficients"]
    x = x / arithmetic.maximum(sqrt(reductions.sum(x * x)), group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matmul(x, views.transpose(x))
        x = a * x + matmul(b * gram + c * matmul(gram, gram), x)
    return x


class Muon(_BuiltIn):
    """Momentum that is orthogonalised, for the matrices of hidden layers. Give the rest to another optimizer."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **shared: Any,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__(params, {**defaults, **iteration, "adjust_lr_fn": adjust_lr_fn}, **shared)
        for tensor in self.parameters:
            if tensor.ndim != 2:
                raise ParameterError(
                    f"Muon takes only matrices, but {tensor._node.describe('a parameter')}: give the other parameters "
                    "to AdamW, and compile with optimizer=[muon, adamw]"
                )

    def _rule(self, group: Group, gradients: Mapping[Node, Node]) -> dict[Node, Node]:
        updates = {}
        for parameter, g in gradients.items():
            velocity, momentum = self._slot_for(parameter, "velocity"), group.momentum_in(g.dtype)
            step = updates[velocity] = momentum * velocity + (1 - momentum) * g
            step = _orthogonalised(momentum * step + (1 - momentum) * g if group["nesterov"] else step, group)
            variable, lr = parameter.attrs["variable"], cast(group.rate, g.dtype)
            outputs, inputs = variable.shape[:: -1 if variable.role == "dense" else 1]
            matched = group["adjust_lr_fn"] == "match_rms_adamw"
            gain = 0.2 * math.sqrt(max(outputs, inputs)) if matched else math.sqrt(max(1, outputs / max(inputs, 1)))
            updates[parameter] = cast(parameter, g.dtype) * (1 - lr * group["weight_decay"]) - lr * gain * step
        return updates
