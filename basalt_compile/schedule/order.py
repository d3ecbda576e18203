"""The order of kernels. State is overwritten only after every check, and after every reader of its old value."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import networkx as nx

from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import assembly, leaves
from basalt_compile.ops.indexing import SCATTER
from basalt_compile.ops.lowered import PACK, UPDATE
from basalt_compile.passes.access import Access
from basalt_compile.schedule.fusion import dependencies
from basalt_compile.schedule.groups import Group, Member


def may_overwrite(group: Group, old: Node, new: Node) -> bool:
    """Whether the group reads each element of `old` only in the step that stores the same element of `new`."""
    if new.op in (SCATTER, UPDATE):
        base, *others = group.members[0].operands
        return all(x.source is not old for x in others) and (base.source is not old or base.is_whole)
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


class Ordered(NamedTuple):
    """The kernels, with the edges that updates need."""

    graph: nx.DiGraph[Group]
    variables: dict[Node, Node]  # in which some values are stored
    awaited: list[list[Node]]  # for each check, what must have been computed before it may fail the call


def _versions(variable: Node, value: Node, writers: Mapping[Node, Sequence[Group]]) -> list[Node]:
    """What a variable holds during a call, from first to last."""
    found = [value]
    while found[-1].op is UPDATE:
        found.append(writers[found[-1]][0].members[0].operands[0].source)
    return found[::-1] if found[-1] is variable else [variable, value]


def order_updates(groups: Sequence[Group], updates: Mapping[Node, Node], checks: Sequence[Node]) -> Ordered:
    """A new value goes straight into its variable if that can be ordered safely, and is otherwise copied there last.

    Updates that can be undone wait only for the checks that do not need them. The other checks wait for the undoing.
    """
    graph = dependencies(groups)
    writers, readers = defaultdict(list), defaultdict(list)
    for group in groups:
        for node in {member.node: None for member in group.stored}:
            writers[node].append(group)
        for node in {access.source: None for access in group.loads()}:
            readers[node].append(group)
    versions = {variable: _versions(variable, value, writers) for variable, value in updates.items()}
    undoing = {variable: value for variable, value in updates.items() if value.attrs.get("undoes")}
    late = {other for variable in undoing for other in nx.descendants(graph, writers[versions[variable][1]][0])}
    checkers = [group for node in (*checks, *undoing.values()) for group in writers[node]]

    def order(variable: Node) -> bool:
        added: list[tuple[Group, Group]] = []
        for old, new in itertools.pairwise(versions[variable]):
            own = writers[new]
            earlier = [group for group in readers[old] if own != [group]]
            earlier += [group for group in checkers if variable not in undoing or group not in late]
            later = {*own, *(other for group in own for other in (nx.descendants(graph, group) if earlier else ()))}
            if not (later.isdisjoint(earlier) and all(may_overwrite(group, old, new) for group in own)):
                graph.remove_edges_from(added)
                return False
            added += [edge for edge in itertools.product(earlier, own) if not graph.has_edge(*edge)]
            graph.add_edges_from(added)
        return True

    postponed = {variable: value for variable, value in updates.items() if not order(variable)}
    stored = {value: variable for variable in updates if variable not in postponed for value in versions[variable][1:]}
    for variable, value in postponed.items():
        copy, whole = assembly.copy(value, tag=-1), Layout.dense(value.shape)
        member = Member(copy, value.count, (Access(value, whole),), region=whole)
        stored[copy], copier = variable, Group([member], value.count, stored=[member])
        graph.add_edges_from((first, copier) for first in (*writers[value], *readers[variable], *checkers))
    awaited = [[node] if late.isdisjoint(writers[node]) else [node, *undoing.values()] for node in checks]
    return Ordered(graph, stored, awaited)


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


def in_turn(graph: nx.DiGraph[Group]) -> list[list[Group]]:
    """Phases that finish each result before the next is far along, so that few temporaries are alive at once."""
    position = {group: index for index, group in enumerate(graph)}
    phases: list[dict[Group, None]] = []
    for group in nx.lexicographical_topological_sort(graph, key=position.__getitem__):
        if not phases or any(other in phases[-1] for other in graph.pred[group]):
            phases.append({})
        phases[-1][group] = None
    return [list(phase) for phase in phases]
