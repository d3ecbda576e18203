"""Broadcasting as model files mean it: a size that each call decides stretches if it turns out to be 1.

That takes a copy, so it is only for where sizes with different names meet. Sizes that are computed from names, as those
of a skip connection are, must be equal.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.ops import indexing, leaves, views

ATTENTION_RANK = 4  # from which operands may be attention's scores and a mask


def _joint(names: Iterable[str]) -> Size:
    """The largest of some named dimensions, but 0 if one is. As a quotient, it is a single term in other sizes."""
    each: list[Size] = [sizes.named(name) for name in sorted(names)]
    if len(each) == 1:
        return each[0]
    present = sizes.product(1 - 1 // (size + 1) for size in each)
    return functools.reduce(sizes.maximum, each) // sizes.maximum(present, 0)


def _is_free(size: Size) -> bool:
    return isinstance(size, Symbolic) and not sizes.found_in(size) and size == _joint(sizes.names_in(size))


def stretched(x: Node, axis: int, size: Size, reason: str) -> Node:
    """`x` with this size along an axis, where it must have the same or 1."""
    if (had := x.shape[axis]) in (size, 1):
        return x
    single = 1 // had
    steps = views.assume_shape(leaves.iota(had + single * (size - had)), (size,), f"{reason}: axis {axis}")
    return indexing.GATHER.make(x, steps * (1 - single), axis=axis)


def _targets(given: Sequence[Shape]) -> dict[int, Size]:
    """For each axis on which a free size meets another size, counted from the end, the result's."""
    rank = max(map(len, given))
    # A mask, which has fewer axes that are not 1, has no say: stretching the scores would hide that this is attention.
    filled = [sum(size != 1 for size in shape) for shape in given]
    targets: dict[int, Size] = {}
    for axis in range(-rank, 0):
        met = [(shape[axis], count) for shape, count in zip(given, filled, strict=True) if len(shape) >= -axis]
        distinct = {size for size, _ in met if size != 1}
        numbers = [size for size in distinct if isinstance(size, int)]
        if (
            len(distinct) < 2
            or len(numbers) > 1
            or not all(isinstance(size, int) or _is_free(size) for size in distinct)
        ):
            continue
        most = max(count for size, count in met if size != 1)
        leading = (size for size, count in met if size != 1 and (count == most or rank < ATTENTION_RANK))
        targets[axis] = numbers[0] if numbers else _joint(frozenset[str]().union(*map(sizes.names_in, leading)))
    return targets


def together(operands: Sequence[Node], reason: str, shape: Shape = ()) -> tuple[list[Node], Shape]:
    """The operands of an elementwise operation, and any shape that they are to fill, with free sizes made to agree."""
    nodes, wanted = list(operands), list(shape)
    for axis, size in _targets([shape, *(x.shape for x in nodes)]).items():
        nodes = [stretched(x, x.rank + axis, size, reason) if x.rank >= -axis else x for x in nodes]
        if len(wanted) >= -axis:
            wanted[axis] = size
    return nodes, tuple(wanted)
