"""`basalt bench`."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import typer

from basalt_compile.cli import arrays, models
from basalt_compile.cli.reading import Reading
from basalt_compile.frontend.function import Function
from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import Array

WARM_UP_SHARE = 0.2  # of the time, spent first on filling caches and waking threads
MIN_CALLS = 3


def _times(function: Function, inputs: Sequence[Array], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < MIN_CALLS:
        function(*inputs)
        times.append(time.perf_counter() - start)
    return times


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def bench(
    model: models.Model,
    inputs: arrays.Files = None,
    seconds: Annotated[float, typer.Option(help="How long to measure.")] = 1.0,
    profile: Annotated[bool, typer.Option("--profile", help="Also show each kernel's time.")] = False,
    threads: models.Threads = None,
    dim: models.Dims = None,
    constant: models.Constants = None,
    method: models.Method = None,
    *,
    reading: Reading,
) -> None:
    """Time calls of a model from Python, on given or made-up inputs."""
    if not 0 <= seconds < math.inf:
        raise typer.BadParameter(f"--seconds must be finite and not negative, not {seconds}")
    function = models.load(model, reading, dim, method, threads, constant=constant)
    if inputs:
        given = arrays.from_files(function, inputs, reading)
    else:
        given = arrays.made_up(function, models.sizes_or_ones(function, {}), function)
    dims = arrays.dimensions_of(function, given)
    _times(function, given, seconds * WARM_UP_SHARE)
    times = _times(function, given, seconds)
    fastest, median, slow = np.quantile(times, [0, 0.5, 0.95])
    rates = f"{1 / median:,.1f} calls/s"
    if not models.findings(function):  # or else the work depends on the data, and only a profile counts it
        flops = sum(sizes.evaluate(step.flops, dims) for step in function._executable.program.run.steps)
        rates += f" and {flops / median / 1e9:,.2f} GFLOP/s"
    print(f"median {_duration(median)}, fastest {_duration(fastest)}, p95 {_duration(slow)}")
    setting = models.spelled({**dims, "threads": function._executable.threads})
    print(f"{rates}, over {len(times):,} calls with {setting}")
    if profile:
        # Timing each kernel slows a call, so the figures above come from a function that does not.
        profiled = models.load(model, reading, dim, method, threads, constant=constant, profile=True)
        _times(profiled, given, seconds)
        print(f"\n{profiled.profile()}")
