"""What the first pass does about sizes: it names those that depend on data, and finds the layer of a requirement."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from basalt_compile.graph import sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import leaves
from basalt_compile.passes.computation import Computation, Finding


def name_sizes(computation: Computation) -> Computation:
    """Give each size that depends on data a plain name, and make its count a root. Later passes see only names.

    A name is the size's label; the second with a label is `label_2`, in the order in which they are computed.
    """
    order = walk.ordered(computation.roots)
    if not any(node.counts for node in order):
        return computation
    names = walk.dimension_names([*order, *computation.inputs])
    dims: dict[str, Size] = {}
    findings = []
    for size in walk.found_sizes(order):
        choices = itertools.chain([size.label], (f"{size.label}_{number}" for number in itertools.count(2)))
        names.add(name := next(choice for choice in choices if choice not in names))
        known = size.most is not None and all(each in dims for each in sizes.found_in(size.most))
        findings.append(Finding(name, size.source, walk.resized(size.most, dims) if known else None))
        dims[size] = sizes.named(name)
    listed = replace(computation, found=tuple(findings))
    return listed.with_roots(walk.substitute(listed.roots, {}, dims))


def nearest_layers(order: Sequence[Node]) -> dict[Node, str]:
    """For nodes in their order, the name of the layer whose weights come last before each, or else no text."""
    nearest: dict[Node, tuple[int, str]] = {}
    for node in order:
        if node.name and node.op is not leaves.INPUT and node.rank:
            nearest[node] = 0, node.name.rpartition(".")[0] or node.name
        elif before := [nearest[operand] for operand in node.inputs if operand in nearest]:
            distance, name = min(before, key=lambda pair: pair[0])
            nearest[node] = distance + 1, name
    return {node: nearest[node][1] if node in nearest else "" for node in order}
