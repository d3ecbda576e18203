"""What a long compile shows on a terminal."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

QUIET_SECONDS = 2.0
SECONDS_BETWEEN_FRAMES = 0.2


@dataclass
class _Stage:
    title: str = ""
    done: int = 0
    total: int | None = None


_stage: contextvars.ContextVar[_Stage | None] = contextvars.ContextVar("stage", default=None)


def report(title: str, done: int = 0, total: int | None = None) -> None:
    """Say what is being done now, and how far it has come if that is known."""
    if stage := _stage.get():
        stage.title, stage.done, stage.total = title, done, total


def _draw(stage: _Stage, finished: threading.Event) -> None:
    began = time.monotonic()
    if finished.wait(QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = "Basalt: {task.description}", BarColumn(), "{task.fields[seconds]:.0f} s"
    with Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        while not finished.is_set():
            seconds = time.monotonic() - began
            task = display.add_task(stage.title, completed=stage.done, total=stage.total, seconds=seconds)
            finished.wait(SECONDS_BETWEEN_FRAMES)
            display.remove_task(task)


@contextlib.contextmanager
def shown(title: str) -> Iterator[None]:
    """Once a block has taken a few seconds, keep a line on standard error that follows `report`, and erase it after."""
    # Whoever has replaced the stream, as the bars of `fit` and `quantize` do, has the terminal.
    is_ours = sys.stderr is sys.__stderr__ and threading.current_thread() is threading.main_thread()
    if _stage.get() or not (is_ours and sys.stderr and not sys.stderr.closed and sys.stderr.isatty()):
        report(title)
        yield
        return
    stage, finished = _Stage(title), threading.Event()
    token, painter = _stage.set(stage), threading.Thread(target=_draw, args=(stage, finished))
    painter.start()
    try:
        yield
    finally:
        finished.set()
        _stage.reset(token)
        painter.join()
