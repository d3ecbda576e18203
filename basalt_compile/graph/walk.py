"""Walks over a graph. None is recursive, so depth is no limit."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Found, Size, Symbolic


def ordered(roots: Iterable[Node], stop_at: Container[Node] = ()) -> list[Node]:
    """Every node that the roots need, operands and counts first. The order depends only on the graph's structure."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if node in done:
            continue
        if expanded or node in stop_at:
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs + node.counts) if operand not in done)
    return list(done)


def rebuilt(
    node: Node, new: Mapping[Node, Node], inputs: Sequence[Node] | None = None, dims: Mapping[str, Size] | None = None
) -> Node:
    """A node over the new versions of its counts and, unless others are given, its operands; and with some `dims`."""
    inputs = [new[operand] for operand in node.inputs] if inputs is None else inputs
    if not dims and (not node.counts or all(new.get(count, count) is count for count in node.counts)):
        return node.with_inputs(inputs)

    def value_of(name: str) -> Size:
        if dims and name in dims:
            return dims[name]
        if isinstance(name, Found):
            name = Found(new.get(name.source, name.source), name.label, map_sizes(name.most, change))
        return sizes.named(name)

    change = sizes.replacer(value_of)
    attrs = {key: map_sizes(value, change) for key, value in node.attrs.items()}
    return node.with_inputs(inputs) if attrs == node.attrs else node.op.make(*inputs, **attrs)


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node], stop_at: Container[Node] = ()) -> list[Node]:
    """Rebuild a graph from its leaves up. `rule` sees each node with its operands already rewritten."""
    new: dict[Node, Node] = {}
    for node in ordered(roots, stop_at):
        new[node] = node if node in stop_at else rule(rebuilt(node, new))
    return [new[root] for root in roots]


def map_sizes(value: Any, change: Callable[[Size], Size]) -> Any:
    """An attribute with `change` applied to each symbolic size in it."""
    if isinstance(value, Symbolic):
        return change(value)
    return tuple(map_sizes(item, change) for item in value) if isinstance(value, tuple) else value


def resized(value: Any, dims: Mapping[str, Size]) -> Any:
    """A shape or an attribute with some named dimensions replaced by other sizes."""
    return map_sizes(value, lambda size: sizes.substitute(size, dims))


def substitute(
    roots: Sequence[Node], replacements: Mapping[Node, Node], dims: Mapping[str, Size] | None = None
) -> list[Node]:
    """The graph with some nodes replaced by others, and some named dimensions by other sizes."""
    new = dict(replacements)
    for node in ordered(roots, stop_at=replacements):
        if node not in new:
            new[node] = rebuilt(node, new, dims=dims)
    return [new[root] for root in roots]


def found_sizes(order: Sequence[Node]) -> list[Found]:
    """The sizes that depend on data among nodes in their order, each after those that it needs."""
    position = {node: index for index, node in enumerate(order)}
    names = (name for name in dimension_names(node for node in order if node.counts) if isinstance(name, Found))
    return sorted(names, key=lambda name: (position.get(name.source, -1), name.label))


def dimension_names(nodes: Iterable[Node]) -> set[str]:
    """The named dimensions in the shapes and attributes of these nodes."""
    names: set[str] = set()

    def note(size: Size) -> Size:
        names.update(sizes.names_in(size))
        return size

    for node in nodes:
        map_sizes((node.shape, *node.attrs.values()), note)
    return names
