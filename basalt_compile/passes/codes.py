"""Tensors as the narrow codes that they are stored in, and how those pass through operations that only move them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.ops import assembly, leaves, views
from basalt_compile.ops.activations import relu
from basalt_compile.ops.arithmetic import add, multiply
from basalt_compile.ops.elementwise import cast
from basalt_compile.ops.indexing import GATHER
from basalt_compile.ops.lowered import FROM_WINOGRAD, NARROW, WIDENING, multiply_add, round_between
from basalt_compile.ops.quantization import NIBBLES, QUANTIZE, spread
from basalt_compile.ops.reductions import SUM
from basalt_compile.ops.views import unviewed
from basalt_compile.passes.access import literal_value

INT16 = dtypes.as_dtype("int16")


@dataclass(frozen=True)
class Coded:
    """`(codes - zero) * scale`, in `dtype`. The zero points are int32; they and the scales have the codes' rank."""

    codes: Node
    zero: Node | None
    scale: Node | None
    dtype: DType = dtypes.FLOAT32
    span: int = 255  # the most that `codes - zero` may be in magnitude

    @property
    def are_integers(self) -> bool:
        """Whether the codes are; the others are floats of 16 bits."""
        return self.codes.dtype.kind in "iu"

    @property
    def parameters(self) -> list[Node]:
        """The zero points and scales that there are."""
        return [each for each in (self.zero, self.scale) if each is not None]

    @property
    def value(self) -> Node:
        """What the codes stand for. Groups get an axis of their own, so that nothing is repeated in memory."""
        shape = self.codes.shape
        groups = [next((x.shape[at] for x in self.parameters if x.shape[at] != 1), 1) for at in range(len(shape))]
        split = [
            (count, size // count) if count not in (1, size) else (size,)
            for count, size in zip(groups, shape, strict=True)
        ]

        def alike(x: Node) -> Node:
            x = x if all(had in (1, count) for had, count in zip(x.shape, groups, strict=True)) else spread(x, shape)
            parts = (
                (1,) * len(axes) if had == 1 else axes if had == size else (had, 1)
                for had, size, axes in zip(x.shape, shape, split, strict=True)
            )
            return views.reshape(x, [size for part in parts for size in part])

        y = cast(alike(self.codes), self.dtype)
        y = y if self.zero is None else y - cast(alike(self.zero), self.dtype)
        return views.reshape(y if self.scale is None else y * alike(self.scale), shape)

    def varies_along(self, axes: range) -> bool:
        """Whether a scale or a zero point does."""
        return any(x.shape[axis] != 1 for x in self.parameters for axis in axes)

    def through(self, node: Node) -> Coded | None:
        """The codes after a view or a gather of their value, if the scales can follow."""
        zero, scale = (x and following(x, self.codes.shape, node) for x in (self.zero, self.scale))
        if (zero is None, scale is None) != (self.zero is None, self.scale is None):
            return None
        if node.op is GATHER and self.codes.op is NIBBLES and node.attrs["axis"] < self.codes.rank - 1:
            codes = NIBBLES.make(node.with_inputs([*self.codes.inputs, node.inputs[1]]))
        else:
            codes = node.with_inputs([self.codes, *node.inputs[1:]])
        return replace(self, codes=codes, zero=zero, scale=scale)

    def padded(self, widths: Any, code: Node | None = None) -> Coded | None:
        """Padded with a code, by default the one for zero."""
        if any(pair != (0, 0) and self.varies_along(range(at, at + 1)) for at, pair in enumerate(widths)):
            return None
        codes, fill = self.codes, cast(code or self.zero or leaves.scalar(0, dtypes.INT32), self.codes.dtype)
        if fill.count == 1:
            return replace(self, codes=assembly.pad_constant(codes, widths, fill))
        for axis, pair in enumerate(widths):
            lengths = (shapes.replaced(codes.shape, axis, width) for width in pair)
            before, after = (
                [views.broadcast_to(spread(fill, each), each)] if 0 not in each else [] for each in lengths
            )
            codes = assembly.concatenate([*before, codes, *after], axis)
        return replace(self, codes=codes)

    def stored_as(self, dtype: DType) -> Coded:
        """The same value from codes of another dtype, which take up their zero points if they are wide enough."""
        codes, zero = self.codes, self.zero or views.reshape(leaves.scalar(0, dtypes.INT32), (1,) * self.codes.rank)
        if dtype == INT16:
            whole = self.zero is None and codes.dtype == INT16
            return self if whole else replace(self, codes=_steps(codes, zero, 0, dtype), zero=None)
        shift = dtypes.extremes(dtype)[0] - dtypes.extremes(codes.dtype)[0]
        moved = nonzero(zero + int(shift))
        return replace(self, codes=_steps(codes, zero, moved or 0, dtype), zero=moved)


def nonzero(zero: Node) -> Node | None:
    """Zero points, unless they are known to be 0."""
    plain = unviewed(zero)
    while plain.op.name in ("cast", "add") and plain.count == 1:
        numbers = [literal_value(unviewed(x.inputs[0] if x.op.name == "cast" else x)) for x in plain.inputs]
        if None in numbers:
            break
        plain = leaves.scalar(sum(numbers), dtypes.INT32)
    if literal_value(plain) is None:
        return zero
    return views.reshape(cast(plain, dtypes.INT32), zero.shape) if literal_value(plain) else None


def _follows_sums(x: Node, steps: int = 8) -> bool:
    """Whether `x` is rescaled sums. Those are rounded already, so a reciprocal may stand in for a slow division."""
    if x.op in (WIDENING, FROM_WINOGRAD, SUM):
        return True
    moves = steps > 0 and x.op.family in (Family.ELEMENTWISE, Family.VIEW)
    return moves and any(_follows_sums(each, steps - 1) for each in x.inputs if each.rank and each.count != 1)


def _folded(x: Node, factor: Node, steps: int = 6) -> Node | None:
    """`x * factor`, if the factor can join the scales and biases that `x` is made with, which are far fewer."""
    if steps and x.op in (views.TRANSPOSE, views.RESHAPE):
        inner = _folded(x.inputs[0], factor, steps - 1)
        return inner and x.with_inputs([inner])
    if x.op is multiply and x.inputs[1].count != x.count:
        return x.inputs[0] * (x.inputs[1] * factor)
    if not steps or x.op is not add:
        return None
    left, right = (term * factor if term.count != x.count else _folded(term, factor, steps - 1) for term in x.inputs)
    return left and right and (multiply_add(*left.inputs, right) if left.op is multiply else left + right)


def _steps(codes: Node, zero: Node, moved: Node | int, dtype: DType) -> Node:
    """`codes - zero + moved`, in a dtype that holds it. Codes that are being quantised are never stored on the way."""
    if codes.op is not QUANTIZE or any(each.count != 1 for each in (*codes.inputs[1:], zero)):
        if codes.dtype == dtype:
            return codes
        return NARROW.make(cast(codes, dtypes.INT32) - spread(zero - moved, codes.shape), dtype=dtype)
    (x, scale, own), (lowest, highest) = codes.inputs, dtypes.extremes(codes.dtype)
    if x.op is assembly.CONCATENATE:
        return x.with_inputs([_steps(codes.with_inputs([part, scale, own]), zero, moved, dtype) for part in x.inputs])
    ordinary = 1e-20 < (literal_value(unviewed(scale)) or 0) < 1e20
    if ordinary and x.op is relu and literal_value(unviewed(own)) == lowest:
        x = x.inputs[0]
    factor = views.reshape(1 / scale, ())
    x = (_folded(x, factor) or x * factor) if ordinary and _follows_sums(x) else x / scale
    steps = round_between(x, float(lowest) - cast(own, x.dtype), float(highest) - cast(own, x.dtype))
    return NARROW.make(steps + (cast(own, dtypes.INT32) - zero + moved), dtype=dtype)


def following(values: Node, shape: Shape, node: Node) -> Node | None:
    """Scales or zero points of a tensor of this shape, after the node has moved its elements."""
    if values.count == 1:
        return views.reshape(values, (1,) * node.rank)
    if node.op is views.TRANSPOSE:
        return node.with_inputs([values])
    if node.op is views.BROADCAST:
        return views.reshape(values, (1,) * (node.rank - values.rank) + values.shape)
    if node.op in (GATHER, views.SLICE):
        axis, rest = node.attrs["axis"], node.inputs[1:]
        if values.shape[axis] == 1:
            return views.reshape(values, shapes.replaced(values.shape, axis, *[1] * (node.rank - values.rank + 1)))
        return node.with_inputs([values, *rest]) if values.shape[axis] == shape[axis] else None
    if node.op not in (views.RESHAPE, views.ASSUME):
        return None
    if [size for size in shape if size != 1] == [size for size in node.shape if size != 1]:
        kept = (had for had, size in zip(values.shape, shape, strict=True) if size != 1)
        return views.reshape(values, [1 if size == 1 else next(kept) for size in node.shape])
    if any(had not in (1, size) for had, size in zip(values.shape, shape, strict=True)):
        return None
    walk = Layout.dense(values.shape).broadcast(shape).reshaped(node.shape)
    if walk is None:
        return None
    return views.reshape(
        values, [size if stride != 0 else 1 for size, stride in zip(walk.shape, walk.strides, strict=True)]
    )
