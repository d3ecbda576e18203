"""Schedules for the learning rate. The rate is state, so a change compiles nothing."""

from __future__ import annotations

import math

from basalt_compile.errors import ParameterError
from basalt_compile.optim.optimizer import Optimizer, within


class Scheduler:
    """Sets an optimizer's rate from `base_lr`, the rate that it had when the scheduler was made, and the count `t`."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ParameterError(f"a scheduler needs an optimizer, not {type(optimizer).__name__}")
        self.optimizer, self.base_lr, self.t = optimizer, optimizer.lr, 0

    def _rate(self, t: int) -> float:
        raise NotImplementedError

    def step(self) -> None:
        """Advance `t` by one, and set the optimizer's rate."""
        self.optimizer.lr = self._rate(self.t + 1)
        self.t += 1


class CosineAnnealingLR(Scheduler):
    """Half a cosine from the base rate down to `eta_min` over `t_max` steps, and `eta_min` from then on."""

    def __init__(self, optimizer: Optimizer, t_max: float, eta_min: float = 0) -> None:
        self.t_max, self.eta_min = within(t_max, "t_max", open_below=True), within(eta_min, "eta_min")
        super().__init__(optimizer)

    def _rate(self, t: int) -> float:
        left = (1 + math.cos(math.pi * min(t, self.t_max) / self.t_max)) / 2
        return self.eta_min + (self.base_lr - self.eta_min) * left


class StepLR(Scheduler):
    """The base rate, multiplied by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: float, gamma: float = 0.1) -> None:
        self.step_size = within(step_size, "step_size", open_below=True)
        self.gamma = within(gamma, "gamma", open_below=True)
        super().__init__(optimizer)

    def _rate(self, t: int) -> float:
        return self.base_lr * math.pow(self.gamma, t // self.step_size)
