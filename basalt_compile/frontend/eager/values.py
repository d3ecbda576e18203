"""What a readable tensor holds: data, a snapshot of a variable, or a form applied to other values."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from basalt_compile.frontend.eager.forms import Form, Spec
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.native.context import Context
from basalt_compile.native.variable import Variable
from basalt_compile.ops import leaves


class Tape:
    """The operations of a context through which `backward` may go, for as long as a tensor needs them."""

    def __init__(self) -> None:
        self.values: weakref.WeakSet[Value] = weakref.WeakSet()
        self.lock = threading.RLock()  # held from reading a gradient or a statistic until it has been replaced


_TAPES: weakref.WeakKeyDictionary[Context, Tape] = weakref.WeakKeyDictionary()


def tape_of(context: Context) -> Tape:
    """A context's tape."""
    return _TAPES.get(context) or _TAPES.setdefault(context, Tape())


class Update(NamedTuple):
    """A state's next value, such as a running mean's. Among the operands, `state` is read anew when it is applied."""

    state: Value
    form: Form
    operands: Sequence[Value]


class Origin(NamedTuple):
    """How to build the node that `compile` would see: a template with nodes in the places of its stand-ins."""

    template: Node
    stand_ins: Sequence[Node]


class Value:
    """Elements that are known, or that can be computed from known ones. An array, once set, is never changed."""

    __slots__ = (
        "__weakref__",
        "arguments",
        "array",
        "differentiable",
        "form",
        "holder",
        "node",
        "operands",
        "origin",
        "spec",
        "updates",
    )

    def __init__(
        self, spec: Spec, array: Array | None = None, form: Any = None, operands: Sequence[Value] = ()
    ) -> None:
        self.spec, self.array, self.form, self.operands = spec, array, form, operands
        self.differentiable = False
        self.updates: Sequence[Update] = ()  # applied when the value is first computed
        self.holder: Variable | None = None  # counts data against its context's limit
        self.node: Node | None = None
        self.origin: Origin | None = None
        self.arguments: Sequence[Value] = ()  # what the origin's stand-ins stand for


def data(array: Array, node: Node | None = None) -> Value:
    """A value for a contiguous array, which the caller gives up."""
    value = Value((array.shape, array.dtype), array)
    value.node = node
    return value


_SNAPSHOTS: weakref.WeakValueDictionary[tuple[Variable, int], Value] = weakref.WeakValueDictionary()


def snapshot(node: Node) -> Value:
    """A parameter or a state as it is now. Tensors that are made between two writes share one copy."""
    variable = node.attrs["variable"]
    key = (variable, variable.version)
    if (value := _SNAPSHOTS.get(key)) is None:
        value = _SNAPSHOTS[key] = data(variable.read(), node)
        value.differentiable = node.op is leaves.PARAMETER and dtypes.is_float(node.dtype)
    return value


def ordered(roots: Iterable[Value], below: Callable[[Value], Sequence[Value]]) -> dict[Value, int]:
    """The values that the roots need, numbered with operands first. It is not recursive."""
    numbers: dict[Value, int] = {}
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for value in stack[-1][1]:
            if value not in numbers:
                if operands := below(value):
                    stack.append((value, iter(operands)))
                    break
                numbers[value] = len(numbers)
        else:
            if (done := stack.pop()[0]) is not None:
                numbers[done] = len(numbers)
    return numbers


def refreshed(root: Value, context: Context) -> Value:
    """A value as it would be if it were made now, from the variables' present values; itself if that is the same."""
    recorded, new = tape_of(context).values, dict[Value, Value]()
    for value in ordered([root], lambda value: value.operands):
        if value.form is None:
            new[value] = snapshot(value.node) if value.node and leaves.is_variable(value.node) else value
            continue
        operands = [new[operand] for operand in value.operands]
        if operands == list(value.operands) and (value in recorded or not value.differentiable):
            new[value] = value
            continue
        again = new[value] = Value(value.spec, None, value.form, operands)
        again.node, again.origin, again.arguments = value.node, value.origin, value.arguments
        again.differentiable = value.differentiable
        if again.differentiable:
            recorded.add(again)
    return new[root]


def node_for(root: Value) -> Node:
    """A value as an ordinary node, over live variables."""
    nodes: dict[Value, Node] = {}
    for value in ordered([root], lambda value: () if value.node else value.arguments):
        if value.node is None and value.origin is None:
            value.node = leaves.constant(value.array, value.spec[1], copy=False)
        elif value.node is None and value.origin is not None:
            replacements = dict(zip(value.origin.stand_ins, map(nodes.__getitem__, value.arguments), strict=True))
            value.node = walk.substitute([value.origin.template], replacements)[0]
        assert value.node is not None
        nodes[value] = value.node
    return nodes[root]


def composed(numbers: Iterable[Value], known: dict[Value, Node]) -> dict[Value, Node]:
    """Nodes for values in order, given the stand-ins of those that are not to be computed."""
    nodes = dict(known)
    for value in numbers:
        if value not in nodes:
            nodes[value] = value.form.over([nodes[operand] for operand in value.operands])
    return nodes
