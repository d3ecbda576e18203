"""Finding the layers of a graph: the products, convolutions and look-ups that read a weight."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.nn.module import Module
from basalt_compile.ops import leaves, views
from basalt_compile.ops.arithmetic import multiply, negative
from basalt_compile.ops.contraction import CONTRACT, contract
from basalt_compile.ops.convolution import CONVOLUTION
from basalt_compile.ops.elementwise import CAST, cast
from basalt_compile.ops.indexing import GATHER
from basalt_compile.quantizing.fixed import Fixed, beneath_views, elements, stored_in

KINDS = {CONTRACT: "product", CONVOLUTION: "convolution", GATHER: "embedding"}


@dataclass(frozen=True)
class Layer:
    """One use of a weight."""

    node: Node
    weight: Node  # the operand
    channels: tuple[int, ...]  # the operand's axes along which scales may differ; the others are its depth
    source: Node  # the tensor that the operand rearranges, which tied layers share
    chain: tuple[Node, ...]  # the views that lead from there to the operand

    @property
    def stored(self) -> Node:
        """The largest constant or variable in the weight, after which the layer is named."""
        return max(stored_in([self.source]), key=elements)


def _is_weight(node: Node, fixed: Fixed) -> bool:
    """What is larger than the floats that it comes from, such as a matrix of twiddle factors, is a formula."""
    if not dtypes.is_float(node.dtype) or not fixed[node]:
        return False
    return 1 < elements(node) <= sum(elements(x) for x in stored_in([node]) if dtypes.is_float(x.dtype))


def _exchanged(x: Node, batch: int, first: int) -> Node:
    """[batch, P, Q] as [batch, Q, P], where P has `first` axes."""
    return views.transpose(x, [*range(batch), *range(batch + first, x.rank), *range(batch, batch + first)])


def _unstacked(w: Node, batch: int) -> Node:
    """The one matrix of which a stack is made, or else the stack."""
    inner = w.inputs[0] if w.op is views.BROADCAST else w
    shape = (1,) * (w.rank - inner.rank) + inner.shape
    repeated = w.op is views.BROADCAST and shape == (1,) * batch + w.shape[batch:]
    return views.reshape(inner, w.shape[batch:]) if repeated else w


def _weight_last(node: Node, fixed: Fixed) -> Node:
    (x, w), batch, depth = node.inputs, node.attrs["batch"], node.attrs["depth"]
    if swapped := _is_weight(_unstacked(x, batch), fixed):
        x, w = _exchanged(w, batch, depth), _unstacked(x, batch)
        shared = 0 if w.rank < node.inputs[0].rank else batch
        w = _exchanged(w, shared, w.rank - shared - depth)
    elif _is_weight(w := _unstacked(w, batch), fixed):
        shared = 0 if w.rank < node.inputs[1].rank else batch
    else:
        return node
    rows, length = x.rank - batch - depth, sizes.product(x.shape[x.rank - depth :])
    x = views.reshape(x, (*x.shape[: batch + rows], length))
    y = contract(x, views.reshape(w, (*w.shape[:shared], length, *w.shape[shared + depth :])), shared, 1)
    return _exchanged(y, batch, rows) if swapped else y


def in_usual_form(roots: Sequence[Node], fixed: Fixed) -> list[Node]:
    """The graph with each product's weight on the right, over one axis of depth, and with look-ups in float32."""

    def rule(node: Node) -> Node:
        if node.op is CONTRACT and node.attrs["depth"] and not fixed[node]:
            return _weight_last(node, fixed)
        if node.op is GATHER and dtypes.computing(node.dtype) != node.dtype and _is_weight(node.inputs[0], fixed):
            return cast(node.with_inputs([cast(node.inputs[0], dtypes.FLOAT32), node.inputs[1]]), node.dtype)
        return node

    return walk.rewrite(roots, rule)


def _layer(node: Node) -> Layer | None:
    weight = node.inputs[0 if node.op is GATHER else 1]
    channels: tuple[int, ...]
    if node.op is CONVOLUTION:
        channels = (0, weight.rank - 1)
    elif node.op is CONTRACT and node.attrs["depth"] == 1:
        channels = tuple(axis for axis in range(weight.rank) if axis != node.attrs["batch"])
    elif node.op is GATHER and weight.rank == 2 and node.attrs["axis"] == 0:
        channels = (0,)
    else:
        return None
    source, chain = beneath_views(weight)
    while source.op is CAST and dtypes.computing(source.inputs[0].dtype) == source.dtype:
        source, earlier = beneath_views(source.inputs[0])
        chain = earlier + chain
    return Layer(node, weight, channels, source, tuple(chain))


def find(roots: Sequence[Node], fixed: Fixed) -> list[Layer]:
    """The layers of a graph in its usual form, in order."""
    found = (_layer(node) for node in walk.ordered(roots) if node.op in KINDS and not fixed[node])
    return [layer for layer in found if layer and _is_weight(layer.weight, fixed)]


def by_source(layers: Iterable[Layer]) -> dict[Node, list[Layer]]:
    """The layers that read each weight."""
    uses: dict[Node, list[Layer]] = {}
    for layer in layers:
        uses.setdefault(layer.source, []).append(layer)
    return uses


def factor_tables(roots: Sequence[Node], uses: Mapping[Node, Sequence[Layer]], fixed: Fixed) -> list[Node]:
    """The constants whose rows only multiply an activation, as the sines of rotary positions do."""
    tables = {source for source, found in uses.items() if all(x.node.op is GATHER for x in found)}
    rows = {layer.node: {source} for source in tables for layer in uses[source]}
    for node in walk.ordered(roots):
        if not (read := {source for x in node.inputs for source in rows.get(x, ())}):
            continue
        if node.op.family in (Family.VIEW, Family.ASSEMBLY, Family.EFFECT) or node.op in (CAST, negative):
            rows[node] = read
        elif node.op is not multiply or all(x in rows or fixed[x] for x in node.inputs):
            tables -= read
    tables -= {source for root in roots for source in rows.get(root, ())}
    return [source for source in uses if source in tables and uses[source][0].stored.op is leaves.CONSTANT]


def names_of(roots: Sequence[Node], layers: Sequence[Layer]) -> dict[Node, str]:
    """What stored tensors are called. A weight with no name is called by its place among the weights."""
    weights = dict.fromkeys(layer.stored for layer in layers)
    numbered = {node: f"weight{index}" for index, node in enumerate(weights)}
    return numbered | {node: node.name for node in stored_in(roots) if node.name}


def excluded(exclude: Any, roots: Sequence[Node], names: Mapping[Node, str], layers: Sequence[Layer]) -> set[Node]:
    """The stored tensors that `exclude` stands for. Each item must stand for some."""
    present, chosen = set(stored_in(roots)), set[Node]()
    lone = isinstance(exclude, str | Tensor | Module | Graph) or not isinstance(exclude, Iterable)
    for item in [] if exclude is None else [exclude] if lone else exclude:
        if isinstance(item, str):
            found = {node for node, name in names.items() if _matches(name, item)}
        elif isinstance(item, Tensor | Module | Graph):
            tensors = [item] if isinstance(item, Tensor) else item.parameters()
            found = present.intersection(beneath_views(tensor._node)[0] for tensor in tensors)
        else:
            raise ParameterError(f"exclude takes names, modules and weights, not {type(item).__name__}")
        if not found:
            known = list(dict.fromkeys(names[layer.stored] for layer in layers))
            listed = ", ".join(known[:8]) + (", ..." if len(known) > 8 else "")
            what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise ParameterError(f"exclude has {what}, which matches none of the graph's weights: {listed}")
        chosen |= found
    return chosen


def _matches(name: str, pattern: str) -> bool:
    literal = f"{name}.".startswith(f"{pattern}.")
    return literal or fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
