"""Running a program with a clock on every task."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_compile.codegen import describe
from basalt_compile.codegen.module import Step
from basalt_compile.errors import GraphError
from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.native.library import ffi, runtime
from basalt_compile.observe import operators
from basalt_compile.observe.profile import EVENT, KernelProfile, Profile
from basalt_compile.program import Executable, Extent

TIMED_CALLS, TRACED_CALLS = 256, 16  # how many of the latest calls a profile covers, and how many its trace shows
TRACED_TASKS = 200_000  # a long recurrence has so many that its trace shows fewer calls


def kernel_name(step: Step) -> str:
    """A step's layer and its operations, as in `fc1: matmul+relu`."""
    return ": ".join(filter(None, [step.layer, "+".join(describe.operations(step.group))]))


def wall_nanoseconds(events: Array, phases: Array) -> Array:
    """Each step's part of the elapsed time. Steps of a phase overlap, so they share its time by their threads' work."""
    if not len(events):
        return np.zeros(len(phases))
    phase = phases[events["step"]]
    opens = np.concatenate([[True], phase[1:] != phase[:-1]])  # events come in the order in which tasks end
    firsts, busy = np.flatnonzero(opens), np.maximum(events["end"] - events["start"], 1)
    elapsed = np.maximum(np.maximum.reduceat(events["end"], firsts) - np.minimum.reduceat(events["start"], firsts), 1)
    scale = elapsed / np.add.reduceat(busy, firsts)
    return np.bincount(events["step"], busy * scale[opens.cumsum() - 1], len(phases))


@dataclass(frozen=True)
class _Call:
    dims: tuple[tuple[str, int], ...]
    nanoseconds: Array  # for each step
    work: Array  # for each step: its FLOPs, bytes and elements


class Recorder:
    """Calls an executable, and keeps the times of its latest calls. Any number of threads may use it."""

    def __init__(self, executable: Executable) -> None:
        self._steps, self._threads = executable.program.run.steps, executable.threads
        self._names = [kernel_name(step) for step in self._steps]
        self._elements = [step.runs * step.group.count for step in self._steps]
        self._phases = np.array([step.phase for step in self._steps], np.int64)
        self._calls: deque[_Call] = deque(maxlen=TIMED_CALLS)
        self._traces: deque[Array] = deque(maxlen=TRACED_CALLS)
        self._lock = threading.Lock()

    def _figures(self, dims: Mapping[str, int]) -> Array:
        """For each step: its tasks, FLOPs, bytes and elements."""
        value_of = sizes.evaluator(dims)
        counts = [
            [value_of(size) for size in (step.tasks, step.flops, step.bytes, elements)]
            for step, elements in zip(self._steps, self._elements, strict=True)
        ]
        return np.array(counts, np.int64).reshape(-1, 4).clip(0)

    def invoker(self, extent: Extent) -> Callable[[Any, Sequence[Any]], int]:
        """What takes the place of the runtime's `basalt_call` for one set of dimensions."""
        maxima = extent.room.maxima if extent.room else {}
        table = self._figures({**extent.dims, **maxima})
        tasks = int(table[:, 0].sum())

        def invoke(handle: Any, addresses: Sequence[Any]) -> int:
            events, count = np.empty(tasks, EVENT), ffi.new("int64_t *", tasks)
            status = runtime().basalt_call_profiled(handle, addresses, ffi.from_buffer("struct event[]", events), count)
            if not status:
                dims = {**extent.dims, **{name: addresses[-1][index] for index, name in enumerate(maxima)}}
                work, events = (self._figures(dims) if maxima else table)[:, 1:], events[: count[0]]
                self._keep(_Call(tuple(dims.items()), wall_nanoseconds(events, self._phases), work), events)
            return int(status)

        return invoke

    def _keep(self, call: _Call, events: Array) -> None:
        with self._lock:
            self._calls.append(call)
            self._traces.append(events)
            while len(self._traces) > 1 and sum(map(len, self._traces)) > TRACED_TASKS:
                self._traces.popleft()
        for name, nanos, (_, moved, elements) in zip(
            self._names, call.nanoseconds.tolist(), call.work.tolist(), strict=True
        ):
            if nanos:
                operators.record(name, round(nanos), elements, moved)

    @property
    def has_calls(self) -> bool:
        """Whether there is anything to make a profile of."""
        return bool(self._calls)

    def profile(self) -> Profile:
        """The median times of the latest calls, among those with the commonest dimensions."""
        with self._lock:
            calls, traces = list(self._calls), tuple(self._traces)
        if not calls:
            raise GraphError("there is no profile yet: call the function first")
        dims = Counter(call.dims for call in reversed(calls)).most_common(1)[0][0]
        alike = [call for call in calls if call.dims == dims]
        medians = np.median([call.nanoseconds for call in alike], axis=0).tolist()
        kernels = tuple(
            KernelProfile(name, step.layer, step.title, nanos / 1e9, flops, moved)
            for name, step, nanos, (flops, moved, _) in zip(
                self._names, self._steps, medians, alike[0].work.tolist(), strict=True
            )
        )
        return Profile(kernels, len(alike), dict(dims), self._threads, traces)
