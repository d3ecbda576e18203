"""What a graph's integer inputs and outputs stand for, kept in the graph so that a saved copy knows it too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from basalt_compile.graph import dtypes, rules, walk
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.ops import leaves
from basalt_compile.ops.composite import like_first


class Quantization(NamedTuple):
    """A code stands for `(code - zero_point) * scale`."""

    scale: float
    zero_point: int


def _valid(x: Node, codes: Node, scale: Node, zero: Node) -> None:
    rules.expect(all(each.op is leaves.CONSTANT and not each.rank for each in (scale, zero)), "it takes two numbers")
    rules.expect(scale.dtype == dtypes.FLOAT32 and zero.dtype == codes.dtype, "the operands' dtypes do not suit it")
    rules.expect(codes.dtype.kind in "iu", "the codes must be integers")


# The operands are a value that is passed through, some codes, their scale and their zero point.
WITH_SCALE = Op(
    "with_scale", Family.EFFECT, like_first, lambda x, *_: x, lambda g, y, *_: (g, None, None, None), valid=_valid
)


def _plain(node: Node) -> Node:
    while node.op.family is Family.EFFECT:
        node = node.inputs[0]
    return node


def quantizations_of(codes: Iterable[Node], roots: Iterable[Node]) -> list[Quantization | None]:
    """The scale and the zero point, if any, that the graph beneath these roots gives each node."""
    given = {
        _plain(node.inputs[1]): Quantization(*(each.attrs["data"].array.item() for each in node.inputs[2:]))
        for node in walk.ordered(roots)
        if node.op is WITH_SCALE
    }
    return [given.get(_plain(node)) for node in codes]
