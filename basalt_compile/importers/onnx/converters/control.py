"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from basalt_compile.errors import ErrorCode, ParameterError, ShapeError, UnsupportedError
from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.common.branches import MAX_UNROLLED, only_if
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call, Value, describe
from basalt_compile.ops import assembly, effects, leaves, selection, views
from basalt_compile.ops.arithmetic import equal, maximum, where
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.scan import scan

MAX_IDLE = 1 << 16  # the trip count of a loop that data may end early, since it still runs every step


def _truth(condition: Node) -> bool | None:
    value = known.value(views.reshape(condition, ()))
    return None if value is None else bool(value)


def _alike(a: Value, b: Value) -> bool:
    return isinstance(a, Node) and isinstance(b, Node) and (a.shape, a.dtype) == (b.shape, b.dtype)


def _outer_nodes(call: Call) -> set[Node]:
    return {value for value in call.scope.values.values() if isinstance(value, Node)}


def _branch(call: Call, name: str) -> list[Value] | None:
    """A branch's results, unless it makes sense only for other sizes."""
    try:
        return call.subgraph(call[name])
    except ShapeError:
        return None


def _can_choose(yes: Value, no: Value) -> bool:
    return isinstance(yes, Node) and isinstance(no, Node) and (yes.rank, yes.dtype) == (no.rank, no.dtype)


def _chosen(condition: Node, yes: Node, no: Node) -> Node:
    """One of two tensors of one rank. If their sizes differ, it is cut from the two laid end to end."""
    if yes.shape == no.shape:
        return where(condition, yes, no)
    (taken,) = known.sizes_or_data(cast(condition, dtypes.INT64), "the condition")
    taken = selection.found(taken, "branch", 1) if isinstance(taken, Node) else taken
    shape = tuple(b + taken * (a - b) for a, b in zip(yes.shape, no.shape, strict=True))
    both = assembly.concatenate([views.reshape(x, (x.count,)) for x in (yes, no)])
    return views.reshape(views.slice_axis(both, 0, (1 - taken) * yes.count, sizes.product(shape)), shape)


def _assumed(call: Call, holds: Size, branches: Sequence[list[Value] | None]) -> list[Value] | None:
    """For a test of sizes that decides a rank: the branch that fits the model, in calls whose sizes choose it.

    Where the model declares no rank, that is the first, which is the squeeze in what PyTorch writes.
    """
    declared = [call.scope.declared.get(name) for name in call.node.output]
    names = ", ".join(sorted(sizes.names_in(holds)))
    reason = f"{describe(call.node)} takes the branch that was not imported: fix {names} with dims="
    for results, truth in zip(branches, (holds, 1 - holds), strict=True):
        if results is None or not all(isinstance(x, Node) for x in results):
            continue
        if all(not shape or len(shape) == x.rank for x, shape in zip(results, declared, strict=False)):
            return [effects.guard(x, equal(truth, 1), reason, ErrorCode.SHAPE_MISMATCH) for x in results]
    return None


@converter("If")
def _if(call: Call, condition: Node) -> list[Value]:
    if (truth := _truth(condition)) is not None:
        return call.subgraph(call["then_branch" if truth else "else_branch"])
    yes, no = _branch(call, "then_branch"), _branch(call, "else_branch")
    condition = views.reshape(condition, ())
    if yes is not None and no is not None and len(yes) == len(no) and all(map(_can_choose, yes, no)):
        outer = _outer_nodes(call)
        pairs = zip(only_if(condition, yes, outer), only_if(~condition, no, outer), strict=True)
        return [_chosen(condition, *pair) for pair in pairs]
    (holds,) = known.sizes_or_data(cast(condition, dtypes.INT64), "the condition")
    if isinstance(holds, Node) or (results := _assumed(call, holds, [yes, no])) is None:
        raise known.not_known(condition, "the condition, since the branches do not give tensors of the same ranks,")
    return results


def _step(call: Call, inputs: Sequence[Node], carries: Sequence[Node], first: int = 0) -> list[Node]:
    """The body's results as one step of a loop in C, where the next carries are those from `first` on."""
    results, outer = call.subgraph(call["body"], inputs), _outer_nodes(call)
    if len(results) < first + len(carries):
        raise ParameterError(f"its body has {len(results)} outputs, but needs at least {first + len(carries)}")
    if not all(isinstance(result, Node) for result in results) or not all(map(_alike, carries, results[first:])):
        raise UnsupportedError("a value that is carried from step to step changes its shape, or is not a tensor")
    if any(node.op is effects.WITH_UPDATE and node not in outer for node in walk.ordered(results, stop_at=outer)):
        raise UnsupportedError("its body draws random numbers")
    return results


def _as_declared(call: Call, position: int, scalar: Node) -> Node:
    """Some exporters give the step's number and its condition an axis."""
    formal = call["body"].input[position : position + 1]
    return views.reshape(scalar, [1 for value in formal for _ in value.type.tensor_type.shape.dim])


def _loop_in_c(call: Call, count: Size, condition: Node | None, initial: Sequence[Value]) -> list[Value]:
    if not all(isinstance(value, Node) for value in initial):
        raise UnsupportedError("a value that is carried from step to step is not a tensor")
    true = leaves.constant(True)
    start = views.reshape(condition or true, ())
    count = 0 if _truth(start) is False else count

    def body(carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        running, *values = carries
        given = [_as_declared(call, 0, items[0]), _as_declared(call, 1, true), *values]
        again, *results = _step(call, given, values, first=1)
        if count == 0 or (_truth(start) and _truth(again)):
            return [running, *results[: len(values)]], results[len(values) :]
        endless = count > MAX_IDLE if isinstance(count, int) else sizes.found_in(count)
        if len(results) > len(values) or condition is None or endless:
            raise UnsupportedError("the number of its steps depends on the data")
        results = only_if(running, [running & views.reshape(again, ()), *results], _outer_nodes(call))
        return [where(running, *pair) for pair in zip(results, carries, strict=True)], []

    last, stacked = scan(body, [start, *initial], [leaves.iota(count)])
    return [*last[1:], *stacked]


def _loop_unrolled(call: Call, count: int | None, condition: Node | None, values: Sequence[Value]) -> list[Value]:
    true = leaves.constant(True)
    again = condition or true
    steps: list[list[Node]] = []
    while count is None or len(steps) < count:
        if (truth := _truth(again)) is None:
            raise known.not_known(again, "the condition of each step")
        if not truth and condition is None and count is not None:
            raise UnsupportedError("its body ends it though it has no condition, which runtimes read in different ways")
        if not truth:
            break
        if len(steps) == MAX_UNROLLED:
            raise UnsupportedError(f"it must be written out step by step, but has over {MAX_UNROLLED} steps")
        given = [_as_declared(call, 0, leaves.scalar(len(steps), dtypes.INT64)), _as_declared(call, 1, true), *values]
        again, *results = call.subgraph(call["body"], given)
        values = results[: len(values)]
        steps.append(results[len(values) :])
    return [*values, *(assembly.stack(column) for column in zip(*steps, strict=True))]


@converter("Loop")
def _loop(call: Call, trips: Node | None = None, condition: Node | None = None, *initial: Value) -> list[Value]:
    if trips is None:
        return _loop_unrolled(call, None, condition, initial)
    count = known.lengths(maximum(views.reshape(trips, ()), 0), "the trip count")[0]
    try:
        return _loop_in_c(call, count, condition, initial)
    except (UnsupportedError, ShapeError):
        # With each step's number and carries at hand, shapes and conditions that depend on them become known.
        return _loop_unrolled(
            call, known.fixed(count, "the trip count of a loop whose steps differ"), condition, initial
        )


def _each(call: Call, name: str, count: int) -> list[int]:
    values = list(call.get(name, [0] * count))
    if len(values) != count:
        raise ParameterError(f"{name} needs {count} entries, but has {len(values)}")
    return values


def _scanned(call: Call, initial: Sequence[Node], sequences: Sequence[Node], directions: str) -> list[Node]:
    def body(carries: Sequence[Node], items: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        results = _step(call, [*carries, *items], carries)
        return results[: len(carries)], results[len(carries) :]

    pairs = zip(sequences, _each(call, directions, len(sequences)), strict=True)
    last, stacked = scan(body, initial, [views.flip(x, 0) if backwards else x for x, backwards in pairs])
    return [*last, *stacked]


def _carried(call: Call, inputs: Sequence[Node]) -> int:
    if not 0 < call["num_scan_inputs"] <= len(inputs):
        raise ParameterError(f"num_scan_inputs is {call['num_scan_inputs']}, but it has {len(inputs)} inputs")
    return len(inputs) - int(call["num_scan_inputs"])


@converter("Scan", since=8)
def _scan_by_rows(call: Call, lengths: Node | None, *inputs: Node) -> list[Node]:
    if lengths is not None:
        raise UnsupportedError("sequence_lens is not supported, since it leaves part of the outputs undefined")
    carried = _carried(call, inputs)
    return scan(lambda _, row: ([], _scanned(call, row[:carried], row[carried:], "directions")), [], inputs)[1]


@converter("Scan", since=9)
def _scan(call: Call, *inputs: Node) -> list[Node]:
    carried = _carried(call, inputs)
    axes = _each(call, "scan_input_axes", len(inputs) - carried)
    sequences = [views.moveaxis(x, axis, 0) for x, axis in zip(inputs[carried:], axes, strict=True)]
    results = _scanned(call, inputs[:carried], sequences, "scan_input_directions")
    axes, directions = (_each(call, f"scan_output_{name}", len(results) - carried) for name in ("axes", "directions"))
    stacked = zip(results[carried:], axes, directions, strict=True)
    return results[:carried] + [views.moveaxis(views.flip(y, 0) if back else y, 0, axis) for y, axis, back in stacked]
