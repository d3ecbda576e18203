"""What `fit` measures in an epoch, and which epoch was the best."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.optim.settings import count, one_of, within
from basalt_compile.training.batching import Batches
from basalt_compile.training.team import team_of


def measured_outputs(graph: Graph) -> dict[str, int]:
    """The position of each output that is a single number, by its name in the history."""
    found = {"loss": 0}
    for position, output in enumerate(graph.outputs[1:], 1):
        name = str(graph._output_names[position]) if graph._output_names else f"output_{position}"
        if output._node.count == 1:
            found[f"output_{position}" if name in ("loss", "lr") else name] = position
    return found


def numbers_in(results: Any, positions: Iterable[int]) -> list[float]:
    """Some of a call's results, in whichever form it gave them."""
    arrays = [*results.values()] if type(results) is dict else results if type(results) is tuple else [results]
    return [float(arrays[position].item()) for position in positions]


@dataclass
class Means:
    """The means of some numbers over the rows of several batches."""

    totals: list[float] = field(default_factory=list)
    rows: int = 0

    def add(self, values: Sequence[float], rows: int) -> None:
        """Take in one batch's means."""
        totals = self.totals or [0.0] * len(values)
        self.totals = [total + value * rows if rows else total for total, value in zip(totals, values, strict=True)]
        self.rows += rows

    @property
    def values(self) -> list[float]:
        """The means so far."""
        return [total / max(self.rows, 1) for total in self.totals]


def _as_measures(result: Any) -> dict[str, float]:
    named = {f"val_{k}": v for k, v in result.items()} if isinstance(result, Mapping) else {"val_score": result}
    try:
        return {} if result is None else {name: float(np.asarray(value).item()) for name, value in named.items()}
    except (TypeError, ValueError) as error:
        raise ParameterError(f"validate must return a number or a dict of numbers, not {result!r}") from error


class Validation:
    """The measures after an epoch, which are the same on every rank. `names` is None if only a call can tell them."""

    def __init__(self, validate: Any, step: Any, epochs: int, batch_size: int | None) -> None:
        self._given, self._team = validate, team_of(step)
        self.names: list[str] | None = None if callable(validate) else []
        if validate is not None and not callable(validate):
            self._batches = Batches(step.graph, validate, "validate", epochs, batch_size, None, self._team.size > 1)
            outputs = {f"val_{name}": step.graph.outputs[at] for name, at in measured_outputs(step.graph).items()}
            self._function = Function(Graph(step.graph.inputs, outputs), threads=step._specification.threads)
            self.names = list(outputs)

    def measure(self) -> dict[str, float]:
        """The measures of the model as it is now."""
        if self.names is None:
            results = self._team.gathered(_as_measures(self._given()))
            names = dict.fromkeys(name for result in results for name in result)
            return {name: statistics.mean(each[name] for each in results if name in each) for name in names}
        if not self.names:
            return {}
        own, whole = Means(), Means()
        for batch in self._batches:
            own.add(numbers_in(self._function(*batch), range(len(self.names))), self._batches.rows_in(batch))
        for means in self._team.gathered(own):
            if means.rows:
                whole.add(means.values, means.rows)
        if not whole.rows:
            raise ParameterError("validate gave no rows")
        return dict(zip(self.names, whole.values, strict=True))


class Monitor:
    """The measure by which epochs are compared. `known` is the names that there will be, if those are known."""

    def __init__(self, name: str | None, known: Sequence[str] | None) -> None:
        if name is None and known is None:
            raise ParameterError(
                'validate is a function, so say which of its results counts: monitor="val_score" for a number, or '
                '"val_KEY" for a key of a dict'
            )
        self.name = name if name is not None else "val_loss" if "val_loss" in (known or ()) else "loss"
        if known is not None:
            self.value_in(dict.fromkeys(known, 0.0))

    def value_in(self, measures: Mapping[str, float]) -> float:
        """Its value in one epoch."""
        if not isinstance(self.name, str) or self.name not in measures:
            raise ParameterError(f"monitor is {self.name!r}, but the measures are {', '.join(measures)}")
        return measures[self.name]


class Ranking:
    """Which epoch is the best, and whether to wait for a better one."""

    def __init__(self, monitor: Monitor, mode: str | None, patience: int | None, min_delta: float) -> None:
        if mode is None and not str(monitor.name).endswith("loss"):
            raise ParameterError(f'say which way {monitor.name} is better: mode="max" or mode="min"')
        self._monitor, self._sign = monitor, -1 if one_of(mode, "mode", "min", "max", None) == "max" else 1
        self._patience = math.inf if patience is None else count(patience, "patience")
        self._margin, self._least, self._epochs = within(min_delta, "min_delta"), math.inf, 0
        self.best: int | None = None  # counted from 0; a NaN is never the best

    def add(self, measures: Mapping[str, float]) -> bool:
        """Take in the next epoch, and say whether it is the best so far."""
        value = self._sign * self._monitor.value_in(measures)
        if better := value < self._least - self._margin:
            self._least, self.best = value, self._epochs
        self._epochs += 1
        return better

    @property
    def gives_up(self) -> bool:
        """Whether `patience` epochs in a row have been no better."""
        return self._epochs - (0 if self.best is None else self.best + 1) >= self._patience
