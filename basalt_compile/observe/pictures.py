"""Where each shape goes in the report's two pictures: the graph of kernels, and the workspace over time."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from basalt_compile.codegen import describe
from basalt_compile.codegen.module import Routine
from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.observe.recorder import kernel_name
from basalt_compile.schedule import External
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


def kernel_graph(routine: Routine, output_names: Sequence[str]) -> Picture:
    """The inputs, then the kernels phase by phase, then the outputs. Weights are left out: kernels bear their names."""
    schedule, inputs = routine.schedule, routine.schedule.computation.inputs
    phases: dict[int, list[tuple[str, str, str, str, int | None]]] = defaultdict(list)
    phases[-1] = [("array", str(node.name), value_text(node), str(node.name), None) for node in inputs]
    writers: dict[Node, list[int]] = defaultdict(list, {node: [place] for place, node in enumerate(inputs)})
    links: set[tuple[int, int]] = set()
    for number, step in enumerate(routine.steps):
        place, stored = len(inputs) + number, [member.node for member in step.group.stored]
        kind = "product" if step.group.contraction else "loop"
        phases[step.phase].append((kind, kernel_name(step), ", ".join(map(value_text, stored)), step.title, number))
        links |= {(writer, place) for access in step.group.loads() for writer in writers[access.source]}
        for node in stored:
            writers[node].append(place)
            if isinstance(home := schedule.home_of(node), External) and isinstance(home.key, int):
                links.add((place, len(routine.steps) + home.key))
    outputs = zip(output_names, schedule.computation.outputs, strict=True)
    phases[len(schedule.phases)] = [("array", name, value_text(node), name, None) for name, node in outputs]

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
    arrows = [(boxes[source], boxes[target]) for source, target in sorted(links)]
    return Picture(WIDTH, max(len(rows) * (BOX_HEIGHT + GAP) - GAP, 0), boxes, arrows)


def lifetimes(routine: Routine, dims: Mapping[str, int]) -> Picture:
    """Each temporary, as wide as the phases in which it is alive and as tall as its bytes, at its offset."""
    schedule = routine.schedule
    tenants: dict[Temporary, list[tuple[int, Node]]] = defaultdict(list)
    for number, step in enumerate(routine.steps):
        for member in step.group.stored:
            if isinstance(home := schedule.home_of(member.node), Temporary):
                tenants[home].append((number, member.node))
    across, up = WIDTH / max(len(schedule.phases), 1), PLAN_HEIGHT / (schedule.memory.workspace_bytes(dims) or 1)
    boxes = []
    for temporary, start in schedule.memory.offsets(lambda size: sizes.evaluate(size, dims)).items():
        if (size := sizes.evaluate(temporary.bytes, dims)) and tenants[temporary]:
            number, node = tenants[temporary][0]
            step, width = routine.steps[number], (temporary.last - temporary.first + 1) * across
            name = f"{step.layer} {describe.short_name(node)}{list(node.shape)}".strip()
            hint = f"{name}: {size:,} bytes at {start:,}, phases {temporary.first + 1} to {temporary.last + 1}"
            lines = textwrap.wrap(name, int(width / 7.2))[: int(size * up / 16)] if width > 50 else []
            kind = "product" if step.group.contraction else "loop"
            top = PLAN_HEIGHT - (start + size) * up
            boxes.append(Box(temporary.first * across, top, width, size * up, kind, lines, hint, number))
    return Picture(WIDTH, PLAN_HEIGHT, boxes)
