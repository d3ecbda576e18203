"""The most arithmetic that this machine can do, measured."""

from __future__ import annotations

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from basalt_compile.codegen.rendering import render
from basalt_compile.native import cache
from basalt_compile.native.context import check_threads, resolve_threads
from basalt_compile.native.library import RUN, Library, ffi
from basalt_compile.native.toolchain import toolchain
from basalt_compile.sources import amalgamate

ROUNDS = 2_000_000  # a few milliseconds: long beside the start of a thread, yet likely to run undisturbed
RUNS = 20


def fma_peak(threads: int) -> float:
    """The float32 FLOP/s of this many threads that only multiply and add in registers: the best of several runs."""
    threads, target = resolve_threads(check_threads(threads)), toolchain().native_target
    sums = target.registers * 3 // 4  # more independent sums than any core has multiply-adds in flight
    source = render("peak.c.j2", name=RUN, target=target, sums=sums, headers=amalgamate("basalt_simd.h"))
    library, together = Library(cache.build(source)), threading.Barrier(threads)

    def runs(_: int) -> list[tuple[float, float]]:
        routine, values = library.routine(RUN), ffi.new("float[]", [0.5] * (sums + 1) * target.lanes)
        times = []
        for _ in range(RUNS):
            together.wait()
            start = time.perf_counter()
            routine(ffi.NULL, ffi.NULL, ffi.NULL, [ROUNDS], values)
            times.append((start, time.perf_counter()))
        return times

    with ThreadPoolExecutor(threads) as pool:
        starts, ends = np.array(list(pool.map(runs, range(threads)))).T
    return float(2 * target.lanes * sums * ROUNDS * threads / (ends.max(axis=1) - starts.min(axis=1)).min())
