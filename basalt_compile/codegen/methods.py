"""Choosing how a product is added up: in strips, in bands, or else in blocks of tiles."""

from __future__ import annotations

from dataclasses import replace

from basalt_compile.codegen.bands import Bands
from basalt_compile.codegen.contraction import Planner
from basalt_compile.codegen.kernel import Plan, Site
from basalt_compile.codegen.rendering import render
from basalt_compile.codegen.strips import Strips


def plan_product(site: Site) -> Plan:
    """The kernel of a contraction and of what is fused after it. If named sizes decide the method, each call does."""
    strips = next((each for upright in (True, False) if (each := Strips(site, upright)).suits != 0), None)
    suited = [method for method in (strips, Bands(site)) if method and method.suits != 0]
    if not suited:
        return Planner(site).plan()
    best, *others = suited
    if (test := best.suits) == 1:
        return best.plan()
    # Where both suit at times, only the depth can rule out strips; it is then small enough for bands.
    first, second = best.plan(), (others[0] if others else Planner(site)).plan()
    bodies = [render(f"kernels/{plan.template}.c.j2", **plan.values) for plan in (first, second)]
    values = {"test": site.size(test), "first": bodies[0], "second": bodies[1]}
    tasks = second.tasks + test * (first.tasks - second.tasks)
    return replace(first, template="either", values=values, tasks=tasks, helpers={**first.helpers, **second.helpers})
