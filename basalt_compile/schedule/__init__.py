"""From a lowered graph to a schedule: its kernels, their order, and the memory that each value lives in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from basalt_compile.graph.node import Family, Node
from basalt_compile.passes.access import Access, Accesses
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.schedule import fusion, order
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.memory import MemoryPlan, Temporary, plan_memory


@dataclass(frozen=True)
class External:
    """Memory outside the workspace: an entry of a call's `arrays` (its inputs, then its outputs), or a stored leaf."""

    table: Literal["arrays", "stored"]
    key: int | Node


Home: TypeAlias = External | Temporary


@dataclass(frozen=True)
class Schedule:
    """Phases run in turn, and the kernels of a phase in any order."""

    computation: Computation
    phases: Sequence[Sequence[Group]]
    homes: Mapping[Node, Home]
    checks: Sequence[tuple[int, Access]]  # for each check, how many phases come before it, and where its result is
    memory: MemoryPlan

    def home_of(self, node: Node) -> Home:
        """Where the elements of a node that is not a view are."""
        return self.homes.get(node) or External("stored", node)


def _place_temporaries(
    phases: Sequence[Sequence[Group]], homes: dict[Node, Home], checks: Sequence[tuple[int, Access]], in_place: bool
) -> None:
    """Give a home to each stored node that has none. A result may take over the buffer of an operand that dies there."""
    uses: dict[Node, list[tuple[int, Group | None]]] = defaultdict(list)
    for index, phase in enumerate(phases):
        for group in phase:
            for node in {access.source for access in group.loads()}:
                uses[node].append((index, group))
    for after, access in checks:
        uses[access.source].append((after - 1, None))

    for index, phase in enumerate(phases):
        for group in phase:
            dying = [
                node
                for node in dict.fromkeys(access.source for access in group.loads())
                if isinstance(homes.get(node), Temporary) and all(at < index or by is group for at, by in uses[node])
            ]
            for member in group.stored:
                new = member.node
                if new not in homes:
                    free = dying if in_place and member.region is None else []
                    alike = (node for node in free if (node.count, node.dtype) == (new.count, new.dtype))
                    if old := next((node for node in alike if order.may_overwrite(group, node, new)), None):
                        dying.remove(old)
                    homes[new] = homes[old] if old else Temporary(new.count * new.dtype.itemsize, index, index)
                if isinstance(home := homes[new], Temporary):
                    home.last = max(home.last, index, *(at for at, _ in uses[new]))
    for node in uses.keys() - homes.keys():
        if node.op.family not in (Family.LEAF, Family.VIRTUAL):  # it has no elements, so nothing writes it
            homes[node] = Temporary(0, 0, 0)


def schedule(computation: Computation, options: Options) -> Schedule:
    """Fuse, order and place a lowered computation."""
    accesses = Accesses()
    groups = fusion.fuse(computation.roots, "fuse" not in options.skipped)
    results = [accesses[check.holds] for check in computation.checks]
    updates = {variable: accesses[value].source for variable, value in computation.updates if variable.count != 0}
    graph, stored = order.order_updates(groups, updates, [access.source for access in results])
    phases = order.into_phases(graph)

    ready = {member.node: index + 1 for index, phase in enumerate(phases) for group in phase for member in group.stored}
    checks = [(ready.get(access.source, 0), access) for access in results]
    arrays = [*computation.inputs, *(accesses[output].source for output in computation.outputs)]
    homes: dict[Node, Home] = {node: External("arrays", index) for index, node in enumerate(arrays)}
    homes.update({value: External("stored", variable) for variable, value in stored.items()})
    _place_temporaries(phases, homes, checks, "reuse_in_place" not in options.skipped)
    temporaries = dict.fromkeys(home for home in homes.values() if isinstance(home, Temporary))
    return Schedule(computation, phases, homes, checks, plan_memory(temporaries))
