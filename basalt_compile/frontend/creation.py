"""Tensors made from a shape, which may have named dimensions: zeros, ones and random draws.

A compiled function draws anew in each call, in inference too. A tensor that is read keeps one draw.
"""

from __future__ import annotations

from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.leaves import RANDOM_KEY, random_key
from basalt_compile.frontend.tensor import StoredTensor, Tensor, lift
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.ops import random, slicing, views
from basalt_compile.ops.elementwise import cast

_full = lift(views.full)


def _shape(size: Any) -> Shape:
    """A shape from its sizes, or from one list of them."""
    return tuple(map(sizes.plain, shapes.as_shape(size[0] if len(size) == 1 else size)))


def _float(dtype: Any) -> DType:
    if not dtypes.is_float(chosen := dtypes.as_dtype(dtype)):
        raise ParameterError(f"these draws are floats, not {chosen}: use randint")
    return chosen


def _key(like: Tensor | None = None) -> StoredTensor:
    return random_key(None if like is None else like._context, RANDOM_KEY)


def _two_draws(key: Node, shape: Shape) -> tuple[Node, Node]:
    draws = random.uniform(key, (2, *shape))
    return slicing.getitem(draws, 0), slicing.getitem(draws, 1)


@lift
def _uniform(key: Node, shape: Shape, dtype: DType) -> Node:
    return random.below_one(random.uniform(key, shape), dtype)


@lift
def _normal(key: Node, shape: Shape, dtype: DType) -> Node:
    return cast(random.gaussian(*_two_draws(key, shape)), dtype)


@lift
def _integers(key: Node, shape: Shape, low: Any, high: Any) -> Node:
    return random.integers(*_two_draws(key, shape), shapes.as_size(low), shapes.as_size(high))


def zeros(*size: Any, dtype: Any = "float32") -> Tensor:
    """Zeros."""
    return _full(_shape(size), 0, dtype)


def ones(*size: Any, dtype: Any = "float32") -> Tensor:
    """Ones."""
    return _full(_shape(size), 1, dtype)


def rand(*size: Any, dtype: Any = "float32") -> Tensor:
    """Uniform draws in [0, 1)."""
    return _uniform(_key(), _shape(size), _float(dtype))


def randn(*size: Any, dtype: Any = "float32") -> Tensor:
    """Standard normal draws."""
    return _normal(_key(), _shape(size), _float(dtype))


def rand_like(x: Tensor, *, dtype: Any = None) -> Tensor:
    """Uniform draws in [0, 1), in the shape of `x`, and by default in its dtype."""
    return _uniform(_key(_checked(x)), _shape([x.shape]), _float(x.dtype if dtype is None else dtype))


def randn_like(x: Tensor, *, dtype: Any = None) -> Tensor:
    """Standard normal draws in the shape of `x`, and by default in its dtype."""
    return _normal(_key(_checked(x)), _shape([x.shape]), _float(x.dtype if dtype is None else dtype))


def _checked(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise ParameterError(f"a tensor must give the shape of the draws, not {type(x).__name__}")
    return x


def randint(low: Any = 0, high: Any = None, size: Any = None) -> Tensor:
    """int64 draws from `low` up to, but not including, `high`. `randint(high, size)` starts from 0."""
    if size is None and not isinstance(high, tuple | list):  # a second number is a bound in NumPy, and no length
        raise ParameterError("randint needs a shape, as in randint(0, 10, (3,))")
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    return _integers(_key(), _shape([size]), low, high)
