"""What a primitive's `valid` rule is written with. `Op.make` trusts its caller, but a saved file's nodes are checked.

A rule is called as the primitive is made. Its parameters say which operands and attributes there are, and their
annotations give the types. What the primitive's `requires` lists is checked by the compiler, and need not be repeated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from basalt_compile.graph import dtypes
from basalt_compile.graph.node import MAX_RANK, MAX_TENSOR_BYTES, Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Symbolic

MAX_TERMS = 4096  # of a size, and of the product of a shape's sizes
RECORDS: dict[str, type] = {}

Kind = TypeVar("Kind", bound=type)


class DamageError(Exception):
    """Something in a file is not as `save` would have written it."""


def expect(condition: object, problem: str) -> None:
    """Refuse the file unless the condition holds."""
    if not condition:
        raise DamageError(problem)


def record(kind: Kind) -> Kind:
    """Declare a frozen dataclass that attributes may hold. Its fields are checked against their annotations."""
    RECORDS[kind.__name__] = kind
    return kind


def check_shape(shape: Sequence[Any]) -> None:
    """Refuse sizes that are negative, that C could not multiply, or that would take too long to multiply here."""
    numbers = [size for size in shape if not isinstance(size, Symbolic)]
    expect(len(shape) <= MAX_RANK, f"a shape has over {MAX_RANK} axes")
    expect(all(size >= 0 for size in numbers), "a size is negative")
    expect(math.prod(filter(None, numbers)) <= MAX_TENSOR_BYTES, "a shape is too large")
    terms = math.prod(len(size.terms) for size in shape if isinstance(size, Symbolic))
    expect(terms <= MAX_TERMS, f"the sizes of a shape multiply to over {MAX_TERMS} terms")


def check_axis(x: Node, axis: int) -> None:
    """Refuse an axis that `x` does not have."""
    expect(0 <= axis < x.rank, f"there is no axis {axis} in {x.shape}")


def check_alike(a: Node, b: Node) -> None:
    """Refuse two values that cannot stand for each other."""
    expect((a.shape, a.dtype) == (b.shape, b.dtype), f"{a} and {b} differ")


def check_broadcast(x: Node, shape: Shape) -> None:
    """Refuse an operand that is not exactly of this shape, apart from sizes of 1."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    expect(x.rank <= len(shape) and all(had in (1, size) for had, size in pairs), f"{x} does not fill {shape}")


def check_computable(*operands: Node) -> None:
    """Refuse operands of several dtypes, or of one that is only for storage."""
    found = {operand.dtype for operand in operands}
    expect(len(found) == 1 and found.isdisjoint(dtypes.NARROW_FLOATS), "the operands' dtypes do not suit it")


def check_floats(x: Node) -> None:
    """Refuse an operand that is not float32 or float64."""
    expect(x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64), f"it does not take {x.dtype}")


def check_reduction(x: Node, *, axes: tuple[int, ...]) -> None:
    """Refuse axes that are not those of `x`, in order, and an `x` that cannot be computed with."""
    check_computable(x)
    expect(list(axes) == sorted(set(axes) & set(range(x.rank))), f"{axes} are not axes of {x.shape}, in order")


def check_float_reduction(x: Node, *, axes: tuple[int, ...]) -> None:
    """The same, for a primitive that takes only floats."""
    check_floats(x)
    check_reduction(x, axes=axes)
