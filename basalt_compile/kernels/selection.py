"""Kernels that choose some of their operands' positions."""

from __future__ import annotations

from dataclasses import dataclass

from basalt_compile.graph.node import Node
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Buffers, Plan
from basalt_compile.kernels.site import SCALAR_WORK, Site


@dataclass(frozen=True)
class Positions(Plan):
    """One task goes along the mask."""

    template = "selection/positions"
    buffers: Buffers
    length: str
    count: str


@dataclass(frozen=True)
class Suppression(Plan):
    """Each task takes one class of one image."""

    template = "selection/suppression"
    buffers: Buffers
    real: str
    classes: str
    count: str


def plan_positions(site: Site, node: Node) -> Positions:
    """The kernel of `POSITIONS`."""
    length = node.inputs[0].count
    return Positions(site.buffers(node), site.size(length), site.size(node.count), tasks=1, work=length * SCALAR_WORK)


def plan_suppression(site: Site, node: Node) -> Suppression:
    """The kernel of `SUPPRESS`."""
    (images, classes, count), real = node.shape, spelling.c_type(node.inputs[0].dtype)
    tasks, work = images * classes, node.count * 4 * SCALAR_WORK
    return Suppression(site.buffers(node), real, site.size(classes), site.size(count), tasks=tasks, work=work)
