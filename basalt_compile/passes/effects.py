"""The first passes: they leave a graph of plain values, with its checks, updates and requirements listed beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from basalt_compile.errors import GraphError, ShapeError
from basalt_compile.graph import sizes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.shapes import Requirement
from basalt_compile.ops import effects
from basalt_compile.ops.composite import Composite
from basalt_compile.passes.computation import Check, Computation, Options
from basalt_compile.passes.loops import lift_guards
from basalt_compile.passes.sizes import name_sizes, nearest_layers


def choose_mode(roots: Sequence[Node], training: bool) -> list[Node]:
    """The graph with dropout, batch norm and their kin in one mode."""

    def rule(node: Node) -> Node:
        if node.op is not effects.BY_MODE:
            return node
        switch = node.attrs["switch"]
        return node.inputs[0 if training and not (switch and switch.pinned) else 1]

    return walk.rewrite(roots, rule)


def _requirements(nodes: Sequence[Node]) -> Iterator[tuple[Node, Requirement]]:
    for node in nodes:
        yield from ((node, requirement) for requirement in (node.op.requires(node) if node.op.requires else ()))
    first = {size: node for node in reversed(nodes) for size in node.shape if not isinstance(size, int)}
    for size, node in reversed(first.items()):
        yield node, Requirement(size, ">=", 0, (f"{node.op.name}: the shape would be ", node.shape))


def _unproved(nodes: Sequence[Node]) -> tuple[Requirement, ...]:
    kept: dict[tuple[sizes.Size, str], tuple[Node, Requirement]] = {}
    for node, requirement in _requirements(nodes):
        excess = requirement.left - requirement.right
        if excess == 0 or (requirement.relation == ">=" and sizes.never_negative(excess)):
            continue
        if isinstance(excess, int):
            raise ShapeError(requirement.reason)
        kept.setdefault((excess, requirement.relation), (node, requirement))
    layers = nearest_layers(nodes) if kept else {}
    return tuple(replace(requirement, layer=layers[node]) for node, requirement in kept.values())


def collect_effects(computation: Computation, options: Options) -> Computation:
    """Move guards and updates out of the graph, name the sizes that depend on data, and list what must hold."""
    checks: list[Check] = []
    updates: dict[Node, list[Node]] = {}

    def rule(node: Node) -> Node:
        if node.op is effects.GUARD:
            checks.append(Check(node.inputs[1], **node.attrs))
        elif node.op is effects.WITH_UPDATE:
            updates.setdefault(node.inputs[1], []).append(node.inputs[2])
        return node.inputs[0] if node.op.family is Family.EFFECT else node

    plain = lift_guards(computation).rewritten(rule)
    for variable, _ in plain.updates:
        if variable in updates:
            raise GraphError(f"{variable.name or 'a state'} updates by itself, so it cannot be in `updates` too")
    chained = []
    for variable, values in updates.items():
        # A layer that is applied twice updates its state twice, the second time from the first's result.
        value, *later = dict.fromkeys(values)
        if later and variable in walk.ordered(plain.outputs):
            raise GraphError(
                f"{variable.name or 'a state'} is read and updated by a graph that is applied twice in one function: "
                "call the function twice"
            )
        for step in later:
            (value,) = walk.substitute([step], {variable: value})
        chained.append((variable, value))
    plain = replace(
        plain,
        updates=(*plain.updates, *chained),
        checks=tuple(dict.fromkeys([*checks, *plain.checks])),  # a bad index is named before the loss that it spoils
    )
    plain = name_sizes(plain)
    return replace(plain, requirements=_unproved(walk.ordered([*plain.inputs, *plain.roots])))


def expand_composites(computation: Computation, options: Options) -> Computation:
    """Replace each composite primitive by its parts."""

    def rule(node: Node) -> Node:
        if not isinstance(node.op, Composite):
            return node
        return walk.rewrite([node.op.expand(*node.inputs, **node.attrs)], rule, stop_at=node.inputs)[0]

    return computation.rewritten(rule)
