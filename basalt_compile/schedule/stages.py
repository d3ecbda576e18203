"""The stages of a call whose sizes depend on data. Each but the last computes what it takes to find one more size.

A kernel is in the first stage that needs it, so it runs only once the sizes that it relies on are known and checked,
and a call that must start again with more memory has lost as little as it can.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from basalt_compile.graph import sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.schedule.memory import MemoryPlan, Temporary, plan_memory


def stage_of(size: Size, found: Sequence[str]) -> int:
    """The first stage in which a size is known, given the names that a call finds, in their order."""
    names = sizes.names_in(size)
    return max((stage for stage, name in enumerate(found, 1) if name in names), default=0)


def awaited(roots: Sequence[Node], counts: Sequence[Node]) -> dict[Node, Node | None]:
    """For each node, the count that ends the stage before its own."""
    waits: dict[Node, Node | None] = {}
    for previous, needed in zip([None, *counts], [*([count] for count in counts), roots], strict=True):
        waits |= {node: previous for node in walk.ordered(needed, stop_at=waits) if node not in waits}
    return waits


def plan_stages(temporaries: Sequence[Temporary], found: Sequence[str], estimate: Callable[[Size], int]) -> MemoryPlan:
    """A plan in which no temporary lies above one whose size is found later than its own."""
    stages: list[list[Temporary]] = [[] for _ in range(len(found) + 1)]
    for temporary in temporaries:
        stages[stage_of(temporary.bytes, found)].append(temporary)

    def meet(a: Temporary, b: Temporary) -> bool:
        return a.first <= b.last and b.first <= a.last

    below: dict[Temporary, tuple[Temporary, ...]] = {}
    for stage in stages:
        earlier = list(below)
        for temporary, lower in plan_memory(stage, estimate).below.items():
            rivals = (other for other in earlier if meet(other, temporary))
            below[temporary] = (*lower, *(other for other in rivals if not any(meet(other, each) for each in lower)))
    return MemoryPlan(below)
