"""`fit`: epochs of a compiled step, with validation and checkpoints."""

from __future__ import annotations

import os
from typing import Any

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.graph.shapes import as_integer
from basalt_compile.native import context
from basalt_compile.optim.settings import count, one_of
from basalt_compile.training.batching import Batches
from basalt_compile.training.checkpoints import Checkpoint
from basalt_compile.training.history import History
from basalt_compile.training.measures import Monitor, Ranking, Validation, measured_outputs
from basalt_compile.training.progress import Display
from basalt_compile.training.run import Run
from basalt_compile.training.schedules import Schedules
from basalt_compile.training.team import team_of


def _graph_of(step: Any) -> Graph:
    graph = getattr(step, "graph", None)
    if not callable(step) or not isinstance(graph, Graph):
        raise ParameterError(f"fit takes a step from compile(inputs, loss, optimizer=...), not {type(step).__name__}")
    if step.optimizer is None and not step._specification.updates:
        raise ParameterError("this function changes no weights, so it cannot be fitted: compile it with optimizer=")
    if not graph.outputs or graph.outputs[0]._node.count != 1:
        raise ShapeError("the step's first output must be the loss, a single number")
    return graph


def _run_epochs(run: Run, epochs: int, display: Display) -> None:
    try:
        with run.shield.installed():
            while run.next_epoch <= epochs:
                if run.ranking and run.ranking.gives_up:
                    run.history.stopped_early = True
                    return display.say("stopped early, as the last epochs were no better")
                display.begin(run.next_epoch, run.data.count)
                run.train(display)
                measures = run.finish_epoch()
                run.save()
                display.finish(measures)
    except KeyboardInterrupt:
        run.history.interrupted = True
        # Several ranks may have stopped at different places, so their last checkpoint stays.
        if saved := run.team.size == 1 and run.checkpoint:
            run.save()
        display.say("stopped by Ctrl-C" + (f"; saved to {saved.name}" if saved else ""))
    return None


def fit(
    step: Function,
    data: Any,
    *,
    epochs: int,
    batch_size: int | None = None,
    shuffle: bool = True,
    validate: Any = None,
    scheduler: Any = None,
    scheduler_interval: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    monitor: str | None = None,
    mode: str | None = None,
    patience: int | None = None,
    min_delta: float = 0,
    keep_best: bool = False,
    progress: bool | None = None,
) -> History:
    """Call a training step on every batch of `data`, `epochs` times. Its outputs that are single numbers are reported.

    `data` is a tuple of arrays, which is shuffled and cut into `batch_size` rows, or batches, which are taken as they
    come. `validate` is more data, which is measured in inference mode after each epoch, or a function of no arguments
    that returns a number or a dict of numbers. `scheduler`, or each of a list, is stepped by "epoch" or by "batch".

    The run is saved to `checkpoint` after each epoch, every `checkpoint_every` batches, and on Ctrl-C, which returns.
    With `resume`, it goes on from that file if there is one, to `epochs` in all.

    An epoch is better if the measure `monitor` has moved by over `min_delta` towards its `mode`, "min" or "max". The
    run stops after `patience` epochs that are not; with `keep_best`, the model ends with the best epoch's weights.
    `progress` is shown by default only on a terminal.
    """
    graph, team = _graph_of(step), team_of(step)
    if as_integer(epochs, "epochs") < 0:
        raise ParameterError(f"epochs must not be negative, not {epochs}")
    one_of(keep_best, "keep_best", True, False)
    if resume not in (True, False) or (checkpoint is None and (resume or checkpoint_every is not None)):
        raise ParameterError("resume=True and checkpoint_every need the file as checkpoint=path")
    every = None if checkpoint_every is None else count(checkpoint_every, "checkpoint_every")
    schedules = Schedules(scheduler, scheduler_interval, step)
    file = None if checkpoint is None else Checkpoint(checkpoint, step)
    shuffler = (graph.outputs[0]._context or context.current()).generator() if shuffle else None
    batches = Batches(graph, data, "data", epochs, batch_size, shuffler, team.size > 1)
    validation, watched, ranking = Validation(validate, step, epochs, batch_size), None, None
    ranks = patience is not None or keep_best or mode is not None or (monitor is not None and not schedules.on_plateau)
    if ranks or schedules.on_plateau:
        watched = Monitor(monitor, None if validation.names is None else [*measured_outputs(graph), *validation.names])
        ranking = Ranking(watched, mode, patience, min_delta) if ranks else None
    run = Run(step, batches, validation, schedules, watched, ranking, keep_best, file, every)
    if resume:
        run.resume()
    with Display(epochs, False if progress is None and team.rank else progress) as display:
        _run_epochs(run, epochs, display)
    run.restore_best()
    return run.history
