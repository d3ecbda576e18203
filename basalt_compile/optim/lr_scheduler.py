"""Schedules for the learning rate, by PyTorch's formulas. The rate is state, so a change compiles nothing."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.optim.optimizer import Optimizer
from basalt_compile.optim.settings import count, fraction, one_of, within


def _for_each_group(optimizer: Optimizer, value: Any, what: str) -> list[Any]:
    groups = len(_checked(optimizer).param_groups)
    if isinstance(value, list | tuple) and len(value) != groups:
        raise ParameterError(f"{what} must be one value, or one for each of {groups} groups, but has {len(value)}")
    return list(value) if isinstance(value, list | tuple) else [value] * groups


def _checked(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        advice = ": make a scheduler for each" if isinstance(optimizer, list | tuple) else ""
        raise ParameterError(f"a scheduler needs an optimizer, not {type(optimizer).__name__}{advice}")
    return optimizer


class LRScheduler:
    """The base of schedules. A subclass defines `get_lr`, from `base_lrs` and `last_epoch`, the count of its steps."""

    _unsaved: tuple[str, ...] = ("optimizer",)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if last_epoch != -1:
            raise ParameterError("in place of last_epoch, resume a scheduler with load_state_dict or fit(resume=True)")
        self.optimizer = _checked(optimizer)
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._begin()

    @property
    def t(self) -> int:
        """The number of steps so far, as `last_epoch` is."""
        return self.last_epoch

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set(self, rates: Iterable[float]) -> None:
        self._last_lr = [within(rate, "a scheduled rate") for rate in rates]
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def _begin(self) -> None:
        """Start from the optimizer's present rates."""
        self.last_epoch = 0
        self._set(self.get_lr())

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_epoch`."""
        raise ParameterError(f"{type(self).__name__} must define get_lr")

    def get_last_lr(self) -> list[float]:
        """The rates that this scheduler set last."""
        return list(self._last_lr)

    def step(self) -> None:
        """Advance by one, and set the optimizer's rates."""
        self.last_epoch += 1
        try:
            self._set(self.get_lr())
        except Exception:
            self.last_epoch -= 1
            raise

    def state_dict(self) -> dict[str, Any]:
        """The scheduler's settings and its place. The present rates belong to the optimizer's."""
        return copy.deepcopy(
            {name: x for name, x in vars(self).items() if name not in self._unsaved and not callable(x)}
        )

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping) or state_dict.keys() != self.state_dict().keys():
            raise ParameterError(f"this is not the state of one of Basalt's {type(self).__name__} schedulers")
        if len(state_dict["base_lrs"]) != len(self.base_lrs):
            raise ParameterError(f"the state is for {len(state_dict['base_lrs'])} groups, not {len(self.base_lrs)}")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from where another scheduler of this class was."""
        self._check_state(state_dict)
        vars(self).update(copy.deepcopy(dict(state_dict)))


class _Scaling(LRScheduler):
    """Scales each rate towards `eta_min`. As in PyTorch, it goes on from a rate set meanwhile, so such ones chain."""

    eta_min = 0.0

    def _share(self, t: int) -> float:
        raise NotImplementedError

    def _begin(self) -> None:
        self._peaks = self._rates()
        super()._begin()

    def get_lr(self) -> list[float]:
        share = self._share(self.last_epoch)
        if self.last_epoch and (before := self._share(self.last_epoch - 1)):
            for index, (rate, last) in enumerate(zip(self._rates(), self._last_lr, strict=True)):
                if rate != last:
                    self._peaks[index] = self.eta_min + (rate - self.eta_min) / before
        return [peak if share == 1 else self.eta_min + (peak - self.eta_min) * share for peak in self._peaks]


class CosineAnnealingLR(_Scaling):
    """Half a cosine from the base rate down to `eta_min`, over so many steps.

    Past those, the rate stays there if they were given as `t_max`, and rises again if as `T_max`, which is PyTorch's.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        steps: float | None = None,
        eta_min: float = 0,
        last_epoch: int = -1,
        *,
        t_max: float | None = None,
        T_max: float | None = None,  # noqa: N803
    ) -> None:
        if len(given := [each for each in (steps, t_max, T_max) if each is not None]) != 1:
            raise ParameterError("CosineAnnealingLR needs the number of steps once: by position, as t_max or as T_max")
        self.t_max, self.eta_min = within(given[0], "t_max", open_below=True), within(eta_min, "eta_min")
        self._stays = None if steps is not None else t_max is not None
        super().__init__(optimizer, last_epoch)

    def _share(self, t: int) -> float:
        if self._stays is None and t >= self.t_max + 1:
            raise ParameterError(
                f"CosineAnnealingLR has taken its {self.t_max:g} steps. To go further, give them as t_max= for a rate "
                "that stays at eta_min, or as T_max= for one that rises again, as in PyTorch"
            )
        return (1 + math.cos(math.pi * (t if self._stays is False else min(t, self.t_max)) / self.t_max)) / 2


class StepLR(_Scaling):
    """The base rate, multiplied by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: float, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size = within(step_size, "step_size", open_below=True)
        self.gamma = within(gamma, "gamma", open_below=True)
        super().__init__(optimizer, last_epoch)

    def _share(self, t: int) -> float:
        return math.pow(self.gamma, t // self.step_size)


class ExponentialLR(StepLR):
    """The base rate, multiplied by `gamma` after every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(_Scaling):
    """The base rate, multiplied by `gamma` at each milestone."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1):
        self.milestones = sorted(_milestones(milestones))
        self.gamma = within(gamma, "gamma", open_below=True)
        super().__init__(optimizer, last_epoch)

    def _share(self, t: int) -> float:
        return math.pow(self.gamma, bisect.bisect_right(self.milestones, t))


class LinearLR(_Scaling):
    """The base rate, times a factor that goes in a line from `start_factor` to `end_factor`: a warm-up, or a decay."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = fraction(start_factor, "start_factor", open_below=True)
        self.end_factor, self.total_iters = fraction(end_factor, "end_factor"), count(total_iters, "total_iters", 0)
        super().__init__(optimizer, last_epoch)

    def _share(self, t: int) -> float:
        if t >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * t / self.total_iters


class ConstantLR(_Scaling):
    """The base rate, times `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self.factor, self.total_iters = fraction(factor, "factor"), count(total_iters, "total_iters", 0)
        super().__init__(optimizer, last_epoch)

    def _share(self, t: int) -> float:
        return self.factor if t < self.total_iters else 1.0


class LambdaLR(LRScheduler):
    """The base rate, times a function of the number of steps; or one function for each group."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas: list[Callable[[int], float]] = _for_each_group(optimizer, lr_lambda, "lr_lambda")
        if not all(map(callable, self.lr_lambdas)):
            raise ParameterError(f"lr_lambda must be a function of the number of steps, not {lr_lambda!r}")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_epoch`."""
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


def _milestones(given: Iterable[int]) -> list[int]:
    if not isinstance(given, Iterable):
        raise ParameterError(f"milestones must be a list of step counts, not {given!r}")
    return [count(milestone, "a milestone", 0) for milestone in given]


class SequentialLR(LRScheduler):
    """One scheduler after another. At each milestone the next begins, from the base rates."""

    _unsaved = ("optimizer", "_schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Iterable[int], last_epoch: int = -1
    ) -> None:
        self._schedulers, self._milestones = list(schedulers), _milestones(milestones)
        for scheduler in self._schedulers:
            if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
                raise ParameterError(f"SequentialLR takes schedulers that count steps, not {type(scheduler).__name__}")
            if scheduler.optimizer is not optimizer:
                raise ParameterError("SequentialLR takes schedulers of its own optimizer")
        if len(self._milestones) != len(self._schedulers) - 1 or self._milestones != sorted(self._milestones):
            raise ParameterError(
                f"{len(self._schedulers)} schedulers need {len(self._schedulers) - 1} milestones in order, "
                f"not {self._milestones}"
            )
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Step the scheduler whose turn it is, and give its rates."""
        scheduler = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch == 0 or self.last_epoch in self._milestones:
            self._set(scheduler.base_lrs)
            scheduler._begin()
        else:
            scheduler.step()
        return scheduler.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        """Its place, and the state of each of its schedulers."""
        return super().state_dict() | {"_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        for scheduler, state in itertools.zip_longest(self._schedulers, state_dict["_schedulers"]):
            if scheduler is None:
                raise ParameterError(f"the state is of a sequence of more than {len(self._schedulers)} schedulers")
            scheduler._check_state(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from where another such sequence was."""
        schedulers = self._schedulers
        super().load_state_dict(state_dict)
        self._schedulers = schedulers
        for scheduler, state in zip(schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(state)


class OneCycleLR(LRScheduler):
    """Up from `max_lr / div_factor` to `max_lr`, and down to far below the start; the momentum goes the other way."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None and None in (epochs, steps_per_epoch):
            raise ParameterError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
        if total_steps is None:
            total_steps = count(epochs, "epochs") * count(steps_per_epoch, "steps_per_epoch")
        self.total_steps = count(total_steps, "total_steps")
        self.anneal_strategy = one_of(anneal_strategy, "anneal_strategy", "cos", "linear")
        rise = fraction(pct_start, "pct_start") * self.total_steps - 1
        self._turns = [0, rise, *([2 * rise] if three_phase else []), self.total_steps - 1]

        def each(value: Any, what: str, high: float = math.inf) -> list[float]:
            return [within(item, what, high=high) for item in _for_each_group(optimizer, value, what)]

        peaks = each(max_lr, "max_lr")
        starts = [peak / within(div_factor, "div_factor", open_below=True) for peak in peaks]
        ends = [start / within(final_div_factor, "final_div_factor", open_below=True) for start in starts]
        self._rates_at = [starts, peaks, *([starts] if three_phase else []), ends]
        low, high = each(base_momentum, "base_momentum", 1), each(max_momentum, "max_momentum", 1)
        self._momenta_at = [high, low, high, high] if cycle_momentum else None
        if cycle_momentum and optimizer.param_groups[0].momentum_name is None:
            raise ParameterError(f"{type(optimizer).__name__} has no momentum to cycle: pass cycle_momentum=False")
        super().__init__(optimizer, last_epoch)
        self.base_lrs = list(starts)
        for group, start in zip(optimizer.param_groups, starts, strict=True):
            group["initial_lr"] = start
            if cycle_momentum:
                group.cycle()

    def _between(self, values: Sequence[Sequence[float]]) -> list[float]:
        """Each group's value now, given those at each turn."""
        t, turns = self.last_epoch, self._turns
        phase = next((index for index, end in enumerate(turns[1:]) if t <= end), len(turns) - 2)
        span = turns[phase + 1] - turns[phase]
        done = (t - turns[phase]) / span if span else 1.0
        done = (1 - math.cos(math.pi * done)) / 2 if self.anneal_strategy == "cos" else done
        return [start + (end - start) * done for start, end in zip(values[phase], values[phase + 1], strict=True)]

    def get_lr(self) -> list[float]:
        """Set each group's momentum, and give its rate."""
        if self.last_epoch > self.total_steps:
            raise ParameterError(f"OneCycleLR has taken its {self.total_steps} steps: raise total_steps")
        if self._momenta_at:
            for group, momentum in zip(self.optimizer.param_groups, self._between(self._momenta_at), strict=True):
                group.momentum = momentum
        return [max(rate, 0) for rate in self._between(self._rates_at)]  # a line passes 0 in the step after the last


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rates by `factor` once a measure has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self.mode, self.factor = one_of(mode, "mode", "min", "max"), within(factor, "factor", high=1)
        self.patience, self.cooldown = count(patience, "patience", 0), count(cooldown, "cooldown", 0)
        self.threshold, self.eps = within(threshold, "threshold"), within(eps, "eps")
        self.threshold_mode = one_of(threshold_mode, "threshold_mode", "rel", "abs")
        self.min_lrs = [within(least, "min_lr") for least in _for_each_group(optimizer, min_lr, "min_lr")]
        self.best, self.num_bad_epochs, self.cooldown_counter = math.inf if mode == "min" else -math.inf, 0, 0
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        """The rates as they are."""
        return self._rates()

    def step(self, metrics: Any = None) -> None:
        """Note the latest value of the measure."""
        if metrics is None:
            raise ParameterError("ReduceLROnPlateau steps on a measure: write scheduler.step(validation_loss)")
        value, sign, rates = float(metrics), 1 if self.mode == "max" else -1, self._rates()
        margin = sign * self.threshold
        better = sign * value > sign * (
            self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        )
        self.best, self.num_bad_epochs = (value, 0) if better else (self.best, self.num_bad_epochs + 1)
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            lower = (max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs, strict=True))
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lower, strict=True)]
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self.last_epoch += 1
        self._set(rates)
