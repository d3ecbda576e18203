"""A C program: routines that run schedules, over one set of kernels."""

from __future__ import annotations

import string
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from basalt_compile.codegen import describe, frames
from basalt_compile.codegen.rendering import indented, render, spelled
from basalt_compile.codegen.slices import Sliced, slice_step, window_offset
from basalt_compile.graph import sizes, validation
from basalt_compile.graph.node import Family, Node
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels import plan_kernel, spelling
from basalt_compile.kernels.plan import Helper, Plan
from basalt_compile.kernels.site import Pointer, Site
from basalt_compile.passes.access import Access, is_literal
from basalt_compile.schedule import Schedule
from basalt_compile.schedule.chains import Chain
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.homes import External, Home, Slotted, Within
from basalt_compile.schedule.loops import Transfer
from basalt_compile.schedule.memory import Temporary
from basalt_compile.schedule.stages import stage_of
from basalt_compile.sources import amalgamate, runtime_file
from basalt_compile.targets import Target

ELEMENTWISE_HEADERS = ("basalt_scalar.h", "basalt_math.h", "basalt_gelu.h", "basalt_narrow.h")
SHARED_PHASE_WORK = 1 << 17  # a phase with less stays on the calling thread
SHARED_CALL_WORK = 1 << 20  # and so does every phase of a call with less
# The compiler's effort is counted in bytes of tiles and routines, which have few loops to optimise.
KERNEL_EFFORT = 3  # for each byte of a kernel
SHARING_WEIGHT = 4  # of the effort that a kernel adds to a file, so that those with the same tiles stay together
UNIT_EFFORT = 30_000  # less does not pay for another run of the compiler


@dataclass(frozen=True)
class Kernel:
    """A plan as a C function. Its names and its title are those of its first use."""

    plan: Plan
    name: str
    title: str
    parameters: str
    body: str


@dataclass(frozen=True)
class Step:
    """One place where a kernel is called. In a loop, its figures are the totals of all `runs`."""

    kernel: Kernel
    group: Group
    layer: str
    title: str
    phase: int
    arguments: Sequence[str]
    tasks: Size
    work: Size
    flops: Size
    runs: Size
    sliced: Sliced | None  # in a chain

    @property
    def bytes(self) -> Size:
        """What it reads and writes, counting each buffer once."""
        read = {access.source for access in self.group.loads() if access.source.op.family is not Family.VIRTUAL}
        written = sum((member.region or member.node).count * member.node.dtype.itemsize for member in self.group.stored)
        return self.runs * (written + sum(node.count * node.dtype.itemsize for node in read if not is_literal(node)))


@dataclass(frozen=True)
class Routine:
    """`int NAME(executor, arrays, stored, dims, workspace)`; see `routine` in runtime_c/basalt_runtime.h.

    If it finds sizes, `arrays` ends in one more, of int64: the largest value of each size, which is replaced by the
    size; the workspace's bytes; and each output's bytes. Where a size does not fit, the status says which, counting on
    from the checks.
    """

    name: str
    schedule: Schedule
    dimensions: tuple[str, ...]
    steps: Sequence[Step]
    text: str


@dataclass
class _Draft:
    """What is gathered while a routine is written."""

    offsets: Mapping[Temporary, str]
    steps: list[Step] = field(default_factory=list)
    phases: dict[_Phase, list[int]] = field(default_factory=dict)  # with the first step of each use
    widest: int = 1  # the most steps in a phase
    deepest: int = 0  # the most loops around a step


class _Phase(NamedTuple):
    """The arguments of `next_phase`; see runtime_c/basalt_base.h."""

    tasks: tuple[str, ...]
    links: int
    slices: str
    borders: int
    shared: str


class _Span(NamedTuple):
    """The phases of the steps from `first` up to `end`. They run in a loop, as a long list of calls compiles slowly."""

    first: int
    end: int


class _Repeat(NamedTuple):
    """A loop, and the copies around it."""

    body: Sequence[_Span | _Repeat]
    depth: int
    length: str
    before: Sequence[tuple[str, str, str]]
    after: Sequence[tuple[str, str, str]]


def _joined(parts: Iterable[_Span | _Repeat], stops: Container[int] = ()) -> dict[int, _Span | _Repeat]:
    """Neighbouring spans as one, by how many of the parts are done after each. None runs past a number in `stops`."""
    joined: dict[int, _Span | _Repeat] = {}
    for done, part in enumerate(parts):
        if isinstance(part, _Span) and isinstance(last := joined.get(done), _Span) and done not in stops:
            part = _Span(last.first, part.end)
            del joined[done]
        joined[done + 1] = part
    return joined


def _worth_sharing(work: Size, least: int, size: spelling.Sizes) -> str:
    return str(int(work >= least)) if isinstance(work, int) else f"{size(work)} >= {least}"


class Module:
    """Collects routines. Equal kernels are emitted once, and the routines share one `stored` table."""

    def __init__(self, target: Target, *, exported: bool = True) -> None:
        self.target, self.exported = target, exported
        self.size = spelling.Sizes()
        self._framed = self.size  # spells sizes in the frame of the routine that is being written
        self.stored: dict[Node, int] = {}
        self.helpers: dict[Helper, str] = {}
        self.kernels: dict[Hashable, Kernel] = {}  # by their plans and the types of their parameters
        self.routines: list[Routine] = []

    def _address(self, home: Home, offsets: Mapping[Temporary, str], chain: Chain | None = None) -> str:
        if isinstance(home, Slotted):
            assert chain is not None
            return f"moved({self._address(home.base, offsets)}, {window_offset(chain, home, self._framed)})"
        if isinstance(home, Temporary):
            return f"(frame->workspace + {offsets[home]})"
        if isinstance(home, External):
            if isinstance(home.key, Node):
                return f"STORED(frame->stored, {self.stored.setdefault(home.key, len(self.stored))})"
            return f"frame->{home.table}[{home.key}]"
        base, turn = self._address(home.base, offsets), f"frame->turns[{home.depth}]"
        if home == Within(home.base):
            return base
        offset = self._framed.index([(f"{turn} % 2" if home.alternates else turn, home.stride)], home.start)
        return f"((char *){base} + ({offset}))"

    def _argument(self, home: Home, pointer: Pointer, offsets: Mapping[Temporary, str], chain: Chain | None) -> str:
        address = f"({spelling.c_type(pointer.node.dtype)} *){self._address(home, offsets, chain)}"
        return f"{address} + {pointer.start}" if pointer.start else address

    def _kernel(self, site: Site, plan: Plan, title: str, dimensions: Sequence[str]) -> Kernel:
        """The function for a plan, which is rendered only the first time."""
        pointers = site.pointers.values()
        types = tuple(f"{'' if each.written else 'const '}{spelling.c_type(each.node.dtype)}" for each in pointers)
        if (key := (plan, types, *dimensions)) not in self.kernels:
            self.helpers |= {each: indented(spelled(each)) for each in plan.helpers if each not in self.helpers}
            # Only parameters end in an underscore and a number.
            stems = (spelling.word(describe.short_name(each.node), "tensor") for each in pointers)
            names = {
                each.placeholder: f"{stem}_{at}" for at, (each, stem) in enumerate(zip(pointers, stems, strict=True))
            }
            buffers = (f"{kind} *restrict {name}" for kind, name in zip(types, names.values(), strict=True))
            parameters = ", ".join(["isize task", *buffers, *(f"isize {name}" for name in dimensions)])
            words = [
                f"k{len(self.kernels)}",
                spelling.word(describe.layer(site.group), ""),
                *describe.operations(site.group),
            ]
            body = indented(string.Template(spelled(plan)).substitute(names), 1)
            self.kernels[key] = Kernel(plan, "_".join(filter(None, words)), title, parameters, body)
        return self.kernels[key]

    def _step(self, site: Site, phase: int, runs: Size, offsets: Mapping[Temporary, str]) -> Step:
        group, chain, plan, layer = site.group, site.chain, plan_kernel(site), describe.layer(site.group)
        title = f"{layer}: {describe.formula(group)}" if layer else describe.formula(group)
        atoms = sorted(site.size.used, key=site.size.used.__getitem__)

        def buffer_of(node: Node) -> str:
            home = site.schedule.home_of(node)
            return self._address(home.base if isinstance(home, Slotted) else home, offsets)

        sliced = slice_step(chain, chain.link(group), plan.tasks, self._framed, buffer_of) if chain else None
        buffers = (self._argument(home, pointer, offsets, chain) for home, pointer in site.pointers.items())
        arguments = [sliced.task if sliced else "task", *buffers, *map(self._framed.variable, atoms)]
        tasks = chain.slices * sliced.tasks if chain and sliced else plan.tasks
        tasks, work, flops = (runs * figure for figure in (tasks, plan.work, plan.flops))
        kernel = self._kernel(site, plan, title, [site.size.used[atom] for atom in atoms])
        return Step(kernel, group, layer, title, phase, arguments, tasks, work, flops, runs, sliced)

    def _transfers(self, transfers: Sequence[Transfer], draft: _Draft) -> list[tuple[str, str, str]]:
        return [
            (self._address(each.to, draft.offsets), self._address(each.source, draft.offsets), self._framed(each.bytes))
            for each in transfers
            if each.bytes != 0
        ]

    def _phases(self, schedule: Schedule, draft: _Draft, depth: int = 0, runs: Size = 1) -> Iterator[_Span | _Repeat]:
        """What the routine's template needs for each phase, or for the loop in its place."""
        for groups in schedule.phases:
            first = len(draft.steps)
            if repeated := schedule.loops.get(groups[0]):
                draft.deepest = max(draft.deepest, depth + 1)
                body = list(_joined(self._phases(repeated.step, draft, depth + 1, runs * repeated.length)).values())
                before, after = (
                    self._transfers(each, draft) for each in (repeated.wiring.before, repeated.wiring.after)
                )
                yield _Repeat(body, depth, self._framed(repeated.length), before, after)
                continue
            phase = draft.steps[-1].phase + 1 if draft.steps else 0
            chain, effort = schedule.chains.get(groups[0]), sum(group.effort for group in groups) or 1
            sites = (
                Site(each, schedule, self.target, spelling.Sizes(self.size), each.effort / effort) for each in groups
            )
            steps = [self._step(site, phase, runs, draft.offsets) for site in sites]
            draft.steps += steps
            draft.widest = max(draft.widest, len(groups))
            arguments = _Phase(
                tasks=tuple(self._framed((step.sliced or step.kernel.plan).tasks) for step in steps),
                links=len(chain.links) if chain else 0,
                slices=self._framed(chain.slices if chain else 0),
                borders=sum(1 << index for index in chain.borders() if index < 32) if chain else 0,
                shared=_worth_sharing(sum(step.kernel.plan.work for step in steps), SHARED_PHASE_WORK, self._framed),
            )
            draft.phases.setdefault(arguments, []).append(first)
            yield _Span(first, len(draft.steps))

    def add(self, name: str, schedule: Schedule, *, flush: bool = False) -> Routine:
        """Add the routine that runs a schedule. With `flush`, it takes subnormals as zero."""
        size = self._framed = spelling.Sizes(self.size, "frame->")
        computation, below = schedule.computation, schedule.memory.below
        dimensions = validation.input_dimensions(computation.inputs)
        found = [finding.name for finding in computation.found]
        identifiers = [size.identifier(dimension) for dimension in (*dimensions, *found)]
        fixed = all(isinstance(temporary.bytes, int) for temporary in below)
        numbers = {temporary: index for index, temporary in enumerate(below)}
        starts = schedule.memory.offsets(sizes.estimate)
        offsets = {each: str(starts[each]) if fixed else f"frame->starts[{numbers[each]}]" for each in below}

        draft = _Draft(offsets)
        phases, steps = list(self._phases(schedule, draft)), draft.steps

        def value(access: Access) -> str:
            address = self._address(schedule.home_of(access.source), offsets)
            return f"((const {spelling.c_type(access.source.dtype)} *){address})[{size(access.layout.offset)}]"

        checks: list[list[tuple[int, str, str]]] = [[] for _ in range(len(phases) + 1)]
        for number, (check, (after, access)) in enumerate(zip(computation.checks, schedule.checks, strict=True), 1):
            checks[after].append((number, value(access), check.message))
        counts = {after: (index, value(access)) for index, (after, access) in enumerate(schedule.counts)}
        works: list[Size] = [0] * (len(found) + 1)
        for step in steps:
            works[stage_of(step.work, found)] += step.work
        threaded = [_worth_sharing(work, SHARED_CALL_WORK, size) if self.target.threads else "0" for work in works]
        text = render(
            "routine.c.j2",
            name=name,
            exported=self.exported,
            flush=flush,
            dimensions=identifiers[: len(dimensions)],
            found=identifiers[len(dimensions) :],
            stages=frames.stages(schedule, size, placed=fixed),
            temporaries=0 if fixed else len(below),
            arrays=len(computation.inputs) + len(computation.outputs),
            steps=steps,
            phases=draft.phases,
            parts=_joined(phases, {*counts, *(after for after, _ in schedule.checks)}),
            widest=draft.widest,
            deepest=draft.deepest,
            checks=checks,
            first_stop=len(computation.checks) + 1,
            counts=counts,
            threaded=threaded,
        )
        self.routines.append(Routine(name, schedule, dimensions, steps, text))
        return self.routines[-1]

    def _unit(self, defined: Sequence[Kernel], *, whole: bool, main: bool) -> str:
        helpers = dict.fromkeys(helper for kernel in defined for helper in kernel.plan.helpers)
        return render(
            "program.c.j2",
            target=self.target,
            headers=amalgamate(*ELEMENTWISE_HEADERS, *sorted({kernel.plan.header for kernel in defined})),
            linkage="static" if whole else '__attribute__((visibility("hidden")))',
            helpers=[self.helpers[helper] for helper in helpers],
            declared=list(self.kernels.values()) if main and not whole else [],
            kernels=defined,
            routines=self.routines if main else [],
        )

    def source(self) -> str:
        """The program as one file that needs only the C library."""
        return self._unit(list(self.kernels.values()), whole=True, main=True)

    def units(self, most: int) -> list[str]:
        """The program as up to `most` files that compile side by side. Each kernel goes where it would end soonest."""
        kernels = list(self.kernels.values())
        efforts: dict[Helper | str, int] = {helper: len(text) for helper, text in self.helpers.items()}
        efforts |= {kernel.name: KERNEL_EFFORT * len(kernel.body) for kernel in kernels}
        headers = {kernel.plan.header for kernel in kernels} - {Plan.header}
        efforts |= {header: KERNEL_EFFORT * len(runtime_file(header)) for header in headers}
        loads = [sum(len(routine.text) for routine in self.routines)]
        loads += [0] * (min(most, (loads[0] + sum(efforts.values())) // UNIT_EFFORT) - 1)
        if len(loads) == 1:
            return [self.source()]
        contents: list[set[Helper | str]] = [set() for _ in loads]
        needs = [efforts.keys() & {kernel.name, kernel.plan.header, *kernel.plan.helpers} for kernel in kernels]
        for needed in sorted(needs, key=lambda needed: -sum(map(efforts.__getitem__, needed))):
            added = [sum(map(efforts.__getitem__, needed - content)) for content in contents]
            index = min(range(len(loads)), key=lambda index: loads[index] + SHARING_WEIGHT * added[index])
            loads[index] += added[index]
            contents[index] |= needed
        shares = ([kernel for kernel in kernels if kernel.name in content] for content in contents)
        return [
            self._unit(share, whole=False, main=index == 0) for index, share in enumerate(shares) if share or not index
        ]
