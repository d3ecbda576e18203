"""All that one call does: a graph in one mode, its updates, and an optimizer's step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from basalt_compile import program
from basalt_compile.errors import ErrorCode, ParameterError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.leaves import constant
from basalt_compile.frontend.tensor import StoredTensor, lift, node_of
from basalt_compile.graph.node import Node
from basalt_compile.ops import arithmetic, leaves, views
from basalt_compile.ops.elementwise import cast
from basalt_compile.passes.computation import Check, Computation
from basalt_compile.passes.effects import choose_mode


class Optimizing(Protocol):
    """What `compile` needs of an optimizer."""

    parameters: list[StoredTensor]

    def _updates(self, gradients: Mapping[Node, Node]) -> dict[Node, Node]:
        """The next value of each parameter that has a gradient, and of the optimizer's own state."""


def check_optimizer(optimizer: Optimizing) -> Optimizing:
    """`optimizer`, if it is one."""
    if isinstance(optimizer, type):
        raise ParameterError(f"optimizer must be an object, such as {optimizer.__name__}(parameters, lr), not a class")
    if not hasattr(optimizer, "_updates"):
        raise ParameterError(f"optimizer must be one from basalt_compile.optim, not {type(optimizer).__name__}")
    return optimizer


def finite_loss(loss: Node) -> Check:
    """The check that keeps a training step from spreading NaN through the weights."""
    message = "the loss is not finite, so nothing was updated: check the data for NaN, or lower the learning rate"
    return Check(views.reshape(arithmetic.isfinite(loss), ()), ErrorCode.GRAPH_ERROR, message)


@lift
def _next_value(variable: Node, value: Node) -> Node:
    name = variable.name or "a variable"
    if not leaves.is_variable(variable):
        raise ParameterError(f"only a state or a parameter can be updated, not {variable}")
    if variable.dtype.kind != value.dtype.kind:
        raise ParameterError(f"{name} is {variable.dtype}, but its update is {value.dtype}: convert it with astype")
    return views.assume_shape(cast(value, variable.dtype), variable.shape, f"the update of {name}")


def checked_updates(updates: Mapping[Any, Any] | None) -> dict[Node, Node]:
    """The user's updates, each in the dtype and shape of its variable."""
    if not isinstance(updates, Mapping | None):
        raise ParameterError(f"updates must map states to their next values, but is a {type(updates).__name__}")
    checked = {}
    for key, value in (updates or {}).items():
        variable = node_of(key, "each key of updates")
        plain = isinstance(value, int | float | np.generic | np.ndarray)
        checked[variable] = _next_value(key, constant(value, variable.dtype) if plain else value)._node
    return checked


def build_computation(
    graph: Graph, optimizer: Optimizing | None, updates: Mapping[Node, Node], training: bool
) -> Computation:
    """All that one call does: the graph in one mode, the user's updates, and the optimizer's step."""
    roots = choose_mode([*graph._output_nodes, *updates.values()], training)
    count = len(graph.outputs)
    outputs, changes, checks = roots[:count], dict(zip(updates, roots[count:], strict=True)), []
    if optimizer is not None:
        if not outputs:
            raise ParameterError("with an optimizer, the first output must be the loss")
        steps = optimizer._updates(program.trainable_gradients(outputs[0], [p._node for p in optimizer.parameters]))
        if shared := changes.keys() & steps.keys():
            raise ParameterError(f"the optimizer updates {shared.pop().name or 'a parameter'}, so `updates` cannot too")
        changes |= steps
        checks.append(finite_loss(outputs[0]))
    return Computation(graph._input_nodes, tuple(outputs), tuple(changes.items()), tuple(checks))
