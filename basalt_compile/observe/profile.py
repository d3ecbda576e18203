"""Where a function's time goes, as a table and as a trace."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from basalt_compile.graph.dtypes import Array
from basalt_compile.observe.peak import fma_peak
from basalt_compile.observe.tables import table
from basalt_compile.storage import files

EVENT = np.dtype([(name, np.int64) for name in ("step", "thread", "start", "end")])  # the runtime's `struct event`
HEADINGS = ("µs", "time", "GFLOP/s", "of peak", "GB/s")
_measured_peak = functools.cache(fma_peak)


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's part of a call. `bytes` counts each buffer that it reads or writes once."""

    name: str
    layer: str
    title: str
    seconds: float
    flops: int
    bytes: int

    @property
    def gflops_per_second(self) -> float:
        """Its rate of arithmetic."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gigabytes_per_second(self) -> float:
        """Its rate of reading and writing."""
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, repr=False, eq=False)
class Profile:
    """The median time of each kernel over `calls` calls with the dimensions `dims`. It prints as a table."""

    kernels: tuple[KernelProfile, ...]  # in the order in which they run
    calls: int
    dims: Mapping[str, int]
    threads: int
    _traces: tuple[Array, ...]

    @property
    def seconds(self) -> float:
        """The time of all the kernels of one call."""
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def peak_flops(self) -> float:
        """The float32 FLOP/s that this many threads can reach here, measured once in a process."""
        return _measured_peak(self.threads)

    def _cells(self, kernel: KernelProfile) -> tuple[str, ...]:
        """A kernel's figures under `HEADINGS`."""
        rate = kernel.gflops_per_second
        return (
            f"{kernel.seconds * 1e6:,.1f}",
            f"{kernel.seconds / (self.seconds or 1):.1%}",
            f"{rate:.1f}" if kernel.flops else "",
            f"{rate * 1e9 / self.peak_flops:.0%}" if kernel.flops else "",
            f"{kernel.gigabytes_per_second:.1f}",
        )

    def _method(self) -> str:
        dims = "".join(f", {name} = {size}" for name, size in self.dims.items())
        peak = f"threads = {self.threads}, whose measured peak is {self.peak_flops / 1e9:.0f} GFLOP/s"
        return f"Medians of {self.calls} call{'s' * (self.calls != 1)}{dims}, {peak}"

    def __repr__(self) -> str:
        flops, moved = sum(kernel.flops for kernel in self.kernels), sum(kernel.bytes for kernel in self.kernels)
        kernels = [*self.kernels, KernelProfile("total", "", "total", self.seconds, flops, moved)]
        rows = [(*HEADINGS, "kernel"), *((*self._cells(kernel), kernel.title) for kernel in kernels)]
        return f"{table(rows, right=range(len(HEADINGS)))}\n{self._method()}"

    def write_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the tasks of the latest calls as a Chrome trace, with a track for each thread, for Perfetto to open."""
        tasks = sorted(np.concatenate([np.empty(0, EVENT), *self._traces]).tolist(), key=lambda task: task[2])
        tracks = {thread: track for track, thread in enumerate(dict.fromkeys(task[1] for task in tasks), 1)}
        events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "Basalt"}}]
        events += [
            {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": f"thread {track}"}}
            for track in tracks.values()
        ]
        events += [
            {
                "ph": "X",
                "pid": 1,
                "tid": tracks[thread],
                "name": self.kernels[step].name,
                "ts": (start - tasks[0][2]) / 1e3,
                "dur": (end - start) / 1e3,
                "args": {"kernel": step, "computes": self.kernels[step].title},
            }
            for step, thread, start, end in tasks
        ]
        text = json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
        return files.write_over_own(path, text, "a trace", '{"traceEvents"')
