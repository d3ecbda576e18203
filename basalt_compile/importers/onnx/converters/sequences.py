"""Sequences and optionals inside a model. A sequence is a tuple of nodes, so its length is fixed on import."""

from __future__ import annotations

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.node import Node
from basalt_compile.importers.common import known
from basalt_compile.importers.common.parts import cut
from basalt_compile.importers.onnx.registry import converter
from basalt_compile.importers.onnx.scope import Call, Value
from basalt_compile.ops import assembly, leaves, slicing, views

Items = tuple[Node, ...]


def _position(items: Items, position: Node | None, last: int) -> int:
    index = last if position is None else known.integers(position, "the position")[0]
    if not -len(items) <= index <= last or last < 0:
        raise ParameterError(f"a sequence of {len(items)} tensors has no position {index}")
    return index + len(items) if index < 0 else index


@converter("SequenceConstruct", "SequenceEmpty")
def _construct(call: Call, *items: Node) -> Items:
    return items


@converter("SequenceLength")
def _length(call: Call, items: Items) -> Node:
    return leaves.scalar(len(items), dtypes.INT64)


@converter("SequenceAt")
def _at(call: Call, items: Items, position: Node) -> Node:
    return items[_position(items, position, len(items) - 1)]


@converter("SequenceInsert")
def _insert(call: Call, items: Items, item: Node, position: Node | None = None) -> Items:
    index = _position(items, position, len(items))
    return (*items[:index], item, *items[index:])


@converter("SequenceErase")
def _erase(call: Call, items: Items, position: Node | None = None) -> Items:
    index = _position(items, position, len(items) - 1)
    return (*items[:index], *items[index + 1 :])


@converter("SequenceMap")
def _map(call: Call, items: Items, *others: Value) -> list[Items]:
    rows = [
        call.subgraph(call["body"], [item, *(other[index] if isinstance(other, tuple) else other for other in others)])
        for index, item in enumerate(items)
    ]
    return [tuple(row[output] for row in rows) for output in range(len(call.node.output))]


@converter("ConcatFromSequence")
def _concatenate(call: Call, items: Items) -> Node:
    return (assembly.stack if call["new_axis"] else assembly.concatenate)(items, call["axis"])


@converter("SplitToSequence")
def _split(call: Call, x: Node, split: Node | None = None) -> Items:
    axis = shapes.as_axis(call["axis"], x.rank, "SplitToSequence")
    if split is not None and split.rank:
        return tuple(cut(x, axis, known.size_list(split, "the lengths")))
    step = 1 if split is None else known.integers(split, "the length of a part")[0]
    if step < 1:
        raise ParameterError(f"the length of a part must be positive, not {step}")
    starts = range(0, known.fixed(x.shape[axis], "the number of parts"), step)
    parts = [slicing.slice_range(x, axis, start, start + step) for start in starts]
    return tuple(part if split or call["keepdims"] else views.squeeze(part, axis) for part in parts)


@converter("Optional")
def _optional(call: Call, value: Value = None) -> Value:
    return value


@converter("OptionalHasElement")
def _has_element(call: Call, value: Value = None) -> Node:
    return leaves.constant(value is not None)


@converter("OptionalGetElement")
def _element(call: Call, value: Value) -> Value:
    if value is None:
        raise ParameterError("the optional is empty")
    return value
