"""One self-contained page about a compiled program."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.filesize import decimal

from basalt_compile.codegen.rendering import render
from basalt_compile.graph.sizes import TYPICAL_DIMENSION
from basalt_compile.observe import pictures
from basalt_compile.observe.profile import HEADINGS, Profile
from basalt_compile.observe.recorder import kernel_name
from basalt_compile.program import Program
from basalt_compile.storage import files


def write(path: str | os.PathLike[str], page: str) -> Path:
    """Write a page, in the place of nothing but an earlier one."""
    return files.write_over_own(path, page, "a report", "<title>Basalt: ")


def page(
    program: Program,
    threads: int,
    output_names: Sequence[str],
    held_bytes: Mapping[str, int],
    profile: Profile | None,
    dims: Mapping[str, int] | None = None,
) -> str:
    """The HTML. Sizes are for the profile's dimensions, or else for those given, or else for typical ones."""
    routine = program.run
    names = [*routine.dimensions, *(finding.name for finding in routine.schedule.computation.found)]
    dims = profile.dims if profile else {**dict.fromkeys(names, TYPICAL_DIMENSION), **(dims or {})}
    workspace = decimal(routine.schedule.memory.workspace_bytes(dims))
    inputs = routine.schedule.computation.inputs
    facts = {
        "operations": sum(len(step.group.members) for step in routine.steps),
        "kernels": len(routine.steps),
        "phases": len({step.phase for step in routine.steps}),
        **{name: decimal(size) for name, size in held_bytes.items()},
        "workspace": workspace,
        "target": program.module.target.name,
        "threads": threads,
    }
    if profile:
        facts["time"] = f"{profile.seconds * 1e6:,.1f} µs"
    return render(
        "report.html.j2",
        title=f"{', '.join(str(node.name) for node in inputs)} → {', '.join(output_names)}",
        facts=facts,
        dims=", ".join(f"{name} = {size}" for name, size in dims.items()),
        workspace=workspace,
        graph=pictures.kernel_graph(routine, output_names),
        plan=pictures.lifetimes(routine, dims),
        steps=routine.steps,
        headings=HEADINGS if profile else (),
        profile=profile,
        source=program.source,
        kernel_name=kernel_name,
        value_text=pictures.value_text,
    )
