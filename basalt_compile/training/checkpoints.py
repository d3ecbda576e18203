"""A run's file: the step as `save` writes it, and beside that where `fit` was."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from basalt_compile import saving
from basalt_compile.errors import GraphError, ParameterError
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.specification import Specification
from basalt_compile.frontend.step import members_of, optimizers_of
from basalt_compile.graph import walk
from basalt_compile.graph.node import Node
from basalt_compile.native.variable import Variable, read_all, write_all
from basalt_compile.nn.module import variables_in
from basalt_compile.ops import leaves, random
from basalt_compile.optim import records, state_dicts
from basalt_compile.optim.swa_utils import AveragedModel
from basalt_compile.training.team import team_of


def _variables(nodes: Sequence[Node]) -> list[Variable]:
    return [node.attrs["variable"] for node in nodes]


def _graph_nodes(step: Specification) -> list[Node]:
    return walk.ordered([*step.graph._output_nodes, *step.updates, *step.updates.values()])


def _model_nodes(step: Specification) -> list[Node]:
    """The variables of a step and of its averages, but not of its optimizers, in an order that a file keeps."""
    averages = [member for member in members_of(step.optimizer) if isinstance(member, AveragedModel)]
    averaged = [x._node for each in averages for x in (*each._sources, *variables_in(each).values())]
    return list(dict.fromkeys([*filter(leaves.is_variable, _graph_nodes(step)), *averaged]))


def random_keys(step: Specification) -> list[Variable]:
    """What dropout and random tensors draw from. Each rank has its own."""
    return _variables(random.keys_in(_graph_nodes(step)))


def learned(step: Specification) -> list[Variable]:
    """What a step changes of the model: weights, averages of them, and running statistics."""
    written, keys = {node for node, _ in step.explicit.updates}, random_keys(step)
    return [x for x in _variables([node for node in _model_nodes(step) if node in written]) if x not in keys]


def _outline(step: Specification) -> list[str]:
    """What must be equal in two steps for the values of one to serve in the other."""
    members = [records.class_name(member) for member in members_of(step.optimizer)]
    return [" and ".join(members) or "no optimizer", *map(_described, _model_nodes(step)), "nothing more"]


def _described(node: Node) -> str:
    return f"{node.name or f'a {node.op.name}'} of {node.dtype}{list(node.shape)}"


class Checkpoint:
    """The file of one step. Of several ranks, only the first touches it."""

    def __init__(self, path: Any, step: Any) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
            raise ParameterError(f"checkpoint must be the path of a file, not {path!r}")
        self._path, self._step, self._team = Path(path), step, team_of(step)
        self.name = f"the checkpoint {os.fspath(path)!r}"
        self._team.from_first(self._try_out)
        self._unbounded = {node for node in self._not_finite() if node.op is leaves.STATE}  # as a least loss so far

    def _try_out(self) -> None:
        """Save once to a scratch file, so that a run does not learn only after an epoch that it cannot be saved."""
        try:
            with tempfile.TemporaryFile(dir=self._path.parent) as scratch:
                saving.save(scratch, self._step)
        except OSError as error:
            raise ParameterError(f"{self.name} cannot be written: {error.strerror}") from error

    def _not_finite(self) -> set[Node]:
        """The variables that the step writes, and that now hold a NaN or an infinity."""
        written = (variable for variable, _ in self._step._specification.explicit.updates)
        return {node for node in written if not np.isfinite(node.attrs["variable"].read()).all()}

    def write(self, progress: Mapping[str, Any]) -> None:
        """Save, unless something else than a checked step, such as `assign`, has spoiled a value."""

        def write() -> None:
            if names := sorted(node.name or f"a {node.op.name}" for node in self._not_finite() - self._unbounded):
                raise GraphError(f"{names[0]} is not finite, so {self.name} was left as it was")
            saving.write(self._path, self._step, progress)

        self._team.from_first(write)

    def _content(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ParameterError(f"{self.name} cannot be read: {error.strerror}") from error

    def read(self) -> tuple[dict[str, Any], Callable[[], None]] | None:
        """The progress in the file, if there is one, and what gives the step the file's values but for its keys."""
        if (content := self._team.from_first(self._content)) is None:
            return None
        own: Specification = self._step._specification
        with own.owner().as_current():
            function, progress = saving.read(content, self.name)
        if progress is None or not isinstance(function, Function):
            raise ParameterError(
                f"{self.name} does not say where its run was: to train it further, fit bc.load(path) without resume"
            )
        saved = function._specification
        for ours, theirs in zip(_outline(own), _outline(saved), strict=False):
            if ours != theirs:
                raise ParameterError(f"{self.name} is of another step: it has {theirs} where this one has {ours}")
        pairs: Any = zip(optimizers_of(own.optimizer), optimizers_of(saved.optimizer), strict=True)
        loaders = [state_dicts.prepared(ours, theirs.state_dict()) for ours, theirs in pairs]

        def load() -> None:
            keys, values = random_keys(own), read_all(_variables(_model_nodes(saved)))
            write_all(
                {x: value for x, value in zip(_variables(_model_nodes(own)), values, strict=True) if x not in keys}
            )
            for loader in loaders:
                loader()

        return progress, load
