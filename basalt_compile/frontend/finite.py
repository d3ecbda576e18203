"""The checks that keep training from writing a value that is not finite. A call makes them all before any write."""

from __future__ import annotations

from collections.abc import Iterable

from basalt_compile import program
from basalt_compile.errors import ErrorCode
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import effects, reductions, views
from basalt_compile.ops.arithmetic import isfinite
from basalt_compile.passes.computation import Check, Computation
from basalt_compile.passes.effects import collect_effects


def refusal(cause: str) -> str:
    """The message for a step that was not taken."""
    return f"{cause}, so nothing was updated: check the data for NaN and huge values, or lower the learning rate"


def unless(holds: Node, cause: str) -> Check:
    """The check that refuses a step, for this cause, unless a single bool is true."""
    return Check(views.reshape(holds, ()), ErrorCode.GRAPH_ERROR, refusal(cause))


def finite_loss(loss: Node) -> Check:
    """The check that the loss is finite."""
    return unless(isfinite(loss), "the loss is not finite")


def spoiled(variable: Node) -> str:
    """The cause for refusing a variable's next value."""
    return f"the next value of {variable.name or f'a {variable.op.name}'} is not finite"


def stay_finite(updates: Iterable[tuple[Node, Node]]) -> list[Check]:
    """Checks that no finite element stops being so. Each value is computed whole, and copied to its variable later."""
    return [
        unless(reductions.all(isfinite(value) | ~isfinite(variable)), spoiled(variable))
        for variable, value in updates
        if dtypes.is_float(variable.dtype)
    ]


def running_statistics(inputs: tuple[Node, ...], roots: Iterable[Node]) -> dict[Node, Node]:
    """The floating-point states that the layers of a graph update by themselves, with their next values."""
    computation = Computation(inputs, tuple(roots))
    if not any(node.op is effects.WITH_UPDATE for node in walk.ordered(computation.outputs)):
        return {}
    updates = collect_effects(computation, program.current_options()).updates
    return {state: value for state, value in updates if dtypes.is_float(state.dtype)}
