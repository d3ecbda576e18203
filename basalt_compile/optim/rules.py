"""SGD, Adam and AdamW, by PyTorch's formulas."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.tensor import StoredTensor
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves, slicing
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import expm1, sqrt
from basalt_compile.optim.bounds import harmless, largest
from basalt_compile.optim.optimizer import Optimizer, within


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum. Weight decay is added to the gradient."""

    _setting_names = ("momentum", "weight_decay", "max_grad_norm")

    def __init__(
        self,
        params: Iterable[StoredTensor],
        lr: float,
        momentum: float = 0,
        *unnamed: float,
        weight_decay: float = 0,
        max_grad_norm: float | None = None,
    ) -> None:
        if any(unnamed):
            raise ParameterError(
                "SGD: name the arguments after momentum, as in weight_decay=0.01. In PyTorch the fourth is dampening"
            )
        self.momentum, self.weight_decay = within(momentum, "momentum"), within(weight_decay, "weight_decay")
        super().__init__(params, lr, max_grad_norm)

    def _rule(self, gradients: Mapping[Node, Node], lr: Node) -> dict[Node, Node]:
        updates = {}
        for parameter, gradient in gradients.items():
            step = gradient + self.weight_decay * parameter if self.weight_decay else gradient
            if self.momentum:
                velocity = self._slot_for(parameter, "velocity")
                step = updates[velocity] = self.momentum * velocity + step
            updates[parameter] = parameter - cast(lr, step.dtype) * step
        return updates

    def _is_safe(self, parameters: Sequence[Node], gradient: Node, lr: Node) -> Node | None:
        step = gradient + self.weight_decay * largest(parameters, lr.dtype) if self.weight_decay else gradient
        if self.momentum:
            step += self.momentum * largest([self._slot_for(each, "velocity") for each in parameters], lr.dtype)
        return lr * (2 * step) <= harmless(lr.dtype)  # doubled, so that a step within rounding of overflow fails too


class Adam(Optimizer):
    """Adam. Weight decay is added to the gradient."""

    _setting_names = ("betas", "eps", "weight_decay", "max_grad_norm")
    _decoupled = False

    def __init__(
        self,
        params: Iterable[StoredTensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ParameterError(f"betas must be two numbers, not {betas!r}")
        self.betas = (within(betas[0], "betas[0]", high=1), within(betas[1], "betas[1]", high=1))
        self.eps, self.weight_decay = within(eps, "eps"), within(weight_decay, "weight_decay")
        super().__init__(params, lr, max_grad_norm)

    def _rule(self, gradients: Mapping[Node, Node], lr: Node) -> dict[Node, Node]:
        # Each parameter counts its own steps, so that one that is unfrozen later starts with the right correction.
        steps = self._slot("steps", (len(self.parameters),), dtypes.INT64)
        updates = {steps: steps + leaves.constant([int(node in gradients) for node in self._positions], dtypes.INT64)}
        taken, (first, second) = cast(updates[steps], lr.dtype), self.betas
        # 1 - beta**steps, without the cancellation.
        warm = [-expm1(taken * (math.log(beta) if beta else -math.inf)) for beta in self.betas]
        rates, floors = lr * sqrt(warm[1]) / warm[0], self.eps * sqrt(warm[1])
        for parameter, gradient in gradients.items():
            g, kept = gradient, cast(parameter, gradient.dtype)
            if self.weight_decay and self._decoupled:
                kept = kept * cast(1 - lr * self.weight_decay, g.dtype)
            elif self.weight_decay:
                g = g + self.weight_decay * kept
            mean, square = self._slot_for(parameter, "mean"), self._slot_for(parameter, "square")
            updates[mean] = first * mean + (1 - first) * g
            updates[square] = second * square + (1 - second) * g * g
            rate, floor = (cast(slicing.getitem(each, self._positions[parameter]), g.dtype) for each in (rates, floors))
            updates[parameter] = kept - rate * updates[mean] / (sqrt(updates[square]) + floor)
        return updates

    def _is_safe(self, parameters: Sequence[Node], gradient: Node, lr: Node) -> Node | None:
        # The moments are not read. Each is an average of gradients, or of their squares, that passed this check.
        first, limits = self.betas[0], np.finfo(lr.dtype)
        most = math.sqrt(float(limits.max) / 2)
        if self._steepest(float(limits.tiny)) * most > harmless(lr.dtype):
            return None
        if self.weight_decay and not self._decoupled:
            gradient += self.weight_decay * largest(parameters, lr.dtype)
        # Beyond 2 / weight_decay, decoupled decay makes weights grow.
        fastest = min(most * (1 - first), 2 / self.weight_decay if self.weight_decay and self._decoupled else math.inf)
        return (gradient <= most) & (lr < fastest)

    def _steepest(self, tiny: float) -> float:
        """A bound on |mean| / (sqrt(square) + floor) after any gradients, where squares below `tiny` are lost."""
        first, second = self.betas
        floor = self.eps * math.sqrt(1 - second)
        if first**2 >= second or floor < tiny:
            return math.inf
        ratio = (1 - first) / math.sqrt((1 - second) * (1 - first**2 / second))  # by the Cauchy-Schwarz inequality
        return ratio * (1 + math.sqrt(2 * tiny / (1 - second)) / floor)


class AdamW(Adam):
    """Adam, with weight decay applied to the weights themselves."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[StoredTensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, max_grad_norm=max_grad_norm)
