"""What an export needs of flash and of RAM, and the tensors that it is spent on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from basalt_compile.exporting import limits
from basalt_compile.exporting.bundle import Bundle, Entry
from basalt_compile.exporting.footprint import Footprint
from basalt_compile.graph.node import Node
from basalt_compile.schedule import Schedule
from basalt_compile.schedule.homes import Slotted
from basalt_compile.schedule.memory import Temporary

NAMED = 3  # tensors, where an export does not fit


class Item(NamedTuple):
    """A tensor's share of a memory."""

    bytes: int
    title: str


@dataclass(frozen=True)
class Cost:
    """The bytes of one memory, by what they are for."""

    memory: str
    parts: Mapping[str, int]
    tensors: Sequence[Item]

    @property
    def total(self) -> int:
        """All the bytes."""
        return sum(self.parts.values())

    @property
    def itemised(self) -> str:
        """The parts, in words."""
        return ", ".join(f"{size:,} of {part}" for part, size in self.parts.items())

    def excess(self, limit: int) -> str | None:
        """In words, why it does not fit in so many bytes; or None if it does."""
        if self.total <= limit:
            return None
        largest = sorted(self.tensors, key=lambda item: -item.bytes)[:NAMED]
        listed = "; ".join(f"{item.title}, {item.bytes:,} bytes" for item in largest)
        needs = f"{self.total:,} bytes of {self.memory}, which is {self.total - limit:,} more than {limit:,}"
        return f"it needs {needs} ({self.itemised})." + f" The largest tensors there: {listed}." * bool(largest)


def _titled(name: str | None, node: Node) -> str:
    return f"{name} ({node.dtype}[{', '.join(map(str, node.shape))}])"


def _held(schedule: Schedule) -> Iterator[tuple[Node, Temporary, str]]:
    """Each result that lies in the workspace, its buffer, and how much of it is there at once."""
    for node, home in schedule.homes.items():
        if isinstance(home, Temporary | Slotted):
            yield (node, home.base, "a band of the result") if isinstance(home, Slotted) else (node, home, "the result")
    for loop in schedule.loops.values():
        yield from _held(loop.step)


def _in_a_call(entry: Entry, maxima: Mapping[str, int]) -> Iterator[Item]:
    for role, arguments in (("input", entry.inputs), ("output", entry.outputs)):
        for index, each in enumerate(arguments):
            yield Item(each.bytes, _titled(f"the {role} {each.name or index}", each.node))
    steps = sorted(entry.routine.steps, key=lambda step: bool(step.layer))  # what pads a layer's result has no name
    makers = {member.node: step for step in steps for member in step.group.stored}
    titles: dict[Temporary, str] = {}
    for node, buffer, part in _held(entry.routine.schedule):
        if step := makers.get(node):
            titles.setdefault(buffer, _titled(f"{part} of {step.layer or step.kernel.name}", node))
    yield from (Item(limits.largest(buffer.bytes, maxima), title) for buffer, title in titles.items())


def ram(bundle: Bundle, footprint: Footprint | None) -> Cost:
    """What one call at a time needs. Without a footprint, the stack is left out."""
    passed = max(sum(each.bytes for each in entry.arguments) for entry in bundle.entries)
    parts = {"workspace": bundle.workspace_bytes, "state": bundle.state.bytes, "inputs and outputs": passed}
    tensors = [item for entry in bundle.entries for item in _in_a_call(entry, bundle.maxima)]
    tensors += [Item(place.bytes, place.name) for place in bundle.places if place.in_state]
    return Cost("RAM", parts | ({"stack": footprint.stack} if footprint else {}), tensors)


def flash(bundle: Bundle, footprint: Footprint | None) -> Cost:
    """What is only read. Without a footprint, the code is left out."""
    parts = {"weights": len(bundle.weights)} | ({"code": footprint.code} if footprint else {})
    frozen = {place.offset: Item(place.bytes, place.name) for place in bundle.places if not place.in_state}
    return Cost("flash", parts, list(frozen.values()))
