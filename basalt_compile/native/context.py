"""A context: the owner of native memory, of thread pools, and of a stream of seeds."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from basalt_compile.errors import BasaltError, ClosedError, ErrorCode, OutOfMemoryError, ParameterError
from basalt_compile.graph.shapes import as_integer
from basalt_compile.native.cpus import usable_cpus
from basalt_compile.native.library import ffi, runtime
from basalt_compile.ops.random import GOLDEN_GAMMA

MAX_THREADS = 256
_WORD = 2**64
_NO_LIMIT = 2**63 - 1


class Usage(NamedTuple):
    """A context's native memory: parameters, state, prepared weights and workspaces."""

    live_tensors: int
    live_bytes: int
    peak_bytes: int


def check_threads(threads: Any, what: str = "threads") -> int:
    """`threads`, if it is a number of threads; 0 stands for all CPUs."""
    if not 0 <= as_integer(threads, what) <= MAX_THREADS:
        raise ParameterError(f"{what} must be from 0 to {MAX_THREADS}, not {threads}")
    return int(threads)


def resolve_threads(threads: int) -> int:
    """The number of threads to use: for 0, `BASALT_NUM_THREADS`, or else the CPUs that the process may use."""
    text = os.environ.get("BASALT_NUM_THREADS", "").strip() or "0"
    asked = threads or check_threads(int(text) if text.isdecimal() else text, "BASALT_NUM_THREADS")
    return asked or min(usable_cpus(), MAX_THREADS)


class Context:
    """What a `Basalt` object holds. The runtime is not loaded until something needs memory."""

    def __init__(self, threads: int = 0, seed: int = GOLDEN_GAMMA, memory_limit: int | None = None) -> None:
        self.threads = check_threads(threads)
        if memory_limit is not None and as_integer(memory_limit, "memory_limit") < 0:
            raise ParameterError(f"memory_limit must be a number of bytes, or None, not {memory_limit}")
        self.memory_limit = memory_limit
        self.closed = False
        self._lock = threading.Lock()
        self._handle: Any = None
        self.reseed(seed)

    @property
    def handle(self) -> Any:
        """The context's record in the runtime."""
        self.check_open()
        if self._handle is None:
            limit = _NO_LIMIT if self.memory_limit is None else min(self.memory_limit, _NO_LIMIT)
            handle = ffi.gc(runtime().basalt_context_new(limit), runtime().basalt_context_release)
            with self._lock:
                self.check_open()
                self._handle = self._handle or handle
        return self._handle

    def close(self) -> None:
        """Wait for running calls, and free everything. Closing twice is harmless."""
        with self._lock:
            self.closed = True
        if self._handle is not None:
            runtime().basalt_context_close(self._handle)

    def check_open(self) -> None:
        """Refuse a closed context."""
        if self.closed:
            raise self.error(ErrorCode.CONTEXT_CLOSED)

    def usage(self) -> Usage:
        """What the runtime has counted."""
        counted = self._handle and runtime().basalt_context_usage(self._handle)
        return Usage(counted.live_tensors, counted.live_bytes, counted.peak_bytes) if self._handle else Usage(0, 0, 0)

    def error(self, status: int, needed: str = "") -> BasaltError:
        """The error for one of the runtime's statuses. `needed` says what memory was asked for."""
        if status == ErrorCode.CONTEXT_CLOSED:
            return ClosedError(
                "the Basalt context is closed: what was made in it can be used only until its block ends"
            )
        if status != ErrorCode.OUT_OF_MEMORY:
            return BasaltError.from_status(status)
        if self.memory_limit is None:
            return OutOfMemoryError(f"the machine has no memory for {needed}: use a smaller batch or model")
        return OutOfMemoryError(
            f"no memory for {needed}: {self.usage().live_bytes} bytes of the memory_limit of {self.memory_limit} are "
            "in use. Raise the limit, or use a smaller batch or model"
        )

    def reseed(self, seed: int) -> None:
        """Start the stream of seeds anew."""
        self._states = itertools.count(as_integer(seed, "a seed") % _WORD + GOLDEN_GAMMA, GOLDEN_GAMMA)

    def next_seed(self) -> int:
        """The next 64 bits of a SplitMix64 stream. Any thread may ask."""
        self.check_open()
        bits = next(self._states) % _WORD
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % _WORD
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % _WORD
        return bits ^ bits >> 31

    def generator(self) -> np.random.Generator:
        """A NumPy generator with the next seed."""
        return np.random.default_rng(self.next_seed())

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Make this the current context for a block."""
        self.check_open()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


DEFAULT = Context()
_current = contextvars.ContextVar("context", default=DEFAULT)


def current() -> Context:
    """The context of the innermost `with Basalt()` block, or else the default one."""
    return _current.get()


def common_context(contexts: Iterable[Context | None]) -> Context | None:
    """The one context among these, if any."""
    found = set(contexts) - {None}
    if len(found) > 1:
        raise ParameterError(
            "these tensors belong to different Basalt contexts: make them in one, or copy with .numpy()"
        )
    return found.pop() if found else None
