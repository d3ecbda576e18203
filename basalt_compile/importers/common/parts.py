"""Parts of a tensor along one axis, as views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from basalt_compile.graph import shapes
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import slicing, views


def cut(x: Node, axis: int, lengths: Sequence[Size]) -> list[Node]:
    """`x` in consecutive parts of these lengths."""
    reason = f"the parts {list(lengths)} must fill the axis"
    x = views.assume_shape(x, shapes.replaced(x.shape, axis, sum(lengths)), reason)
    starts = itertools.accumulate(lengths, initial=0)
    return [views.slice_axis(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def picked(x: Node, axis: int, index: int, shape: Shape) -> Node:
    """What a gather gives for indices of this shape that hold one known index."""
    return views.reshape(slicing.getitem(x, (*[slice(None)] * axis, index)), shapes.replaced(x.shape, axis, *shape))
