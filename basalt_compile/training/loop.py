"""`fit`: epochs of a compiled step, with validation and checkpoints."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from basalt_compile import saving
from basalt_compile.errors import BasaltError, GraphError, ParameterError, ShapeError
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import as_integer
from basalt_compile.native import context
from basalt_compile.ops import leaves
from basalt_compile.training.batching import Batches, rows_in
from basalt_compile.training.history import History
from basalt_compile.training.progress import Display


def _graph_of(step: Any) -> Graph:
    graph = getattr(step, "graph", None)
    if not callable(step) or not isinstance(graph, Graph):
        raise ParameterError(f"fit takes a step from compile(inputs, loss, optimizer=...), not {type(step).__name__}")
    if step.optimizer is None and not step._specification.updates:
        raise ParameterError("this function changes no weights, so it cannot be fitted: compile it with optimizer=")
    if not graph.outputs or graph.outputs[0]._node.count != 1:
        raise ShapeError("the step's first output must be the loss, a single number")
    return graph


def _check_scheduler(scheduler: Any, step: Any) -> None:
    if not callable(getattr(scheduler, "step", None)):
        raise ParameterError(f"scheduler must have a step() method, but is a {type(scheduler).__name__}")
    if getattr(scheduler, "optimizer", step.optimizer) is not step.optimizer:
        raise ParameterError("the scheduler is for another optimizer than the step's: make it from step.optimizer")


def _check_checkpoint(path: Any, step: Any) -> None:
    """Save once to a scratch file, so that a run does not learn only after an epoch that it cannot be saved."""
    if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
        raise ParameterError(f"checkpoint must be the path of a file, not {path!r}")
    try:
        with tempfile.TemporaryFile(dir=Path(path).parent) as scratch:
            saving.save(scratch, step)
    except OSError as error:
        raise ParameterError(f"the checkpoint {os.fspath(path)!r} cannot be written: {error.strerror}") from error


def _not_finite(step: Function) -> set[Node]:
    """The variables that a step writes, and that now hold a NaN or an infinity."""
    written = (variable for variable, _ in step._specification.explicit.updates)
    return {node for node in written if not np.isfinite(node.attrs["variable"].read()).all()}


def _saver(path: Any, step: Function) -> Callable[[], None]:
    """What saves the checkpoint, unless something else than a checked step, such as `assign`, has spoiled a value."""
    if path is None:
        return lambda: None
    _check_checkpoint(path, step)
    known = {node for node in _not_finite(step) if node.op is leaves.STATE}  # such as a least loss so far

    def save() -> None:
        if names := sorted(node.name or f"a {node.op.name}" for node in _not_finite(step) - known):
            raise GraphError(f"{names[0]} is not finite, so the checkpoint {os.fspath(path)!r} was left as it was")
        saving.save(path, step)

    return save


def _loss_in(results: Any) -> float:
    first = next(iter(results.values())) if isinstance(results, dict) else results
    return float((first[0] if isinstance(first, tuple) else first).item())


def _train(step: Any, batches: Batches, epoch: int, display: Display) -> float:
    """Take a step on each batch, and return the mean loss of a row."""
    total, rows = 0.0, 0
    for number, batch in enumerate(batches, 1):
        try:
            if not math.isfinite(loss := _loss_in(step(*batch))):
                raise GraphError(f"the loss is not finite ({loss}): check the data for NaN, or lower the learning rate")
        except BasaltError as error:
            raise BasaltError.from_status(error.code, f"in epoch {epoch}, batch {number}: {error}") from error
        weight = rows_in(batch)
        total, rows = total + loss * weight, rows + weight
        display.advance(number, total / max(rows, 1))
    return total / max(rows, 1)


def _as_measures(result: Any) -> dict[str, float]:
    named = {f"val_{k}": v for k, v in result.items()} if isinstance(result, Mapping) else {"val_score": result}
    try:
        return {} if result is None else {name: float(np.asarray(value).item()) for name, value in named.items()}
    except (TypeError, ValueError) as error:
        raise ParameterError(f"validate must return a number or a dict of numbers, not {result!r}") from error


def _validator(validate: Any, step: Any, epochs: int, batch_size: int | None) -> Callable[[], dict[str, float]]:
    if validate is None:
        return dict
    if callable(validate):
        return lambda: _as_measures(validate())
    batches = Batches(step.graph, validate, "validate", epochs, batch_size, None)
    threads = step._specification.threads if isinstance(step, Function) else None
    loss = Function(Graph(step.graph.inputs, step.graph.outputs[0]), threads=threads)

    def measure() -> dict[str, float]:
        losses, weights = zip(*((_loss_in(loss(*batch)), rows_in(batch)) for batch in batches), strict=True)
        return {"val_loss": float(np.average(losses, weights=weights))}

    return measure


def fit(
    step: Function,
    data: Any,
    *,
    epochs: int,
    batch_size: int | None = None,
    shuffle: bool = True,
    validate: Any = None,
    scheduler: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> History:
    """Call a training step on every batch of `data`, `epochs` times.

    `data` is a tuple of arrays, which is shuffled and cut into `batch_size` rows, or batches, which are taken as they
    come. After each epoch, `validate` is measured, `scheduler` is stepped, and the step is saved to `checkpoint`.
    `validate` is more data, whose loss is taken in inference mode, or a function of no arguments that returns a number
    or a dict of numbers. Ctrl-C saves the checkpoint and returns. `progress` is shown by default only on a terminal.
    """
    graph = _graph_of(step)
    if as_integer(epochs, "epochs") < 0:
        raise ParameterError(f"epochs must not be negative, not {epochs}")
    if scheduler is not None:
        _check_scheduler(scheduler, step)
    save = _saver(checkpoint, step)
    shuffler = (graph.outputs[0]._context or context.current()).generator() if shuffle else None
    batches = Batches(graph, data, "data", epochs, batch_size, shuffler)
    measure, history = _validator(validate, step, epochs, batch_size), History()
    optimizer: Any = step.optimizer
    with Display(epochs, progress) as display:
        try:
            for epoch in range(1, epochs + 1):
                display.begin(epoch, batches.count)
                rate = {"lr": optimizer.lr} if hasattr(optimizer, "lr") else {}
                history._epochs.append({"loss": _train(step, batches, epoch, display), **measure(), **rate})
                if scheduler is not None:
                    scheduler.step()
                save()
                display.finish(history._epochs[-1])
        except KeyboardInterrupt:
            # A step is one C call, which Python cannot interrupt, so the weights are those after a whole step.
            history.interrupted = True
            save()
            display.say("stopped by Ctrl-C" + ("" if checkpoint is None else f"; saved to {os.fspath(checkpoint)}"))
    return history
