"""What `fit` shows while it runs."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from basalt_compile.training.measures import Means

SECONDS_BETWEEN_FRAMES = 0.1


class Display:
    """A line for each epoch, and on a terminal a bar for the current one. By default it is silent off a terminal."""

    def __init__(self, epochs: int, shown: bool | None) -> None:
        self._epochs = epochs
        console = self._console = Console(markup=False, highlight=False, emoji=False)
        console.quiet = not (console.is_terminal or console.is_jupyter if shown is None else shown)
        # The loop draws the frames itself, since a thread for that would take a core from the kernels.
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[loss]}"),
            TimeRemainingColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
        )
        self._live = console.is_terminal and not console.quiet
        self._task = self._bar.add_task("", loss="")
        self._title, self._began, self._next_frame = "", 0.0, 0.0

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    def begin(self, epoch: int, batches: int | None) -> None:
        """Start an epoch of this many batches, if that is known."""
        self._title, self._began = f"epoch {epoch}/{self._epochs}", time.monotonic()
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(self._title, total=batches, loss="")

    def advance(self, done: int, means: Means) -> None:
        """Note the batches that are done, and their mean loss."""
        if self._live and (now := time.monotonic()) >= self._next_frame:
            self._next_frame = now + SECONDS_BETWEEN_FRAMES
            self._bar.update(self._task, completed=done, loss=f"loss {means.values[0]:.4g}", refresh=True)

    def finish(self, measures: Mapping[str, float]) -> None:
        """End an epoch."""
        values = "  ".join(f"{name} {value:.4g}" for name, value in measures.items())
        self.say(f"{self._title}  {values}  {time.monotonic() - self._began:.1f} s")

    def say(self, line: str) -> None:
        """Print a line above the bar."""
        self._console.print(line, soft_wrap=True)
