"""Running generated C on plain arrays, so that an export never touches the user's live parameters."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from basalt_compile.codegen.module import Routine
from basalt_compile.exporting import limits
from basalt_compile.graph import sizes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.native import cache
from basalt_compile.native.cpus import usable_cpus
from basalt_compile.native.library import Library, ffi
from basalt_compile.ops import leaves
from basalt_compile.program import Program


def _blank(node: Node, dims: Mapping[str, int]) -> Array:
    return np.zeros([sizes.evaluate(size, dims) for size in node.shape], node.dtype)


class Result(NamedTuple):
    """A call's status, its outputs, and its dimensions with those that it has found."""

    status: int
    outputs: list[Array]
    dims: Mapping[str, int]


class Runner:
    """A program, built. `stored` has an array for each of its stored nodes; it writes none of those it was given."""

    def __init__(self, program: Program, values: Mapping[Node, Array]) -> None:
        self._library = Library(cache.build(program.source, lambda: program.module.units(usable_cpus())))
        self._order = list(program.module.stored)
        self._values = values
        self._rooms: dict[Hashable, tuple[int, list[int]]] = {}
        self.stored: dict[Node, Array] = {}
        for node in self._order:
            known = values.get(node, leaves.constant_value(node))
            self.stored[node] = _blank(node, {}) if known is None else known

    def reset(self, routine: Routine) -> None:
        """Give what a routine writes its first value, in an array of its own. This must come before `run`."""
        for node, _ in routine.schedule.computation.updates:
            self.stored[node] = self._values[node].copy() if node in self._values else _blank(node, {})

    def run(self, routine: Routine, dims: Mapping[str, int], inputs: Sequence[Array]) -> Result:
        """Call a routine. Of a size that depends on data, `dims` gives the maximum."""
        computation, memory = routine.schedule.computation, routine.schedule.memory
        names = [finding.name for finding in computation.found]
        if (key := (routine.name, *dims.items())) not in self._rooms:
            counts = [limits.largest(node.count, dims) for node in computation.outputs]
            self._rooms[key] = limits.workspace_bytes(memory, dims), counts
        room, counts = self._rooms[key]
        flat = [np.zeros(count, node.dtype) for count, node in zip(counts, computation.outputs, strict=True)]
        found = np.array([*(dims[name] for name in names), room, *(array.nbytes for array in flat)], np.int64)
        status = self._library.routine(routine.name)(
            ffi.NULL,
            [ffi.from_buffer(array) for array in (*inputs, *flat, found)],
            [ffi.from_buffer(self.stored[node]) for node in self._order],
            [dims[name] for name in routine.dimensions],
            ffi.from_buffer(np.empty(room, np.uint8)),
        )
        dims = {**dims, **dict(zip(names, found.tolist(), strict=False))}
        shapes = [] if status else [walk.resized(node.shape, dims) for node in computation.outputs]
        return Result(
            status, [x[: math.prod(shape)].reshape(shape) for x, shape in zip(flat, shapes, strict=False)], dims
        )
