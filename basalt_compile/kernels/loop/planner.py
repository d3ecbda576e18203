"""Loop kernels: elementwise chains and reductions in one nest.

The nest is [outer, run, inner]. Its last axis is vectorised: along rows that is part of the run, and otherwise each
lane is a reduction of its own. The run is walked once for each stage, since a stage needs the results of the last.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels import spelling
from basalt_compile.kernels.loop import spills
from basalt_compile.kernels.plan import Loop, Nest, Plan
from basalt_compile.kernels.site import Site
from basalt_compile.kernels.statements import (
    Block,
    Definitions,
    NoVectorFormError,
    Place,
    Statement,
    Sweep,
    Value,
    step_work,
    sweeps,
)
from basalt_compile.ops import arithmetic
from basalt_compile.ops.lowered import widening_multiply
from basalt_compile.ops.reductions import PROD, SUM, Reduction
from basalt_compile.schedule.groups import Geometry, Member

SUM_BLOCK = 128  # steps of a float32 sum between moves into its total
MAX_COPIES = 4  # reductions of neighbouring columns that run side by side, to hide their latency
MAX_ABREAST = 8  # neighbouring windows that share their loads
MAX_SCALARS_ABREAST = 6  # these share a core's general registers with the taps and the addresses
MAX_TAPS = 5  # a run of so few steps is written out


class Accumulator(NamedTuple):
    """The variable of a reduction in progress."""

    name: str
    type: str
    identity: str
    wide: bool  # it moves into a total every so often; see `wide_add`


class Stage(NamedTuple):
    """One walk over the run."""

    accumulators: tuple[Accumulator, ...]
    counter: str  # of steps, if a sum is long
    before: tuple[Statement, ...]
    bodies: tuple[tuple[Sweep, tuple[Statement, ...]], ...]


class Point(NamedTuple):
    """What happens at each point of the outer and inner axes."""

    stages: tuple[Stage, ...]
    last: tuple[Statement, ...]


@dataclass(frozen=True)
class LoopNest(Plan):
    """`points` has the sweeps of the last parallel axis but one, and for each, those of the last."""

    template = "loop"
    nest: Nest
    points: tuple[tuple[Sweep, tuple[tuple[Sweep, Point], ...]], ...]
    abreast: bool
    runs: tuple[Loop, ...]
    sum_block: int = SUM_BLOCK


@dataclass
class _Work:
    """What a stage reduces, stores and spills for later stages, and what earlier ones left in memory."""

    reductions: dict[Block, dict[Node, Accumulator]]  # by where their results belong
    stores: list[Member]
    spilled: dict[Node, Member]
    in_memory: dict[Node, Node]


Copies = list[tuple[Block, dict[int, int]]]  # side by side; each is some steps along some axes from the loops' indices


class _Planner:
    def __init__(self, site: Site, lanes: int) -> None:
        group = self.group = site.group
        self.site = site
        self.geometry = group.geometry or Geometry(group.count, 1, 1)
        axes = axes_between([*group.cuts, group.count // site.parts, group.count])
        assert axes is not None
        self.axes, self.lanes = axes, lanes if axes else 1
        self.names = [f"i{axis}" for axis in range(len(axes))]
        steps, inner = shapes.dense_strides(axes), self.geometry.inner
        first, end = (steps.index(cut) + 1 if cut in steps else 0 for cut in (self.geometry.run * inner, inner))
        self.run_axes = range(first, end)
        self.parallel = [axis for axis in range(len(axes)) if axis not in self.run_axes]
        self.along_rows = len(axes) - 1 in self.run_axes
        self.width = 1 if self.along_rows else self.lanes  # the points of the parallel axes in one vector

        computed = [member for member in group.members if member.region is None]
        self.full = {member.node: member for member in computed if self.is_full(member)}
        self.reduced = {member.node: member for member in computed if not self.is_full(member)}
        self.depth: dict[Member, int] = {}  # the reductions on the longest path to a member
        for member in group.members:
            inside = [self.full.get(access.source) or self.reduced.get(access.source) for access in member.reads]
            deepest = max((self.depth[other] for other in inside if other), default=0)
            self.depth[member] = deepest + isinstance(member.node.op, Reduction)
        self.numbers = itertools.count()

    def is_full(self, member: Member) -> bool:
        """Whether the member has a value at each step of a run. With no run, none has."""
        return bool(self.run_axes) and member.count == self.group.count and not isinstance(member.node.op, Reduction)

    def place(self, axes: Sequence[int], shifts: dict[int, int]) -> Place:
        """Where walks over these axes are, some steps after the loops' indices."""

        def locate(layout: Layout) -> tuple[str, Size]:
            walk = layout.reshaped(tuple(self.axes[axis] for axis in axes))
            assert walk is not None
            step = walk.strides[-1] if self.lanes > 1 and len(self.axes) - 1 in axes else 0
            terms = zip((self.names[axis] for axis in axes), walk.strides, strict=True)
            shift = sum(stride * shifts.get(axis, 0) for axis, stride in zip(axes, walk.strides, strict=True))
            return self.site.size.index(terms, walk.offset + shift), step

        return locate

    def targets(self) -> list[list[Member]]:
        """For each stage, what it reduces or stores."""
        stages: dict[int, list[Member]] = {}
        for member in self.group.members:
            if isinstance(member.node.op, Reduction):
                stages.setdefault(self.depth[member] - 1, []).append(member)
            elif self.is_full(member) and member in self.group.stored:
                stages.setdefault(self.depth[member], []).append(member)
        return [stages[depth] for depth in sorted(stages)]

    def running(self, node: Node) -> DType:
        """The dtype in which a reduction of single elements is kept."""
        return spelling.accumulating(node.dtype, self.site.target.doubles) if node.op in (SUM, PROD) else node.dtype

    def accumulator(self, node: Node) -> Accumulator:
        name = f"{node.op.name}{next(self.numbers)}"
        assert isinstance(node.op, Reduction)
        run = self.geometry.run
        long = not isinstance(run, int) or run > SUM_BLOCK * (self.lanes if self.along_rows else 1)
        if self.lanes == 1:
            dtype = self.running(node)
            identity = spelling.literal(node.op.identity(dtype), dtype)
            wide = long and node.op is SUM and dtype == dtypes.FLOAT32
            return Accumulator(name, spelling.c_type(dtype), identity, wide)
        if node.dtype != dtypes.FLOAT32 or node.op is PROD:
            raise NoVectorFormError
        identity = f"vec_splat({spelling.literal(node.op.identity(node.dtype), node.dtype)})"
        return Accumulator(name, "vec", identity, long and node.op is SUM)

    def accumulate(self, node: Node, accumulator: Accumulator, block: Block, sweep: Sweep) -> Statement:
        name, (access,) = accumulator.name, self.reduced[node].reads
        assert isinstance(node.op, Reduction)
        if self.lanes == 1:
            dtype, term = self.running(node), block.read(access).text
            return Statement(spelling.element(node.op.combine, dtype, [name, f"({accumulator.type}){term}"]), name)
        product = self.full.get(access.source) if node.op is SUM and access.source.op is arithmetic.multiply else None
        if product:
            first, second = (block.read(factor).vector for factor in product.reads)
            combined = f"vec_fma({first}, {second}, {name})"
        else:
            combined = node.op.combine.vector["float32"].format(name, block.read(access).vector)
        if sweep.partial:
            combined = f"vec_select(first_lanes(live), {combined}, {name})"
        return Statement(combined, name)

    def total(self, node: Node, accumulator: Accumulator, block: Block, counter: str) -> Value:
        total = accumulator.name
        if accumulator.wide:
            total = f"{counter} < {SUM_BLOCK} ? {total} : wide_total(&{total}_wide, {total})"
        if self.lanes == 1:
            return block.define(f"({spelling.c_type(node.dtype)}){total}", node.dtype, False)
        total = f"lanes_{node.op.name}({total})" if self.along_rows else total
        return block.define(total, node.dtype, not self.along_rows)

    def body(self, copies: Copies, sweep: Sweep, work: _Work) -> tuple[Statement, ...]:
        """One step of a stage's innermost loop. Its copies share what they have in common, such as a filter's taps."""
        statements, shared = [], Definitions()
        for tap in range(1 if self.along_rows else sweep.step):
            for outer, shifts in copies:
                place = self.place(range(len(self.axes)), {**shifts, self.run_axes[-1]: tap})
                live = sweep.live if self.along_rows else outer.live
                block = Block(self.site, self.full, place, live, self.numbers, outer, work.in_memory, shared)
                steps = [self.accumulate(node, each, block, sweep) for node, each in work.reductions[outer].items()]
                kept = [(member, block.value(node)) for node, member in work.spilled.items()]
                block.store_all(work.stores)
                for member, value in kept:
                    block.store(member, value)
                statements += [*block.take(), *steps]
        return tuple(statements)

    def stages(self, copies: Copies) -> Iterator[Stage]:
        targets, blocks = self.targets(), [block for block, _ in copies]
        in_memory: dict[Node, Node] = {}
        for members, spilled in zip(targets, spills.choose(self.group, self.full, targets), strict=True):
            reductions = [member for member in members if isinstance(member.node.op, Reduction)]
            running = {block: {each.node: self.accumulator(each.node) for each in reductions} for block in blocks}
            work = _Work(running, [member for member in members if member not in reductions], spilled, in_memory)
            accumulators = tuple(each for own in running.values() for each in own.values())
            counter = f"steps{next(self.numbers)}" if any(each.wide for each in accumulators) else ""
            length = self.axes[self.run_axes[-1]]
            taps = length if isinstance(length, int) and length <= MAX_TAPS and self.is_small else 1
            parts = sweeps(length, self.lanes) if self.along_rows else [Sweep(taps)]
            bodies = tuple((sweep, self.body(copies, sweep, work)) for sweep in parts)
            stage = Stage(accumulators, counter, tuple(each for block in blocks for each in block.take()), bodies)
            for block, own in running.items():
                block.values |= {node: self.total(node, each, block, counter) for node, each in own.items()}
            written = {member.node for member in (*spilled.values(), *work.stores)}
            in_memory = {node: place for node, place in in_memory.items() if place not in written}
            in_memory |= {node: member.node for node, member in spilled.items()}
            in_memory |= {member.node: member.node for member in work.stores if member.region is None}
            yield stage

    def point(self, abreast: int, sweep: Sweep) -> Point:
        """The work on a sweep's step along the last parallel axis, for `abreast` neighbours along the one before."""
        copies = []
        for steps in itertools.product(range(abreast), range(0, sweep.step, self.width)):
            shifts = dict(zip(reversed(self.parallel), reversed(steps), strict=False))
            place = self.place(self.parallel, shifts)
            copies.append((Block(self.site, self.reduced, place, sweep.live, self.numbers), shifts))
        stages = tuple(self.stages(copies))
        for block, _ in copies:
            block.store_all([member for member in self.group.stored if not self.is_full(member)])
        return Point(stages, tuple(statement for block, _ in copies for statement in block.take()))

    @property
    def is_small(self) -> bool:
        """Whether the kernel sums down columns, with so little code that it can be repeated."""
        quick = self.lanes == self.site.target.lanes or any(node.op is widening_multiply for node in self.full)
        return bool(self.run_axes) and not self.along_rows and quick and len(self.full) <= 3

    def abreast(self) -> int:
        """How many neighbours along the last axis but one to take at once: several if they read the same operand."""
        if not self.is_small or len(self.parallel) - self.site.axes_of_parts(self.axes) < 2 or len(self.reduced) > 10:
            return 1
        walks = (x.layout.reshaped(self.axes) for member in self.full.values() for x in member.reads)
        shared = any(walk and walk.strides[self.parallel[-2]] == 0 and walk.strides[-1] != 0 for walk in walks)
        most = MAX_ABREAST if self.lanes > 1 else MAX_SCALARS_ABREAST
        return _side_by_side(self.axes[self.parallel[-2]], most) if shared else 1

    def copies(self) -> int:
        """How many reductions to run side by side along the last parallel axis, since each waits on itself."""
        down_columns = self.run_axes and not self.along_rows and self.lanes > 1 and len(self.group.members) <= 14
        return _side_by_side(self.axes[-1] // self.lanes, MAX_COPIES) if down_columns else 1

    def plan(self) -> LoopNest:
        abreast, work = self.abreast(), step_work(self.group, self.lanes)
        copies = self.copies() if abreast == 1 else 1
        parts = sweeps(self.axes[self.parallel[-1]], self.width, copies) if self.parallel else [Sweep(1)]
        rows = sweeps(self.axes[self.parallel[-2]], 1, abreast) if abreast > 1 else [Sweep(1)]
        points = tuple((row, tuple((sweep, self.point(row.step, sweep)) for sweep in parts)) for row in rows)
        axes = {self.names[axis]: self.axes[axis] for axis in self.parallel}
        run = max(sizes.estimate(self.geometry.run), self.lanes * 2 if self.along_rows else 1)
        nest = self.site.nest(axes, work * run, (abreast, self.width * copies if self.parallel else 1))
        runs = tuple(Loop(self.names[axis], "0", self.site.size(self.axes[axis])) for axis in self.run_axes)
        flops = sum(member.count for member in self.group.members if member.region is None)
        return LoopNest(nest, points, abreast > 1, runs, tasks=nest.tasks, work=self.group.count * work, flops=flops)


def _side_by_side(count: Size, most: int) -> int:
    """How many of `count` things to take at once: a number that divides it, unless only small ones do."""
    if not isinstance(count, int):
        return 1
    even = max(each for each in range(1, most + 1) if count % each == 0)
    return even if even * 2 >= min(count, most) else MAX_COPIES


def plan_loop(site: Site) -> LoopNest:
    """The kernel of a group that has no contraction."""
    try:
        return _Planner(site, site.target.lanes).plan()
    except NoVectorFormError:
        return _Planner(site, 1).plan()
