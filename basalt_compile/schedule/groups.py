"""Groups: the nodes that one kernel computes.

A group walks one flat range of elements. With reductions, that range is [outer, run, inner], and its members are of
two levels: those with an element for every point, and those with one for each (outer, inner).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops.assembly import Assembly
from basalt_compile.ops.lowered import RESULT, producer, results_of
from basalt_compile.passes.access import Access, Accesses, is_literal
from basalt_compile.passes.loops import ClosedBody
from basalt_compile.passes.products import axes_of


@dataclass(frozen=True, eq=False)
class Member:
    """A node to compute, or one piece of an assembly to store."""

    node: Node
    count: Size  # the elements that it walks
    reads: tuple[Access, ...] = ()  # one element at each step
    operands: tuple[Access, ...] = ()  # read as a whole, so they come from memory
    region: Layout | None = None  # where a piece goes

    @property
    def cost(self) -> int:
        """The cycles of its operation on one vector."""
        return getattr(self.node.op, "cost", 1)


@dataclass(frozen=True)
class Geometry:
    """The shape of a reduction: `run` elements, `inner` apart, become one."""

    outer: Size
    run: Size
    inner: Size

    @property
    def results(self) -> Size:
        """The number of results."""
        return self.outer * self.inner

    @property
    def spread(self) -> Layout:
        """The walk that shows each result at every element that went into it."""
        return Layout((self.outer, self.run, self.inner), (self.inner, 0, 1)).coalesced()


@dataclass(eq=False)
class Group:
    """One kernel's work."""

    members: list[Member]
    count: Size
    cuts: frozenset[Size] = frozenset()  # where its loops must end; see Layout.cuts
    geometry: Geometry | None = None
    contraction: Member | None = None
    closed: bool = False  # nothing may join it
    stored: list[Member] = field(default_factory=list)  # the members whose values go to memory
    waits: Node | None = None  # for the last size that must be found before it runs; see stages.py

    @property
    def body(self) -> ClosedBody | None:
        """If the group is a loop, its body. Its members are then the loop's results."""
        return producer(self.members[0].node).attrs.get("body")

    def loads(self) -> Iterator[Access]:
        """Everything that it reads from other groups and from leaves."""
        own = {member.node for member in self.members if member.region is None}
        for member in self.members:
            yield from (access for access in (*member.reads, *member.operands) if access.source not in own)

    def touched(self) -> list[Node]:
        """Everything that it loads or stores."""
        return [*(access.source for access in self.loads()), *(member.node for member in self.stored)]

    @property
    def effort(self) -> int:
        """Its typical work, in the multiply-adds of a product."""
        if self.contraction:
            return sizes.estimate(self.count * sizes.product(axes_of(self.contraction.node)[2]))
        return 2 * sizes.estimate(sum(member.count for member in self.members))


def _alone(member: Member, *cuts: Size) -> Group:
    layouts = [access.layout for access in member.reads] + ([member.region] if member.region else [])
    return Group([member], member.count, frozenset(cuts).union(*(layout.cuts() for layout in layouts)))


def _pieces(node: Node, op: Assembly, accesses: Accesses) -> Iterator[Group]:
    fills = []
    for operand, region in op.pieces(node):
        if region.count == 0:
            continue
        source, layout = accesses[operand].source, accesses[operand].layout.broadcast(region.shape)
        # A piece is walked in its operand's order in memory, so that it can join the kernel that computes the operand.
        order = layout.memory_order() or range(len(region.shape))
        if source.op.family is Family.LEAF:  # there is none, so it finishes each part of the result before the next
            order = (*sorted(order[:-1]), *order[-1:])
        member = Member(node, region.count, (Access(source, layout.select(order)),), region=region.select(order))
        if is_literal(source):
            fills.append(member)
        else:
            yield _alone(member)
    if fills:
        yield Group(fills, node.count, closed=True)


def groups_of(node: Node, accesses: Accesses) -> Iterator[Group]:
    """The groups that compute a node by itself: none for a leaf or a view, and several for an assembly."""
    operands = tuple(accesses[operand] for operand in node.inputs)
    if isinstance(node.op, Assembly):
        yield from _pieces(node, node.op, accesses)
    elif node.op.family is Family.ELEMENTWISE:
        yield _alone(
            Member(node, node.count, tuple(Access(x.source, x.layout.broadcast(node.shape)) for x in operands))
        )
    elif node.op.family is Family.REDUCTION:
        shape, first, end = node.inputs[0].shape, node.attrs["axes"][0], node.attrs["axes"][-1] + 1
        geometry = Geometry(*map(sizes.product, (shape[:first], shape[first:end], shape[end:])))
        group = _alone(Member(node, node.inputs[0].count, operands), geometry.inner, geometry.run * geometry.inner)
        group.geometry = geometry
        yield group
    elif node.op.family is Family.CONTRACTION:
        group = _alone(Member(node, node.count, operands=operands), sizes.product(node.attrs["columns"]))
        group.contraction = group.members[0]
        yield group
    elif node.op.family is Family.STANDALONE and node.op is not RESULT:
        members = [Member(result, result.count, operands=operands) for result in results_of(node) or [node]]
        yield Group(members, members[0].count, closed=True)
