"""The workspace: where each temporary lies, planned from when it is alive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from basalt_compile.graph import sizes
from basalt_compile.graph.sizes import Size

ALIGNMENT = 64  # a cache line, and the widest vector
MAX_ATTEMPTS, ATTEMPTED_PAIRS = 32, 50_000  # at a placement; the second keeps a large graph's plan quick


def aligned(size: int) -> int:
    """`size` rounded up to the alignment of every buffer."""
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Temporary:
    """A buffer in the workspace, alive from the phase that first writes it to the last that reads it."""

    bytes: Size
    first: int
    last: int


@dataclass(frozen=True)
class MemoryPlan:
    """Each temporary lies just above those listed for it, so the plan holds for any named dimensions."""

    below: Mapping[Temporary, tuple[Temporary, ...]]  # from the lowest temporary up

    def offsets(self, value_of: Callable[[Size], int]) -> dict[Temporary, int]:
        """Where each temporary starts, given the values of sizes."""
        starts: dict[Temporary, int] = {}
        ends: dict[Temporary, int] = {}
        for temporary, lower in self.below.items():
            starts[temporary] = max((ends[other] for other in lower), default=0)
            ends[temporary] = starts[temporary] + aligned(value_of(temporary.bytes))
        return starts

    def workspace_bytes(self, dims: Mapping[str, int]) -> int:
        """The size of the workspace for these dimensions."""
        values = {size: sizes.evaluate(size, dims) for size in {temporary.bytes for temporary in self.below}}
        starts = self.offsets(values.__getitem__)
        return max((start + aligned(values[temporary.bytes]) for temporary, start in starts.items()), default=0)


def _lowest_placement(
    size: Mapping[Temporary, int], rivals: Mapping[Temporary, list[Temporary]], least: int
) -> dict[Temporary, int]:
    """Place the largest first. While that needs clearly more than `least`, try again with the topmost one first."""
    order, tried = sorted(size, key=size.__getitem__, reverse=True), []
    pairs = sum(map(len, rivals.values()))
    for _ in range(max(min(MAX_ATTEMPTS, ATTEMPTED_PAIRS // (pairs + 1)), 1)):
        start: dict[Temporary, int] = {}
        for temporary in order:
            offset = 0
            for other in sorted((other for other in rivals[temporary] if other in start), key=start.__getitem__):
                if offset + size[temporary] <= start[other]:
                    break
                offset = max(offset, start[other] + size[other])
            start[temporary] = offset
        ends = [start[each] + size[each] for each in order]
        tried.append((max(ends, default=0), start))
        if tried[-1][0] <= least * 1.02:
            break
        order.insert(0, order.pop(ends.index(max(ends))))
    return min(tried, key=lambda attempt: attempt[0])[1]


def plan_memory(temporaries: Iterable[Temporary], estimate: Callable[[Size], int] = sizes.estimate) -> MemoryPlan:
    """Place each temporary in the lowest gap that is free for all of its life."""
    size = {temporary: aligned(estimate(temporary.bytes)) for temporary in temporaries}
    rivals: dict[Temporary, list[Temporary]] = {temporary: [] for temporary in size}
    alive: list[Temporary] = []
    least = 0
    for temporary in sorted(size, key=lambda each: each.first):
        alive = [other for other in alive if other.last >= temporary.first]
        for other in alive:
            rivals[other].append(temporary)
        rivals[temporary] += alive
        alive.append(temporary)
        least = max(least, sum(map(size.__getitem__, alive)))

    start = _lowest_placement(size, rivals, least)
    below: dict[Temporary, tuple[Temporary, ...]] = {}
    bit = {temporary: 1 << index for index, temporary in enumerate(size)}
    buried: dict[Temporary, int] = {}  # all that lie under each, directly or not
    for temporary in sorted(size, key=lambda each: (start[each], size[each])):
        nearest, buried[temporary] = [], 0
        for other in sorted(
            (other for other in rivals[temporary] if other in below), key=start.__getitem__, reverse=True
        ):
            if not buried[temporary] & bit[other]:
                nearest.append(other)
                buried[temporary] |= buried[other] | bit[other]
        below[temporary] = tuple(nearest)
    return MemoryPlan(below)
