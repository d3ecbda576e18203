"""The kernel that writes an assembly's constant pieces, such as the border of a padded tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from basalt_compile.graph import sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Buffers, Loop, Plan
from basalt_compile.kernels.site import Site
from basalt_compile.schedule.groups import Member


class Region(NamedTuple):
    """Runs of one value, which a task writes if `test` holds. An empty value is zero bytes."""

    test: str
    loops: tuple[Loop, ...]
    start: str
    length: str
    value: str


@dataclass(frozen=True)
class Fill(Plan):
    """In a chain, a task is one line of the tensor."""

    template = "movement/fill"
    buffers: Buffers
    regions: tuple[Region, ...]


def _region(site: Site, member: Member) -> Region:
    node, region, tests = member.node, member.region, []
    assert region is not None
    leading = site.axes_of_parts(node.shape)
    line, digits = sizes.product(node.shape[leading:]), site.size.digits("task", node.shape[:leading])
    for digit, size, extent, stride in zip(digits, node.shape, region.shape, region.strides, strict=False):
        first, offset = region.offset // stride, region.offset % stride
        region = Layout(region.shape, region.strides, offset)
        tests += [f"{digit} >= {site.size(first)}"] * (first != 0)
        tests += [f"{digit} < {site.size(first + extent)}"] * (first + extent != size)
    region = region.select(range(leading, len(region.shape))).coalesced()
    if region.strides[-1:] != (1,):
        region = Layout((*region.shape, 1), (*region.strides, 1), region.offset)
    loops = tuple(Loop(f"i{axis}", "0", site.size(size)) for axis, size in enumerate(region.shape[:-1]))
    terms = [("task", line)] * bool(leading) + [*zip((loop.variable for loop in loops), region.strides, strict=False)]
    value = member.reads[0].source.attrs["data"].array
    text = spelling.literal(value, node.dtype) if any(value.tobytes()) else ""
    return Region(" && ".join(tests), loops, site.size.index(terms, region.offset), site.size(region.shape[-1]), text)


def plan_fill(site: Site) -> Fill:
    """The kernel of a group of constant pieces."""
    members = site.group.members
    regions, work = tuple(_region(site, member) for member in members), sum(member.count for member in members) * 2
    return Fill(site.buffers(members[0].node), regions, tasks=site.parts, work=work)
