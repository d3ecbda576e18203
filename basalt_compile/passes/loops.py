"""The two passes that know of loops: one brings their guards out, and the last sets their bodies apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from basalt_compile.errors import GraphError
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import effects, reductions, views
from basalt_compile.ops.lowered import RESULT, with_results
from basalt_compile.ops.scan import FINAL, LOOP, STACKED, STEP_VARIABLE, Invariants, Loop, free_variables
from basalt_compile.passes.access import is_literal
from basalt_compile.passes.computation import Check, Computation, Options
from basalt_compile.passes.copies import separate_results


@dataclass(frozen=True, eq=False)
class ClosedBody:
    """One step, as a computation of its own.

    Its inputs are the carries, then the items, then the invariants, and the loop has an operand for each. Its outputs
    are the next carries, then what is stacked, and the loop has a result for each.
    """

    step: Computation
    carries: int
    sequences: int
    length: Size
    reverse: bool


def _results(loop: Node) -> list[tuple[Shape, dtypes.DType]]:
    body = loop.attrs["body"]
    outputs = enumerate(body.step.outputs)
    return [(y.shape if index < body.carries else (body.length, *y.shape), y.dtype) for index, y in outputs]


STEP_INPUT = Op("step_input", Family.LEAF, infer=lambda name, shape, dtype: (shape, dtype), unique=True)
CLOSED_LOOP = with_results("scan", _results, dense=None)


def step_variables(computation: Computation) -> frozenset[Node]:
    """The leaves that change from step to step."""
    return frozenset(node for node in walk.ordered(computation.roots) if node.op is STEP_VARIABLE)


def lift_guards(computation: Computation) -> Computation:
    """Turn each guard on a value of a step into a check, after the loop, that it held at every step."""
    if not step_variables(computation):
        return computation
    if any(map(free_variables, computation.roots)):
        raise GraphError("a value of a loop's step is used outside the loop: make it an output of the step")
    new: dict[Node, Node] = {}
    beneath: dict[Node, list[Check]] = {}  # the checks that still wait for their loop
    lifted: list[Check] = []
    for node in walk.ordered(computation.roots):
        operands = [new[x] for x in node.inputs]
        counted = node.inputs[:1] if node.op is STACKED else node.inputs
        waiting = list(dict.fromkeys(check for x in counted for check in beneath[x]))
        new[node] = walk.rebuilt(node, new)
        if node.op is effects.GUARD and free_variables(operands[1]):
            new[node] = operands[0]
            waiting.append(Check(operands[1], **node.attrs))
        elif node.op is LOOP:
            loop = Loop.of(new[node])
            own = {check: check.holds for check in waiting if free_variables(check.holds) & loop.variables}
            new[node] = replace(loop, outputs=[*loop.outputs, *own.values()]).node
            waiting = [
                replace(check, holds=reductions.all(STACKED.make(new[node], check.holds))) if check in own else check
                for check in waiting
            ]
            lifted += [check for check in waiting if not free_variables(check.holds)]
        beneath[node] = [check for check in waiting if free_variables(check.holds)]
    plain = computation.with_roots([new[root] for root in computation.roots])
    return replace(plain, checks=(*lifted, *plain.checks))


def _stored_beneath(node: Node) -> Node | None:
    """The memory that an invariant shows. A step keeps the views over it, and what is spelled out in the C."""
    node = views.unviewed(node)
    return None if is_literal(node) or node.op.family is Family.VIRTUAL else node


def _close(node: Node, results: Sequence[Node], options: Options) -> tuple[ClosedBody, list[Node], dict[Node, int]]:
    """The body that computes these results and nothing else, the loop's operands, and each result's number."""
    loop, invariants = Loop.of(node), Invariants(node)
    stacked = [y for y in results if y.op is STACKED]
    live = sorted(y.attrs["index"] for y in results if y.op is FINAL)
    while True:
        roots = [*(loop.following[index] for index in live), *(y.inputs[1] for y in stacked)]
        inside, captured = invariants.split(roots)
        used = set(inside)
        if not (more := [index for index, x in enumerate(loop.carries) if x in used and index not in live]):
            break
        live = sorted(live + more)
    operands = {loop.carries[index]: loop.initial[index] for index in live}
    operands |= {item: x for item, x in zip(loop.items, loop.sequences, strict=True) if item in used}
    names = dict.fromkeys(operands, "item") | {loop.carries[index]: "carry" for index in live}
    operands |= {x: x for x in map(_stored_beneath, captured) if x is not None}
    inputs = {
        x: x
        if x.op.family is Family.LEAF and x not in names
        else STEP_INPUT.make(name=names.get(x, x.op.name), shape=x.shape, dtype=x.dtype)
        for x in operands
    }
    step = close_loops(Computation(tuple(inputs.values()), tuple(walk.substitute(roots, inputs))), options)
    body = ClosedBody(separate_results(step, options), len(live), len(names) - len(live), loop.length, loop.reverse)
    numbers = {y: live.index(y.attrs["index"]) for y in results if y.op is FINAL}
    return body, list(operands.values()), numbers | {y: len(live) + index for index, y in enumerate(stacked)}


def close_loops(computation: Computation, options: Options) -> Computation:
    """Afterwards a loop's operands are only what it reads from outside, and all of its results come from one run."""
    order = walk.ordered(computation.roots)
    if not any(node.op is LOOP for node in order):
        return computation
    needed = set(computation.roots)
    results: dict[Node, list[Node]] = {}
    closed: dict[Node, tuple[ClosedBody, list[Node], dict[Node, int]]] = {}
    for node in filter(needed.__contains__, reversed(order)):
        if node.op in (FINAL, STACKED):
            results.setdefault(node.inputs[0], []).insert(0, node)
            needed.add(node.inputs[0])
        elif node.op is LOOP:
            closed[node] = _close(node, results[node], options)
            needed.update(closed[node][1])
        else:
            needed.update(node.inputs)

    new: dict[Node, Node] = {}
    for node in filter(needed.__contains__, order):
        if node.op in (FINAL, STACKED):
            new[node] = RESULT.make(new[node.inputs[0]], index=closed[node.inputs[0]][2][node])
        elif node.op is LOOP:
            body, operands, _ = closed[node]
            new[node] = CLOSED_LOOP.make(*(new[x] for x in operands), body=body)
        else:
            new[node] = node.with_inputs([new[x] for x in node.inputs])
    return computation.with_roots([new[root] for root in computation.roots])
