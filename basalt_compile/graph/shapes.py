"""Shapes and axes: reading them from users, and fitting them together."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import sizes
from basalt_compile.graph.sizes import Size, Symbolic

Shape: TypeAlias = tuple[Size, ...]
Axes: TypeAlias = int | Sequence[int] | None


@dataclass(frozen=True)
class Requirement:
    """A fact about sizes that could not be proved, and is checked by a call: left == right, or left >= right.

    `words` tell the user of it: text, and between that sizes and shapes, which a call can give as numbers.
    """

    left: Size
    relation: str
    right: Size
    words: str | tuple[str | Size | Shape, ...]
    layer: str = ""  # the nearest one before it

    def _told(self, value_of: Callable[[Size], Size]) -> str:
        def text(part: str | Size | Shape) -> str:
            return (
                part
                if isinstance(part, str)
                else str(tuple(map(value_of, part)) if isinstance(part, tuple) else value_of(part))
            )

        return self.words if isinstance(self.words, str) else "".join(map(text, self.words))

    @property
    def reason(self) -> str:
        """Its words, for any sizes."""
        return self._told(lambda size: size)

    def holds(self, value_of: Callable[[Size], int]) -> bool:
        """Whether it is met, given the values of sizes."""
        left, right = value_of(self.left), value_of(self.right)
        return left == right if self.relation == "==" else left >= right

    def failure(self, dims: Mapping[str, int]) -> str:
        """Its words, in the numbers of a call that does not meet it."""
        place = f" after the layer {self.layer}" if self.layer else ""
        names = sizes.names_in(self.left) | sizes.names_in(self.right)
        given = ", ".join(f"{name} = {size}" for name, size in dims.items() if name in names)
        return f"{self._told(lambda size: sizes.substitute(size, dims))}{place}, where {given}"


def unmet(requirements: Iterable[Requirement], dims: Mapping[str, int]) -> Requirement | None:
    """The first requirement that these dimensions do not meet. Those on other dimensions are passed over."""
    value_of, known = sizes.evaluator(dims), set(dims)
    for each in requirements:
        if sizes.names_in(each.left) <= known and sizes.names_in(each.right) <= known and not each.holds(value_of):
            return each
    return None


def check_met(requirements: Iterable[Requirement], dims: Mapping[str, int]) -> None:
    """Refuse dimensions that a computation does not accept."""
    if failed := unmet(requirements, dims):
        raise ShapeError(failed.failure(dims))


def as_integer(value: Any, what: str) -> int:
    """`value` as an int; `what` names it in the error."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise ParameterError(f"{what} must be an integer, not {value!r}")


def as_size(value: Any) -> Size:
    """An integer, a name or a symbolic size, as a size."""
    if isinstance(value, Symbolic):
        return sizes.plain(value)
    if isinstance(value, str) and value:
        return sizes.named(value)
    return as_integer(value, "a size that is not a dimension's name (such as 'batch')")


def as_sizes(value: Any) -> Shape:
    """One size or several, as a tuple. Negative ones are let through."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(as_size(size) for size in (value if several else (value,)))


def as_shape(value: Any) -> Shape:
    """One size or several, as a shape."""
    shape = as_sizes(value)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ShapeError(f"the shape {shape} has a negative size: give a size that varies a name, such as 'batch'")
    return shape


def is_static(shape: Iterable[Size]) -> bool:
    """Whether every size is a number."""
    return all(isinstance(size, int) for size in shape)


def as_axis(axis: Any, rank: int, op: str) -> int:
    """An axis counted from either end, as counted from the first."""
    index = as_integer(axis, f"{op}: the axis")
    if not -rank <= index < rank:
        raise ShapeError(f"{op}: there is no axis {index} in a tensor of rank {rank}")
    return index % rank


def as_axes(axes: Axes, rank: int, op: str) -> tuple[int, ...]:
    """Distinct axes in the order given; None means all."""
    if axes is None:
        return tuple(range(rank))
    result = tuple(as_axis(axis, rank, op) for axis in (axes if isinstance(axes, Iterable) else (axes,)))
    if len(set(result)) != len(result):
        raise ShapeError(f"{op}: an axis is repeated in {axes}")
    return result


def replaced(shape: Shape, axis: int, *new: Size) -> Shape:
    """`shape` with the size at `axis` replaced by any number of others."""
    return (*shape[:axis], *new, *shape[axis + 1 :])


def unify(candidates: Iterable[Size]) -> Size | None:
    """The size that stands for several that must be equal, or None if they provably differ."""
    distinct = list(dict.fromkeys(candidates))
    if len(distinct) == 1:
        return distinct[0]
    if any(isinstance(a - b, int) for index, a in enumerate(distinct) for b in distinct[:index]):
        return None
    return min(distinct, key=sizes.complexity)


def broadcast(*shapes: Shape) -> Shape | None:
    """NumPy's broadcast of shapes, or None. A literal 1 stretches, and so does a slice of one; a name never does."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        given = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        if len(set(given)) > 1:
            given = [size for size in given if not sizes.is_single(size)] or given
        size = unify(given or [1])
        if size is None:
            return None
        result.append(size)
    return tuple(result)


def dense_strides(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous row-major array."""
    strides: list[Size] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
