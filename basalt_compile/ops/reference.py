"""A graph's meaning in NumPy. It serves folding, checks and tests; no compiled function ever falls back on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.graph import sizes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Symbolic
from basalt_compile.ops import scan

Apply = Callable[[Node, Sequence[Array], Mapping[str, int]], Array]


def apply(node: Node, operands: Sequence[Array], dims: Mapping[str, int]) -> Array:
    """One node's value, from those of its operands."""
    assert node.op.reference is not None, f"{node} has no value"
    attrs = {key: walk.map_sizes(value, lambda size: sizes.evaluate(size, dims)) for key, value in node.attrs.items()}
    with np.errstate(all="ignore"):
        return np.asarray(node.op.reference(*operands, **attrs)).astype(node.dtype, copy=False)


def _loop_results(
    node: Node, results: Sequence[Node], values: Mapping[Node, Array], dims: Mapping[str, int], apply: Apply
) -> dict[Node, Array]:
    loop = scan.Loop.of(node)
    stacks = {y: np.empty(walk.resized(y.shape, dims), y.dtype) for y in results if y.op is scan.STACKED}
    roots, carries = [*loop.following, *(y.inputs[1] for y in stacks)], [values[x] for x in loop.initial]
    outside = {x: values[x] for x in scan.Invariants(node).split(roots)[1]}
    outside |= {x: value for x, value in values.items() if x.serial in scan.free_variables(node)}
    for step in range(sizes.evaluate(loop.length, dims))[:: -1 if loop.reverse else 1]:
        items = {item: values[x][step, ...] for item, x in zip(loop.items, loop.sequences, strict=True)}
        found = _computed(roots, outside | items | dict(zip(loop.carries, carries, strict=True)), dims, apply)
        carries = found[: len(carries)]
        for stack, value in zip(stacks.values(), found[len(carries) :], strict=True):
            stack[step] = value
    return stacks | {y: carries[y.attrs["index"]] for y in results if y.op is scan.FINAL}


def _computed(
    outputs: Sequence[Node], given: Mapping[Node, Array], dims: Mapping[str, int], apply: Apply
) -> list[Array]:
    """What depends on a step variable that is not given is left to its loop."""
    values, bound = dict(given), {node.serial for node in given}
    order = [x for x in walk.ordered(outputs, stop_at=given) if x not in given and scan.free_variables(x) <= bound]
    for node in order:
        if node.counts:
            dims = {**dims, **{name: int(values[name.source]) for name in walk.found_sizes([node])}}
        if node.op is scan.LOOP:
            values |= _loop_results(node, [y for y in order if y.inputs[:1] == (node,)], values, dims, apply)
        elif node not in values:
            values[node] = apply(node, [values[operand] for operand in node.inputs], dims)
    return [values[node] for node in outputs]


def evaluate(
    outputs: Sequence[Node], feeds: Mapping[Node, Any], apply: Apply = apply, found: Sequence[tuple[str, Node]] = ()
) -> list[Array]:
    """The outputs' values in inference, given those of the inputs, or of any other nodes. `apply` gives each node's.

    `found` has the count of each size that depends on data and has been given a plain name.
    """
    values = {node: np.asarray(value, node.dtype) for node, value in feeds.items()}
    dims = {
        size.name: length
        for node, value in values.items()
        for size, length in zip(node.shape, value.shape, strict=True)
        if isinstance(size, Symbolic) and size.name
    }
    for name, count in found:
        dims[name] = int(_computed([count], values, dims, apply)[0])
    return _computed(outputs, values, dims, apply)
