"""`basalt run`."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from basalt_compile.cli import arrays, models
from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes
from basalt_compile.storage import files


def run(
    model: models.Model,
    inputs: arrays.Files = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npy or .npz file for the results.")] = None,
    threads: models.Threads = None,
    dim: models.Dims = None,
    constant: models.Constants = None,
    method: models.Method = None,
) -> None:
    """Run a model on arrays, and print or save its results."""
    if output and output.suffix.lower() not in (".npy", ".npz"):
        raise typer.BadParameter(f"--output must end in .npy or .npz, not {output.name!r}")
    function = models.load(model, dim, method, threads, constant=constant)
    names = models.output_names(function)
    if output and output.suffix.lower() == ".npy" and len(names) != 1:
        raise ParameterError(f"an .npy file holds one array, but the model has {len(names)} outputs: write an .npz")
    results = arrays.listed(function(*arrays.as_stored(function, inputs or [])))
    if output is None:
        for name, result in zip(names, results, strict=True):
            print(f"{name}: {result.dtype}{list(result.shape)}\n{result}")
        return
    results = [y.astype(np.float32) if y.dtype == dtypes.BFLOAT16 else y for y in results]  # .npy has no bfloat16
    with files.replacing(output) as file:
        if output.suffix.lower() == ".npy":
            np.save(file, results[0])
            return
        # numpy.savez takes names as keywords, so it would mistake an output named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, result in zip(names, results, strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, result)
