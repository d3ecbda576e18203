"""ONNX Runtime's weights of a few bits, with a scale and a zero point for each block of a row."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx.converters.fused import total_of
from basalt_compile.importers.onnx.converters.normalization import widened
from basalt_compile.importers.onnx.converters.quantization import dequantized, in_blocks, settled
from basalt_compile.importers.onnx.extensions import REQUIRED, extension, refuse_inputs
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import arithmetic, assembly, contraction, indexing, leaves, reductions, slicing, views
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.quantization import NIBBLES

# What the 16 codes of bitsandbytes stand for, by `quant_type`: FP4, and NF4 (Dettmers et al., QLoRA, 2023).
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
]
_CODEBOOKS = {0: [*_FP4, *-_FP4], 1: _NF4}


def _interleaved(first: Node, second: Node) -> Node:
    return views.reshape(assembly.stack([first, second], -1), (*first.shape[:-1], 2 * first.shape[-1]))


def _unpacked(x: Node, bits: int) -> Node:
    """The numbers along the last axis of bytes that hold several each, the earlier ones in their lower bits."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"its attribute bits={bits} is not supported")
    if bits == 2:  # each pair of numbers gets a byte
        x = _interleaved(
            *(pair & 3 | arithmetic.left_shift(pair & 12, 2) for pair in (x, arithmetic.right_shift(x, 4)))
        )
    return settled(x) if bits == 8 else NIBBLES.make(settled(x))


def _first(x: Node, count: Size) -> Node:
    """Each row without what pads it."""
    return views.slice_axis(x, x.rank - 1, 0, count)


def _packed_zeros(zero_points: Node | None, scales: Node, bits: int) -> Node:
    """A zero point for each scale, or for all the middle of the codes' range."""
    if zero_points is None:
        return leaves.scalar(2 ** (bits - 1), dtypes.UINT8)
    return _first(_unpacked(views.reshape(zero_points, (*scales.shape[:-1], -1)), bits), scales.shape[-1])


def _block_size(call: Call) -> int:
    if call["block_size"] <= 0:
        raise UnsupportedError(f"its attribute block_size={call['block_size']} is not supported")
    return int(call["block_size"])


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
    bits, block, depth, x = call["bits"], _block_size(call), call["K"], widened(a)
    blocks = (call["N"], sizes.ceil_divide(depth, block))
    codes = _unpacked(views.reshape(b, (blocks[0], blocks[1] * block * bits // 8)), bits)
    scales, correction = settled(cast(views.reshape(scales, blocks), dtypes.FLOAT32)), None
    if zero_points and dtypes.is_float(zero_points.dtype):
        # What such a zero point differs from the middle by is the same throughout its block, so it meets x's sum there.
        shifts = (2 ** (bits - 1) - widened(views.reshape(zero_points, blocks))) * scales
        padded = slicing.pad(x, [(0, 0)] * (x.rank - 1) + [(0, blocks[1] * block - depth)])
        sums = reductions.sum(views.reshape(padded, (*x.shape[:-1], blocks[1], block)), -1)
        zero_points, correction = None, contraction.matmul(sums, views.transpose(shifts))
    weights = _first(dequantized(codes, scales, _packed_zeros(zero_points, scales, bits)), depth)
    return cast(total_of(contraction.matmul(x, views.transpose(weights)), correction, bias), a.dtype)


@extension("GatherBlockQuantized", gather_axis=0, quantize_axis=1, block_size=128, bits=4)
def _gathered(call: Call, data: Node, indices: Node, scales: Node, zero_points: Node | None = None) -> Node:
    axis = shapes.as_axis(call["quantize_axis"], data.rank, call.operator)
    if data.dtype == dtypes.UINT8 and not call.small_type(0):
        data, zero_points = _unpacked(data, call["bits"]), _packed_zeros(zero_points, scales, call["bits"])
    block = known.fixed(data.shape[axis], "the table's shape") if call["block_size"] == 0 else _block_size(call)
    scale, zero = in_blocks(scales, data, axis, block), zero_points and in_blocks(zero_points, data, axis, block)
    return cast(indexing.take(dequantized(data, scale, zero), indices, call["gather_axis"]), scales.dtype)


@extension("MatMulBnb4", K=REQUIRED, N=REQUIRED, block_size=REQUIRED, quant_type=REQUIRED, transB=1, training_mode=0)
def _codebook_product(call: Call, a: Node, b: Node, absmax: Node) -> Node:
    """Blocks run across rows, and a byte's high half comes first. No kernel reads a codebook, so it runs as floats."""
    if call["quant_type"] not in _CODEBOOKS:
        raise UnsupportedError(f"its attribute quant_type={call['quant_type']} is not supported")
    codes = _first(_interleaved(arithmetic.right_shift(b, 4), b & 15), call["N"] * call["K"])
    values = indexing.take(leaves.constant(_CODEBOOKS[call["quant_type"]]), cast(codes, dtypes.INT32), 0)
    scales = slicing.repeat(views.reshape(absmax, (-1,)), _block_size(call), 0)
    weights = views.reshape(values * _first(scales, codes.count), (call["N"], call["K"]))
    return cast(contraction.matmul(widened(a), views.transpose(weights) if call["transB"] else weights), a.dtype)
