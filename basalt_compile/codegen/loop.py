"""Loop kernels: elementwise chains and reductions in one nest.

The nest is [outer, run, inner]. Its last axis is vectorised: along rows that is part of the run, and otherwise each
lane is a reduction of its own. The run is walked once for each stage, since a stage needs the results of the last.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from basalt_compile.codegen import spelling
from basalt_compile.codegen.kernel import Loop, Plan, Site
from basalt_compile.codegen.statements import (
    Block,
    NoVectorFormError,
    Place,
    Statement,
    Sweep,
    Value,
    step_work,
    sweeps,
)
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.layout import Layout, axes_between
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic
from basalt_compile.ops.reductions import PROD, SUM, Reduction
from basalt_compile.schedule.groups import Geometry, Member

SUM_BLOCK = 256  # steps of a float32 sum between moves into double
WORTH_KEEPING = 8  # cycles: a dearer value is stored for the next stage instead of being computed again
MAX_COPIES = 4  # sums down neighbouring columns that run side by side, to hide the latency of adding


@dataclass
class Accumulator:
    """A reduction in progress."""

    member: Member
    block: Block  # where its result belongs
    name: str
    type: str
    identity: str
    wide: bool  # it has a total in doubles


@dataclass
class Stage:
    """One walk over the run."""

    accumulators: list[Accumulator]
    counter: str  # of steps, if a sum is long
    before: list[Statement] = field(default_factory=list)
    bodies: list[tuple[Sweep, list[Statement]]] = field(default_factory=list)


@dataclass
class Strip:
    """What happens at each point of the outer and inner axes."""

    stages: list[Stage]
    last: list[Statement]


class _Planner:
    def __init__(self, site: Site, lanes: int) -> None:
        group = self.group = site.group
        self.site = site
        self.geometry = group.geometry or Geometry(group.count, 1, 1)
        axes = axes_between([*group.cuts, group.count])
        assert axes is not None
        self.axes, self.lanes = axes, lanes if axes else 1
        self.names = [f"i{axis}" for axis in range(len(axes))]
        steps, inner = shapes.dense_strides(axes), self.geometry.inner
        first, end = (steps.index(cut) + 1 if cut in steps else 0 for cut in (self.geometry.run * inner, inner))
        self.run_axes = range(first, end)
        self.parallel = [axis for axis in range(len(axes)) if axis not in self.run_axes]
        self.along_rows = len(axes) - 1 in self.run_axes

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

    def place(self, axes: Sequence[int], copy: int) -> Place:
        """Where walks over these axes are, `copy` vectors after the loops' indices."""

        def locate(layout: Layout) -> tuple[str, Size]:
            walk = layout.reshaped(tuple(self.axes[axis] for axis in axes))
            assert walk is not None
            step = walk.strides[-1] if self.lanes > 1 and len(self.axes) - 1 in axes else 0
            terms = zip((self.names[axis] for axis in axes), walk.strides, strict=True)
            return self.site.size.index(terms, walk.offset + step * copy * self.lanes), step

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

    def parked(self, targets: list[list[Member]]) -> list[dict[Node, Member]]:
        """For each stage, the dear values that it leaves for later ones, each in an output that is yet to be written."""
        stages_using: dict[Node, list[int]] = {}
        for index, members in enumerate(targets):
            needed = {member.node for member in members} | {x.source for member in members for x in member.reads}
            for node, member in reversed(self.full.items()):
                if node in needed:
                    stages_using.setdefault(node, []).append(index)
                    needed.update(access.source for access in member.reads)
        spare = [
            (index, member) for index, members in enumerate(targets) for member in members if member.node in self.full
        ]
        parked: list[dict[Node, Member]] = [{} for _ in targets]
        for node, (first, *later) in stages_using.items():
            if later and getattr(node.op, "cost", 0) >= WORTH_KEEPING and self.full[node] not in self.group.stored:
                fits = [pair for pair in spare if pair[0] >= later[-1] and pair[1].node.dtype == node.dtype]
                if fits:
                    spare.remove(fits[0])
                    parked[first][node] = fits[0][1]
        return parked

    def accumulator(self, member: Member, block: Block) -> Accumulator:
        node, name = member.node, f"{member.node.op.name}{next(self.numbers)}"
        assert isinstance(node.op, Reduction)
        if self.lanes == 1:
            dtype = dtypes.FLOAT64 if node.dtype.kind == "f" and node.op in (SUM, PROD) else node.dtype
            identity = spelling.literal(node.op.identity(dtype), dtype)
            return Accumulator(member, block, name, spelling.c_type(dtype), identity, False)
        if node.dtype != dtypes.FLOAT32 or node.op is PROD:
            raise NoVectorFormError
        run = self.geometry.run
        long = not isinstance(run, int) or run > SUM_BLOCK * (self.lanes if self.along_rows else 1)
        identity = f"vec_splat({spelling.literal(node.op.identity(node.dtype), node.dtype)})"
        return Accumulator(member, block, name, "vec", identity, long and node.op is SUM)

    def accumulate(self, accumulator: Accumulator, block: Block, sweep: Sweep) -> Statement:
        node, name, (access,) = accumulator.member.node, accumulator.name, accumulator.member.reads
        assert isinstance(node.op, Reduction)
        if self.lanes == 1:
            dtype = dtypes.FLOAT64 if accumulator.type == "double" else node.dtype
            term = block.read(access).text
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

    def finish(self, accumulator: Accumulator, counter: str) -> Value:
        node, total = accumulator.member.node, accumulator.name
        if accumulator.wide:
            total = f"{counter} < {SUM_BLOCK} ? {total} : wide_total(&{total}_wide, {total})"
        if self.lanes == 1:
            return accumulator.block.define(f"({spelling.c_type(node.dtype)}){total}", node.dtype, False)
        total = f"lanes_{node.op.name}({total})" if self.along_rows else total
        return accumulator.block.define(total, node.dtype, not self.along_rows)

    def stages(self, blocks: list[Block]) -> Iterator[Stage]:
        targets = self.targets()
        in_memory: dict[Node, Node] = {}
        for members, parked in zip(targets, self.parked(targets), strict=True):
            reductions = [member for member in members if isinstance(member.node.op, Reduction)]
            stores = [member for member in members if member not in reductions]
            accumulators = [self.accumulator(member, block) for block in blocks for member in reductions]
            stage = Stage(accumulators, f"steps{next(self.numbers)}" if any(each.wide for each in accumulators) else "")
            for sweep in sweeps(self.axes[-1], self.lanes) if self.along_rows else [Sweep(1)]:
                statements = []
                for copy, outer in enumerate(blocks):
                    live = sweep.live if self.along_rows else outer.live
                    place = self.place(range(len(self.axes)), copy)
                    block = Block(self.site, self.full, place, live, self.numbers, outer, in_memory)
                    steps = [self.accumulate(each, block, sweep) for each in accumulators if each.block is outer]
                    kept = [(member, block.value(node)) for node, member in parked.items()]
                    block.store_all(stores)
                    for member, value in kept:
                        block.store(member, value)
                    statements += block.take() + steps
                stage.bodies.append((sweep, statements))
            stage.before = [statement for block in blocks for statement in block.take()]
            for accumulator in accumulators:
                accumulator.block.values[accumulator.member.node] = self.finish(accumulator, stage.counter)
            in_memory |= {node: member.node for node, member in parked.items()}
            in_memory |= {member.node: member.node for member in stores if member.region is None}
            yield stage

    def strip(self, sweep: Sweep) -> Strip:
        copies = range(max(sweep.step // self.lanes, 1))
        blocks = [
            Block(self.site, self.reduced, self.place(self.parallel, copy), sweep.live, self.numbers) for copy in copies
        ]
        stages = list(self.stages(blocks))
        for block in blocks:
            block.store_all([member for member in self.group.stored if not self.is_full(member)])
        return Strip(stages, [statement for block in blocks for statement in block.take()])

    def copies(self) -> int:
        if self.along_rows or not self.run_axes or self.lanes == 1 or len(self.group.members) > 12:
            return 1
        length = self.axes[-1]
        vectors = length // self.lanes if isinstance(length, int) else 1
        even = max(copies for copies in range(1, MAX_COPIES + 1) if vectors % copies == 0)
        return even if even > 1 or vectors < MAX_COPIES else MAX_COPIES

    def plan(self) -> Plan:
        vectorised = bool(self.parallel) and not self.along_rows
        copies, work = self.copies(), step_work(self.group, self.lanes)
        parts = sweeps(self.axes[-1], self.lanes, copies) if vectorised else [Sweep(1)]
        strips = [(sweep, self.strip(sweep)) for sweep in parts]
        axes = {self.names[axis]: self.axes[axis] for axis in self.parallel}
        run = max(sizes.estimate(self.geometry.run), self.lanes * 2 if self.along_rows else 1)
        nest = self.site.nest(axes, work * run, self.lanes * copies if vectorised else 1)
        runs = [Loop(self.names[axis], "0", self.site.size(self.axes[axis])) for axis in self.run_axes]
        flops = sum(member.count for member in self.group.members if member.region is None)
        values = {"nest": nest, "strips": strips, "runs": runs, "sum_block": SUM_BLOCK}
        return Plan("loop", values, nest.tasks, self.group.count * work, flops)


def plan_loop(site: Site) -> Plan:
    """The kernel of a group that has no contraction."""
    try:
        return _Planner(site, site.target.lanes).plan()
    except NoVectorFormError:
        return _Planner(site, 1).plan()
