"""Matrix products and determinants."""

from __future__ import annotations

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import contraction, reductions, slicing, views
from basalt_compile.ops.arithmetic import absolute, equal, where
from basalt_compile.ops.elementwise import cast


@converter("MatMul")
def _matmul(call: Call, a: Node, b: Node) -> Node:
    return contraction.matmul(a, b)


@converter("Gemm")
def gemm(call: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    """A product with the node's attributes."""

    def operand(x: Node, transposed: int) -> Node:
        return cast(views.swapaxes(x, -1, -2) if transposed and x.rank > 1 else x, dtypes.computing(x.dtype))

    def scaled(x: Node, factor: float) -> Node:
        return x if factor == 1 else (x if dtypes.is_float(x.dtype) else cast(x, dtypes.FLOAT64)) * factor

    if call.opset < 29 and (a.rank, b.rank) != (2, 2):
        raise ShapeError(f"both operands must be matrices, but they are {a.shape} and {b.shape}")
    y = scaled(contraction.matmul(operand(a, call["transA"]), operand(b, call["transB"])), call["alpha"])
    if c is not None and call["beta"] != 0:
        y = y + scaled(operand(c, False), call["beta"])
    return cast(y, a.dtype)


@converter("Einsum")
def _einsum(call: Call, *operands: Node) -> Node:
    return contraction.einsum(call["equation"], *operands)


@converter("Det")
def _determinant(call: Call, x: Node) -> Node:
    """By elimination with partial pivoting, a column at a time."""
    rest = cast(x, dtypes.computing(x.dtype))
    result = views.full((*x.shape[:-2], 1, 1), 1, rest.dtype)
    for _ in range(known.fixed(x.shape[-1], "the size of the matrices")):
        best = reductions.argmax(absolute(slicing.getitem(rest, (..., slice(1)))), -2, keepdims=True)
        chosen = equal(views.positions(rest.shape, -2), best)
        top = reductions.sum(where(chosen, rest, 0), -2, keepdims=True)
        below = slicing.getitem(
            where(chosen, slicing.slice_range(rest, x.rank - 2, 0, 1), rest), (..., slice(1, None), slice(None))
        )
        pivot = slicing.getitem(top, (..., slice(1)))
        result = result * where(equal(best, 0), pivot, -pivot)
        factors = slicing.getitem(below, (..., slice(1))) / where(equal(pivot, 0), 1, pivot)
        rest = slicing.getitem(below - factors * top, (..., slice(1, None)))
    return cast(views.reshape(result, x.shape[:-2]), x.dtype)
