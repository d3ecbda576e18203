"""Running generated C on plain arrays, so that an export never touches the user's live parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from basalt_compile.codegen.module import Routine
from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.native import cache
from basalt_compile.native.cpus import usable_cpus
from basalt_compile.native.library import Library, ffi
from basalt_compile.ops import leaves
from basalt_compile.program import Program


def _blank(node: Node, dims: Mapping[str, int]) -> Array:
    return np.zeros([sizes.evaluate(size, dims) for size in node.shape], node.dtype)


class Runner:
    """A program, built. `stored` has an array for each of its stored nodes; it writes none of those it was given."""

    def __init__(self, program: Program, values: Mapping[Node, Array]) -> None:
        self._library = Library(cache.build(program.source, lambda: program.module.units(usable_cpus())))
        self._order = list(program.module.stored)
        self._values = values
        self.stored: dict[Node, Array] = {}
        for node in self._order:
            known = values.get(node, leaves.constant_value(node))
            self.stored[node] = _blank(node, {}) if known is None else known

    def reset(self, routine: Routine) -> None:
        """Give what a routine writes its first value, in an array of its own. This must come before `run`."""
        for node, _ in routine.schedule.computation.updates:
            self.stored[node] = self._values[node].copy() if node in self._values else _blank(node, {})

    def run(self, routine: Routine, dims: Mapping[str, int], inputs: Sequence[Array]) -> tuple[int, list[Array]]:
        """The routine's status, and its outputs."""
        outputs = [_blank(node, dims) for node in routine.schedule.computation.outputs]
        workspace = np.empty(routine.schedule.memory.workspace_bytes(dims), np.uint8)
        status = self._library.routine(routine.name)(
            ffi.NULL,
            [ffi.from_buffer(array) for array in (*inputs, *outputs)],
            [ffi.from_buffer(self.stored[node]) for node in self._order],
            [dims[name] for name in routine.dimensions],
            ffi.from_buffer(workspace),
        )
        return status, outputs
