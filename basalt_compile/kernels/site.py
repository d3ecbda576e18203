"""A group in its schedule, as a planner sees it, and how work is cut into tasks.

Tasks depend on shapes and on the target alone, never on the number of threads, which is why results do not. They are
cut so that even a batch of one has enough of them.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Buffers, Loop, Nest
from basalt_compile.passes.access import Access
from basalt_compile.schedule import Home, Schedule
from basalt_compile.schedule.chains import Chain
from basalt_compile.schedule.groups import Group
from basalt_compile.targets import Target

TASK_WORK = 1 << 16  # about a microsecond, against some ten nanoseconds to claim a task
PLENTY_OF_TASKS = 64
SCALAR_WORK = 8  # what an operation costs outside a vector


@dataclass
class Pointer:
    """A kernel's parameter for one buffer. A plan has only its `$placeholder`, so plans do not differ by names."""

    node: Node
    placeholder: str
    start: int  # the element that it points at
    written: bool = False


@dataclass
class Site:
    """A group for which a kernel is being planned. It collects the kernel's parameters."""

    group: Group
    schedule: Schedule
    target: Target
    size: spelling.Sizes
    share: float  # of the work of its phase
    pointers: dict[Home, Pointer] = field(default_factory=dict)

    @property
    def chain(self) -> Chain | None:
        """The chain that the group is a link of."""
        return self.schedule.chains.get(self.group)

    @property
    def parts(self) -> Size:
        """In a chain, the kernel's lines, each of which must be as many consecutive tasks as any other."""
        return self.chain.link(self.group).cut.parts if self.chain else 1

    @functools.cached_property
    def starts(self) -> dict[Home, int]:
        """The buffers whose walks all begin at one known element, and which that is. Their parameters point there.

        Kernels then differ less: the updates of equal weights, each with its own entry in a table of rates, are one.
        """
        offsets: dict[Home, set[Size]] = defaultdict(set)
        for member in () if self.group.closed else self.group.members:
            for access in member.reads:
                offsets[self.schedule.home_of(access.source)].add(access.layout.offset)
            offsets[self.schedule.home_of(member.node)].add(member.region.offset if member.region else 0)
            for access in member.operands:
                offsets[self.schedule.home_of(access.source)].add(0)
        return {home: first for home, (first, *others) in offsets.items() if isinstance(first, int) and not others}

    def from_pointer(self, node: Node, walk: Layout) -> Layout:
        """A walk over a node's elements, as seen from its parameter."""
        return replace(walk, offset=walk.offset - self.starts.get(self.schedule.home_of(node), 0))

    def pointer(self, node: Node, written: bool = False) -> str:
        """The parameter that points at a node's elements."""
        home = self.schedule.home_of(node)
        if home not in self.pointers:
            self.pointers[home] = Pointer(node, f"p{len(self.pointers)}", self.starts.get(home, 0))
        self.pointers[home].written |= written
        return f"${self.pointers[home].placeholder}"

    def buffers(self, node: Node) -> Buffers:
        """The pointers of a standalone kernel that computes this node."""
        operands = tuple(map(self.start_of, self.group.members[0].operands))
        return Buffers(spelling.c_type(node.dtype), self.pointer(node, written=True), operands)

    def start_of(self, access: Access) -> str:
        """A pointer to the first element of a walk."""
        pointer = self.pointer(access.source)
        return pointer if access.layout.offset == 0 else f"({pointer} + {self.size(access.layout.offset)})"

    def axes_of_parts(self, shape: Sequence[Size]) -> int:
        """How many leading axes it takes to tell the lines apart."""
        counts = itertools.accumulate(shape, operator.mul, initial=1)
        return next(at for at, count in enumerate(counts) if sizes.exact_quotient(count, self.parts) is not None)

    def _chunks(self, lengths: Sequence[Size], step_work: int, granules: Sequence[int]) -> tuple[int, int]:
        """The axis to cut into chunks, and their length. Each axis may be cut only at multiples of its granule."""
        # Long tasks go through memory in long runs, so a large kernel has no more than it needs to share them evenly.
        least = max(TASK_WORK, step_work * math.prod(map(sizes.smallest, lengths)) // PLENTY_OF_TASKS)
        least = least if self.target.threads else step_work * math.prod(map(sizes.estimate, lengths))
        cut, finest = len(lengths) - 1, self.axes_of_parts(lengths)
        coarsest = next((axis for axis, granule in enumerate(granules) if granule > 1), cut)
        while cut > finest and (cut > coarsest or step_work * sizes.estimate(lengths[cut]) <= least):
            step_work, cut = step_work * sizes.estimate(lengths[cut]), cut - 1
        length, chunk = lengths[cut], max(least // max(step_work, 1), 1)
        if isinstance(length, int):
            chunk = -(-length // -(-length // chunk))
        return cut, -(-chunk // granules[cut]) * granules[cut]

    def nest(self, axes: Mapping[str, Size], step_work: int, granules: Sequence[int] = ()) -> Nest:
        """Cut loops into tasks. One axis is cut into chunks; the last axes only at multiples of their `granules`."""
        names, lengths = list(axes), list(axes.values())
        if not names:
            return Nest(1, (), ())
        cut, chunk = self._chunks(lengths, step_work, [*[1] * len(names), *granules][-len(names) :])
        loops = [Loop(name, "0", self.size(length)) for name, length in axes.items()]
        counts = [*lengths[:cut], sizes.ceil_divide(lengths[cut], chunk)]
        if sizes.product(counts) == 1:
            return Nest(1, (), tuple(loops))
        *digits, part = self.size.digits("task", counts)
        bounds = [
            ("first", self.size.index([(part, chunk)])),
            ("end", f"size_min(first + {chunk}, {self.size(lengths[cut])})"),
        ]
        constants = (*zip(names, digits, strict=False), *bounds)
        inner = (Loop(names[cut], "first", "end"), *loops[cut + 1 :])
        return Nest(sizes.product(counts), constants, inner)
