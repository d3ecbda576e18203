"""Operations with their data taken out. Those of equal structure are one object, so programs can be cached by them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.ops import assembly, effects, leaves, transcendental
from basalt_compile.passes.effects import choose_mode

Spec: TypeAlias = tuple[Any, DType]  # a shape of numbers, and a dtype

_CHEAP_EXPONENTS = (-1, -0.5, 0.5, 1, 2, 3)  # as literals, these need no call to pow


@functools.lru_cache(maxsize=4096)
def stand_in(position: int, spec: Spec) -> Node:
    """An input that stands for any operand of this shape and dtype."""
    return leaves.placeholder(f"operand {position + 1}", *spec)


def stand_ins(specs: Sequence[Spec]) -> list[Node]:
    """An input for each of several operands."""
    return [stand_in(position, spec) for position, spec in enumerate(specs)]


class Form:
    """One result as a function of stand-ins. `flows` lists the operands that its gradient can reach."""

    __slots__ = ("__weakref__", "flows", "operands", "result", "spec")

    def __init__(self, operands: Sequence[Node], result: Node) -> None:
        self.operands, self.result, self.spec = operands, result, (result.shape, result.dtype)
        reached = {result}
        for node in reversed(walk.ordered([result])):
            if node in reached and dtypes.is_float(node.dtype) and node.op is not effects.STOP_GRADIENT:
                reached.update(node.inputs)
        self.flows = [index for index, node in enumerate(operands) if node in reached]

    def over(self, operands: Sequence[Node]) -> Node:
        """The result for other operands."""
        return walk.substitute([self.result], dict(zip(self.operands, operands, strict=True)))[0]


_FORMS: weakref.WeakValueDictionary[Any, Form] = weakref.WeakValueDictionary()


def _compiled_in(node: Node) -> Sequence[Node]:
    """The operands that, if they are constants, are structure and not data."""
    if node.op is transcendental.power:
        exponent = leaves.constant_value(node.inputs[1])
        return node.inputs[1:] if exponent is not None and not exponent.ndim and exponent in _CHEAP_EXPONENTS else ()
    return node.inputs[1:] if node.op is assembly.PAD or node.op.name == "forest" else ()


def abstracted(root: Node) -> tuple[Form, list[Node]]:
    """The form of a node, and the inputs, variables and constants that its operands stand for."""
    order = walk.ordered([root])
    kept = {operand for node in order for operand in _compiled_in(node) if operand.op is leaves.CONSTANT}
    holders = (leaves.INPUT, leaves.PARAMETER, leaves.STATE, leaves.CONSTANT)
    sources = {node: (node.shape, node.dtype) for node in order if node.op in holders and node not in kept}
    places = {node: place for place, node in enumerate(order)}
    structure = tuple(
        sources.get(node) or (node.op, *sorted(node.attrs.items()), *map(places.get, node.inputs)) for node in order
    )
    if (form := _FORMS.get(structure)) is None:
        operands = stand_ins(list(sources.values()))
        (result,) = walk.substitute([root], dict(zip(sources, operands, strict=True)))
        form = _FORMS[structure] = Form(operands, result)
    return form, list(sources)


def without_updates(root: Node) -> tuple[Node, list[tuple[Node, Node]]]:
    """A node as in training, and apart from it the states that it updates, with their next values."""
    updates: list[tuple[Node, Node]] = []

    def rule(node: Node) -> Node:
        if node.op is not effects.WITH_UPDATE:
            return node
        updates.append((node.inputs[1], node.inputs[2]))
        return node.inputs[0]

    (plain,) = walk.rewrite(choose_mode([root], training=True), rule)
    return plain, list(dict.fromkeys(updates))
