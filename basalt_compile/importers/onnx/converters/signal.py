"""Fourier transforms and mel filters. A complex number is a last axis of length 2."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx import tensors
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import fourier, views
from basalt_compile.ops import windows as sliding
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast


def _above_the_cut(spectrum: Node, axis: int) -> Node:
    """Give a negative sum, at frequency 0, an imaginary part that is positive, though far below its rounding error.

    ONNX has no atan2, and PyTorch's spelling of it gives -π for an exact 0, where the model was trained on π. Such
    files work since ONNX Runtime's rounding falls on this side, at every length but a power of two. Kokoro is one.
    """
    first, imaginary = (
        equal(views.positions(spectrum.shape, along), at) for along, at in ((axis, 0), (spectrum.rank - 1, 1))
    )
    real = views.slice_axis(spectrum, spectrum.rank - 1, 0, 1)
    return where(first & imaginary & (real < 0), real * -(2.0**-80), spectrum)


def _transform(x: Node, axis: int, length: Size, *, inverse: bool, onesided: bool) -> Node:
    if x.shape[-1] not in (1, 2) or axis == x.rank - 1:
        raise ShapeError(f"the signal needs a last axis of 1 or 2 for its parts, and another to transform: {x.shape}")
    if isinstance(length, int) and length < 1:
        raise ParameterError(f"a transform's length must be positive, not {length}")
    y = fourier.transform(x, axis, length, inverse=inverse, onesided=onesided)
    if not inverse and x.shape[-1] == 1 and isinstance(length, int) and length.bit_count() > 1:
        return _above_the_cut(y, axis)
    return y / length if inverse else y


@converter("DFT")
def _dft(call: Call, x: Node, length: Node | None = None, axis: Node | None = None) -> Node:
    along = shapes.as_axis(known.integers(axis, "the axis")[0] if axis else call.get("axis", -2), x.rank, "DFT")
    inverse, onesided, count = bool(call["inverse"]), bool(call["onesided"]), x.shape[along]
    count = known.size_list(length, "the length")[0] if length else 2 * (count - 1) if inverse and onesided else count
    wide = cast(x, dtypes.computing(x.dtype))
    return cast(_transform(wide, along, count, inverse=inverse, onesided=onesided), x.dtype)


@converter("STFT")
def _stft(call: Call, x: Node, step: Node, window: Node | None = None, length: Node | None = None) -> Node:
    x = x if x.rank == 3 else views.expand_dims(x, -1)
    size = window.count if window else known.size_list(length, "the frame's length")[0] if length else x.shape[1]
    count, (stride,) = known.fixed(size, "the frame's length"), known.integers(step, "the frame's step")
    if min(count, stride) < 1:
        raise ParameterError(f"the frame's length and step must be positive, not {count} and {stride}")
    frames = sliding.windows(cast(x, dtypes.computing(x.dtype)), sliding.Window((count,), (stride,), (1,)))
    frames = frames * views.expand_dims(window, -1) if window else frames
    return cast(_transform(frames, 2, count, inverse=False, onesided=bool(call["onesided"])), x.dtype)


@converter("MelWeightMatrix")
def _mel_weights(call: Call, *settings: Node) -> Node:
    """Triangles whose corners are rounded down to whole frequencies of the transform, as ONNX Runtime's are."""
    bands, length, rate, lowest, highest = (known.array(x, "each of its inputs").item() for x in settings)
    if min(bands, length, rate) < 1 or not 0 <= lowest <= highest <= rate / 2:
        raise ParameterError("its counts must be positive, and its edges in order, between 0 and half the sample rate")
    mels = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, middle, right, places = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    slopes = 1 + (places - middle) / np.maximum(middle - left, 1), 1 - (places - middle) / np.maximum(right - middle, 1)
    return tensors.constant(np.maximum(np.minimum(*slopes), 0).astype(tensors.dtype_of(call["output_datatype"])))
