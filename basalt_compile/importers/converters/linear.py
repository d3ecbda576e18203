"""Matrix products."""

from __future__ import annotations

from basalt_compile.errors import ShapeError
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.importers.registry import converter
from basalt_compile.importers.scope import Call
from basalt_compile.ops import contraction, views
from basalt_compile.ops.elementwise import cast


@converter("MatMul")
def _matmul(call: Call, a: Node, b: Node) -> Node:
    return contraction.matmul(a, b)


@converter("Gemm")
def _gemm(call: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    def operand(x: Node, transposed: int) -> Node:
        return cast(views.swapaxes(x, -1, -2) if transposed else x, dtypes.computing(x.dtype))

    def scaled(x: Node, factor: float) -> Node:
        return x if factor == 1 else (x if x.dtype.kind == "f" else cast(x, dtypes.FLOAT64)) * factor

    if call.opset < 29 and (a.rank, b.rank) != (2, 2):
        raise ShapeError(f"both operands must be matrices, but they are {a.shape} and {b.shape}")
    y = scaled(contraction.matmul(operand(a, call["transA"]), operand(b, call["transB"])), call["alpha"])
    if c is not None and call["beta"] != 0:
        y = y + scaled(operand(c, False), call["beta"])
    return cast(y, a.dtype)


@converter("Einsum")
def _einsum(call: Call, *operands: Node) -> Node:
    return contraction.einsum(call["equation"], *operands)
