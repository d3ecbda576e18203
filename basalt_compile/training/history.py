"""What `fit` measured."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from basalt_compile.errors import import_extra
from basalt_compile.storage.files import replacing


class History(Mapping[str, list[float]]):
    """For each measure, its value in each finished epoch.

    `interrupted` says whether Ctrl-C ended the run, and `stopped_early` whether `patience` did. `best_epoch` is an
    index into the values, if epochs were compared.
    """

    def __init__(self) -> None:
        self._epochs: list[Mapping[str, float]] = []
        self.interrupted = self.stopped_early = False
        self.best_epoch: int | None = None

    def _names(self) -> list[str]:
        return list(dict.fromkeys(["loss", *(name for epoch in self._epochs for name in epoch)]))

    def __getitem__(self, name: str) -> list[float]:
        if name not in self._names():
            raise KeyError(f"there is no measure {name!r}, only {', '.join(self._names())}")
        return [epoch.get(name, math.nan) for epoch in self._epochs]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        last = "".join(f", {name} {value:.4g}" for epoch in self._epochs[-1:] for name, value in epoch.items())
        return f"<History of {len(self._epochs)} epochs{', interrupted' if self.interrupted else ''}{last}>"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure with a panel for each measure and its validation, saved if given a path."""
        by_measure: dict[str, list[str]] = {}
        for name in self:
            if name != "lr" or len(set(self[name])) > 1:
                by_measure.setdefault(name.removeprefix("val_"), []).append(name)
        panels = list(by_measure.values())
        # A figure that pyplot knows of is shown by notebooks and by pyplot.show(); one for a file needs no display.
        make = (
            import_extra("matplotlib.figure", "plot").Figure
            if path
            else import_extra("matplotlib.pyplot", "plot").figure
        )
        figure = make(figsize=(4 * len(panels), 3), layout="constrained")
        for axes, names in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            for name in names:
                axes.plot(range(1, len(self._epochs) + 1), self[name], marker=".", label=name)
            axes.set_title(names[0], parse_math=False)
            axes.set_xlabel("epoch")
            axes.locator_params(axis="x", integer=True)
            if len(names) > 1:
                for text in axes.legend().get_texts():
                    text.set_parse_math(False)
        if path:
            with replacing(path) as file:
                figure.savefig(file, format=os.path.splitext(path)[1][1:] or None)
        return figure
