"""Checks on a whole graph. Shapes and dtypes are checked earlier, as each node is built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from basalt_compile.errors import GraphError, OutOfMemoryError, UnsupportedError
from basalt_compile.graph import shapes, sizes, walk
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node, is_too_large
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Found, Symbolic

MAX_NODES = 1_000_000


def input_dimensions(inputs: Sequence[Node]) -> tuple[str, ...]:
    """The named dimensions that the inputs' shapes give, in order of first appearance."""
    names = (size.name for node in inputs for size in node.shape if isinstance(size, Symbolic))
    return tuple(dict.fromkeys(name for name in names if name))


def given_dimensions(nodes: Iterable[Node]) -> set[str]:
    """The named dimensions of these nodes that inputs must give, since they do not depend on data."""
    return {name for name in walk.dimension_names(nodes) if not isinstance(name, Found)}


def validate(inputs: Sequence[Node], roots: Sequence[Node]) -> None:
    """Refuse a graph whose roots cannot be computed from these inputs."""
    for index, node in enumerate(inputs):
        if node.op.name != "input":
            raise GraphError(f"input {index} is a {node.op.name}, not a tensor made by input()")
        if node.counts:
            raise GraphError(f"the input {node.name!r} has a size that depends on data: give that axis a name")
    if repeated := [name for name, count in Counter(node.name for node in inputs).items() if count > 1]:
        raise GraphError(f"two inputs are named {repeated[0]!r}: give each its own name, and list it once")
    nodes, listed = walk.ordered(roots), set(inputs)
    if len(nodes) > MAX_NODES:
        raise UnsupportedError(f"the graph has {len(nodes)} nodes, over the limit of {MAX_NODES}")
    if missing := [repr(node.name) for node in nodes if node.op.name == "input" and node not in listed]:
        raise GraphError(f"the result depends on {', '.join(missing)}, missing from the inputs")
    if unknown := given_dimensions([*nodes, *inputs]) - set(input_dimensions(inputs)):
        raise GraphError(f"no input has an axis named {min(unknown)!r}, so its size cannot be known")


def varying_tensors(roots: Sequence[Node]) -> list[tuple[Shape, DType]]:
    """Each shape and dtype whose size is known only when a function is called."""
    return list({(node.shape, node.dtype): None for node in walk.ordered(roots) if not shapes.is_static(node.shape)})


def check_bytes(tensors: Iterable[tuple[Shape, DType]], dims: Mapping[str, int]) -> None:
    """Refuse dimensions that take a tensor over the limit. Even one that is never stored would overflow C's indices."""
    value_of = sizes.evaluator(dims)
    for named, dtype in tensors:
        shape = tuple(map(value_of, named))
        if is_too_large(tuple(map(abs, shape)), dtype):
            raise OutOfMemoryError(
                f"a tensor of shape {named} would be {shape}, over the limit of 2**47 bytes: use smaller inputs"
            )
