"""Variables, branches and loops. A variable's handle is a constant: its place among the model's names."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.common.branches import MAX_UNROLLED, only_if
from basalt_compile.importers.tflite.reading import damaged, pick
from basalt_compile.importers.tflite.registry import converter
from basalt_compile.importers.tflite.scope import Call
from basalt_compile.ops import leaves, views
from basalt_compile.ops.arithmetic import not_equal, where


@converter("VAR_HANDLE", on_codes=True)
def _handle(call: Call) -> Node:
    name = b"/".join(filter(None, (call["Container"], call["SharedName"]))).decode(errors="replace")
    return leaves.scalar(call.conversion.handles.setdefault(name, len(call.conversion.handles)), dtypes.INT32)


def _name(call: Call, handle: Node) -> str:
    return pick(list(call.conversion.handles), known.integers(views.reshape(handle, ()), "a handle")[0], "variable")


@converter("READ_VARIABLE", on_codes=True)
def _read(call: Call, handle: Node) -> Node:
    if (name := _name(call, handle)) not in call.conversion.latest:
        raise damaged(f"the variable {name!r} is read before it has a value")
    return call.conversion.latest[name]


@converter("ASSIGN_VARIABLE", on_codes=True)
def _assign(call: Call, handle: Node, value: Node) -> list[Node]:
    if (name := _name(call, handle)) not in call.conversion.variables:
        call.conversion.declare(name, name, np.zeros((), value.dtype), value.shape)
    call.conversion.assign(name, value)
    return []


@converter("CALL_ONCE")
def _call_once(call: Call) -> list[Node]:
    """What it assigns is what the variables start from."""
    conversion = call.conversion
    if call.scope.depth or conversion.updates():
        raise UnsupportedError("it must come before anything else that writes a variable")
    call.subgraph("InitSubgraphIndex", [])
    for key, value in conversion.updates().items():
        name = str(conversion.variables[key].state.name)
        conversion.declare(key, name, known.array(value, "a variable's start"), value.shape)
    return []


def _truth(condition: Node) -> Node:
    scalar = views.reshape(condition, ())
    return scalar if scalar.dtype == dtypes.BOOL else not_equal(scalar, 0)


@converter("IF", on_codes=True)
def _if(call: Call, condition: Node, *inputs: Node) -> list[Node]:
    """Where the data decides, both branches run, and one's results and writes are kept."""
    conversion, holds = call.conversion, _truth(condition)
    if (truth := known.value(holds)) is not None:
        return call.subgraph("ThenSubgraphIndex" if truth else "ElseSubgraphIndex", inputs)
    before, branches = conversion.latest, []
    outer = set(walk.ordered([*inputs, *before.values()]))
    for option, taken in (("ThenSubgraphIndex", holds), ("ElseSubgraphIndex", ~holds)):
        conversion.latest = dict(before)
        results = call.subgraph(option, inputs)
        branches.append(only_if(taken, [*results, *conversion.latest.values()], outer))
    yes, no = ([(x.shape, x.dtype) for x in branch] for branch in branches)
    if yes != no or conversion.variables.keys() != before.keys():
        raise known.not_known(condition, "the condition, since the branches do not give tensors of the same shapes,")
    merged = [a if a is b else where(holds, a, b) for a, b in zip(*branches, strict=True)]
    conversion.latest = dict(zip(before, merged[len(results) :], strict=True))
    return merged[: len(results)]


@converter("WHILE", on_codes=True)
def _while(call: Call, *initial: Node) -> list[Node]:
    """It is written out step by step, since what a converted loop collects changes its shape as it goes."""
    values = list(initial)
    for _ in range(MAX_UNROLLED + 1):
        condition = pick(call.subgraph("CondSubgraphIndex", values), 0, "output")
        if not known.array(_truth(condition), "the condition of each step"):
            return values
        values = call.subgraph("BodySubgraphIndex", values)
    raise UnsupportedError(f"it must be written out step by step, but has over {MAX_UNROLLED} steps")
