"""Folding a batch norm, or any other scale and shift for each channel, into the layer before it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves, views
from basalt_compile.ops.arithmetic import add, divide, multiply, subtract
from basalt_compile.ops.indexing import GATHER
from basalt_compile.quantizing.fixed import Values, elements, with_views
from basalt_compile.quantizing.layers import Layer


@dataclass(frozen=True)
class _Fold:
    """`last` is the layer's result times `factor` plus `shift`, under some transposes."""

    layer: Layer
    last: Node
    factor: Node
    shift: Node
    transposes: Sequence[Node]


def _for_each_channel(values: Node, node: Node, axis: int) -> Node | None:
    """An operand of `node` as a vector, if it differs along that axis alone."""
    shape = (1,) * (node.rank - values.rank) + values.shape
    return views.reshape(values, (-1,)) if values.count == shape[axis] else None


def _fold(layer: Layer, readers: Mapping[Node, list[Node | None]], foldable: Callable[[Node], bool]) -> _Fold | None:
    node, axis, transposes = layer.node, layer.node.rank - 1, list[Node]()
    factor, shift, scaled, found = leaves.scalar(1, node.dtype), leaves.scalar(0, node.dtype), False, None
    while len(readers[node]) == 1 and (reader := readers[node][0]):
        if reader.op is views.TRANSPOSE:
            node, axis, transposes = reader, reader.attrs["axes"].index(axis), [*transposes, reader]
            continue
        if reader.op not in (add, multiply, subtract, divide) or reader.shape != node.shape:
            break
        first, other = reader.inputs
        if first is not node and reader.op in (add, multiply):
            first, other = other, first
        if first is not node or not foldable(other) or not (values := _for_each_channel(other, node, axis)):
            break
        shift, node = reader.op(shift, values), reader
        if reader.op in (multiply, divide):
            factor, scaled = reader.op(factor, values), scaled or elements(values) > 1
        found = _Fold(layer, node, factor, shift, transposes) if scaled else None
    return found


def fold_norms(
    roots: Sequence[Node], layers: Sequence[Layer], foldable: Callable[[Node], bool], names: Mapping[Node, str]
) -> list[Node]:
    """The graph with these layers scaled by what follows them, where nothing else reads what lies between."""
    order, readers = walk.ordered(roots), defaultdict[Node, list[Node | None]](list, {root: [None] for root in roots})
    for node in order:
        for x in node.inputs:
            readers[x].append(node)
    # The last axis of the result must be all of the weight's channels.
    suited = (x for x in layers if x.node.op is not GATHER and x.weight.dtype == dtypes.FLOAT32 and x.channels)
    whole = (x for x in suited if x.node.shape[-1] == sizes.product(x.weight.shape[at] for at in x.channels))
    folds = {fold.last: fold for layer in whole if (fold := _fold(layer, readers, foldable))}
    values = Values(x for fold in folds.values() for x in (fold.factor, fold.shift, fold.layer.weight))
    new: dict[Node, Node] = {}
    for node in order:
        if (fold := folds.get(node)) is None:
            new[node] = walk.rebuilt(node, new)
            continue
        layer, weight = fold.layer, values[fold.layer.weight]
        factor = values[fold.factor].reshape(
            [n if axis in layer.channels else 1 for axis, n in enumerate(weight.shape)]
        )
        with np.errstate(all="ignore"):  # a weight that is not finite is left in float32 later
            scaled = leaves.constant(weight * factor, name=names[layer.stored])
        y = layer.node.with_inputs([new[layer.node.inputs[0]], scaled]) + leaves.constant(values[fold.shift])
        new[node] = with_views(y, fold.transposes)
    return [new[root] for root in roots]
