"""The process-wide table of times by operator name."""

from __future__ import annotations

import math
import os
import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError

WINDOW = 256  # the latest samples, from which quantiles are taken


@dataclass(frozen=True)
class OperatorMetrics:
    """One operator's figures. Quantiles cover its last 256 calls, and the rest all of them."""

    calls: int
    elements: int
    bytes: int
    total_ms: float
    mean_us: float
    p50_us: float
    p95_us: float
    p99_us: float
    max_us: float
    ops_per_sec: float
    elements_per_sec: float


@dataclass
class _Totals:
    calls: int = 0
    elements: int = 0
    bytes: int = 0
    nanos: int = 0
    longest: int = 0
    latest: deque[int] = field(default_factory=lambda: deque(maxlen=WINDOW))

    def summary(self) -> OperatorMetrics:
        samples = sorted(self.latest)
        p50, p95, p99 = (samples[percent * (len(samples) - 1) // 100] / 1e3 for percent in (50, 95, 99))
        return OperatorMetrics(
            calls=self.calls,
            elements=self.elements,
            bytes=self.bytes,
            total_ms=self.nanos / 1e6,
            mean_us=self.nanos / self.calls / 1e3,
            p50_us=p50,
            p95_us=p95,
            p99_us=p99,
            max_us=self.longest / 1e3,
            ops_per_sec=self.calls * 1e9 / self.nanos,
            elements_per_sec=self.elements * 1e9 / self.nanos,
        )


_table: defaultdict[str, _Totals] = defaultdict(_Totals)
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _at_least(least: int, value: Any, what: str) -> int:
    if not isinstance(value, int | float | np.integer | np.floating) or not math.isfinite(value):
        raise ParameterError(f"{what} must be a finite number, not {value!r}")
    return max(int(value), least)


def record(name: str | None, nanos: int, elements: int = 0, bytes: int = 0) -> None:
    """Count one call of an operator. A blank name is ignored, time is at least 1 ns, and negative counts are 0."""
    if not isinstance(name, str | None):
        raise ParameterError(f"an operator's name must be a string, not {name!r}")
    if not name or name.isspace():
        return
    name = name.encode(errors="backslashreplace").decode()  # one lone surrogate would spoil every later scrape
    nanos, elements = _at_least(1, nanos, "nanos"), _at_least(0, elements, "elements")
    bytes = _at_least(0, bytes, "bytes")
    with _lock:
        totals = _table[name]
        totals.calls += 1
        totals.elements += elements
        totals.bytes += bytes
        totals.nanos += nanos
        totals.longest = max(totals.longest, nanos)
        totals.latest.append(nanos)


def reset() -> None:
    """Forget every operator."""
    with _lock:
        _table.clear()


def summaries() -> dict[str, OperatorMetrics]:
    """Every operator's figures at one moment, in the order of their names."""
    with _lock:
        return {name: _table[name].summary() for name in sorted(_table)}
