"""Finding attention where a model spells it out: a product, masks, a softmax, perhaps dropout, and another product."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from basalt_compile.errors import ShapeError
from basalt_compile.graph import walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.ops import arithmetic, random, views
from basalt_compile.ops.activations import SOFTMAX
from basalt_compile.ops.arithmetic import add, divide, multiply, subtract, where
from basalt_compile.ops.attention import ATTENTION, ATTENTION_GRADIENT, Operands, Settings, aligned, attend
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.ops.elementwise import CAST
from basalt_compile.passes.access import literal_value

LONGEST = 10  # operations between the first product and the softmax


def _reshaped(x: Node, shape: Shape) -> Node:
    return x.inputs[0] if x.op is views.RESHAPE and x.inputs[0].shape == shape else views.reshape(x, shape)


@dataclass(frozen=True)
class _Scores:
    """`where(mask, q·kᵀ * scale, fill) + bias`, and the nodes that spell that out."""

    nodes: tuple[Node, ...]
    q: Node
    kt: Node
    scale: float = 1
    mask: Node | None = None
    fill: float = -math.inf
    bias: Node | None = None

    def stacked_as(self, stack: Shape) -> _Scores:
        """The same matrices under other leading axes."""
        old = self.q.shape[:-2]

        def moved(x: Node) -> Node:
            matrix = (1, 1, *x.shape)[-2:]
            return _reshaped(views.broadcast_to(x, old + matrix), stack + matrix) if x.rank > 2 else x

        if stack == old:
            return self
        mask, bias = (x and moved(x) for x in (self.mask, self.bias))
        return replace(self, q=moved(self.q), kt=moved(self.kt), mask=mask, bias=bias)


def _number(x: Node) -> float | None:
    return literal_value(views.unviewed(x))


def _is_stack_of_products(x: Node) -> bool:
    return x.op is CONTRACT and x.attrs["depth"] == 1 and 0 < x.attrs["batch"] == x.rank - 2 == x.inputs[0].rank - 2


def _restacks(x: Node) -> bool:
    return x.op is views.ASSUME or (x.op is views.RESHAPE and x.shape[-2:] == x.inputs[0].shape[-2:])


def _after(inner: _Scores, node: Node, at: int) -> _Scores | None:
    """The scores after an operation whose operand number `at` they are."""
    other, bare = node.inputs[-1] if at < len(node.inputs) - 1 else node.inputs[-2], not (inner.mask or inner.bias)
    number = _number(other)
    if node.op is multiply or (node.op is divide and at == 0):
        if bare and number and math.isfinite(number):
            return replace(inner, scale=inner.scale * number if node.op is multiply else inner.scale / number)
        if bare and other.shape[-1:] in ((), (1,)):
            inner = inner.stacked_as(node.shape[:-2])
            return replace(inner, q=node.op.make(inner.q, other))
        return None
    inner = inner.stacked_as(node.shape[:-2])
    if node.op is add or (node.op is subtract and at == 0):
        term = other if node.op is add else -other
        return replace(inner, bias=term if inner.bias is None else inner.bias + term)
    if node.op is where and number is not None and number < math.inf and (inner.mask is None or inner.fill == number):
        mask = node.inputs[0] if at == 1 else ~node.inputs[0]
        bias = inner.bias and where(mask, inner.bias, 0)
        return replace(inner, mask=mask if inner.mask is None else mask & inner.mask, fill=number, bias=bias)
    return None


def _scores(node: Node, steps: int = LONGEST) -> _Scores | None:
    if _is_stack_of_products(node):
        q, kt = node.inputs
        # Heads that were merged with the batch are told apart again, or else they might have to be copied.
        return _Scores((node,), q, kt).stacked_as(
            max(q, q.inputs[0] if _restacks(q) else q, key=lambda x: x.rank).shape[:-2]
        )
    if not steps or not (_restacks(node) or node.op in (add, subtract, multiply, divide, where)):
        return None
    for at, x in enumerate(node.inputs):
        inner = _scores(x, steps - 1) if x.dtype == node.dtype and (_restacks(node) or x.shape == node.shape) else None
        if found := inner and (inner if _restacks(node) else _after(inner, node, at)):
            return replace(found, nodes=(*found.nodes, node))
    return None


def _dropout(x: Node) -> tuple[Node, float, Node] | None:
    """If this is what `random.dropout` gives in training: its operand, its probability and its key."""
    with contextlib.suppress(IndexError, ValueError):
        weights, kept = x.inputs[0].inputs
        rate, draws = (kept.inputs[0] if kept.op is CAST else kept).inputs
        key, p = draws.inputs[1].inputs[0], literal_value(rate)
        if draws.op is random.hash_uniform and p and key.rank == 0 and draws is random.draws(key, weights.shape):
            boost = _number(x.inputs[1]) or 0
            plain = x.op is multiply and x.inputs[0] is weights * CAST.make(draws >= p, dtype=x.dtype)
            return (weights, p, key) if plain and math.isclose(boost * (1 - p), 1, rel_tol=1e-6) else None
    return None


def _attention(product: Node) -> tuple[Node, list[Node]] | None:
    """The attention that ends in this product, and the nodes before that which only it may read."""
    x, v = product.inputs
    passed, how, key = [], Settings(1, zeros="none"), None
    while x.op is not SOFTMAX:
        passed.append(x)
        if _restacks(x):
            x = x.inputs[0]
        elif key is None and how.zeros == "none" and (dropped := _dropout(x)):
            passed.append(x.inputs[0])
            x, how, key = dropped[0], how._replace(dropout=dropped[1]), dropped[2]
        elif x.op is where and _number(x.inputs[1]) == 0 and x.inputs[0] is arithmetic.isnan(x.inputs[2]):
            passed += walk.ordered(x.inputs[:1], stop_at=x.inputs[2:])
            x, how = x.inputs[2], how._replace(zeros="all")
        else:
            return None
    if x.attrs["axes"] != (x.rank - 1,) or (scores := _scores(x.inputs[0])) is None:
        return None
    q, k, v = aligned(scores.q, views.swapaxes(scores.kt, -1, -2), _reshaped(v, scores.q.shape[:-2] + v.shape[-2:]))
    mask, bias = (
        each and views.fit_to(each, (*q.shape[:-1], k.shape[-2]), "attention") for each in (scores.mask, scores.bias)
    )
    zeros = "hidden" if x.attrs["masked"] and how.zeros == "none" else how.zeros
    y = attend(
        Operands(q, k, v, mask, bias, key), how._replace(scale=float(scores.scale), fill=scores.fill, zeros=zeros)
    )
    return views.reshape(y, product.shape), [*passed, x, *scores.nodes]


def _with_shared_heads(node: Node) -> Node:
    """Attention on keys and values whose heads were repeated for their groups, on those that were repeated."""
    q, k, v, *optional = node.inputs
    spread = [x.inputs[0] for x in (k, v) if x.op is views.RESHAPE and x.inputs[0].op is views.BROADCAST]
    if len(spread) < 2 or any(x.rank != k.rank + 1 or x.shape[:-2] != spread[0].shape[:-2] for x in spread):
        return node
    shapes = [(*x.shape[:-3], *x.shape[-2:]) for x in spread]
    if spread[0].shape[:-4] != k.shape[:-3] or [x.shape[-2:] for x in (k, v)] != [shape[-2:] for shape in shapes]:
        return node
    if any(x.inputs[0].shape != (*x.shape[:-3], 1, *x.shape[-2:]) for x in spread):
        return node
    return node.with_inputs([q, *map(views.reshape, (x.inputs[0] for x in spread), shapes), *optional])


def recognise_attention(roots: Sequence[Node]) -> list[Node]:
    """The graph with `ATTENTION` wherever nothing else reads the weights. It must run before gradients are taken."""
    order = walk.ordered(roots)
    readers: dict[Node, set[Node | None]] = defaultdict(set, {root: {None} for root in roots})
    for node in order:
        for x in node.inputs:
            readers[x].add(node)
    differentiated = any(node.op is ATTENTION_GRADIENT for node in order)
    new: dict[Node, Node] = {}
    old: dict[Node, Node] = {}
    for node in order:
        made = walk.rebuilt(node, new)
        with contextlib.suppress(ShapeError):
            if _is_stack_of_products(made) and (found := _attention(made)):
                inside = {old[x] for x in found[1]}
                made = found[0] if all(readers[x] <= {node, *inside} for x in inside) else made
        if not differentiated and (core := made.inputs[0] if made.op is views.RESHAPE else made).op is ATTENTION:
            made = views.reshape(_with_shared_heads(core), made.shape)
        new[node], old[made] = made, node
    return [new[root] for root in roots]
