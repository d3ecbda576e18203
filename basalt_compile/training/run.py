"""A run of `fit`: its place, how it advances, and how it is taken up again."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from basalt_compile.errors import BasaltError, GraphError, ParameterError, UnsupportedError
from basalt_compile.frontend.step import groups_of
from basalt_compile.graph.dtypes import Array
from basalt_compile.native.variable import read_all, write_all
from basalt_compile.storage import values
from basalt_compile.training.batching import Batches
from basalt_compile.training.checkpoints import Checkpoint, learned, random_keys
from basalt_compile.training.history import History
from basalt_compile.training.interrupts import Shield
from basalt_compile.training.measures import Means, Monitor, Ranking, Validation, measured_outputs, numbers_in
from basalt_compile.training.progress import Display
from basalt_compile.training.schedules import Schedules
from basalt_compile.training.team import team_of


@dataclass
class _Epoch:
    """The epoch under way."""

    rate: float | None = None  # at its start
    batches: int = 0
    means: Means = field(default_factory=Means)


@dataclass
class Run:
    """All that `fit` was given, checked, and how far it has come."""

    step: Any
    data: Batches
    validation: Validation
    schedules: Schedules
    monitor: Monitor | None
    ranking: Ranking | None
    keeps_best: bool
    checkpoint: Checkpoint | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        self.history, self.shield, self.team = History(), Shield(), team_of(self.step)
        self._outputs, self._best = measured_outputs(self.step.graph), list[Array]()
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._epoch = _Epoch()
        # A pass over the data is resumed from its start, by skipping batches.
        self._order = self.checkpoint and _state_of(self.data)

    @property
    def next_epoch(self) -> int:
        """The number of the epoch under way, from 1."""
        return len(self.history._epochs) + 1

    def _take(self, batch: list[Any] | None) -> tuple[list[float], int] | None:
        """A step's measures and its rows. A rank that has no batch left takes part until no rank has one."""
        try:
            if self.team.size > 1:
                if (taken := self.step._take(batch, {})) is None:
                    return None
                results, rows = taken
            elif batch is None:
                return None
            else:
                results, rows = self.step(*batch), self.data.rows_in(batch)
            numbers = numbers_in(results, self._outputs.values())
            if not math.isfinite(numbers[0]):
                raise GraphError(
                    f"the loss is not finite ({numbers[0]}): check the data for NaN, or lower the learning rate"
                )
        except BasaltError as error:
            place = f"in epoch {self.next_epoch}, batch {self._epoch.batches + 1}"
            raise BasaltError.from_status(error.code, f"{place}: {error}") from error
        return numbers, rows

    def train(self, display: Display) -> None:
        """Take a step on each batch that is left of this epoch."""
        epoch = self._epoch
        if not epoch.batches:
            epoch.rate = next((group["lr"] for group in groups_of(self.step.optimizer)), None)
        batches: Iterator[Any] = itertools.chain(self.data.after(epoch.batches), itertools.repeat(None))
        for batch in batches:
            with self.shield:
                if (taken := self._take(batch)) is None:
                    break
                epoch.batches += 1
                epoch.means.add(*taken)
                self.schedules.after_batch()
            display.advance(epoch.batches, epoch.means)
            if self.checkpoint_every and epoch.batches % self.checkpoint_every == 0:
                self.save()
        if not epoch.batches:
            raise ParameterError("data gave no batches on any rank")

    def finish_epoch(self) -> dict[str, float]:
        """Validate, step the schedulers, and note the best weights."""
        measures = dict(zip(self._outputs, self._epoch.means.values, strict=True)) | self.validation.measure()
        measures |= {} if self._epoch.rate is None else {"lr": self._epoch.rate}
        with self.shield:
            self.schedules.after_epoch(self.monitor.value_in(measures) if self.monitor else None)
            if self._note(measures) and self.keeps_best:
                self._best = read_all(learned(self.step._specification))
            self._begin_epoch()
        return measures

    def _note(self, measures: dict[str, float]) -> bool:
        """Add an epoch to the history, and say whether it is the best."""
        self.history._epochs.append(measures)
        if is_best := bool(self.ranking and self.ranking.add(measures)):
            self.history.best_epoch = len(self.history._epochs) - 1
        return is_best

    def restore_best(self) -> None:
        """Give the model its weights of the best epoch, if they were kept."""
        if self._best:
            write_all(dict(zip(learned(self.step._specification), self._best, strict=True)))

    def save(self) -> None:
        """Write the checkpoint, if there is one. docs/saving.md lists what is in it."""
        if self.checkpoint:
            own = {"order": self._order, "keys": read_all(random_keys(self.step._specification))}
            progress = {
                "history": self.history._epochs,
                "epoch": dataclasses.asdict(self._epoch),
                "schedulers": list(map(_state_of, self.schedules.all)),
                "best": {"epoch": self.history.best_epoch, "weights": self._best},
                "ranks": self.team.gathered(own | {"data": self.data.outline}),
            }
            self.checkpoint.write(progress)

    def resume(self) -> None:
        """Go to the place in the checkpoint, unless there is no such file yet."""
        assert self.checkpoint
        for holder in (*self.schedules.all, self.data):
            _savable(_state_of(holder), "this run cannot be resumed")
        if (found := self.checkpoint.read()) is None:
            return
        (progress, load_step), name = found, self.checkpoint.name
        epoch, ranks = progress["epoch"], progress["ranks"]
        own = ranks[self.team.rank] if len(ranks) == self.team.size else None
        was, now = ("; ".join(each) for each in ([x["data"] for x in ranks], self.team.gathered(self.data.outline)))
        if epoch["batches"] and was != now:
            raise ParameterError(f"{name} is from the middle of an epoch of {was}, so it cannot go on with {now}")
        if epoch["batches"] and len(epoch["means"]["totals"]) != len(self._outputs):
            raise ParameterError(f"{name} is from the middle of an epoch of a step that has other outputs")
        theirs, ours = [x["class"] for x in progress["schedulers"]], [type(x).__name__ for x in self.schedules.all]
        if theirs != ours:
            raise ParameterError(f"{name} is of a run with the schedulers {theirs}, but this one has {ours}")
        states = [_savable(state, f"{name} cannot be resumed") for state in progress["schedulers"]]
        order = _savable(own["order"], f"{name} cannot be resumed") if own else {}
        for measures in progress["history"]:
            self._note(measures)
        if self.keeps_best and self.history.best_epoch is not None:
            self._best = progress["best"]["weights"]
            if not self._best or progress["best"]["epoch"] != self.history.best_epoch:
                raise ParameterError(
                    f"{name} lacks the best epoch's weights: give the keep_best and monitor of its run"
                )

        for scheduler, state in zip(self.schedules.all, states, strict=True):
            scheduler.load_state_dict(state)
        load_step()
        if own:  # with another number of ranks, each keeps the draws that it has
            write_all(dict(zip(random_keys(self.step._specification), own["keys"], strict=True)))
            self.data.load_state_dict(order)
        self._begin_epoch()
        self._epoch = _Epoch(epoch["rate"], epoch["batches"], Means(**epoch["means"]))


def _state_of(holder: Any) -> dict[str, Any]:
    """A copy of an object's state, or why it cannot be saved: that is an error only for a run that resumes."""
    kind = type(holder).__name__
    if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
        return {"class": kind, "unsaved": f"{kind} needs the methods state_dict and load_state_dict"}
    try:
        text, arrays = values.encoded(holder.state_dict())
    except UnsupportedError as error:
        return {"class": kind, "unsaved": f"in the state_dict of its {kind}, {error}"}
    return {"class": kind, "state": values.decoded(text, [array.copy() for array in arrays])}


def _savable(noted: dict[str, Any], refusal: str) -> Any:
    if "unsaved" in noted:
        raise ParameterError(f"{refusal}: {noted['unsaved']}")
    return noted["state"]
