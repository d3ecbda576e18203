"""Named sizes as users see them.

Inside the compiler, `==` on sizes asks whether they are the same expression. A user who writes `x.shape[0] == 1` asks
about the value, which only a call knows, so the answer is a tensor.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from basalt_compile.errors import GraphError
from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size, Symbolic, plain
from basalt_compile.ops import arithmetic


def _arithmetic(operator: Callable[[Any, Any], Size]) -> Callable[..., Any]:
    return lambda self, other: self._like(operator(plain(self), plain(other)))


def _sign(size: Size) -> tuple[int, ...]:
    """The signs that a size is not proved to lack."""
    ruled_out = {-1: [size], 0: [size - 1, -size - 1], 1: [-size]}
    return tuple(sign for sign, proofs in ruled_out.items() if not any(map(sizes.never_negative, proofs)))


def _comparison(compare: Callable[[Any, Any], Node], *true_of: int) -> Callable[..., Any]:
    """A comparison that holds for these signs of the difference."""

    def method(self: Dimension, other: Any) -> Any:
        if not isinstance(other, Symbolic | numbers.Real):
            return NotImplemented
        if isinstance(other, Symbolic | numbers.Integral):
            outcomes = {sign in true_of for sign in _sign(plain(self) - plain(other))}
            if len(outcomes) == 1:
                return outcomes.pop()
        return self._as_tensor(compare(plain(self), plain(other)))

    return method


_equal, _not_equal = _comparison(arithmetic.equal, 0), _comparison(arithmetic.not_equal, -1, 1)


class Dimension(Symbolic):
    """A size that each call decides. A comparison is a bool if it holds for all calls or none, and else a tensor."""

    __slots__ = ("_as_tensor",)

    def __init__(self, size: Symbolic, as_tensor: Callable[[Node], Any]) -> None:
        super().__init__(size.terms)
        self._as_tensor = as_tensor

    def _like(self, size: Size) -> Size:
        return Dimension(size, self._as_tensor) if isinstance(size, Symbolic) else size

    def __eq__(self, other: object) -> Any:
        return other == self.name if isinstance(other, str) else _equal(self, other)

    def __ne__(self, other: object) -> Any:
        return other != self.name if isinstance(other, str) else _not_equal(self, other)

    def __bool__(self) -> bool:
        if 0 in _sign(plain(self)):
            raise GraphError(f"the size {self} differs between calls, so it has no truth value: choose with where()")
        return True

    def __neg__(self) -> Size:
        return self._like(-plain(self))

    def __hash__(self) -> int:
        """A set or a dict compares hashes first, so it would say that the size is none of its numbers."""
        raise GraphError(f"the size {self} differs between calls, so it cannot be looked up: compare it with ==")

    __lt__, __le__ = _comparison(arithmetic.less, -1), _comparison(arithmetic.less_equal, -1, 0)
    __gt__, __ge__ = _comparison(arithmetic.greater, 1), _comparison(arithmetic.greater_equal, 0, 1)
    __add__ = __radd__ = _arithmetic(Symbolic.__add__)
    __mul__ = __rmul__ = _arithmetic(Symbolic.__mul__)
    __sub__, __rsub__ = _arithmetic(Symbolic.__sub__), _arithmetic(Symbolic.__rsub__)
    __floordiv__, __rfloordiv__ = _arithmetic(Symbolic.__floordiv__), _arithmetic(Symbolic.__rfloordiv__)
    __mod__, __rmod__ = _arithmetic(Symbolic.__mod__), _arithmetic(Symbolic.__rmod__)
