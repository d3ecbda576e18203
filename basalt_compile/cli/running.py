"""`basalt run`."""

from __future__ import annotations

import sys
import zipfile
from pathlib import Path
from typing import Annotated, BinaryIO

import numpy as np
import typer

from basalt_compile.cli import arrays, models
from basalt_compile.cli.reading import Reading
from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.ops import schemas
from basalt_compile.storage import files
from basalt_compile.tables import writing

OUTPUTS = (".csv", ".parquet", ".npy", ".npz")


def _save_arrays(file: BinaryIO, results: dict[str, Array], *, archive: bool) -> None:
    # .npy has no bfloat16.
    results = {name: y.astype(np.float32) if y.dtype == dtypes.BFLOAT16 else y for name, y in results.items()}
    if not archive:
        np.save(file, next(iter(results.values())))
        return
    # numpy.savez takes names as keywords, so it would mistake an output named "file" for its own argument.
    with zipfile.ZipFile(file, "w") as members:
        for name, result in results.items():
            with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, result)


def run(
    model: models.Model,
    inputs: arrays.Files = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .csv, .parquet, .npy or .npz file for the results.")
    ] = None,
    threads: models.Threads = None,
    dim: models.Dims = None,
    constant: models.Constants = None,
    method: models.Method = None,
    *,
    reading: Reading,
) -> None:
    """Run a model on a table or on arrays, and print or save its results."""
    suffix, inputs = output.suffix.lower() if output else None, inputs or []
    if output and suffix not in OUTPUTS:
        raise typer.BadParameter(f"--output must end in one of {', '.join(OUTPUTS)}, not {output.name!r}")
    function = models.load(model, reading, dim, method, threads, constant=constant)
    names = models.output_names(function)
    if suffix == ".npy" and len(names) != 1:
        raise ParameterError(f"an .npy file holds one array, but the model has {len(names)} outputs: write an .npz")
    given, has_table = arrays.as_stored(function, inputs, reading), arrays.has_table(inputs)
    if output and has_table and output.exists() and output.samefile(inputs[0]):
        raise ParameterError(f"{output} is the table itself, whose rows would be lost: write another file")
    results = dict(zip(names, arrays.listed(function(*given)), strict=True))
    meanings = dict(zip(names, map(schemas.meaning_of, function.graph._output_nodes), strict=True))
    if output:
        with files.replacing(output) as file:
            if suffix in (".npy", ".npz"):
                _save_arrays(file, results, archive=suffix == ".npz")
            else:
                writing.write(file, results, meanings, parquet=suffix == ".parquet")
    elif has_table and writing.is_table(results):
        writing.write(sys.stdout.buffer, results, meanings, parquet=False)
    else:
        for name, result in results.items():
            print(f"{name}: {result.dtype}{list(result.shape)}\n{result}")
