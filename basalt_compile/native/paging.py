"""Moving constants out of memory. Once a weight is packed, only saving, exporting and a new build read the original."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
from collections.abc import Iterable

import numpy as np

from basalt_compile.folders import cache_folder
from basalt_compile.graph.dtypes import Array
from basalt_compile.native.library import runtime
from basalt_compile.ops.leaves import Data

LEAST_BYTES, LEAST_TOTAL_BYTES = 1 << 16, 1 << 22  # of a constant that is moved, and of all that are


class _Pages(mmap.mmap):
    """A file with no name, which nothing else can change, mapped for reading. Each constant starts a page."""


def is_paged(array: Array) -> bool:
    """Whether an array's pages can be given back to the system, which reads them in again when they are touched."""
    return isinstance(array.base, _Pages)


def page_out(constants: Iterable[Data]) -> None:
    """Give large constants their home in a file of the cache's folder. Where there is no room they stay in memory."""
    moved = [data for data in constants if data.array.nbytes >= LEAST_BYTES and not is_paged(data.array)]
    if sum(data.array.nbytes for data in moved) < LEAST_TOTAL_BYTES:
        return
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=cache_folder()) as file:
        offsets = []
        for data in moved:
            offsets.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
            file.write(data.memory)
        file.flush()
        pages = _Pages(file.fileno(), 0, access=mmap.ACCESS_READ)
        for data, offset in zip(moved, offsets, strict=True):
            data.array = np.ndarray(data.array.shape, data.array.dtype, pages, offset)
    runtime().basalt_trim()
