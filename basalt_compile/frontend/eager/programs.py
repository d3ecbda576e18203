"""The compiled programs behind readable tensors, cached by context and structure."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence

from basalt_compile import program
from basalt_compile.graph.dtypes import Array
from basalt_compile.native.context import Context
from basalt_compile.passes.computation import Computation

MAX_PROGRAMS = 256  # beyond this the oldest is dropped, with its workspace; its library stays in the cache on disk


class Programs:
    """Computations that have been compiled, by whatever identifies their structure."""

    def __init__(self) -> None:
        self._compiled: dict[tuple[Context, Hashable], tuple[program.Executable, program.Extent]] = {}
        self._lock = threading.RLock()

    def run(
        self,
        context: Context,
        structure: Hashable,
        describe: Callable[[], Computation],
        inputs: Sequence[Array],
        *,
        flush: bool = False,
    ) -> list[Array]:
        """The outputs of a computation. `describe` is called only if its structure is new."""
        if (found := self._compiled.get((context, structure))) is None:
            options = program.current_options()
            options = dataclasses.replace(options, skipped=options.skipped | {"freeze"})  # nothing here stays the same
            executable = program.Executable(describe(), options, context, flush=flush)
            found = executable, executable.extent({})
            with self._lock:
                self._compiled[context, structure] = found
                if len(self._compiled) > MAX_PROGRAMS:
                    self._compiled.pop(next(iter(self._compiled.copy())), None)
        return found[0].call(found[1], inputs)

    def forget(self, context: Context) -> None:
        """Drop the programs of a context."""
        with self._lock:
            for key in self._compiled.copy():
                if key[0] is context:
                    self._compiled.pop(key, None)
