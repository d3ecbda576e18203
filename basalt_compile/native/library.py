"""Loading shared libraries with cffi: the runtime, and compiled programs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cffi

from basalt_compile.errors import CompileError
from basalt_compile.native import cache
from basalt_compile.sources import amalgamate, runtime_file

RUN, PREPARE = "basalt_run", "basalt_prepare"  # the routines of a compiled program

ffi: Any = cffi.FFI()
ffi.cdef(runtime_file("basalt_runtime.h"))
_runtimes: list[Any] = []  # the first to arrive serves; a lock held through a compile would hang a forked child


def _open(entry: Path, declared: Any) -> Any:
    try:
        return declared.dlopen(str(entry / cache.LIBRARY))
    except OSError as error:
        advice = "set BASALT_CACHE_DIR to a folder from which programs may run"
        raise CompileError(f"cannot load compiled code from {entry.parent}: {advice} ({error})") from error


class Library:
    """A compiled program, loaded until this object is dropped."""

    def __init__(self, entry: Path) -> None:
        own = cffi.FFI()  # an FFI keeps every library that it opens
        own.cdef(f"void {RUN}(void); void {PREPARE}(void);")
        self._symbols = _open(entry, own)

    def routine(self, name: str) -> Any:
        """The address of `RUN` or `PREPARE`."""
        return ffi.cast("routine", getattr(self._symbols, name))


def runtime() -> Any:
    """The runtime library. There is one in a process, built on first use."""
    if not _runtimes:
        _runtimes.append(_open(cache.build(amalgamate("basalt_runtime.c")), ffi))
    return _runtimes[0]


@contextlib.contextmanager
def loading_runtime() -> Iterator[None]:
    """Have another core build the runtime during a block. If that fails, `runtime` tries again and says why."""
    with ThreadPoolExecutor(1) as pool:
        if not _runtimes:
            pool.submit(runtime)
        yield
