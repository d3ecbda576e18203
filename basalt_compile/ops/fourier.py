"""Fourier transforms of any length. A complex number is a last axis of 2, and a real one a last axis of 1.

This is Cooley and Tukey's method in Stockham's order, with radices of about 20. Each stage is then a matrix product,
which a microkernel does at full speed, and the transform has the gradient and the export of its parts. A length that is
named, or has a large prime factor, becomes a convolution of a convenient length, by Bluestein's method.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, assembly, leaves, reference, slicing, transcendental, views
from basalt_compile.ops.contraction import contract
from basalt_compile.ops.elementwise import cast

LARGEST_RADIX = 200  # with a larger prime, Bluestein's two transforms of twice the length take less time
STAGE_COST = 40  # of a pass through memory, with its twiddle factors, in units of a radix
VECTOR = 8  # the first radix is the columns of the later stages' products, so it should fill vectors
NAMED_RADICES = (32, 32)  # a last one makes up a named length

# Until the end, values lie as [rows, 1 or 2, points]: all real parts, and then all imaginary ones.


@functools.lru_cache(maxsize=4096)
def _factors(length: int) -> tuple[int, ...] | None:
    """The radices that cost least, if there are any."""
    rests = ((radix, _factors(length // radix)) for radix in range(2, LARGEST_RADIX + 1) if length % radix == 0)
    found = [(radix, *rest) for radix, rest in rests if rest is not None]
    return min(found, key=_cost, default=None) if length > 1 else ()


def _cost(radices: Sequence[int]) -> int:
    return sum(radices) + STAGE_COST * len(radices)


def _radices(length: int) -> tuple[int, ...] | None:
    """The same, with the lanes that the first leaves empty counted."""
    rests = ((first, _factors(length // first)) for first in range(1, LARGEST_RADIX + 1) if length % first == 0)
    found = [(first, *rest) for first, rest in rests if rest is not None]
    return min(found, key=lambda each: _cost(each) * (1 + -each[0] % VECTOR / each[0]), default=None)


def _table(node: Node) -> Node:
    """What depends on nothing but sizes, as a constant if those are numbers."""
    if walk.dimension_names(walk.ordered([node])):
        return node
    return leaves.constant(reference.evaluate([node], {})[0], node.dtype)


def _roots(powers: Node, order: Size, sign: int, dtype: DType) -> tuple[Node, Node]:
    """The parts of exp(±2πi powers / order). They are exact at each quarter of a turn."""
    powers = arithmetic.remainder(powers, order)
    angles = cast(powers, dtypes.FLOAT64) * (sign * 2 * math.pi) / order
    on_axis = arithmetic.equal(arithmetic.remainder(powers * 4, order), 0)
    real, imaginary = (
        cast(arithmetic.where(on_axis, arithmetic.rint(part), part), dtype)
        for part in (transcendental.cos(angles), transcendental.sin(angles))
    )
    return real, imaginary


def _outer(rows: Size, columns: Size) -> Node:
    return views.expand_dims(leaves.iota(rows), 1) * leaves.iota(columns)


def _times(z: Node, factor: Iterable[Node], axis: int) -> Node:
    """A product of complex numbers. `z` has its parts along `axis`, where the factor's parts have an axis of 1."""
    real, imaginary = factor
    if z.shape[axis] == 1:
        return z * assembly.concatenate([real, imaginary], axis)
    return z * real + views.flip(z, axis) * assembly.concatenate([-imaginary, imaginary], axis)


def _matrix(radix: Size, given: tuple[Size, Size], wanted: tuple[int, Size], sign: int, dtype: DType) -> Node:
    """A whole transform as [parts, points, parts, points], from so many of each to so many."""
    real, imaginary = _roots(_outer(given[1], wanted[1]), radix, sign, dtype)
    blocks = [[real, imaginary], [-imaginary, real]]
    return _table(assembly.stack([assembly.stack(row[: wanted[0]], 1) for row in blocks[: 1 if given[0] == 1 else 2]]))


def _in_stages(x: Node, radices: Sequence[Size], sign: int, wanted: tuple[int, Size]) -> Node:
    """The `wanted` parts and points of the transform whose length is the product of the radices."""
    (rows, parts, given), length = x.shape, sizes.product(radices)
    if len(radices) == 1:
        return contract(x, _matrix(length, (parts, given), wanted, sign, x.dtype), 0, 2)
    first, left = radices[0], sizes.product(radices[1:])
    used = sizes.ceil_divide(given, left) if isinstance(left, int) and isinstance(given, int) else first
    x = views.reshape(assembly.pad_axis(x, 2, 0, used * left - given), (rows, parts, used, left))
    # From here it is [rows, points left to combine, parts, points done], the latest radix outermost among those done.
    y = contract(views.moveaxis(x, -1, 1), _matrix(first, (parts, used), (2, first), sign, x.dtype), 0, 2)
    for stage, (last, radix) in enumerate(itertools.pairwise(radices), 2):
        earlier, rest = sizes.product(radices[: stage - 2]), sizes.product(radices[stage:])
        powers, done = views.expand_dims(_outer(radix * rest, last), (1, 3)), last * earlier
        twiddles = map(_table, _roots(powers, last * radix * rest, sign, x.dtype))
        y = _times(views.reshape(y, (rows, radix * rest, 2, last, earlier)), twiddles, axis=-3)
        y = views.transpose(views.reshape(y, (rows, radix, rest, 2, done)), (0, 2, 1, 3, 4))
        results = (2, radix) if stage < len(radices) else (wanted[0], (wanted[1] + done - 1) // done)
        matrix = _table(views.transpose(_matrix(radix, (2, radix), results, sign, x.dtype), (2, 3, 1, 0)))
        y = contract(views.broadcast_to(matrix, (rows, rest, *matrix.shape)), y, 2, 2)
    return views.slice_axis(views.reshape(y, (rows, wanted[0], y.shape[3] * y.shape[4])), 2, 0, wanted[1])


def _by_convolution(x: Node, length: Size, sign: int, wanted: tuple[int, Size]) -> Node:
    """As 2jk = j² + k² - (k - j)², a transform is a convolution with a chirp, between two products with its inverse."""
    radices: Sequence[Size]
    if isinstance(length, int):
        step = 1 << max(length.bit_length() - 4, 0)
        radices = _radices(2 * length + -2 * length % step) or ()
    else:
        radices = (*NAMED_RADICES, sizes.ceil_divide(2 * length, math.prod(NAMED_RADICES)))
    period = sizes.product(radices)

    def chirp(places: Node, sign: int) -> list[Node]:
        return [_table(part) for part in _roots(views.expand_dims(places * places, 0), 2 * length, sign, x.dtype)]

    lags = arithmetic.minimum(leaves.iota(period), period - leaves.iota(period))
    response = _table(_in_stages(assembly.stack(chirp(lags, -sign), 1), radices, -1, (2, period)) / period)
    gains = [views.slice_axis(response, 1, part, 1) for part in (0, 1)]
    spectrum = _in_stages(_times(x, chirp(leaves.iota(x.shape[2]), sign), axis=-2), radices, -1, (2, period))
    convolved = _in_stages(_times(spectrum, gains, axis=-2), radices, 1, (2, wanted[1]))
    return views.slice_axis(_times(convolved, chirp(leaves.iota(wanted[1]), sign), axis=-2), 1, 0, wanted[0])


def _is_mirrored(points: Size, length: Size) -> Node:
    """Whether each frequency has a mirror image. The first and the middle one are their own."""
    return ~arithmetic.equal(arithmetic.remainder(leaves.iota(points) * 2, length), 0)


def transform(x: Node, axis: int, length: Size, *, inverse: bool = False, onesided: bool = False) -> Node:
    """The sums along an axis, unscaled, of values that are first cut or padded with zeros to `length`.

    With `onesided`, the spectrum is that of a real signal, and has only its first length // 2 + 1 frequencies.
    """
    stored, half, sign = x.dtype, length // 2 + 1, 1 if inverse else -1
    x = slicing.slice_range(cast(x, dtypes.computing(stored)), axis, 0, half if onesided and inverse else length)
    x = views.moveaxis(x, axis, -1)
    *outer, parts, given = x.shape
    x = views.reshape(x, (sizes.product(outer), parts, given))
    wanted = (2, length) if not onesided else (1, length) if inverse else (2, half)
    if onesided and inverse:
        x = x * _table(cast(_is_mirrored(given, length), x.dtype) + 1)
    radices = _radices(length) if isinstance(length, int) else None
    y = _in_stages(x, radices, sign, wanted) if radices else _by_convolution(x, length, sign, wanted)
    if parts == 1 and wanted[0] == 2 and len(radices or ()) != 1:  # or rounding would choose between phases of ±π
        is_real_part = views.expand_dims(arithmetic.equal(leaves.iota(2), 0), 1)
        y = arithmetic.where(_table(is_real_part | _is_mirrored(wanted[1], length)), y, 0)
    return cast(views.moveaxis(views.reshape(y, (*outer, *wanted)), -1, axis), stored)
