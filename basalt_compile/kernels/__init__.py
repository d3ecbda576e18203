"""From each group of a schedule to the plan of its kernel. templates/kernels/ has the same folders."""

from __future__ import annotations

from collections.abc import Callable

from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.kernels import attention, forest, nearest, selection
from basalt_compile.kernels.loop.planner import plan_loop
from basalt_compile.kernels.movement import filling, indexed, packing, winograd
from basalt_compile.kernels.plan import Plan
from basalt_compile.kernels.product.planner import plan_product
from basalt_compile.kernels.site import Site
from basalt_compile.ops import indexing, lowered, windows
from basalt_compile.ops.forest import FOREST
from basalt_compile.ops.nearest import NEAREST
from basalt_compile.ops.selection import POSITIONS
from basalt_compile.ops.suppression import SUPPRESS

STANDALONE: dict[Op, Callable[[Site, Node], Plan]] = {
    indexing.GATHER: indexed.plan_gather,
    indexing.SCATTER: indexed.plan_scatter,
    lowered.UPDATE: indexed.plan_scatter,
    indexing.CUMSUM: indexed.plan_cumsum,
    indexing.RANK: indexed.plan_rank,
    windows.OVERLAP_ADD: indexed.plan_overlap_add,
    lowered.PACK: packing.plan_pack,
    lowered.TO_WINOGRAD: winograd.plan_transform,
    lowered.FROM_WINOGRAD: winograd.plan_transform,
    lowered.ATTEND: attention.plan_forward,
    lowered.ATTEND_BACKWARD: attention.plan_backward,
    FOREST: forest.plan_forest,
    NEAREST: nearest.plan_nearest,
    POSITIONS: selection.plan_positions,
    SUPPRESS: selection.plan_suppression,
}


def plan_kernel(site: Site) -> Plan:
    """The plan for a site's group."""
    node = lowered.producer(site.group.members[0].node)
    if site.group.contraction:
        return plan_product(site)
    if node.op.family is Family.STANDALONE:
        return STANDALONE[node.op](site, node)
    return filling.plan_fill(site) if site.group.closed else plan_loop(site)
