"""Fourier transforms, as products with a table of roots of unity. A complex number is a last axis of length 2."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import contraction, leaves, slicing, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.elementwise import cast

MAX_LENGTH = 4096  # the table grows with the square of the length


def _transform(x: Node, length: int, *, inverse: bool, onesided: bool) -> Node:
    """The transform of [..., samples, 1 or 2] along its samples, which are cut to `length` or padded with zeros."""
    if not 0 < length <= MAX_LENGTH:
        raise UnsupportedError(f"a transform's length must be from 1 to {MAX_LENGTH}, not {length}")
    half = length // 2 + 1 if onesided else length
    taken, given = (half, length) if inverse else (length, half)
    x = slicing.slice_range(x, x.rank - 2, 0, taken)
    samples, parts = (known.fixed(size, "the signal's length") for size in x.shape[-2:])
    turns = np.outer(np.arange(samples), np.arange(given)) % length / length
    roots = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    if inverse:  # each frequency but the first and the middle one also stands for its mirror image
        roots[1 : (length + 1) // 2] *= 2
    by_part = np.stack([roots, 1j * roots][:parts], 1)
    table = np.stack([by_part.real] if inverse else [by_part.real, by_part.imag], -1)
    return cast(contraction.contract(x, leaves.constant(table, dtypes.FLOAT64, copy=False), 0, 2), x.dtype)


@converter("DFT")
def _dft(call: Call, x: Node, length: Node | None = None, axis: Node | None = None) -> Node:
    along = shapes.as_axis(known.integers(axis, "the axis")[0] if axis else call.get("axis", -2), x.rank, "DFT")
    inverse, onesided = bool(call["inverse"]), bool(call["onesided"])
    if inverse and not onesided:
        raise UnsupportedError("of the inverse transforms, only the one-sided one is supported")
    count = known.fixed(x.shape[along], "the signal's length")
    count = known.integers(length, "the length")[0] if length else 2 * (count - 1) if inverse else count
    return views.moveaxis(
        _transform(views.moveaxis(x, along, -2), count, inverse=inverse, onesided=onesided), -2, along
    )


@converter("STFT")
def _stft(call: Call, x: Node, step: Node, window: Node | None = None, length: Node | None = None) -> Node:
    x = x if x.rank == 3 else views.expand_dims(x, -1)
    size = window.count if window else known.size_list(length, "the frame's length")[0] if length else x.shape[1]
    count, (stride,) = known.fixed(size, "the frame's length"), known.integers(step, "the frame's step")
    if stride < 1:
        raise ParameterError(f"the frame's step must be positive, not {stride}")
    frames = cast(sliding.windows(x, sliding.Window((count,), (stride,), (1,))), dtypes.FLOAT64)
    frames = frames * views.expand_dims(window, -1) if window else frames
    return cast(_transform(frames, count, inverse=False, onesided=bool(call["onesided"])), x.dtype)
