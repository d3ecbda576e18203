"""Counter-based random numbers: a draw is a hash of a key and a position, so threads and fusion cannot change it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, effects, leaves, views
from basalt_compile.ops.elementwise import cast, elementwise, in_floats
from basalt_compile.ops.transcendental import cos, log, sqrt

GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # 2**64 / φ: odd, so a key takes every value before it repeats


def _scramble(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _uniform_reference(position: Array, low: Array, high: Array) -> Any:
    return (_scramble(_scramble(position ^ low) + high) >> 8) * 2.0**-24


# Two rounds of MurmurHash3's finaliser, each keyed by half of the key. The top 24 bits give a float in [0, 1).
hash_uniform = elementwise(
    "hash_uniform",
    _uniform_reference,
    c={"u": "hash_uniform({0}, {1}, {2})"},
    vector={"uint32": "vec_hash_uniform({0}, {1}, {2})"},
    result=dtypes.FLOAT32,
    cost=10,
    only=dtypes.UINT32,
)


def advanced(key: Node) -> Node:
    """The value of a rank-0 uint64 state, which each call that needs it moves on."""
    return effects.with_update(key, key, key + GOLDEN_GAMMA)


def draws(key: Node, shape: Shape) -> Node:
    """The float32 draws in [0, 1) that one value of a key gives."""
    low, high = (cast(half, dtypes.UINT32) for half in (key, arithmetic.right_shift(key, 32)))
    return hash_uniform(
        views.reshape(leaves.iota(sizes.product(shape), dtypes.UINT32), shapes.as_shape(shape)), low, high
    )


def draws_reference(key: Array, shape: tuple[int, ...]) -> Any:
    """The meaning of `draws`."""
    positions = np.arange(math.prod(shape)).astype(np.uint32).reshape(shape)
    return _uniform_reference(positions, key.astype(np.uint32), (key >> 32).astype(np.uint32))


def uniform(key: Node, shape: Shape) -> Node:
    """float32 draws in [0, 1), which differ in each call. `key` is a rank-0 uint64 state."""
    return draws(advanced(key), shape)


def gaussian(radius: Node, turn: Node) -> Node:
    """Standard normal draws from two tensors of uniform ones, by the Box-Muller transform."""
    return sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * turn)


def below_one(draws: Node, dtype: DType) -> Node:
    """Uniform draws in a dtype of floats, in which none rounds up to 1."""
    step = float(dtypes.float_limits(dtype).epsneg)
    return cast(arithmetic.floor(draws / step) * step if dtype in dtypes.NARROW_FLOATS else draws, dtype)


def integers(coarse: Node, fine: Node, low: Size, high: Size) -> Node:
    """Whole numbers from `low` up to `high`, from two tensors of uniform draws, which have 24 bits each."""
    if isinstance(span := high - low, int) and not 0 < span <= 2**40:
        raise (UnsupportedError if span > 0 else ParameterError)(f"randint: high - low is {span}, not from 1 to 2**40")
    return cast((cast(coarse, dtypes.FLOAT64) + cast(fine, dtypes.FLOAT64) * 2.0**-24) * span, dtypes.INT64) + low


def keys_in(nodes: Iterable[Node]) -> list[Node]:
    """The keys that these nodes draw from."""
    updates = (node.inputs for node in nodes if node.op is effects.WITH_UPDATE)
    return [key for passed, key, _ in updates if passed is key and key.dtype == dtypes.UINT64]


def check_probability(p: float) -> float:
    """`p`, if dropout can use it."""
    if not isinstance(p, numbers.Real) or not 0 <= p <= 1:
        raise ParameterError(f"dropout: p must be from 0 to 1, not {p!r}")
    return p


def dropout(x: Node, p: float, key: Node, switch: effects.Switch | None = None) -> Node:
    """In training, `x` with each element zeroed with probability p and the rest scaled up; in inference, `x`."""
    if check_probability(p) == 0:
        return x
    scale = 1 / (1 - p) if p < 1 else 0.0
    kept = uniform(key, x.shape) >= p
    return in_floats(x, lambda x: effects.by_mode(x * cast(kept, x.dtype) * scale, x, switch))
