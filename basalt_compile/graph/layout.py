"""Where a value's elements lie in memory: an offset and strides, in elements."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from basalt_compile.graph import shapes, sizes
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size


@dataclass(frozen=True)
class Layout:
    """A strided walk over a buffer."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def dense(shape: Shape) -> Layout:
        """The row-major layout of a whole buffer."""
        return Layout(shape, shapes.dense_strides(shape))

    @property
    def count(self) -> Size:
        """The number of steps in the walk."""
        return sizes.product(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the walk visits consecutive elements."""
        return self.coalesced().strides in ((), (1,))

    def select(self, axes: Iterable[int]) -> Layout:
        """The walk over these axes, in this order."""
        chosen = list(axes)
        return Layout(tuple(self.shape[a] for a in chosen), tuple(self.strides[a] for a in chosen), self.offset)

    def coalesced(self) -> Layout:
        """The same walk over as few axes as possible. Equal walks have equal coalesced layouts."""
        shape: list[Size] = []
        strides: list[Size] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if strides and strides[-1] == size * stride:
                shape[-1], strides[-1] = shape[-1] * size, stride
            else:
                shape.append(size)
                strides.append(stride)
        return Layout(tuple(shape), tuple(strides), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        """The walk that repeats this one to fill `shape`."""
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return Layout(shape, (0,) * (len(shape) - len(strides)) + tuple(strides), self.offset)

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same walk over other axes, if strides can express it."""
        flat = self.coalesced()
        if flat.strides in ((), (0,), (1,)) or self.count == 0:
            step = flat.strides[0] if flat.strides else 0
            return Layout(shape, tuple(stride * step for stride in shapes.dense_strides(shape)), self.offset)
        runs = list(zip(flat.shape, flat.strides, strict=True))
        strides: list[Size] = []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs:
                return None
            length, stride = runs.pop()
            rest = sizes.exact_quotient(length, size)
            if rest is None:
                return None
            strides.append(stride)
            if rest != 1:
                runs.append((rest, stride * size))
        return None if runs else Layout(shape, tuple(reversed(strides)), self.offset)

    def cuts(self) -> frozenset[Size]:
        """The step counts after which the walk jumps. A loop nest follows it if it has an axis ending at each."""
        return frozenset(shapes.dense_strides(self.coalesced().shape))

    def memory_order(self) -> tuple[int, ...] | None:
        """The axes from outermost in memory to innermost, or None if the walk seems to visit an element twice."""
        slots = [axis for axis, size in enumerate(self.shape) if size != 1]
        steps = {axis: abs(sizes.estimate(self.strides[axis])) for axis in slots}
        order, covered = list(range(len(self.shape))), 1
        for axis in sorted(slots, key=lambda axis: (steps[axis], -axis)):
            if steps[axis] < covered:
                return None
            order[slots.pop()] = axis
            covered += steps[axis] * (sizes.estimate(self.shape[axis]) - 1)
        return tuple(order)


def axes_between(cuts: Iterable[Size]) -> Shape | None:
    """The loop nest, outermost axis first, with an axis ending at each cut; None unless each cut divides the next."""
    distinct: Sequence[Size] = list({1, *cuts})
    chain = sorted(distinct, key=lambda cut: sum(sizes.exact_quotient(cut, other) is not None for other in distinct))
    axes = []
    for inner, outer in itertools.pairwise(chain):
        if (size := sizes.exact_quotient(outer, inner)) is None:
            return None
        axes.append(size)
    return tuple(reversed(axes))
