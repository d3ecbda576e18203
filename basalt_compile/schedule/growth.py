"""Growing a chain from its last kernel back: which lines of a producer each slice needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.schedule import lines
from basalt_compile.schedule.chains import Link, Span, Window
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.lines import Cut

LONGEST = 24  # kernels


def bytes_of(node: Node) -> int:
    """A tensor's typical size."""
    return sizes.estimate(node.count) * node.dtype.itemsize


@dataclass(frozen=True)
class Growth:
    """A chain, from its last kernel back."""

    links: Sequence[Link]
    windows: Mapping[Node, Window] = field(default_factory=dict)
    passed: Mapping[Node, Window] = field(default_factory=dict)  # what goes from link to link, but is stored whole
    shared: frozenset[Node] = frozenset()  # what every line reads all of, such as weights
    rolls: bool = False

    @property
    def groups(self) -> set[Group]:
        """Its kernels."""
        return {link.group for link in self.links}

    def longer(self, link: Link) -> Growth:
        """With one more link before the others."""
        walks = ((node, walk.coalesced()) for node, walk in lines.reads(link.group))
        shared = {node for node, walk in walks if walk.strides[:1] in ((), (0,))}
        return replace(self, links=[*self.links, link], shared=self.shared | shared)

    def rows_read(self, node: Node, row: Size) -> list[Span] | None:
        """The rows of a tensor that each of its readers needs; None unless they move down it at a steady rate."""
        spans = []
        for link in (link for link in self.links if node in link.group.touched()):
            for walk in (walk for source, walk in lines.reads(link.group) if source is node):
                if (reach := lines.reach(node, walk, link.cut)) is None:
                    return None
                step, low, high = sizes.exact_quotient(reach.stride, row), reach.low // row, -(-reach.high // row)
                if not (isinstance(step, int) and isinstance(low, int) and isinstance(high, int) and step > 0):
                    return None
                spans.append(
                    Span(link.span.scale * step, link.span.low * step + low, (link.span.high - 1) * step + high)
                )
        return spans

    def fresh(self, needed: Span) -> Span:
        """The lines that a slice must compute, of those that it needs."""
        return Span(needed.scale, needed.high, needed.high) if self.rolls else needed


class Joiner:
    """Who reads and writes each tensor. `kept` must be stored whole, and what writes `state` is in no chain."""

    def __init__(self, groups: Iterable[Group], kept: Collection[Node], state: Collection[Node]) -> None:
        self.kept = kept
        self.free: set[Group] = set()
        self.readers: dict[Node, set[Group]] = defaultdict(set)
        self.writers: dict[Node, list[Group]] = defaultdict(list)
        for group in groups:
            if not any(member.node in state for member in group.stored):
                self.free.add(group)
            for access in group.loads():
                self.readers[access.source].add(group)
            for node in {member.node for member in group.stored}:
                self.writers[node].append(group)

    def joined(self, growth: Growth, group: Group, cut: Cut) -> Growth | None:
        """The chain with a producer before it, if each slice can tell which of the producer's lines it needs."""
        inside, needs = growth.groups, []
        rows: dict[Node, tuple[Size, int]] = {}  # the elements in a row of each tensor, and the row that line 0 writes
        for member in (member for member in group.stored if self.readers[member.node] & inside):
            if member.node in rows or (written := lines.rows_written(member, cut)) is None:
                return None
            if (spans := growth.rows_read(member.node, written[0])) is None:
                return None
            rows[member.node] = written
            needs += [span.shifted(-written[1]) for span in spans]
        if len({span.scale for span in needs}) != 1:
            return None
        span = Span(needs[0].scale, min(span.low for span in needs), max(span.high for span in needs))
        span = replace(span, low=min(span.low, span.high)) if growth.rolls else span
        private = {node for node in rows if node not in self.kept and self.readers[node] <= inside}
        if not private.issuperset(member.node for member in group.stored):  # so each line must be computed just once
            if cut.lines != span.scale * growth.links[0].cut.lines or (
                not growth.rolls and (span.low < 0 or span.high > 0)
            ):
                return None
            span = Span(span.scale, min(span.low, 0), max(span.high, 0))

        growth, windows, passed = (
            growth.longer(Link(group, cut, growth.fresh(span))),
            dict(growth.windows),
            dict(growth.passed),
        )
        for node, (row, first) in rows.items():
            window = Window(
                span.shifted(first), row * node.dtype.itemsize, node.count // cut.items * node.dtype.itemsize
            )
            (windows if node in private else passed)[node] = window
            for other in (other for other in self.writers[node] if other is not group):
                if not other.closed or (border := lines.border_cut(node, cut.items, row)) is None:
                    return None
                growth = growth.longer(Link(other, border, growth.fresh(window.span))) if node in private else growth
        return replace(growth, windows=windows, passed=passed)
