"""Times by operator name and native memory, for JSON and for Prometheus. The table is process-wide and thread-safe."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import json
import re
import resource
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Protocol

from prometheus_client import core, generate_latest

from basalt_compile.errors import ClosedError, ParameterError
from basalt_compile.native.context import Context, current
from basalt_compile.observe.operators import OperatorMetrics, record, reset, summaries

__all__ = ["Collector", "MemoryMetrics", "OperatorMetrics", "Snapshot", "record", "reset", "snapshot", "timed"]


class _Owner(Protocol):
    """What is needed of a `Basalt` object."""

    _context: Context

    def stats(self) -> tuple[int, int, int]:
        """Its live tensors, live bytes and graph nodes."""


@dataclass(frozen=True)
class MemoryMetrics:
    """A context's native memory, and the resident size of the whole process."""

    live_tensors: int
    live_bytes: int
    peak_bytes: int
    graph_nodes: int
    resident_bytes: int


def _camel_case(figures: MemoryMetrics | OperatorMetrics) -> dict[str, float]:
    fields = dataclasses.asdict(figures)
    return {re.sub("_(.)", lambda match: match[1].upper(), name): value for name, value in fields.items()}


@dataclass(frozen=True)
class Snapshot:
    """The metrics at one moment."""

    memory: MemoryMetrics
    operators: Mapping[str, OperatorMetrics]

    def to_json(self) -> str:
        """An object with `memory`, and with `operators` by name."""
        operators = {name: _camel_case(figures) for name, figures in self.operators.items()}
        return json.dumps({"memory": _camel_case(self.memory), "operators": operators})

    def to_prometheus(self) -> str:
        """Prometheus's text format."""
        return generate_latest(SimpleNamespace(collect=self._families)).decode()

    def _families(self) -> Iterator[core.Metric]:
        memory, gauge, counter = self.memory, core.GaugeMetricFamily, core.CounterMetricFamily
        yield gauge("basalt_native_live_tensors", "Tensors in native memory.", memory.live_tensors)
        yield gauge("basalt_native_live_bytes", "Native memory in use.", memory.live_bytes)
        yield gauge("basalt_native_peak_bytes", "The most native memory that has been in use.", memory.peak_bytes)
        yield gauge("basalt_graph_nodes", "Operations recorded for backward().", memory.graph_nodes)
        yield gauge("basalt_process_resident_bytes", "The resident size of the process.", memory.resident_bytes)
        for kind, name, figure, meaning in (
            (counter, "calls_total", "calls", "Calls."),
            (counter, "elements_total", "elements", "Elements processed."),
            (counter, "bytes_total", "bytes", "Bytes read and written."),
            (gauge, "throughput_calls_per_second", "ops_per_sec", "Calls per second of running time."),
            (gauge, "throughput_elements_per_second", "elements_per_sec", "Elements per second of running time."),
        ):
            family = kind(f"basalt_operator_{name}", meaning, labels=["op"])
            for operator, figures in self.operators.items():
                family.add_metric([operator], getattr(figures, figure))
            yield family
        latency = core.SummaryMetricFamily(
            "basalt_operator_latency_seconds", "The time of a call; quantiles cover the last 256.", labels=["op"]
        )
        for operator, figures in self.operators.items():
            for quantile, micros in (("0.5", figures.p50_us), ("0.95", figures.p95_us), ("0.99", figures.p99_us)):
                latency.add_sample(latency.name, {"op": operator, "quantile": quantile}, micros / 1e6)
            latency.add_metric([operator], figures.calls, figures.total_ms / 1e3)
        yield latency


def _resident_bytes() -> int:
    pages = Path("/proc/self/statm")
    if pages.exists():
        return int(pages.read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS has only the peak, and gives it in bytes


def snapshot(context: _Owner | None = None) -> Snapshot:
    """The operators' figures, and the memory of a `Basalt` context or else the current one. A closed one has none."""
    native = current() if context is None else getattr(context, "_context", None)
    if not isinstance(native, Context):
        raise ParameterError(f"context must be a Basalt object or None, not {type(context).__name__}")
    try:
        native.check_open()
        usage = native.usage()
        tensors, size, nodes = (usage.live_tensors, usage.live_bytes, 0) if context is None else context.stats()
        memory = MemoryMetrics(tensors, size, max(usage.peak_bytes, size), nodes, _resident_bytes())
    except ClosedError:
        memory = MemoryMetrics(0, 0, 0, 0, _resident_bytes())
    return Snapshot(memory, MappingProxyType(summaries()))


@contextlib.contextmanager
def timed(name: str | None, elements: int = 0, bytes: int = 0) -> Iterator[None]:
    """Record the time of a block, even if it raises."""
    start = time.perf_counter_ns()
    try:
        yield
    finally:
        record(name, time.perf_counter_ns() - start, elements, bytes)


class Collector:
    """For `prometheus_client.REGISTRY.register`: each scrape takes a new snapshot, by default of the context of now."""

    def __init__(self, context: _Owner | None = None) -> None:
        # A scrape runs on a thread of its own, where the context that is current here would not be.
        self._owner, self._variables = context, contextvars.copy_context()

    def collect(self) -> Iterator[core.Metric]:
        """The metric families of `Snapshot.to_prometheus`."""
        return self._variables.copy().run(snapshot, self._owner)._families()
