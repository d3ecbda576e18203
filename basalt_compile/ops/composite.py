"""Primitives that exist for the sake of their gradient, which is cheaper or steadier than that of their parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Shape


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Composite(Op):
    """`expand(*inputs, **attrs)` builds the same value from other primitives, none of them an effect."""

    expand: Callable[..., Node]


def like_first(x: Node, *others: Node, **attrs: Any) -> tuple[Shape, DType]:
    """The shape rule of a primitive whose result is like its first operand."""
    return x.shape, x.dtype


def composite(
    name: str,
    expand: Callable[..., Node],
    *,
    reference: Callable[..., Any],
    gradient: Callable[..., Any] | None,
    valid: Callable[..., None] | None = None,
    infer: Callable[..., tuple[Shape, DType]] = like_first,
) -> Composite:
    """Declare a composite primitive. With no gradient of its own, it has that of its parts."""
    return Composite(name, Family.COMPOSITE, infer, reference, gradient, valid=valid, expand=expand)
