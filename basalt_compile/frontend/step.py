"""All that one call does: a graph in one mode, its updates, and an optimizer's step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from basalt_compile import program
from basalt_compile.errors import ParameterError
from basalt_compile.frontend import finite
from basalt_compile.frontend.leaves import constant
from basalt_compile.frontend.tensor import StoredTensor, lift, node_of
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.ops import effects, leaves, reductions, views
from basalt_compile.ops.arithmetic import equal, isfinite, where
from basalt_compile.ops.elementwise import cast
from basalt_compile.passes.computation import Check, Computation


class Step(NamedTuple):
    """Next values, the checks that keep them finite, and with accumulation whether this call changes the weights."""

    updates: dict[Node, Node]
    checks: list[Check]
    due: Node | None = None


class Follower(Protocol):
    """What has an optimizer's settings written into it."""

    def _respecify(self) -> None:
        """Take the settings as they are now."""


class Stepping(Protocol):
    """What `compile` needs of an optimizer."""

    parameters: list[StoredTensor]
    accumulation_steps: int
    _state: Any

    @property
    def param_groups(self) -> Sequence[Any]:
        """The parameters in groups, each with its settings and its `rate`."""

    @property
    def accumulated(self) -> int:
        """How many calls' gradients are waiting for the next step."""

    def _step(self, gradients: Mapping[Node, Node]) -> Step:
        """The step of these parameters and of the optimizer's state."""


class Averaging(Protocol):
    """What `compile` needs of an average of the weights."""

    def _averages(self, following: Mapping[Node, Node]) -> dict[Node, Node]:
        """Its next values, given those of the model."""


Optimizing: TypeAlias = Stepping | Sequence[Stepping | Averaging]


def members_of(optimizer: Optimizing | None) -> list[Any]:
    """The optimizers and averages in the argument `optimizer`."""
    return [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]


def optimizers_of(optimizer: Optimizing | None) -> list[Stepping]:
    """The optimizers alone."""
    return [member for member in members_of(optimizer) if hasattr(member, "_step")]


def parameters_of(optimizer: Optimizing | None) -> list[StoredTensor]:
    """The parameters of all the optimizers."""
    return [tensor for member in optimizers_of(optimizer) for tensor in member.parameters]


def groups_of(optimizer: Optimizing | None) -> list[Any]:
    """The parameter groups of all the optimizers."""
    return [group for member in optimizers_of(optimizer) for group in member.param_groups]


def follow(optimizer: Optimizing | None, follower: Follower) -> None:
    """Have `follower` told when a setting that it has built in changes."""
    for member in optimizers_of(optimizer):
        member._state.followers.add(follower)


def check_optimizer(optimizer: Optimizing) -> Optimizing:
    """`optimizer`, if it is one; or as a tuple, if it is several that can share a step."""
    for member in members_of(optimizer):
        if isinstance(member, type):
            raise ParameterError(f"optimizer must be an object, such as {member.__name__}(parameters, lr), not a class")
        if not hasattr(member, "_step") and not hasattr(member, "_averages"):
            kind = f"{type(member).__module__}.{type(member).__name__}"
            raise ParameterError(f"optimizer must be one from basalt_compile.optim, or a list of them, not {kind}")
    if len(counts := {member.accumulation_steps for member in optimizers_of(optimizer)}) != 1:
        raise ParameterError(
            f"the optimizers of one step must have the same accumulation_steps, not {sorted(counts)}"
            if counts
            else "a step needs an optimizer: give an average beside one, as in optimizer=[adamw, average]"
        )
    seen = set()
    for tensor in parameters_of(optimizer):
        if tensor in seen:
            raise ParameterError(f"{tensor.name or 'a parameter'} belongs to more than one optimizer")
        seen.add(tensor)
    return tuple(optimizer) if isinstance(optimizer, list) else optimizer


def step_of(optimizer: Optimizing, gradients: Mapping[Node, Node], others: Mapping[Node, Node]) -> Step:
    """The step of each optimizer, and then of each average. `others` is what else the call writes."""
    updates: dict[Node, Node] = {}
    checks, due = list[Check](), None
    for member in optimizers_of(optimizer):
        if own := {x._node: gradients[x._node] for x in member.parameters if x._node in gradients}:
            step = member._step(own)
            updates, checks, due = updates | step.updates, checks + step.checks, due or step.due
    following = {**others, **updates}
    for member in members_of(optimizer):
        if hasattr(member, "_averages"):
            updates |= only_if(due, member._averages(following))
    return Step(updates, checks, due)


def only_if(due: Node | None, updates: Mapping[Node, Node]) -> dict[Node, Node]:
    """Updates that leave their variables as they are in the calls that only accumulate."""
    return {variable: where(due, value, variable) if due else value for variable, value in updates.items()}


@lift
def _next_value(variable: Node, value: Node) -> Node:
    name = variable.name or "a variable"
    if not leaves.is_variable(variable):
        raise ParameterError(f"only a state or a parameter can be updated, not {variable}")
    if dtypes.computing(variable.dtype).kind != dtypes.computing(value.dtype).kind:
        raise ParameterError(f"{name} is {variable.dtype}, but its update is {value.dtype}: convert it with astype")
    stored = cast(value, variable.dtype)
    if dtypes.promote(value.dtype, variable.dtype) != variable.dtype:
        fits = isfinite(stored) | ~isfinite(value) if dtypes.is_float(value.dtype) else equal(stored, value)
        message = f"{name} is {variable.dtype}, which cannot hold its next value: make it {value.dtype}"
        stored = effects.guard(stored, reductions.all(fits), message)
    return views.assume_shape(stored, variable.shape, f"the update of {name}")


def checked_updates(updates: Mapping[Any, Any] | None) -> dict[Node, Node]:
    """The user's updates, each in the dtype and shape of its variable."""
    if not isinstance(updates, Mapping | None):
        raise ParameterError(f"updates must map states to their next values, but is a {type(updates).__name__}")
    checked = {}
    for key, value in (updates or {}).items():
        variable = node_of(key, "each key of updates")
        if isinstance(value, int | float | np.generic | np.ndarray):
            what = f"the update of {variable.name or 'a variable'}"
            value = constant(dtypes.to_stored(value, variable.dtype, what), variable.dtype)
        checked[variable] = _next_value(key, value)._node
    return checked


def build_computation(
    plain: Computation, optimizer: Optimizing | None, trained: Sequence[Node], training: bool
) -> Computation:
    """All that one call does: a computation whose modes are chosen, the optimizer's step, and the checks on both."""
    changes = dict(plain.updates)
    trains = optimizer is not None or any(variable.op is leaves.PARAMETER for variable in changes)
    checks = finite.stay_finite(plain.updates) if trains else []
    statistics = finite.running_statistics(plain.inputs, plain.roots) if trains or training else {}
    checks += finite.stay_finite(statistics.items())
    if optimizer is not None:
        if not plain.outputs:
            raise ParameterError("with an optimizer, the first output must be the loss")
        steps, bounded, _ = step_of(optimizer, program.loss_gradients(plain.outputs[0], trained), statistics | changes)
        if shared := changes.keys() & steps.keys():
            raise ParameterError(f"the optimizer updates {shared.pop().name or 'a parameter'}, so `updates` cannot too")
        changes |= steps
        checks = [finite.finite_loss(plain.outputs[0]), *bounded, *checks]
    return Computation(plain.inputs, plain.outputs, tuple(changes.items()), tuple(checks))
