"""`basalt inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from basalt_compile.cli import arrays, models
from basalt_compile.exporting import bundle
from basalt_compile.frontend.exporting import sources
from basalt_compile.graph import sizes
from basalt_compile.observe.pictures import value_text
from basalt_compile.observe.tables import table

REPORT_CALLS = 9  # enough for a median


def inspect(
    model: models.Model,
    target: models.Target = "portable",
    html: Annotated[Path | None, typer.Option(help="Also write a report, with times measured here.")] = None,
    dim: models.Dims = None,
    max_dim: models.MaxDims = None,
    method: models.Method = None,
) -> None:
    """Show a model's inputs, outputs, kernels and FLOPs, and the RAM and flash that its export needs."""
    function = models.load(model, dim, method, profile=html is not None)
    dims = models.sizes_or_ones(function, models.maxima(function, max_dim))
    planned = bundle.plan(sources({"run": function}), "model", target, 1, dims)
    (entry,) = planned.entries

    named = [("input", each.name, each.node) for each in entry.inputs]
    named += [
        ("output", *pair) for pair in zip(models.output_names(function), function._computation.outputs, strict=True)
    ]
    print(table([(role, name, value_text(node)) for role, name, node in named]))
    print(f"\nFor the {planned.module.target.name} target{', with ' * bool(dims)}{models.spelled(dims)}:\n")
    steps = [(sizes.evaluate(s.flops, dims), sizes.evaluate(s.bytes, dims), s.title) for s in entry.routine.steps]
    total = (sum(step[0] for step in steps), sum(step[1] for step in steps), f"total of {len(steps)} kernels")
    print(table([("FLOPs", "bytes", "kernel"), *steps, total], right=(0, 1)))
    passed = sum(each.most * each.node.dtype.itemsize for each in entry.arguments)
    ram = {"workspace": planned.workspace_bytes, "state": planned.state.bytes, "inputs and outputs": passed}
    parts = ", ".join(f"{size:,} of {part}" for part, size in ram.items())
    needs = [
        ("RAM", sum(ram.values()), f"bytes: {parts}; the stack is extra"),
        ("flash", len(planned.weights), "bytes of weights; the code is extra"),
    ]
    print(f"\n{table(needs, right=(1,))}")
    if html:
        inputs = arrays.made_up(function, dims, function)
        for _ in range(REPORT_CALLS):
            function(*inputs)
        function.report(html)
        print(f"\nWrote {html}")
