"""`Basalt`: a context as users see it."""

from __future__ import annotations

import contextlib
from typing import Self

from basalt_compile.native.context import Context
from basalt_compile.ops.random import GOLDEN_GAMMA


class Basalt:
    """Owns native memory, a thread pool and a stream of seeds. Inside its `with` block it is the current context."""

    def __init__(self, threads: int = 0, *, seed: int = GOLDEN_GAMMA, memory_limit: int | None = None) -> None:
        self._context = Context(threads, seed, memory_limit)
        self._blocks = contextlib.ExitStack()

    @property
    def threads(self) -> int:
        """The number of threads, as it was given; 0 means the CPUs that the process may use."""
        return self._context.threads

    def close(self) -> None:
        """Wait for running calls, and free everything. Closing twice is harmless."""
        self._context.close()

    def __enter__(self) -> Self:
        self._blocks.enter_context(self._context.as_current())
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.close()
        self.close()
