"""Rules for the primitives that compute."""

from __future__ import annotations

import math
import re

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import MAX_TENSOR_BYTES, OPS, Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import activations, contraction, convolution, indexing, normalization, pooling, random, windows
from basalt_compile.ops.elementwise import CAST, Elementwise
from basalt_compile.ops.reductions import MAX, MIN, PROD, SUM
from basalt_compile.ops.windows import Padding, Window
from basalt_compile.storage.checks import check_shape, expect, record, rule
from basalt_compile.storage.rules.movement import check_axis, check_broadcast, check_computable

record(Window)


def _declare_elementwise(op: Elementwise) -> None:
    arity = 1 + max(map(int, re.findall(r"\{(\d)\}", "".join(op.c.values()))))

    @rule(op)
    def _elementwise(*operands: Node) -> None:
        expect(len(operands) == arity, f"it takes {arity} operands, not {len(operands)}")
        check_computable(*operands[op.conditions :])
        expect(all(operand.dtype == dtypes.BOOL for operand in operands[: op.conditions]), "a condition is not bool")
        expect(operands[-1].dtype.kind in "".join(op.c), f"it does not take {operands[-1].dtype}")
        expect(op is not random.hash_uniform or operands[-1].dtype == dtypes.UINT32, "it takes uint32")
        shape, _ = op.infer(*operands)
        for operand in operands:
            check_broadcast(operand, shape)


for _op in OPS.values():
    if isinstance(_op, Elementwise):
        _declare_elementwise(_op)


@rule(CAST)
def _cast(x: Node, *, dtype: DType) -> None:
    pass


@rule(activations.SOFTPLUS)
def _floats(x: Node) -> None:
    expect(x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64), f"it does not take {x.dtype}")


@rule(SUM, PROD, MAX, MIN, pooling.FIRST_MAX)
def _reduction(x: Node, *, axes: tuple[int, ...]) -> None:
    check_computable(x)
    expect(list(axes) == sorted(set(axes) & set(range(x.rank))), f"{axes} are not axes of {x.shape}, in order")


@rule(activations.LOG_SOFTMAX, activations.LOGSUMEXP)
def _float_reduction(x: Node, *, axes: tuple[int, ...]) -> None:
    _floats(x)
    _reduction(x, axes=axes)


@rule(activations.SOFTMAX)
def _softmax(x: Node, *, axes: tuple[int, ...], masked: bool) -> None:
    _float_reduction(x, axes=axes)


@rule(normalization.NORMALIZE)
def _normalize(x: Node, *, axes: tuple[int, ...], share: int, eps: float) -> None:
    _float_reduction(x, axes=axes)
    expect(0 <= eps < math.inf, f"eps is {eps}")
    if share != 1:
        expect(x.rank >= 2 and axes == tuple(range(2, x.rank)), "groups of channels need all the spatial axes")
        expect(share > 1 and x.shape[1] % share == 0, f"runs of {share} do not divide the channels")


@rule(indexing.CUMSUM)
def _cumsum(x: Node, *, axis: int) -> None:
    check_computable(x)
    check_axis(x, axis)


@rule(indexing.RANK)
def _rank(x: Node, *, count: Size, descending: bool) -> None:
    _cumsum(x, axis=0)


@rule(contraction.CONTRACT)
def _contract(a: Node, b: Node, *, batch: int, depth: int) -> None:
    check_computable(a, b)
    expect(a.dtype != dtypes.BOOL, "it does not take bool")
    expect(min(batch, depth) >= 0 and batch + depth <= min(a.rank, b.rank), "the operands have too few axes")
    expect(a.shape[:batch] + a.shape[a.rank - depth :] == b.shape[: batch + depth], f"{a} and {b} do not fit")


def _check_window(window: Window, sides: Shape) -> None:
    parts = (window.kernel, window.stride, window.dilation)
    expect(sides and all(len(steps) == len(sides) for steps in parts), "the window has the wrong number of axes")
    expect(all(0 < step <= MAX_TENSOR_BYTES for steps in parts for step in steps), "a window's step is out of range")
    check_shape(window.spans)


@rule(windows.WINDOWS)
def _windows(x: Node, *, window: Window) -> None:
    _check_window(window, x.shape[1:-1])


@rule(windows.OVERLAP_ADD)
def _overlap_add(x: Node, *, window: Window, sides: Shape) -> None:
    check_computable(x)
    _check_window(window, sides)
    expect(x.shape[1:-1] == (*window.positions(sides), *window.kernel), f"{x} is not the windows over {sides}")


@rule(convolution.CONVOLUTION)
def _convolution(x: Node, w: Node, *, window: Window, padding: Padding) -> None:
    check_computable(x, w)
    _check_window(window, x.shape[1:-1])
    expect(len(padding) == window.rank, "the padding has the wrong number of axes")
    expect(w.rank == window.rank + 3 and w.shape[1:-2] == window.kernel, f"the filter {w} does not fit the window")
    expect(shapes.is_static(w.shape) and w.shape[0] * w.shape[-2] == x.shape[-1], f"{w} does not fit the channels")
    expect(w.shape[0] != 0, "there are no groups")
