"""The schedule of a single core with little RAM: kernels run one at a time, or in chains that roll.

The kernels are put in a row, and that is cut into stretches, each a kernel or a chain. Dynamic programming finds the
lowest peak of memory that any cutting has, and then the cutting that comes near it with the least extra work.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import networkx as nx

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.passes.computation import Options
from basalt_compile.schedule import lines, order
from basalt_compile.schedule.chains import Chain, Link, Span
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.growth import LONGEST, Growth, Joiner
from basalt_compile.schedule.lines import Cut
from basalt_compile.schedule.windows import place_windows

LINE_EFFORT = 100  # what it takes to start a kernel on a line, in multiply-adds
SLACK, SLACK_BYTES = 1.05, 256  # a peak that is so much higher is as good, if it saves work


class _Stretch(NamedTuple):
    """The kernels from `start` up to some other, and the most bytes that are alive while they run."""

    start: int
    bytes: int
    extra_effort: int = 0
    chain: Chain | None = None


def _extra_effort(link: Link) -> int:
    """A line of a product with few rows also shares its weights less well."""
    parts, product = sizes.estimate(link.cut.parts), link.group.contraction
    rows = sizes.estimate(link.group.count // sizes.product(product.node.attrs["columns"])) if product else 0
    return parts * LINE_EFFORT + (link.group.effort * parts // (2 * rows) if rows else 0)


class _Row(Joiner):
    """The kernels in order, but for those that fill in around another's result: they go wherever that one goes."""

    def __init__(
        self, graph: nx.DiGraph[Group], kept: Collection[Node], state: Collection[Node], options: Options
    ) -> None:
        super().__init__(graph, kept, state)
        self.estimate = options.estimate
        ordered = [group for phase in order.into_phases(graph) for group in phase]
        self.borders = {
            node: group
            for group in ordered
            if group.closed and not graph.pred[group] and len(self.writers[node := group.members[0].node]) > 1
        }
        self.movable = set(self.borders.values())
        self.groups = [group for group in ordered if group not in self.movable]
        self.first: dict[Node, int] = {}
        self.last: dict[Node, int] = {}
        for index, group in enumerate(self.groups):
            for node in (x for x in group.touched() if self.writers.get(x) and x not in kept and x not in state):
                self.first.setdefault(node, index)
                self.last[node] = index
        self.born, self.dying = [0] * len(self.groups), [0] * len(self.groups)
        for node, index in self.first.items():
            self.born[index] += self.bytes_of(node)
            self.dying[self.last[node]] += self.bytes_of(node)

    def bytes_of(self, node: Node) -> int:
        return self.estimate(node.count) * node.dtype.itemsize

    def overwritten(self, start: int, end: int, windows: Collection[Node] = ()) -> int:
        """The bytes that the last kernel of a stretch saves, if its result can take an operand's place."""
        group, others = self.groups[end], set(self.groups[start:end])
        dying = {x.source for x in group.loads() if self.last.get(x.source) == end and x.source not in windows}
        saved = (
            self.bytes_of(old)
            for old in dying
            for new in (member.node for member in group.stored if member.region is None and member.node in self.first)
            if (old.count, old.dtype) == (new.count, new.dtype)
            and self.readers[old].isdisjoint(others)
            and order.may_overwrite(group, old, new)
        )
        return max(saved, default=0)

    def cuts(self, group: Group) -> Iterator[Cut]:
        return (cut for cut in lines.natural_cuts(group) if group in self.free and lines.can_cut(group, cut, 1))

    def stretches(self, end: int, alive: int) -> Iterator[_Stretch]:
        """Each that ends in this kernel, during which so many bytes are alive if all tensors are whole."""
        yield _Stretch(end, alive - self.overwritten(end, end))
        for cut in self.cuts(self.groups[end]):
            growth, whole = Growth([Link(self.groups[end], cut, Span())], rolls=True), alive
            for start in reversed(range(end)):
                group, whole = self.groups[start], whole + self.dying[start]
                attempts = (self.joined(growth, group, each) for each in self.cuts(group) if each.items == cut.items)
                if len(growth.links) >= LONGEST or (grown := next(filter(None, attempts), None)) is None:
                    break
                if not all(link.group in self.movable for link in grown.links[len(growth.links) + 1 :]):
                    break
                growth, chain = grown, Chain(grown.links[::-1], grown.windows, 1, rolls=True)
                buffers = {home.base for home in place_windows(chain, 0, 1).values()}
                saved = sum(map(self.bytes_of, chain.windows)) + self.overwritten(start, end, chain.windows)
                held = whole - saved + sum(self.estimate(buffer.bytes) for buffer in buffers)
                yield _Stretch(start, held, sum(map(_extra_effort, chain.links)), chain)

    def phases(self, stretch: _Stretch) -> Iterator[list[Group]]:
        """A phase for each border of a whole tensor that the stretch is first to write, and then its own."""
        own = [link.group for link in stretch.chain.links] if stretch.chain else [self.groups[stretch.start]]
        written = dict.fromkeys(member.node for group in own for member in group.stored)
        borders = [self.borders.pop(node) for node in written if node in self.borders]
        yield from ([group] for group in borders if group not in own)
        yield own


def _cheapest(choices: Sequence[Sequence[_Stretch]], cost: Callable[[int, _Stretch], int]) -> list[_Stretch]:
    """Stretches that cover the row. `choices` has those that end at each kernel, and `cost` adds one to a total."""
    totals, best = [0], []
    for ending in choices:
        best.append(chosen := min(ending, key=lambda each: cost(totals[each.start], each)))
        totals.append(cost(totals[chosen.start], chosen))
    found, end = [], len(choices)
    while end:
        found.append(best[end - 1])
        end = found[-1].start
    return found[::-1]


def in_least_memory(
    graph: nx.DiGraph[Group], kept: Collection[Node], state: Collection[Node], options: Options
) -> tuple[list[list[Group]], list[Chain]]:
    """The phases, and the chains among them. `kept` and `state` are whole, and are not in the workspace."""
    row, alive, choices = _Row(graph, kept, state, options), 0, []
    for end, (born, dying) in enumerate(zip(row.born, row.dying, strict=True)):
        choices.append(list(row.stretches(end, alive + born)))
        alive += born - dying
    peak = max((each.bytes for each in _cheapest(choices, lambda total, each: max(total, each.bytes))), default=0)
    room, ruled_out = peak * SLACK + SLACK_BYTES, 1 << 128
    chosen = _cheapest(choices, lambda total, each: total + (each.extra_effort if each.bytes <= room else ruled_out))
    return [phase for each in chosen for phase in row.phases(each)], [each.chain for each in chosen if each.chain]
