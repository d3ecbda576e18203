"""A tensor with some of its elements replaced. For a state's next value, passes/updates.py does that in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes, shapes, walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import assembly, effects, indexing, leaves, slicing, views
from basalt_compile.ops.elementwise import as_node, cast, common_dtype
from basalt_compile.ops.indexing import GATHER


def _with_slice(base: Node, part: Node, axis: int, start: Size, length: Size, step: int) -> Node:
    if step != 1:
        return indexing.scatter(base, leaves.iota(length) * step + start, part, axis, "set")
    end = start + length
    pieces = [views.slice_axis(base, axis, 0, start), part, views.slice_axis(base, axis, end, base.shape[axis] - end)]
    return assembly.concatenate([piece for piece in pieces if piece.shape[axis] != 0] or [base], axis)


def unviewing(view: Node, x: Node) -> Node | None:
    """If a view only rearranges its operand: `x`, which has the view's shape, arranged as that operand is."""
    if view.op is views.TRANSPOSE:
        return views.transpose(x, shapes.inverse(view.attrs["axes"]))
    if view.op is views.ASSUME:
        return views.assume_shape(x, view.inputs[0].shape, view.attrs["reason"])
    return views.reshape(x, view.inputs[0].shape) if view.op is views.RESHAPE else None


def written(base: Node, view: Callable[[Node], Node], value: Node) -> Node:
    """`base` with `value` in the elements that a view or a gather of it shows."""
    root = leaves.placeholder("storage", base.shape, base.dtype)
    step, new = view(root), value
    while step is not root:
        (whole,) = walk.substitute(step.inputs[:1], {root: base})
        if step.op is views.SLICE:
            new = _with_slice(whole, new, **step.attrs)
        elif step.op is GATHER:
            new = indexing.scatter(whole, step.inputs[1], new, step.attrs["axis"], "set")
        elif rearranged := unviewing(step, new):
            new = rearranged
        elif step.op is not effects.STOP_GRADIENT:
            places = view(views.reshape(leaves.iota(base.count), base.shape))
            flat = indexing.scatter(views.reshape(base, (base.count,)), places, value, 0, "set")
            return views.reshape(flat, base.shape)
        step = step.inputs[0]
    return new


def updated(x: Node, key: Any, values: Any, combine: str) -> Node:
    """`x` with `values` set in, or added to, the elements of `x[key]`."""
    old = slicing.getitem(x, key)
    if dtypes.is_float(common_dtype([x, values])) and not dtypes.is_float(x.dtype):
        raise ParameterError(f"at[...].{combine}: the values are floats, which {x.dtype} cannot hold: use astype")
    values = views.fit_to(cast(as_node(values, x.dtype), x.dtype), old.shape, f"at[...].{combine}: the values must fit")
    values = views.broadcast_to(values, old.shape)
    root = leaves.placeholder("storage", x.shape, x.dtype)
    if combine == "add" and slicing.getitem(root, key).op is GATHER:  # an index may be repeated
        values = indexing.scatter(old.inputs[0], old.inputs[1], values, old.attrs["axis"], combine)
        return written(x, lambda whole: slicing.getitem(whole, key).inputs[0], values)
    return written(x, lambda whole: slicing.getitem(whole, key), old + values if combine == "add" else values)
