"""`basalt inspect`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from basalt_compile import program
from basalt_compile.cli import arrays, budget, models
from basalt_compile.cli.reading import Reading
from basalt_compile.exporting import bundle
from basalt_compile.frontend.exporting import sources
from basalt_compile.frontend.function import Function
from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.native.toolchain import toolchain
from basalt_compile.observe import report
from basalt_compile.observe.pictures import value_text
from basalt_compile.observe.tables import table
from basalt_compile.targets import Target

REPORT_CALLS = 9  # enough for a median


def _page(function: Function, target: Target, dims: Mapping[str, int], given: Sequence[Array] | None) -> str:
    """A report of the kernels that an export for the target has, on one thread."""
    specification = dataclasses.replace(function._specification, threads=1)
    with program.using(target=target, threaded=False):
        timed, options = Function._unbuilt(specification, profile=True), program.current_options()
    if not toolchain().runs(target):
        generated = program.generate(specification.computation, options, flush=function.optimizer is not None)
        return function._page(generated, 1, None, dims)
    inputs = arrays.made_up(function, dims, timed) if given is None else given
    for _ in range(REPORT_CALLS):
        timed(*inputs)
    return function._page(timed._executable.program, 1, timed.profile())


def inspect(
    model: models.Model,
    inputs: arrays.Files = None,
    target: models.Target = "portable",
    html: Annotated[
        Path | None, typer.Option(help="Also write a report, with times if this CPU runs the target.")
    ] = None,
    dim: models.Dims = None,
    constant: models.Constants = None,
    max_dim: models.MaxDims = None,
    method: models.Method = None,
    *,
    reading: Reading,
) -> None:
    """Show a model's inputs, outputs, kernels and FLOPs, and the RAM and flash that its export needs."""
    function = models.load(model, reading, dim, method, constant=constant)
    given = arrays.from_files(function, inputs, reading) if inputs else None
    seen = {} if given is None else {name: max(n, 1) for name, n in arrays.dimensions_of(function, given).items()}
    dims = models.sizes_or_ones(function, seen | models.maxima(function, max_dim))
    maxima = dict.fromkeys(models.unbounded(function), 1) | models.maxima(function, max_dim) | dims
    planned = bundle.plan(sources({"run": function}), "model", target, 1, maxima)
    dims = dict(planned.maxima)
    (entry,) = planned.entries

    named = [("input", each.name, each.node) for each in entry.inputs]
    named += [
        ("output", *pair)
        for pair in zip(models.output_names(function), function._specification.explicit.outputs, strict=True)
    ]
    print(table([(role, name, value_text(node)) for role, name, node in named]))
    print(f"\nFor the {planned.module.target.name} target{', with ' * bool(dims)}{models.spelled(dims)}:\n")
    steps = [(sizes.evaluate(s.flops, dims), sizes.evaluate(s.bytes, dims), s.title) for s in entry.routine.steps]
    total = (sum(step[0] for step in steps), sum(step[1] for step in steps), f"total of {len(steps)} kernels")
    print(table([("FLOPs", "bytes", "kernel"), *steps, total], right=(0, 1)))
    print(f"\n{budget.summary(planned, None)}")
    if html:
        report.write(html, _page(function, planned.module.target, dims, given))
        print(f"\nWrote {html}")
