"""When `fit` steps its schedulers."""

from __future__ import annotations

from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.step import optimizers_of
from basalt_compile.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from basalt_compile.optim.settings import one_of


class Schedules:
    """The argument `scheduler`, sorted by when each is stepped."""

    def __init__(self, given: Any, interval: str | None, step: Any) -> None:
        self.all = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        self._optimizers = optimizers_of(step.optimizer)
        for scheduler in self.all:
            if not callable(getattr(scheduler, "step", None)):
                raise ParameterError(f"scheduler must have a step() method, but is a {type(scheduler).__name__}")
            if hasattr(scheduler, "optimizer") and scheduler.optimizer not in self._optimizers:
                raise ParameterError(
                    "the scheduler is for another optimizer than the step's: make it from step.optimizer"
                )
        one_of(interval, "scheduler_interval", "epoch", "batch", None)
        self.on_plateau = [each for each in self.all if isinstance(each, ReduceLROnPlateau)]
        counting = [each for each in self.all if each not in self.on_plateau]
        self._by_batch = [x for x in counting if interval == "batch" or (not interval and isinstance(x, OneCycleLR))]
        self._by_epoch = [each for each in counting if each not in self._by_batch]

    def after_batch(self) -> None:
        """Step those that count the optimizer's steps, unless this batch's gradients were only accumulated."""
        if self._by_batch and not any(optimizer.accumulated for optimizer in self._optimizers):
            for scheduler in self._by_batch:
                scheduler.step()

    def after_epoch(self, monitored: float | None) -> None:
        """Step the others."""
        for scheduler in self._by_epoch:
            scheduler.step()
        for scheduler in self.on_plateau:
            scheduler.step(monitored)
