"""Rotary position embeddings."""

from __future__ import annotations

import math
import numbers

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.ops import assembly, leaves, transcendental, views
from basalt_compile.ops.elementwise import cast, in_floats


def rotate(x: Node, cos: Node, sin: Node, interleaved: bool) -> Node:
    """Turn pairs of the first elements of the last axis: neighbours if `interleaved`, and else one from each half."""
    last, half, depth = x.rank - 1, cos.shape[-1], x.shape[-1]
    step, second = (2, 1) if interleaved else (1, half)
    a, b = (views.slice_axis(x, last, start, half, step) for start in (0, second))
    turned = assembly.stack([a * cos - b * sin, b * cos + a * sin], last + interleaved)
    parts = [views.reshape(turned, (*x.shape[:last], 2 * half)), views.slice_axis(x, last, 2 * half, depth - 2 * half)]
    return parts[0] if depth == 2 * half else assembly.concatenate(parts, last)


def check_options(dim: int | None, base: float) -> None:
    """Refuse settings that no input could make right."""
    if dim is not None and (shapes.as_integer(dim, "rotary embedding: dim") < 2 or dim % 2):
        raise ParameterError(f"a rotary embedding turns pairs, so it needs an even number of features, not {dim}")
    if not isinstance(base, numbers.Real) or not 0 < base < math.inf:
        raise ParameterError(f"rotary embedding: base must be positive, not {base!r}")


def rotary_embedding(
    x: Node, positions: Node | None = None, *, dim: int | None = None, base: float = 10000.0, interleaved: bool = False
) -> Node:
    """[..., heads, seq, head_dim] with pair i of its first `dim` features turned by position / base ** (2i / dim).

    `positions` is [seq] or [batch, seq], and counts from 0 by default. A pair is one feature from each half, as in the
    Llama of `transformers`; or if `interleaved`, two neighbours.
    """
    if x.rank < 2 or not isinstance(depth := x.shape[-1], int) or (dim or 0) > depth:
        raise ShapeError(f"rotary_embedding takes [..., seq, {dim or 'a fixed'} features], but {x.describe('x')}")
    check_options(width := depth if dim is None else dim, base)
    places = leaves.iota(x.shape[-2]) if positions is None else positions
    if not 1 <= places.rank <= min(2, x.rank - 1):
        raise ShapeError(f"rotary_embedding: positions must be [seq] or [batch, seq], not {places.shape}")
    places = views.assume_shape(places, (*places.shape[:-1], x.shape[-2]), "rotary_embedding: the positions")
    places = views.reshape(places, (*places.shape[:-1], *[1] * (x.rank - 3) * (places.rank - 1), x.shape[-2], 1))

    def turn(x: Node) -> Node:
        # In float32, the angle of position 100,000 would be off by a hundredth.
        angles = cast(places, dtypes.FLOAT64) * leaves.constant(base ** (-np.arange(0, width, 2) / width), "float64")
        cos, sin = (cast(wave(angles), x.dtype) for wave in (transcendental.cos, transcendental.sin))
        return rotate(x, cos, sin, bool(interleaved))

    return in_floats(x, turn)
