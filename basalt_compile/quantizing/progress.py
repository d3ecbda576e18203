"""What `quantize` shows while it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextlib.contextmanager
def bar(title: str, total: int | None, shown: bool | None) -> Iterator[Callable[[], None]]:
    """A bar on standard error, and the function that advances it. By default it is shown only on a terminal."""
    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter if shown is None else shown)
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=console, disable=hidden, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total)
        yield lambda: progress.advance(task)
