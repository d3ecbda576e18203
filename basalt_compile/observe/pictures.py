"""Where each shape goes in the report's two pictures: the graph of kernels, and the workspace over time."""

from __future__ import annotations

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from basalt_compile.codegen import describe
from basalt_compile.codegen.module import Routine, Step
from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.observe.recorder import kernel_name
from basalt_compile.schedule import Schedule
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.homes import External, Home, Slotted, Within
from basalt_compile.schedule.memory import Temporary

WIDTH = 960
BOX_WIDTH, BOX_HEIGHT, BOX_LETTERS, GAP = 172, 38, 24, 24
BOXES_IN_A_ROW = (WIDTH + GAP) // (BOX_WIDTH + GAP)
PLAN_HEIGHT = 280


@dataclass(frozen=True)
class Box:
    """A labelled rectangle. `kernel` is the number of the step that it stands for, or that writes it."""

    x: float
    y: float
    width: float
    height: float
    kind: str
    lines: Sequence[str]
    hint: str
    kernel: int | None


@dataclass(frozen=True)
class Picture:
    """Boxes, and arrows from one to another."""

    width: float
    height: float
    boxes: Sequence[Box]
    arrows: Sequence[tuple[Box, Box]] = ()


def value_text(node: Node) -> str:
    """A value's dtype and shape."""
    return f"{node.dtype}{list(node.shape)}"


def _clipped(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"


def _kind(step: Step) -> str:
    return "product" if step.group.contraction else "loop"


def _buffer(home: Home) -> Home:
    return _buffer(home.base) if isinstance(home, Within | Slotted) else home


def _activity(schedule: Schedule) -> Iterator[tuple[Group | None, list[Home], Sequence[tuple[Node | None, Home]]]]:
    """Each step's group, or None for a copy around a loop, with the buffers that it reads and what it writes."""
    for group in itertools.chain.from_iterable(schedule.phases):
        if loop := schedule.loops.get(group):
            yield from ((None, [_buffer(copy.source)], [(None, _buffer(copy.to))]) for copy in loop.wiring.before)
            yield from _activity(loop.step)
            yield from ((None, [_buffer(copy.source)], [(None, _buffer(copy.to))]) for copy in loop.wiring.after)
        else:
            reads = [_buffer(schedule.home_of(access.source)) for access in group.loads()]
            yield group, reads, [(member.node, _buffer(schedule.home_of(member.node))) for member in group.stored]


def _links(routine: Routine) -> set[tuple[int, int]]:
    """Which box reads from which. Boxes are numbered through the inputs, the steps and the outputs."""
    computation = routine.schedule.computation
    inputs, places = len(computation.inputs), itertools.count(len(computation.inputs))
    writers: dict[Home, set[int]] = defaultdict(set, {External("arrays", index): {index} for index in range(inputs)})
    contents: dict[Home, Node | None] = {}
    links = set()
    for group, reads, writes in _activity(routine.schedule):
        sources = {writer for home in reads for writer in writers[home]}
        if group:
            place = next(places)
            links |= {(source, place) for source in sources}
            sources = {place}
        for node, home in writes:  # the pieces of one value add up, but another value replaces it
            writers[home] = sources | (writers[home] if contents.get(home) is node else set())
            contents[home] = node
    for index in range(inputs, inputs + len(computation.outputs)):
        links |= {(writer, len(routine.steps) + index) for writer in writers[External("arrays", index)]}
    return links


def kernel_graph(routine: Routine, output_names: Sequence[str]) -> Picture:
    """The inputs, then the kernels phase by phase, then the outputs. Weights are left out: kernels bear their names."""
    schedule = routine.schedule
    phases: dict[int, list[tuple[str, str, str, str, int | None]]] = defaultdict(list)
    phases[-1] = [("array", str(x.name), value_text(x), str(x.name), None) for x in schedule.computation.inputs]
    for number, step in enumerate(routine.steps):
        written = ", ".join(value_text(member.node) for member in step.group.stored)
        phases[step.phase].append((_kind(step), kernel_name(step), written, step.title, number))
    outputs = zip(output_names, schedule.computation.outputs, strict=True)
    phases[len(routine.steps)] = [("array", name, value_text(node), name, None) for name, node in outputs]

    rows = [
        phase[first : first + BOXES_IN_A_ROW]
        for phase in phases.values()
        for first in range(0, len(phase), BOXES_IN_A_ROW)
    ]
    boxes = [
        Box(
            (WIDTH + GAP) / 2 + (column - len(row) / 2) * (BOX_WIDTH + GAP),
            level * (BOX_HEIGHT + GAP),
            BOX_WIDTH,
            BOX_HEIGHT,
            kind,
            [_clipped(name, BOX_LETTERS), _clipped(shape, BOX_LETTERS)],
            hint,
            kernel,
        )
        for level, row in enumerate(rows)
        for column, (kind, name, shape, hint, kernel) in enumerate(row)
    ]
    arrows = [(boxes[source], boxes[target]) for source, target in sorted(_links(routine))]
    return Picture(WIDTH, max(len(rows) * (BOX_HEIGHT + GAP) - GAP, 0), boxes, arrows)


def lifetimes(routine: Routine, dims: Mapping[str, int]) -> Picture:
    """Each temporary, as wide as the phases in which it is alive and as tall as its bytes, at its offset."""
    schedule = routine.schedule
    tenants: dict[Temporary, list[tuple[int, Node]]] = defaultdict(list)
    for number, writes in enumerate(writes for group, _, writes in _activity(schedule) if group):
        for node, home in writes:
            if node is not None and isinstance(home, Temporary):
                tenants[home].append((number, node))
    duration = max([len(schedule.phases), 1, *(temporary.last + 1 for temporary in schedule.memory.below)])
    across, up = WIDTH / duration, PLAN_HEIGHT / (schedule.memory.workspace_bytes(dims) or 1)
    boxes = []
    for temporary, start in schedule.memory.offsets(lambda size: sizes.evaluate(size, dims)).items():
        if (size := sizes.evaluate(temporary.bytes, dims)) and tenants[temporary]:
            number, node = tenants[temporary][0]
            step, width = routine.steps[number], (temporary.last - temporary.first + 1) * across
            name = f"{step.layer} {describe.short_name(node)}{list(node.shape)}".strip()
            hint = f"{name}: {size:,} bytes at {start:,}, phases {temporary.first + 1} to {temporary.last + 1}"
            lines = textwrap.wrap(name, int(width / 7.2))[: int(size * up / 16)] if width > 50 else []
            top = PLAN_HEIGHT - (start + size) * up
            boxes.append(Box(temporary.first * across, top, width, size * up, _kind(step), lines, hint, number))
    return Picture(WIDTH, PLAN_HEIGHT, boxes)
