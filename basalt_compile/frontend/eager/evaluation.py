"""Computing values, and the gradients of their parameters."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile import autodiff
from basalt_compile.errors import GraphError
from basalt_compile.frontend import finite
from basalt_compile.frontend.eager import forms, values
from basalt_compile.frontend.eager.programs import Programs
from basalt_compile.frontend.eager.values import Value
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.native.context import Context
from basalt_compile.native.variable import Variable, write_all
from basalt_compile.ops import arithmetic, views
from basalt_compile.passes.computation import Computation

# A longer chain, such as a running total of losses, is computed in pieces, which often share one program.
MAX_OPERATIONS = 256

PROGRAMS = Programs()
GRADIENTS: weakref.WeakKeyDictionary[Variable, Array] = weakref.WeakKeyDictionary()


def _unknown_operands(value: Value) -> Sequence[Value]:
    return value.operands if value.array is None else ()


def _run(
    context: Context,
    numbers: Mapping[Value, int],
    computed: Sequence[Value],
    wanted: Sequence[Value],
    extra: tuple[Any, Sequence[Array], Callable[[Mapping[Value, Node], list[Node]], list[Node]]] | None = None,
) -> list[Array]:
    """Compute some of the numbered values from the rest, keep the wanted ones, and apply their updates.

    `extra` adds outputs, which are returned: what identifies them, their own inputs, and how to build them.
    """
    key, more_inputs, build = extra or (None, (), None)
    inside = set(computed)
    given = [value for value in numbers if value not in inside]
    updating = [value for value in computed if value.updates]
    asked = len(wanted)
    if updating:
        needed = (operand for value in updating for update in value.updates for operand in update.operands)
        wanted = list(dict.fromkeys([*wanted, *(value for value in needed if value in inside)]))
    pattern = [
        (value.form, *[numbers[x] for x in value.operands]) if value in inside else value.spec for value in numbers
    ]

    def describe() -> Computation:
        inputs = forms.stand_ins([value.spec for value in given] + [(a.shape, a.dtype) for a in more_inputs])
        nodes = values.composed(numbers, dict(zip(given, inputs, strict=False)))
        more_outputs = build(nodes, inputs[len(given) :]) if build else []
        return Computation(tuple(inputs), (*(nodes[value] for value in wanted), *more_outputs))

    structure = (tuple(pattern), tuple([numbers[value] for value in wanted]), key)
    arrays: list[Any] = [value.array for value in given]
    results = PROGRAMS.run(context, structure, describe, [*arrays, *more_inputs])
    for value, array in zip(wanted, results, strict=False):
        if value.array is None:
            value.array = array
    if updating:
        _apply_updates(updating, results[:asked], context)
    return results[len(wanted) :]


def _apply_updates(updating: Sequence[Value], seen: Sequence[Array], context: Context) -> None:
    """Write every next value, or none if one is not finite. That is an error, unless the results `seen` show it too."""
    with values.tape_of(context).lock:
        updates = [update for value in updating for update in value.updates]
        for value in updating:
            value.updates = ()
        latest: dict[Node, Array] = {}
        for state, form, operands in updates:
            node = values.node_for(state)
            old = values.data(latest[node]) if node in latest else values.snapshot(node)
            new = Value(form.spec, None, form, [old if operand is state else operand for operand in operands])
            before, latest[node] = read([old, new], context)
            if (np.isfinite(before) & ~np.isfinite(latest[node])).any():
                if all(np.isfinite(array).all() for array in seen):
                    raise GraphError(finite.refusal(finite.spoiled(node)))
                return
        write_all({node.attrs["variable"]: array for node, array in latest.items()})


def read(roots: Sequence[Value], context: Context) -> list[Array]:
    """The elements of some values. They are kept, and must not be changed."""
    context.check_open()
    if unknown := [value for value in dict.fromkeys(roots) if value.array is None]:
        numbers = values.ordered(unknown, _unknown_operands)
        # Another thread may compute one of these meanwhile; it is then computed twice.
        computed = [value for value in numbers if value.array is None]
        if len(computed) <= MAX_OPERATIONS:
            _run(context, numbers, computed, unknown)
        else:
            _read_in_pieces(computed, unknown, context)
    arrays: list[Any] = [value.array for value in roots]
    return arrays


def _read_in_pieces(computed: Sequence[Value], roots: Sequence[Value], context: Context) -> None:
    last_use = {operand: index for index, value in enumerate(computed) for operand in value.operands}
    last_use |= dict.fromkeys(roots, len(computed) + MAX_OPERATIONS)
    for start in range(0, len(computed), MAX_OPERATIONS):
        end = start + MAX_OPERATIONS
        read([value for value in computed[start:end] if last_use[value] >= end], context)


def backward(loss: Value, context: Context) -> None:
    """Add the gradient of a scalar to that of each parameter beneath it. The same call computes the scalar."""
    context.check_open()
    tape = values.tape_of(context)
    recorded = tape.values
    numbers = values.ordered([loss], lambda value: value.operands if value in recorded else ())
    computed: list[Value] = []
    given: list[Value] = []
    snapshots: dict[Variable, list[Value]] = {}
    for value in numbers:
        (computed if value.form and value in recorded else given).append(value)
        if value.form is None and value.differentiable and value.node:
            snapshots.setdefault(value.node.attrs["variable"], []).append(value)
    trained = [variable for variable in snapshots if not variable.frozen]
    if not trained:
        raise GraphError(
            "backward: the tensor depends on no parameter that is not frozen, or was made before the graph was cleared"
        )
    read(given, context)

    def build(nodes: Mapping[Value, Node], earlier: list[Node]) -> list[Node]:
        wrt = [nodes[value] for variable in trained for value in snapshots[variable]]
        shares, totals = iter(autodiff.gradients(nodes[loss], wrt)), []
        for variable, so_far in zip(trained, before, strict=True):
            terms = [next(shares) or views.zeros_like(nodes[value]) for value in snapshots[variable]]
            totals.append(arithmetic.add_all(terms if so_far is None else [earlier.pop(0), *terms]))
        return totals

    with tape.lock:
        before = [GRADIENTS.get(variable) for variable in trained]
        groups = [tuple([numbers[value] for value in snapshots[variable]]) for variable in trained]
        key = (*groups, *[array is None for array in before])
        extra = (key, [array for array in before if array is not None], build)
        results = _run(context, numbers, computed, [loss] if computed else [], extra)
        for variable, array in zip(trained, results, strict=True):
            GRADIENTS[variable] = array
