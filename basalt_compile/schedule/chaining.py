"""Finding chains. Each grows from its last kernel back to those that feed it, while a slice still fits the cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import networkx as nx

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Family, Node
from basalt_compile.passes.reductions import ENOUGH_TASKS
from basalt_compile.schedule import lines
from basalt_compile.schedule.chains import Chain, Link, Span
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.growth import LONGEST, Growth, Joiner, bytes_of
from basalt_compile.schedule.lines import Cut
from basalt_compile.targets import Target

OVERFLOW = 3  # times the cache, for a single line: each kernel still finds there what the last few have written


def _band(growth: Growth, room: int) -> int:
    """How many lines make a slice that fits the room, if they can, in a number that shares evenly; or else 0."""
    cut, shared = growth.links[0].cut, sum(map(bytes_of, growth.shared))
    overlapping = any(link.span.low != link.span.high for link in growth.links)
    windows = [*growth.windows.values(), *growth.passed.values()]
    held = [(each.span, sizes.estimate(each.row_bytes)) for each in windows]
    fixed, first = (sum(span.length(band) * row for span, row in held) for band in (0, 1))
    most = (room - shared - fixed) // (first - fixed)
    if most < 1 or not isinstance(cut.lines, int):
        known = all(isinstance(each.row_bytes, int) for each in windows)  # or else a line may be far longer
        return int(shared + first <= room * (OVERFLOW if known and not overlapping else 1))
    # More slices end more nearly together, but compute more twice.
    wanted = ENOUGH_TASKS * (1 if overlapping else 2)
    items = cut.items if isinstance(cut.items, int) else 1
    bands = max(-(-cut.lines // most), -(-wanted // items))
    fitting = (-(-cut.lines // count) for count in range(bands, min(2 * bands, cut.lines) + 1))
    return next((band for band in fitting if items * -(-cut.lines // band) % 2 == 0), -(-cut.lines // bands))


def _saving(growth: Growth, band: int) -> int:
    """The bytes that stay in cache, less what is computed twice: a multiply-add takes about as long as a byte."""
    saved = sum(map(bytes_of, growth.windows))
    for link in growth.links:
        loaded = {access.source for access in link.group.loads()}
        saved += sum(bytes_of(node) for node in loaded if node in growth.windows or node in growth.passed)
        saved -= link.group.effort * (link.span.high - link.span.low) // (link.span.scale * band)
    return saved


def _entering(growth: Growth) -> int:
    """The bytes that its slices read from earlier kernels."""
    loaded = {access.source for link in growth.links for access in link.group.loads()}
    outside = loaded - growth.shared - growth.windows.keys() - growth.passed.keys()
    return sum(bytes_of(node) for node in outside if node.op.family is not Family.VIRTUAL)


class _Finder(Joiner):
    """Goes through the kernels from the last to the first. Whatever it has passed can run after the next chain."""

    def __init__(self, graph: nx.DiGraph[Group], kept: Collection[Node], state: Collection[Node], room: int) -> None:
        super().__init__(graph, kept, state)
        self.graph, self.room = graph, room
        self.order = [group for level in nx.topological_generations(graph.reverse(copy=False)) for group in level]
        self.position = {group: index for index, group in enumerate(self.order)}
        self.later: set[Group] = set()

    def with_producer(self, growth: Growth, group: Group) -> Growth | None:
        """The chain with a producer before it and, after that, such of its other readers as can come along."""
        cut, inside = growth.links[0].cut, growth.groups
        if group not in self.free or not all(
            other in inside or other in self.later for other in self.graph.succ[group]
        ):
            return None
        cuts = (each for each in dict.fromkeys((*lines.natural_cuts(group), cut)) if each.items == cut.items)
        attempts = (self.joined(growth, group, each) for each in cuts if lines.can_cut(group, each))
        if (grown := next(filter(None, attempts), None)) is None:
            return None
        own = grown.links[len(growth.links)].cut
        for other in (other for other in self.graph.succ[group] if other in self.free and other not in inside):
            ready = not any(before in self.later or before in inside for before in self.graph.pred[other])
            if ready and lines.can_cut(other, cut):
                longer = growth.longer(Link(other, cut, Span()))
                if both := self.joined(longer, group, own):
                    growth, grown = longer, both
        return grown

    def ending_in(self, last: Group, cut: Cut) -> Iterator[tuple[int, Chain]]:
        """Ever longer chains that save enough, each after its score."""
        growth = Growth([]).longer(Link(last, cut, Span()))
        tried: set[Group] = set()
        while len(growth.links) < LONGEST:
            if not (
                waiting := {x for link in growth.links for x in self.graph.pred[link.group]} - growth.groups - tried
            ):
                return
            tried.add(group := min(waiting, key=self.position.__getitem__))
            if (grown := self.with_producer(growth, group)) and (band := _band(grown, self.room)):
                growth = grown
                # It is better to begin at a small tensor, and leave a large one whole to the chain before.
                score = (saving := _saving(growth, band)) - _entering(growth) // 2
                if saving >= self.room and score > 0:
                    yield score, Chain(growth.links[::-1], growth.windows, band)

    def chains(self) -> Iterator[Chain]:
        for group in self.order:
            large = any(bytes_of(node) * LONGEST >= self.room for node in group.touched() if node in self.writers)
            if large and group in self.free and group not in self.later:
                cuts = (x for x in lines.natural_cuts(group) if lines.can_cut(group, x))
                if scored := [pair for cut in cuts for pair in self.ending_in(group, cut)]:
                    _, chain = max(scored, key=lambda pair: pair[0])
                    self.later.update(link.group for link in chain.links)
                    self.free.difference_update(link.group for link in chain.links)
                    yield chain
            self.later.add(group)


def find_chains(
    graph: nx.DiGraph[Group], kept: Collection[Node], state: Collection[Node], target: Target
) -> list[Chain]:
    """Chains that can each run without a break. `kept` must be stored whole, and what writes `state` stays apart."""
    if target.minimises == "time":  # codes are so small that computing some twice costs more than moving them
        stored = (member.node for group in graph for member in group.stored)
        state = {*state, *(node for node in stored if node.dtype.kind in "iu" and node.dtype.itemsize <= 2)}
    return list(_Finder(graph, kept, state, target.cache_bytes).chains())


def contract(graph: nx.DiGraph[Group], chains: Sequence[Chain]) -> tuple[nx.DiGraph[Group], dict[Group, Chain]]:
    """The graph with one group in the place of each chain's, and the chain that each of those stands for."""
    stand_ins = {Group([x for link in chain.links for x in link.group.members], 1): chain for chain in chains}
    renamed = {link.group: group for group, chain in stand_ins.items() for link in chain.links}
    contracted = nx.relabel_nodes(graph, renamed)
    contracted.remove_edges_from((group, group) for group in stand_ins)
    return contracted, stand_ins
