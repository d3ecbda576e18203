"""Schedules for the learning rate. The rate is state, so a change compiles nothing."""

from __future__ import annotations

import math

from basalt_compile.errors import ParameterError
from basalt_compile.optim.optimizer import Optimizer, within


class Scheduler:
    """Scales an optimizer's rate, from `base_lr` towards `eta_min`, by a function of the count `t`."""

    eta_min = 0.0

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ParameterError(f"a scheduler needs an optimizer, not {type(optimizer).__name__}")
        self.optimizer, self.base_lr, self.t = optimizer, optimizer.lr, 0
        self._last = self.base_lr

    def _share(self, t: int) -> float:
        raise NotImplementedError

    def step(self) -> None:
        """Advance `t` by one, and set the optimizer's rate. As in PyTorch, it goes on from a rate set meanwhile."""
        share = self._share(self.t + 1)
        if (rate := self.optimizer.lr) != self._last and (before := self._share(self.t)):
            self.base_lr = self.eta_min + (rate - self.eta_min) / before
        self.optimizer.lr = self._last = self.eta_min + (self.base_lr - self.eta_min) * share
        self.t += 1


class CosineAnnealingLR(Scheduler):
    """Half a cosine from the base rate down to `eta_min`, over so many steps.

    Past those, the rate stays there if they were given as `t_max`, and rises again if as `T_max`, which is PyTorch's.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        steps: float | None = None,
        eta_min: float = 0,
        *,
        t_max: float | None = None,
        T_max: float | None = None,  # noqa: N803
    ) -> None:
        if len(given := [each for each in (steps, t_max, T_max) if each is not None]) != 1:
            raise ParameterError("CosineAnnealingLR needs the number of steps once: by position, as t_max or as T_max")
        self.t_max, self.eta_min = within(given[0], "t_max", open_below=True), within(eta_min, "eta_min")
        self._stays = None if steps is not None else t_max is not None
        super().__init__(optimizer)

    def _share(self, t: int) -> float:
        if self._stays is None and t >= self.t_max + 1:
            raise ParameterError(
                f"CosineAnnealingLR has taken its {self.t_max:g} steps. To go further, give them as t_max= for a rate "
                "that stays at eta_min, or as T_max= for one that rises again, as in PyTorch"
            )
        return (1 + math.cos(math.pi * (t if self._stays is False else min(t, self.t_max)) / self.t_max)) / 2


class StepLR(Scheduler):
    """The base rate, multiplied by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: float, gamma: float = 0.1) -> None:
        self.step_size = within(step_size, "step_size", open_below=True)
        self.gamma = within(gamma, "gamma", open_below=True)
        super().__init__(optimizer)

    def _share(self, t: int) -> float:
        return math.pow(self.gamma, t // self.step_size)
