"""The order of kernels. State is overwritten only after every check, and after every reader of its old value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import networkx as nx

from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import assembly, leaves
from basalt_compile.ops.lowered import PACK
from basalt_compile.passes.access import Access
from basalt_compile.schedule.fusion import dependencies
from basalt_compile.schedule.groups import Group, Member


def may_overwrite(group: Group, old: Node, new: Node) -> bool:
    """Whether the group reads each element of `old` only in the step that stores the same element of `new`."""
    reads = [access for member in group.members for access in member.reads if access.source is old]
    if any(access.source is old for member in group.members for access in member.operands):
        return False
    if not reads:
        return True
    stores = [member for member in group.stored if member.node is new]
    if any(member.region and not Access(new, member.region).is_whole for member in stores):
        return False
    # With reductions, a kernel goes over its elements several times, and only its results are stored last.
    return all(access.is_whole for access in reads) and (group.geometry is None or new.count != group.count)


def order_updates(
    groups: Sequence[Group], updates: Mapping[Node, Node], checks: Sequence[Node]
) -> tuple[nx.DiGraph[Group], dict[Node, Node]]:
    """The graph of kernels with the edges that updates need, and the node to store in each variable.

    A new value goes straight into its variable if that can be ordered safely, and is otherwise copied there last.
    """
    graph = dependencies(groups)
    writers, readers = defaultdict(list), defaultdict(list)
    for group in groups:
        for node in {member.node: None for member in group.stored}:
            writers[node].append(group)
        for node in {access.source: None for access in group.loads()}:
            readers[node].append(group)
    checkers = [group for node in checks for group in writers[node]]

    stored, postponed = {}, {}
    for variable, value in updates.items():
        own = writers[value]
        earlier = [group for group in readers[variable] if own != [group]] + checkers
        later = {*own, *(other for group in own for other in (nx.descendants(graph, group) if earlier else ()))}
        if later.isdisjoint(earlier) and all(may_overwrite(group, variable, value) for group in own):
            graph.add_edges_from((first, second) for first in earlier for second in own)
            stored[variable] = value
        else:
            postponed[variable] = value
    for variable, value in postponed.items():
        stored[variable], whole = assembly.copy(value, tag=-1), Layout.dense(value.shape)
        member = Member(stored[variable], value.count, (Access(value, whole),), region=whole)
        copier = Group([member], value.count, stored=[member])
        graph.add_edges_from((first, copier) for first in (*writers[value], *readers[variable], *checkers))
    return graph, stored


def into_phases(graph: nx.DiGraph[Group]) -> list[list[Group]]:
    """Kernels that may run together: each as early as it can, but just in time if it only readies an operand."""
    generations = list(nx.topological_generations(graph))
    phase = {group: index for index, generation in enumerate(generations) for group in generation}
    fed: set[Group] = set()
    for group in phase:
        if not fed.isdisjoint(graph.pred[group]) or any(access.source.op is leaves.INPUT for access in group.loads()):
            fed.add(group)
    for group in reversed(phase):
        moves = all(member.node.op is PACK or member.node.op.family is Family.ASSEMBLY for member in group.members)
        if graph.succ[group] and (moves or group not in fed):
            phase[group] = min(phase[other] for other in graph.succ[group]) - 1
    phases: list[list[Group]] = [[] for _ in generations]
    for group in graph:
        phases[phase[group]].append(group)
    return phases
