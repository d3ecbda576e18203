"""Rewrites from a user's graph to one whose nodes map onto kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from basalt_compile.graph import walk
from basalt_compile.graph.node import Family
from basalt_compile.passes import (
    attention,
    copies,
    effects,
    fixed_point,
    freezing,
    integers,
    layouts,
    loops,
    products,
    reductions,
    simplify,
    updates,
    winograd,
)
from basalt_compile.passes.computation import Computation, Options

Pass = Callable[[Computation, Options], Computation]

PIPELINE: tuple[Pass, ...] = (
    effects.collect_effects,
    updates.update_in_place,
    integers.use_integers,
    fixed_point.use_fixed_point,
    winograd.use_winograd,
    attention.stream_attention,
    effects.expand_composites,
    reductions.drop_empty,
    products.narrow_products,
    simplify.simplify,
    products.split_products,
    products.halve_products,
    layouts.choose_layouts,
    reductions.separate_runs,
    reductions.split_reductions,
    copies.insert_copies,
    products.choose_methods,
    copies.insert_copies,
)
# What may be skipped without changing a result, beyond rounding. The last four are not rewrites of the graph.
OPTIONAL = (
    "update_in_place",
    "use_integers",
    "use_fixed_point",
    "use_winograd",
    "stream_attention",
    "narrow_products",
    "simplify",
    "split_products",
    "halve_products",
    "choose_layouts",
    "split_reductions",
    "freeze",
    "fuse",
    "chain",
    "reuse_in_place",
)


def _verify(before: Computation, after: Computation, name: str) -> None:
    for old, new in zip(before.outputs, after.outputs, strict=True):
        alike = old.rank == new.rank if len(after.found) > len(before.found) else old.shape == new.shape  # just named
        assert (alike, old.dtype) == (True, new.dtype), f"{name} turned {old} into {new}"
    for variable, value in after.updates:
        assert (variable.shape, variable.dtype) == (value.shape, value.dtype), f"{name} updates {variable} with {value}"
    for node in walk.ordered(after.roots):
        assert node.op.family is not Family.EFFECT, f"{name} left {node}"
        assert node.op.name != "input" or node in after.inputs, f"{name} made up {node}"


def lower(computation: Computation, options: Options) -> tuple[Computation, Computation]:
    """Run the passes. The results are what is prepared from frozen values, and what each call computes."""
    options = replace(options, volatile=options.volatile | loops.step_variables(computation))
    for step in PIPELINE:
        if step.__name__ not in options.skipped:
            before, computation = computation, step(computation, options)
            if options.verify:
                _verify(before, computation, step.__name__)
    preparation, call = freezing.split_frozen(computation, options)
    call = loops.close_loops(call, options)
    return copies.separate_results(preparation, options), copies.separate_results(call, options)
