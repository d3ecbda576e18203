"""Calling a node function on tensors, and remembering its traces by the shapes and dtypes of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import BasaltError
from basalt_compile.frontend.eager import forms, tracing
from basalt_compile.frontend.eager.forms import Spec
from basalt_compile.frontend.eager.tracing import Trace
from basalt_compile.graph import sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import slicing
from basalt_compile.ops.effects import Switch

MAX_TRACES = 4096
TRACES: dict[Any, Any] = {}  # by the function and the signature of each argument


class Argument:
    """What a call needs to know of a tensor: its shape and dtype if it can be read, and otherwise None."""

    __slots__ = ("_readable",)
    _readable: Spec | None


def tensors_in(arguments: Iterable[Any]) -> list[Any]:
    """The tensors among some arguments, and in those that are lists or tuples, and in slices."""
    flat = (item for value in arguments for item in (value if isinstance(value, list | tuple) else (value,)))
    parts = (part for item in flat for part in ((item.start, item.stop) if isinstance(item, slice) else (item,)))
    return [part for part in parts if isinstance(part, Argument)]


def holds_tensors(value: Any) -> bool:
    """Whether a value is a tensor, or has one in its lists or tuples, however deep."""
    return any(map(holds_tensors, value)) if isinstance(value, list | tuple) else isinstance(value, Argument)


def called(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], nodes: Iterable[Node]) -> Any:
    """Call a node function with these nodes in the places of the tensors."""
    rest = iter(nodes)

    def one(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(one(value.start), one(value.stop), sizes.plain(value.step))
        return next(rest) if isinstance(value, Argument) else sizes.plain(value)

    def replaced(value: Any) -> Any:
        return type(value)(map(one, value)) if isinstance(value, list | tuple) and tensors_in([value]) else one(value)

    positional = [replaced(value) for value in args]  # first, since they take the first nodes
    return function(*positional, **{name: replaced(value) for name, value in kwargs.items()})


def mapped(result: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A function's result, with a change to each part of one kind."""
    if isinstance(result, kind):
        return change(result)
    return type(result)(mapped(part, kind, change) for part in result) if isinstance(result, list | tuple) else result


def _signature(value: Any) -> Any:
    """All of an argument that a trace can depend on. It raises TypeError for one that might change unseen."""
    if isinstance(value, Argument):
        return value._readable
    if value is None or value is Ellipsis or isinstance(value, int | float | str | np.generic | np.dtype | type):
        return type(value), repr(value)  # 0.0 and -0.0 are equal, but not the same
    if isinstance(value, list | tuple):
        return type(value), *map(_signature, value)
    if isinstance(value, slice):
        return slice, *map(_signature, (value.start, value.stop, value.step))
    if isinstance(value, Switch):
        return value, value.pinned
    raise TypeError


def _settled(nodes: Sequence[Node], stand_ins: Sequence[Node], read: Callable[[Trace], int]) -> list[Node]:
    """The nodes with each size that depends on data read now, where it can be."""
    dims: dict[str, int] = {}
    for name in walk.found_sizes(walk.ordered(nodes)):
        (count,) = walk.substitute([name.source], {}, dims)
        if not tracing.needs_input(count, stand_ins):
            dims[name] = read(Trace(count, stand_ins))
    return walk.substitute(nodes, {}, dims) if dims else list(nodes)


def traced(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    pure: bool,
    read: Callable[[Trace], int],
) -> Any:
    """The result of a call on readable tensors, with a `Trace` in the place of each node; None if it has no trace."""
    try:
        key = (function, *map(_signature, args), *kwargs, *map(_signature, kwargs.values())) if pure else None
    except TypeError:
        key = None
    if (remembered := TRACES.get(key)) is not None:
        return remembered
    stand_ins = forms.stand_ins([tensor._readable for tensor in tensors_in([*args, *kwargs.values()])])
    try:
        result = called(function, args, kwargs, stand_ins)
    except BasaltError:
        return None  # with the real nodes the call either succeeds, or names them in its error
    nodes: list[Node] = []
    mapped(result, Node, nodes.append)
    if (settled := _settled(nodes, stand_ins, read)) != nodes:
        result, nodes, key = mapped(result, Node, dict(zip(nodes, settled, strict=True)).__getitem__), settled, None
    if any(tracing.needs_input(node, stand_ins) for node in nodes):
        return None
    sliced = function is slicing.getitem
    traces = {node: Trace(node, stand_ins, tracing.slices_as_data(node) if sliced else None) for node in nodes}
    result = mapped(result, Node, traces.__getitem__)
    if key and all(trace.context is None for trace in traces.values()):
        if len(TRACES) >= MAX_TRACES:
            TRACES.clear()
        TRACES[key] = result
    return result
