"""ONNX Runtime's weights of a few bits, with a scale and a zero point for each block of a row."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.onnx.converters.fused import total_of
from basalt_compile.importers.onnx.converters.normalization import widened
from basalt_compile.importers.onnx.extensions import REQUIRED, extension, refuse_inputs
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, contraction, indexing, leaves, slicing, views
from basalt_compile.ops.elementwise import cast


def _unpacked(x: Node, bits: int) -> Node:
    """The numbers along the last axis. A byte of uint8 holds several, the earlier ones in its lower bits."""
    if x.dtype != np.uint8:
        return x
    numbers = arithmetic.right_shift(views.expand_dims(x, -1), leaves.constant(np.arange(0, 8, bits), x.dtype))
    return views.reshape(numbers & (2**bits - 1), (*x.shape[:-1], x.shape[-1] * (8 // bits)))


def _dequantized(call: Call, data: Node, scales: Node, zero_points: Node | None, length: Size | None = None) -> Node:
    """The float32 values of the first `length` numbers of each row, or of them all."""
    bits, block, axis = call["bits"], call["block_size"], data.rank - 1
    if bits not in (2, 4, 8) or block <= 0:
        raise UnsupportedError(f"its attributes bits={bits} and block_size={block} are not supported")
    numbers = _unpacked(data, bits)
    length = numbers.shape[axis] if length is None else length

    def spread(x: Node, times: int) -> Node:
        return cast(views.slice_axis(slicing.repeat(x, times, axis), axis, 0, length), dtypes.FLOAT32)

    middle = 2 ** (bits - 1) if data.dtype == np.uint8 else 0
    zero = spread(_unpacked(zero_points, bits), block) if zero_points else middle
    return (spread(numbers, 1) - zero) * spread(scales, block)


@extension(
    "MatMulNBits", only={"weight_prepacked": 0}, K=REQUIRED, N=REQUIRED, block_size=REQUIRED, bits=4, accuracy_level=0
)
def _product(
    call: Call,
    a: Node,
    b: Node,
    scales: Node,
    zero_points: Node | None = None,
    g_idx: Node | None = None,
    bias: Node | None = None,
) -> Node:
    """`accuracy_level` only permits a narrower type for `a`."""
    refuse_inputs(g_idx=g_idx)
    b, scales = (views.reshape(x, (call["N"], -1)) for x in (b, scales))
    weights = _dequantized(call, b, scales, zero_points and views.reshape(zero_points, (call["N"], -1)), call["K"])
    return cast(total_of(contraction.matmul(widened(a), views.transpose(weights)), bias), a.dtype)


@extension("GatherBlockQuantized", only={"gather_axis": 0}, quantize_axis=1, block_size=128, bits=4)
def _gathered(call: Call, data: Node, indices: Node, scales: Node, zero_points: Node | None = None) -> Node:
    if shapes.as_axis(call["quantize_axis"], data.rank, call.operator) != max(data.rank - 1, 1):
        raise UnsupportedError(f"its attribute quantize_axis={call['quantize_axis']} is not supported")

    def chosen(x: Node) -> Node:
        return indexing.take(x if x.rank == data.rank else views.reshape(x, (*data.shape[:-1], -1)), indices, 0)

    return cast(_dequantized(call, chosen(data), chosen(scales), zero_points and chosen(zero_points)), scales.dtype)
