"""From a lowered graph to a schedule: its kernels, their order, and the memory that each value lives in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import networkx as nx

from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops.lowered import PREPARED
from basalt_compile.passes.access import Access, Accesses
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.schedule import fusion, order
from basalt_compile.schedule.chaining import contract, find_chains
from basalt_compile.schedule.chains import SLOTS, Chain
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.homes import External, Home, Slotted
from basalt_compile.schedule.loops import Wiring, wire
from basalt_compile.schedule.memory import MemoryPlan, Temporary
from basalt_compile.schedule.rolling import in_least_memory
from basalt_compile.schedule.stages import plan_stages
from basalt_compile.schedule.windows import place_windows

__all__ = ["External", "Home", "Repetition", "Schedule", "schedule"]


@dataclass(frozen=True)
class Schedule:
    """Phases run in turn, and the kernels of a phase in any order. A loop has a phase to itself.

    A phase may begin with the links of one chain, which keep their order.
    """

    computation: Computation
    phases: Sequence[Sequence[Group]]
    homes: Mapping[Node, Home]
    checks: Sequence[tuple[int, Access]]  # for each check, how many phases come before it, and where its result is
    counts: Sequence[tuple[int, Access]]  # the same for each size that the call finds
    loops: Mapping[Group, Repetition]
    chains: Mapping[Group, Chain]  # the chain that each is a link of
    memory: MemoryPlan  # it covers the steps of loops too, whose own plans are empty

    def home_of(self, node: Node) -> Home:
        """Where the elements of a node that is not a view are."""
        return self.homes.get(node) or External("stored", node)


@dataclass(frozen=True)
class Repetition:
    """A loop, scheduled."""

    step: Schedule
    length: Size
    wiring: Wiring


def _place_temporaries(
    phases: Sequence[Sequence[Group]], homes: dict[Node, Home], checks: Sequence[tuple[int, Access]], in_place: bool
) -> None:
    """Give a home to each stored node that has none. A result may take the buffer of an operand that dies there."""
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


def _set_apart(phases: Sequence[Sequence[Group]], chains: Mapping[Group, Chain]) -> Iterator[Sequence[Group]]:
    """Phases with a chain at most. Only the thread that leads can run a loop, whose steps have phases to share out."""
    for phase in phases:
        parts = [[link.group for link in chains[group].links] for group in phase if group in chains] or [[]]
        parts[-1] += [group for group in phase if not group.body and group not in chains]
        yield from filter(None, parts)
        yield from ([group] for group in phase if group.body)


def _phases(
    graph: nx.DiGraph[Group], kept: Collection[Node], state: Mapping[Node, Node], options: Options
) -> tuple[Sequence[Sequence[Group]], Sequence[Chain]]:
    """The kernels in their order, and the chains among them. `state` has the variable that some results go into."""
    prepares = any(node.op is PREPARED for node in state.values())  # then every weight is ready to start at once
    if "chain" not in options.skipped and not options.target.threads and not prepares:
        return in_least_memory(graph, kept, state, options)
    found = [] if "chain" in options.skipped else find_chains(graph, kept, state, options.target)
    graph, stand_ins = contract(graph, found)
    return list(_set_apart((order.in_turn if prepares else order.into_phases)(graph), stand_ins)), found


def _arrange(
    computation: Computation, options: Options, arrays: Sequence[Home], depth: int, start: int
) -> tuple[Schedule, list[Temporary], int]:
    """A schedule with no memory plan, its temporaries, and when it ends. Time counts the phases of loops once."""
    accesses = Accesses()
    counts = [finding.count for finding in computation.found]
    groups = fusion.fuse(computation.roots, "fuse" not in options.skipped, counts)
    results = [accesses[node] for node in (*(check.holds for check in computation.checks), *counts)]
    updates = {variable: accesses[value].source for variable, value in computation.updates if variable.count != 0}
    graph, stored, awaited = order.order_updates(groups, updates, [access.source for access in results])
    given = [*computation.inputs, *(accesses[output].source for output in computation.outputs)]
    kept = {*given, *(access.source for access in results)}
    phases, found = _phases(graph, kept, stored, options)
    chains = {link.group: chain for chain in found for link in chain.links}

    ready = {member.node: index + 1 for index, phase in enumerate(phases) for group in phase for member in group.stored}
    assert all(ready[x.waits] <= at for at, phase in enumerate(phases) for x in phase if x.waits), "a size comes late"
    checks = [
        (max(ready.get(node, 0) for node in nodes), access) for nodes, access in zip(awaited, results, strict=True)
    ]
    homes = dict(zip(given, arrays, strict=True))
    homes.update({value: External("stored", variable) for value, variable in stored.items()})
    for index, (group, *_) in enumerate(phases):
        if group in chains:
            homes.update(
                place_windows(chains[group], index, SLOTS if options.threaded and options.target.threads else 1)
            )
    _place_temporaries(phases, homes, checks, "reuse_in_place" not in options.skipped)
    loops: dict[Group, Repetition] = {}
    tests = len(computation.checks)
    arranged = Schedule(computation, phases, homes, checks[:tests], checks[tests:], loops, chains, MemoryPlan({}))

    begins, inner = [start], []
    for group, *_ in phases:
        end = begins[-1] + 1
        if body := group.body:
            wiring = wire(group, arranged.home_of, depth, begins[-1])
            step, temporaries, end = _arrange(body.step, options, wiring.arrays, depth + 1, end)
            for slots in wiring.slots:
                slots.last = end - 1
            loops[group] = Repetition(step, body.length, wiring)
            inner += [*wiring.slots, *temporaries]
        begins.append(end)
    buffers = (home.base if isinstance(home, Slotted) else home for home in homes.values())
    own = list(dict.fromkeys(home for home in buffers if isinstance(home, Temporary)))
    for temporary in own if phases else ():
        temporary.first, temporary.last = begins[temporary.first], begins[temporary.last + 1] - 1
    return arranged, [*own, *inner], begins[-1]


def schedule(computation: Computation, options: Options) -> Schedule:
    """Fuse, order and place a lowered computation."""
    arrays = [External("arrays", index) for index in range(len(computation.inputs) + len(computation.outputs))]
    arranged, temporaries, _ = _arrange(computation, options, arrays, 0, 0)
    found = [finding.name for finding in computation.found]
    return replace(arranged, memory=plan_stages(temporaries, found, options.estimate))
