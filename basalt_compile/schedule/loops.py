"""The memory of a loop. A step reads items and writes outputs where they lie; a carry alternates between two slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.schedule.groups import Group
from basalt_compile.schedule.homes import Home, Within
from basalt_compile.schedule.memory import ALIGNMENT, Temporary


@dataclass(frozen=True)
class Transfer:
    """A copy of some bytes."""

    to: Home
    source: Home
    bytes: Size


@dataclass(frozen=True)
class Wiring:
    """How a loop's step is joined to what is around the loop."""

    arrays: Sequence[Home]  # the step's inputs, then its outputs
    before: Sequence[Transfer]
    after: Sequence[Transfer]
    slots: Sequence[Temporary]


def _bytes(node: Node) -> Size:
    return node.count * node.dtype.itemsize


def wire(group: Group, home_of: Callable[[Node], Home], depth: int, time: int) -> Wiring:
    """Join the loop of this group, which begins at `time` and has `depth` loops around it."""
    body = group.body
    assert body is not None
    operands = [
        Within(home_of(access.source), access.layout.offset * access.source.dtype.itemsize)
        for access in group.members[0].operands
    ]
    results = [home_of(member.node) for member in group.members]

    def along(base: Home, item: Node) -> Home:
        stride = _bytes(item)
        return (
            Within(base, (body.length - 1) * stride, -stride, depth) if body.reverse else Within(base, 0, stride, depth)
        )

    inputs: list[Home] = []
    outputs: list[Home] = []
    before, after, slots = [], [], []
    for carry, initial, final in zip(body.step.inputs[: body.carries], operands, results, strict=False):
        slot = sizes.ceil_divide(_bytes(carry), ALIGNMENT) * ALIGNMENT
        slots.append(both := Temporary(2 * slot, time, time))
        inputs.append(Within(both, 0, slot, depth, alternates=True))
        outputs.append(Within(both, slot, -slot, depth, alternates=True))
        before.append(Transfer(both, initial, _bytes(carry)))
        after.append(Transfer(final, Within(both, body.length % 2 * slot), _bytes(carry)))
    items = slice(body.carries, body.carries + body.sequences)
    inputs += [*map(along, operands[items], body.step.inputs[items]), *operands[items.stop :]]
    outputs += map(along, results[body.carries :], body.step.outputs[body.carries :])
    return Wiring([*inputs, *outputs], before, after, slots)
