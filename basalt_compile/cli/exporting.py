"""`basalt export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from basalt_compile.cli import arrays, budget, models
from basalt_compile.cli.reading import Reading
from basalt_compile.errors import ParameterError
from basalt_compile.exporting import bundle, folder
from basalt_compile.kernels import spelling


def export(
    model: models.Model,
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The folder to write into.")],
    inputs: arrays.Files = None,
    name: Annotated[str | None, typer.Option(help="The prefix of files and symbols; by default, the file's.")] = None,
    target: models.Target = "portable",
    threads: models.ExportThreads = 1,
    dim: models.Dims = None,
    constant: models.Constants = None,
    max_dim: models.MaxDims = None,
    method: models.Method = None,
    ram: budget.Ram = None,
    flash: budget.Flash = None,
    cc: budget.Compiler = None,
    arduino: Annotated[bool, typer.Option("--arduino", help="Write a library for Arduino and PlatformIO.")] = False,
    *,
    reading: Reading,
) -> None:
    """Write a model as standalone C, with a self-test on given or made-up inputs, and say what memory it needs."""
    function = models.load(model, reading, dim, method, constant=constant)
    maxima = models.maxima(function, max_dim)
    if missing := [name for name in (*models.dimensions(function), *models.unbounded(function)) if name not in maxima]:
        options = " ".join(f"--max-dim {name}=SIZE" for name in missing)
        fixing = " or fix an input's with --dim NAME=SIZE" if missing[0] in models.dimensions(function) else ""
        raise ParameterError(f"each dimension needs a size: give the largest with {options}{fixing}")
    name = spelling.word(model.stem, "model") if name is None else name
    source = function._as_source("run", arrays.from_files(function, inputs, reading) if inputs else None)
    planned = bundle.plan([source], name, target, threads, maxima, arduino=arduino)
    built = budget.measured(planned, cc)
    budget.check(planned, built, ram, flash)
    readme = folder.write(planned, directory)
    print(f"Wrote {name}_run to {directory / ('src' * arduino) / f'{name}.c'}; {readme} says how to build it.\n")
    print(budget.summary(planned, built))
    if built is None:
        print(f"\nNo compiler here builds the {target} target. To count its code and its stack, give one with --cc.")
