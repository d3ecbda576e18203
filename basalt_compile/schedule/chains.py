"""Chains: kernels that run one after another on a slice of their tensors, while that slice is in a core's cache.

A slice is a band of lines of one item. A tensor that only the chain reads is never whole: each thread has a window on
it, which it reuses for every slice. Where a reader needs neighbouring lines, as a convolution does, the producer
computes them for both slices. But a chain that *rolls* takes its slices in order, on one thread: its windows keep those
lines, and each producer runs that far ahead of its reader.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.lines import Cut

SLOTS = 8  # windows on each tensor; CHAIN_SLOTS in runtime_c/basalt_base.h


@dataclass(frozen=True)
class Span:
    """Lines `a` up to `b` of a chain's last kernel go with lines `scale * a + low` up to `scale * b + high`."""

    scale: int = 1
    low: int = 0
    high: int = 0

    def length(self, band: int) -> int:
        """How many lines go with a band."""
        return self.scale * band + self.high - self.low

    def shifted(self, by: int) -> Span:
        """The span that is some lines further on."""
        return Span(self.scale, self.low + by, self.high + by)


@dataclass(frozen=True)
class Link:
    """One kernel's part in a chain."""

    group: Group
    cut: Cut
    span: Span


@dataclass(frozen=True)
class Window:
    """The rows of a tensor, of `row_bytes` each, that a slice needs."""

    span: Span
    row_bytes: Size
    item_bytes: Size


@dataclass(frozen=True)
class Chain:
    """Kernels in the order in which they run on each slice. A slice is `band` lines of the last one."""

    links: Sequence[Link]
    windows: Mapping[Node, Window]
    band: int
    rolls: bool = False

    @property
    def lead(self) -> int:
        """The slices of an item before the last kernel's first, in which the others get ahead of it."""
        return max(-(-link.span.low // (link.span.scale * self.band)) for link in self.links) if self.rolls else 0

    @property
    def bands(self) -> Size:
        """The slices of one item."""
        return sizes.ceil_divide(self.links[-1].cut.lines, self.band) + self.lead

    @property
    def slices(self) -> Size:
        """The slices of all items."""
        return self.links[-1].cut.items * self.bands

    def link(self, group: Group) -> Link:
        """A group's link."""
        return next(link for link in self.links if link.group is group)

    def kept_bytes(self, window: Window) -> Size:
        """What a window hands on from each slice to the next."""
        return window.span.length(0) * window.row_bytes if self.rolls else 0

    def borders(self) -> list[int]:
        """The places of the links that only fill in around what the next link writes."""
        pairs = enumerate(itertools.pairwise(link.group for link in self.links))
        return [
            index
            for index, (group, following) in pairs
            if group.closed and group.members[0].node in (x.node for x in following.stored)
        ]
