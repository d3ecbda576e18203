"""A routine's frame: its sizes, each worked out once and as soon as it can be, and the places of its temporaries."""

from __future__ import annotations

from dataclasses import dataclass, field

from basalt_compile.graph import sizes
from basalt_compile.graph.sizes import Atom
from basalt_compile.kernels.spelling import Sizes
from basalt_compile.schedule import Schedule
from basalt_compile.schedule.stages import stage_of


@dataclass
class Stage:
    """What a call works out and checks when it begins, or when it has found one more size."""

    derived: list[tuple[str, str]] = field(default_factory=list)  # a field of the frame, and its value
    requirements: list[tuple[str, str]] = field(default_factory=list)  # what must hold, and why
    bytes: dict[str, int] = field(default_factory=dict)  # the different sizes of its temporaries, numbered
    places: list[tuple[int, ...]] = field(default_factory=list)  # for `place_temporaries`
    outputs: list[tuple[int, str]] = field(default_factory=list)  # those whose sizes are now known, and their bytes


def stages(schedule: Schedule, size: Sizes, *, placed: bool) -> list[Stage]:
    """The stages of a routine whose other sizes have all been spelled. If `placed`, its offsets are numbers."""
    computation, below = schedule.computation, schedule.memory.below
    found = [finding.name for finding in computation.found]
    result = [Stage() for _ in range(len(found) + 1)]
    for each in computation.requirements:
        stage = max(stage_of(each.left, found), stage_of(each.right, found))
        result[stage].requirements.append((f"{size(each.left)} {each.relation} {size(each.right)}", each.reason))
    numbers = {temporary: index for index, temporary in enumerate(below)}
    for temporary, lower in () if placed else below.items():
        own = result[stage_of(temporary.bytes, found)]
        kind = own.bytes.setdefault(size(temporary.bytes), len(own.bytes))
        own.places.append((numbers[temporary], kind, *(numbers[other] for other in lower), -1))
    for index, node in enumerate(computation.outputs):
        if stage := stage_of(node.count, found):
            result[stage].outputs.append((index, size(node.count * node.dtype.itemsize)))

    defined: set[Atom] = set()

    def define(atom: Atom) -> None:
        if not isinstance(atom, str) and atom not in defined:
            defined.add(atom)
            for inner in (inner for part in atom.parts for inner in sizes.atoms_in(part)):
                define(inner)
            stage = max(stage_of(part, found) for part in atom.parts)
            result[stage].derived.append((size.identifier(atom), size.formula(atom)))

    for atom in list(size.used):
        define(atom)
    return result
