"""Reductions, running totals, and the softmax family."""

from __future__ import annotations

import functools
from collections.abc import Callable

from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.common.patterns import log_softmax
from basalt_compile.importers.onnx.converters.shapes import axes_of, listed
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call
from basalt_compile.ops import activations, arithmetic, assembly, effects, indexing, reductions, views
from basalt_compile.ops.arithmetic import equal, where
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.transcendental import log, sqrt

Axes = tuple[int, ...]
LARGEST_FLOAT16 = 65504


def _sum(x: Node, axes: Axes) -> Node:
    return reductions.reduce(reductions.SUM, x, axes, True)


def _real(x: Node) -> Node:
    return x if dtypes.is_float(x.dtype) else cast(x, dtypes.FLOAT64)


def _extreme(op: reductions.Reduction, x: Node, axes: Axes) -> Node:
    if any(x.shape[axis] == 0 for axis in axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return views.full(shape, op.identity(x.dtype), x.dtype)
    return reductions.reduce(op, x, axes, True)


def _log_sum_exp(x: Node, axes: Axes) -> Node:
    if not axes or any(x.shape[axis] == 0 for axis in axes):
        return _extreme(reductions.MAX, x, axes)
    return activations.logsumexp(_real(x), axes, keepdims=True)


REDUCTIONS: dict[str, Callable[[Node, Axes], Node]] = {
    "ReduceL1": lambda x, axes: _sum(arithmetic.absolute(x), axes),
    "ReduceL2": lambda x, axes: sqrt(_sum(arithmetic.square(_real(x)), axes)),
    "ReduceLogSum": lambda x, axes: log(_sum(_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": functools.partial(_extreme, reductions.MAX),
    "ReduceMean": lambda x, axes: reductions.mean(_real(x), axes, keepdims=True),
    "ReduceMin": functools.partial(_extreme, reductions.MIN),
    "ReduceProd": lambda x, axes: reductions.reduce(reductions.PROD, x, axes, True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


@converter(*REDUCTIONS)
def _reduce(call: Call, x: Node, axes: Node | None = None) -> Node:
    given = [] if axes is not None and axes.count == 0 else listed(call, "axes", axes)
    chosen = axes_of(given or ([] if call["noop_with_empty_axes"] else None), x, call)
    result = cast(REDUCTIONS[call.operator](cast(x, dtypes.computing(x.dtype)), chosen), x.dtype)
    return result if call["keepdims"] else views.squeeze(result, chosen)


@converter("ArgMax", "ArgMin")
def _position(call: Call, x: Node) -> Node:
    find = functools.partial(
        reductions.argmax if call.operator == "ArgMax" else reductions.argmin, keepdims=bool(call["keepdims"])
    )
    axis = shapes.as_axis(call["axis"], x.rank, call.operator)
    return x.shape[axis] - 1 - find(views.flip(x, axis), axis) if call["select_last_index"] else find(x, axis)


def _hardmax(x: Node, axis: int) -> Node:
    return cast(equal(reductions.argmax(x, axis, keepdims=True), views.positions(x.shape, axis)), x.dtype)


def _sum_fits(length: sizes.Size) -> bool:
    return isinstance(length, int) and length <= LARGEST_FLOAT16


@converter("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: Call, x: Node) -> Node:
    """Before opset 13, these work on all axes from `axis` on."""
    functions = {"Softmax": activations.softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}
    function, axis = functions[call.operator], shapes.as_axis(call["axis"], x.rank, call.operator)
    if x.count == 0:
        return x
    if (call.operator, x.dtype) == ("Softmax", dtypes.FLOAT16) and call.opset >= 13 and _sum_fits(x.shape[axis]):
        return call.expand()[0]  # the standard's body rounds each step to float16
    rows = x if call.opset >= 13 else views.reshape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))
    return views.reshape(function(rows, axis), x.shape)


def _shifted(x: Node, axis: int, places: int, fill: int) -> Node:
    return views.slice_axis(assembly.pad_axis(x, axis, places, 0, fill), axis, 0, x.shape[axis])


def _running_product(x: Node, axis: int) -> Node:
    """By doubling: after each step, an element holds the product of twice as many."""
    for step in range((known.fixed(x.shape[axis], "the length of the axis") - 1).bit_length()):
        x = x * _shifted(x, axis, 2**step, 1)
    return x


@converter("CumSum", "CumProd")
def _running(call: Call, x: Node, axis: Node) -> Node:
    def along(axis: int) -> Node:
        y = cast(views.flip(x, axis) if call["reverse"] else x, dtypes.computing(x.dtype))
        if call["exclusive"]:
            y = _shifted(y, axis, 1, int(call.operator == "CumProd"))
        y = cast(indexing.cumsum(y, axis) if call.operator == "CumSum" else _running_product(y, axis), x.dtype)
        return views.flip(y, axis) if call["reverse"] else y

    if (number := known.value(axis)) is not None:
        return along(shapes.as_axis(number.item(), x.rank, call.operator))
    # The axis decides no shape, so it may stay an input.
    axis, result = views.reshape(axis, ()), along(0)
    for other in range(1, x.rank):
        result = where(equal(arithmetic.remainder(axis, x.rank), other), along(other), result)
    return effects.guard(result, (axis >= -x.rank) & (axis < x.rank), f"{call.operator}: the axis is out of range")
