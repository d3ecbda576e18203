"""Updating state in place: where a variable's next value is itself but for some elements, only those are written."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from basalt_compile.graph import sizes, walk
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node
from basalt_compile.ops import arithmetic, leaves, views
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.assembly import CONCATENATE
from basalt_compile.ops.indexing import GATHER, SCATTER
from basalt_compile.ops.lowered import UPDATE
from basalt_compile.ops.updating import unviewing
from basalt_compile.passes.access import Access, Accesses
from basalt_compile.passes.computation import Computation, Options


@dataclass(frozen=True)
class _Write:
    """A value as `before`, which has its shape, with a scatter into the part of that which `window` shows."""

    before: Node
    window: Callable[[Node], Node]
    result: Node  # that part, afterwards
    indices: Node
    values: Node
    axis: int
    combine: str


def _replaced_slice(node: Node, accesses: Accesses) -> _Write | None:
    """If all the parts of a concatenation but one are where they were in one tensor."""
    axis, start, kept, others = node.attrs["axis"], 0, set(), []
    for part in node.inputs:
        place = {"axis": axis, "start": start, "length": part.shape[axis], "step": 1}
        if part.op is views.SLICE and part.attrs == place and part.inputs[0].shape == node.shape:
            kept.add(part.inputs[0])
        else:
            others.append((part, place))
        start += part.shape[axis]
    if len(kept) != 1 or len(others) != 1:
        return None
    (before,), ((part, place),) = kept, others
    inner = _last_write(part, accesses)
    if inner and _walk(accesses[inner.before]) == _walk(accesses[views.slice_axis(before, **place)]):
        return replace(inner, before=before, window=lambda x: inner.window(views.slice_axis(x, **place)))
    return _Write(before, lambda x: x, node, leaves.iota(place["length"]) + place["start"], part, axis, "set")


def _walk(access: Access) -> tuple[Node, Layout]:
    return access.source, access.layout.coalesced()


def _last_write(node: Node, accesses: Accesses) -> _Write | None:
    if node.op is SCATTER:
        before, indices, values = node.inputs
        return _Write(before, lambda x: x, node, indices, values, **node.attrs)
    if node.op is CONCATENATE:
        return _replaced_slice(node, accesses)
    if not unviewing(node, node) or not (inner := _last_write(node.inputs[0], accesses)):
        return None
    before = node.with_inputs([inner.before])
    if accesses[before].is_whole:  # views that undo each other would pile up
        before = views.reshape(accesses[before].source, node.shape)
    return replace(inner, before=before, window=lambda x: inner.window(unviewing(node, x) or x))


def _writes(variable: Node, value: Node, accesses: Accesses) -> list[tuple[Node, _Write]]:
    """The values that a variable takes on the way to its next one, each with its write, if it is that simple."""
    found = []
    while not (accesses[value].source is variable and accesses[value].is_whole):
        write = _last_write(value, accesses)
        if write is None or accesses[write.window(variable)].source is not variable or write.values.count == 0:
            return []
        found.append((value, write))
        value = write.before
    return found


def _applied(whole: Node, write: _Write, indices: Node, values: Node) -> Node:
    """A write into any window, as one of rows of the whole. Each row is as long as its elements lie together."""
    root = leaves.placeholder("whole", whole.shape, whole.dtype)
    access, axis = Accesses()[write.window(root)], write.axis
    shape, strides, offset = access.layout.shape, access.layout.strides, access.layout.offset
    if access.is_whole:
        return UPDATE.make(views.reshape(whole, shape), indices, values, axis=axis, combine=write.combine, undoes=False)

    def divides(cut: int) -> bool:
        row = access.layout.select(range(cut, len(shape)))
        starts = (
            whole.count,
            offset,
            *(stride for size, stride in zip(shape[:cut], strides, strict=False) if size != 1),
        )
        return row.is_contiguous and all(sizes.exact_quotient(start, row.count) is not None for start in starts)

    cut = next(filter(divides, range(axis + 1, len(shape) + 1)))
    length, places = sizes.product(shape[cut:]), shape[:axis] + indices.shape + shape[axis + 1 : cut]
    given = views.reshape(where(indices < 0, indices + shape[axis], indices), indices.shape + (1,) * (cut - axis - 1))
    own = (at if at < axis else at + indices.rank - 1 for at in range(cut))
    terms = [
        (given if at == axis else views.positions(places, to)) * (strides[at] // length) for at, to in enumerate(own)
    ]
    rows = views.broadcast_to(arithmetic.add_all(terms) + offset // length, places)
    values = views.reshape(values, (*places, length))
    return UPDATE.make(views.reshape(whole, (-1, length)), rows, values, axis=0, combine=write.combine, undoes=False)


def _undone(value: Node, updates: list[Node], kept: Node) -> Node:
    """`value` if `kept`, and otherwise with what its updates overwrote. An index out of range writes nothing."""
    restored = value
    for update in reversed(updates):
        (before, indices, _), axis = update.inputs, update.attrs["axis"]
        old, places = GATHER.make(before, indices, axis=axis), where(kept, before.shape[axis], indices)
        restored = UPDATE.make(
            views.reshape(restored, before.shape), places, old, axis=axis, combine="set", undoes=True
        )
    return views.reshape(restored, value.shape)


def _reversible(computation: Computation, made: dict[Node, list[Node]]) -> Computation:
    """Some checks may read what has been updated. Those updates must come first, and be undone if one of them fails."""
    updates = {update for each in made.values() for update in each}
    checked = walk.ordered(check.holds for check in computation.checks)
    later = set(updates)
    later.update(node for node in checked if not later.isdisjoint(node.inputs))
    if not (holds := [check.holds for check in computation.checks if check.holds in later]):
        return computation
    kept, needed = functools.reduce(operator.and_, holds), updates.intersection(checked)
    return replace(
        computation,
        updates=tuple(
            (variable, value if needed.isdisjoint(made[variable]) else _undone(value, made[variable], kept))
            for variable, value in computation.updates
        ),
    )


def update_in_place(computation: Computation, options: Options) -> Computation:
    """Afterwards such a next value is a line of `UPDATE`s of the whole variable, and the rest are views of those."""
    accesses = Accesses()
    writes: dict[Node, tuple[Node, _Write]] = {}  # by their results
    wholes: dict[Node, _Write] = {}
    counted = set(walk.ordered(finding.count for finding in computation.found))
    for variable, value in computation.updates:
        found = _writes(variable, value, accesses)
        if any(write.result in counted for _, write in found):  # a call may have to start again once it has a size
            continue
        writes |= {write.result: (variable, write) for _, write in found}
        wholes |= dict(found)
    if not writes:
        return computation
    made: dict[Node, list[Node]] = {variable: [] for variable, _ in computation.updates}
    after: dict[Node, Node] = {}  # for each result, the whole variable
    new: dict[Node, Node] = {}
    for node in walk.ordered(computation.roots):
        new[node] = node.with_inputs([new[operand] for operand in node.inputs])
        if node in writes:
            variable, write = writes[node]
            whole = views.reshape(made[variable][-1], variable.shape) if made[variable] else variable
            made[variable].append(_applied(whole, write, new.get(write.indices, write.indices), new[write.values]))
            after[node] = views.reshape(made[variable][-1], variable.shape)
            new[node] = write.window(after[node])
        if node in wholes:
            new[node] = after[wholes[node].result]
    return _reversible(computation.with_roots([new[root] for root in computation.roots]), made)
