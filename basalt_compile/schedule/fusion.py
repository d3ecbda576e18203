"""Fusion: merging groups, so that what one computes and the next reads never goes through memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import networkx as nx

from basalt_compile.graph import sizes, walk
from basalt_compile.graph.layout import axes_between
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import lowered
from basalt_compile.ops.activations import gelu_slope
from basalt_compile.ops.lowered import NARROW
from basalt_compile.passes.access import Access, Accesses
from basalt_compile.schedule.groups import Geometry, Group, Member, groups_of
from basalt_compile.schedule.stages import awaited

MAX_MEMBERS = 64  # keeps a kernel readable, in registers, and quick to compile


def dependencies(groups: Sequence[Group]) -> nx.DiGraph[Group]:
    """The groups, with an edge to each from those whose results it reads or waits for."""
    writers = defaultdict(list)
    for group in groups:
        for member in group.members:
            writers[member.node].append(group)
    graph: nx.DiGraph[Group] = nx.DiGraph()
    graph.add_nodes_from(groups)
    graph.add_edges_from((writer, group) for group in groups for x in group.loads() for writer in writers[x.source])
    graph.add_edges_from((writer, group) for group in groups if group.waits for writer in writers[group.waits])
    return graph


def _cuts_within(group: Group, count: Size, geometry: Geometry | None) -> frozenset[Size] | None:
    """The group's cuts in a merged group, where it may be of the reduced level."""
    if group.count == count:
        return group.cuts
    if geometry is None or group.geometry or group.count != geometry.results:
        return None
    if axes_between([*group.cuts, geometry.inner]) is None:
        return None
    inside = {cut for cut in group.cuts if sizes.exact_quotient(geometry.inner, cut) is not None}
    return frozenset(inside | {cut * geometry.run for cut in group.cuts - inside})


def _stays_in_registers(access: Access, geometry: Geometry | None) -> bool:
    if access.is_whole:
        return True
    return (
        geometry is not None
        and access.source.count == geometry.results
        and access.layout.coalesced() == geometry.spread
    )


class _Fuser:
    def __init__(self, roots: Sequence[Node], counts: Sequence[Node]) -> None:
        accesses = Accesses()
        self.results = {accesses[root].source for root in roots}
        self.singles = [group for node in walk.ordered(roots) for group in groups_of(node, accesses)]
        if counts:
            waits = awaited(roots, counts)
            for group in self.singles:
                group.waits = waits[lowered.producer(group.members[0].node)]
        self.group_of = {member: group for group in self.singles for member in group.members}
        self.position = {member: index for index, member in enumerate(self.group_of)}
        self.readers: dict[Node, list[Member]] = defaultdict(list)
        for member in self.group_of:
            for access in (*member.reads, *member.operands):
                self.readers[access.source].append(member)

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self.group_of.values()))

    def merge(self, producer: Group, consumer: Group) -> bool:
        """Move the consumer's members into the producer, if one kernel can compute both."""
        both = (producer, consumer)
        geometry, contraction = producer.geometry or consumer.geometry, producer.contraction or consumer.contraction
        if producer.closed or consumer.closed or len(producer.members) + len(consumer.members) > MAX_MEMBERS:
            return False
        if producer.waits is not consumer.waits:
            return False
        if (producer.contraction and consumer.contraction) or (contraction and geometry):
            return False
        if any(group.geometry not in (None, geometry) for group in both):
            return False
        count = geometry.results * geometry.run if geometry else producer.count
        first, second = (_cuts_within(group, count, geometry) for group in both)
        if first is None or second is None or axes_between([*first, *second, count]) is None:
            return False
        cuts = first | second
        if contraction:
            columns = sizes.product(contraction.node.attrs["columns"])
            if any(cut != 1 and sizes.exact_quotient(cut, columns) is None for cut in cuts):
                return False
        made = {member.node: member for member in producer.members}
        for member in consumer.members:
            if any(access.source in made for access in member.operands):
                return False
            for access in member.reads:
                if access.source in made and (made[access.source].region or not _stays_in_registers(access, geometry)):
                    return False
        producer.members += consumer.members
        producer.count, producer.cuts, producer.geometry, producer.contraction = count, cuts, geometry, contraction
        self.group_of.update(dict.fromkeys(consumer.members, producer))
        return True

    def join_sole_consumers(self) -> None:
        """From the results back, merge each node with the one group that reads it. That can make no cycle."""
        for group in reversed(self.singles):
            consumers = {self.group_of[reader] for reader in self.readers[group.members[0].node]}
            # GELU's slope waits to join its producer, where it shares most of its arithmetic with the GELU.
            # So do codes that a reduction reads, or the wider sums that they come from would be stored in their place.
            op = group.members[0].node.op
            if len(consumers) == 1 and op is not gelu_slope and not (op is NARROW and next(iter(consumers)).geometry):
                self.merge(group, *consumers)

    def join_neighbours(self, down_columns: bool) -> None:
        """Merge groups along an edge that is the only path between them."""
        graph = dependencies(self.groups)
        bit = {group: 1 << index for index, group in enumerate(graph)}
        ancestors: dict[Group, int] = {}

        def descendants(group: Group) -> Iterator[Group]:
            stack, seen = [group], {group}
            while stack:
                new = [other for other in graph.successors(stack.pop()) if other in ancestors and other not in seen]
                seen.update(new)
                stack += new
                yield from new

        for group in list(nx.topological_sort(graph)):
            ancestors[group] = 0
            for producer in graph.predecessors(group):
                ancestors[group] |= ancestors[producer] | bit[producer]
            # Latest first: once that has joined, the paths through it are no longer in the way of an earlier one.
            for producer in sorted(graph.predecessors(group), key=lambda other: -ancestors[other].bit_count()):
                geometry = producer.geometry or group.geometry
                if geometry and geometry.inner != 1 and not down_columns:
                    continue
                if any(ancestors[other] & bit[producer] for other in graph.predecessors(group)):
                    continue
                if self.merge(producer, group):
                    graph.add_edges_from([(other, producer) for other in graph.pred[group] if other is not producer])
                    graph.add_edges_from([(producer, other) for other in graph.succ[group]])
                    graph.remove_node(group)
                    ancestors[producer] |= ancestors.pop(group) & ~bit[producer]
                    for other in descendants(producer):
                        ancestors[other] |= ancestors[producer] | bit[producer]
                    group = producer

    def finish(self) -> list[Group]:
        for group in self.groups:
            group.members.sort(key=self.position.__getitem__)
            group.stored = [
                member
                for member in group.members
                if member.region
                or group.closed
                or member.node in self.results
                or any(self.group_of[reader] is not group for reader in self.readers[member.node])
            ]
        return self.groups


def fuse(roots: Sequence[Node], enabled: bool = True, counts: Sequence[Node] = ()) -> list[Group]:
    """The kernels that compute the roots. `counts` are those of them that give sizes, in their order."""
    fuser = _Fuser(roots, counts)
    if enabled:
        fuser.join_sole_consumers()
        # Rows first: a chain along rows stays in L1, which is worth more than sharing a pass with a sum down columns.
        fuser.join_neighbours(down_columns=False)
        fuser.join_neighbours(down_columns=True)
    return fuser.finish()
