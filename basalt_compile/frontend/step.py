"""All that one call does: a graph in one mode, its updates, and an optimizer's step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from basalt_compile import program
from basalt_compile.errors import ParameterError
from basalt_compile.frontend import finite
from basalt_compile.frontend.leaves import constant
from basalt_compile.frontend.tensor import StoredTensor, lift, node_of
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.ops import effects, leaves, reductions, views
from basalt_compile.ops.arithmetic import equal, isfinite
from basalt_compile.ops.elementwise import cast
from basalt_compile.passes.computation import Check, Computation


class Optimizing(Protocol):
    """What `compile` needs of an optimizer."""

    parameters: list[StoredTensor]
    lr: float

    def _step(self, gradients: Mapping[Node, Node]) -> tuple[dict[Node, Node], list[Check]]:
        """The next values of these parameters and of the optimizer's state, and the checks that keep them finite."""


def check_optimizer(optimizer: Optimizing) -> Optimizing:
    """`optimizer`, if it is one."""
    if isinstance(optimizer, type):
        raise ParameterError(f"optimizer must be an object, such as {optimizer.__name__}(parameters, lr), not a class")
    if not hasattr(optimizer, "_step"):
        raise ParameterError(f"optimizer must be one from basalt_compile.optim, not {type(optimizer).__name__}")
    return optimizer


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
    if trains or training:
        checks += finite.stay_finite(finite.running_statistics(plain.inputs, plain.roots).items())
    if optimizer is not None:
        if not plain.outputs:
            raise ParameterError("with an optimizer, the first output must be the loss")
        steps, bounded = optimizer._step(program.loss_gradients(plain.outputs[0], trained))
        if shared := changes.keys() & steps.keys():
            raise ParameterError(f"the optimizer updates {shared.pop().name or 'a parameter'}, so `updates` cannot too")
        changes |= steps
        checks = [finite.finite_loss(plain.outputs[0]), *bounded, *checks]
    return Computation(plain.inputs, plain.outputs, tuple(changes.items()), tuple(checks))
