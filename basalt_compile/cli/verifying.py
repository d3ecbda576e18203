"""`basalt verify`."""

from __future__ import annotations

import math
import runpy
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from basalt_compile.cli import arrays, comparing, litert, models, onnx_runtime
from basalt_compile.cli.reading import Reading
from basalt_compile.errors import BasaltError, GraphError, ParameterError
from basalt_compile.exporting import trials
from basalt_compile.graph import shapes
from basalt_compile.native.toolchain import run_compiler, toolchain
from basalt_compile.targets import target_named

CALLS = 3  # of a function that writes state
LARGEST_TRIED = 4096  # where a dimension needs a size, and the user gave none


def _built(folder: Path) -> Any:
    """Build an export, run its self-test, and load it as its users would."""
    command = toolchain().command
    run_compiler([*command, "-c", "model.c"], folder)
    run_compiler([*command, "model.o", "model_test.c", "-lm", "-o", "model_test"], folder)
    run_compiler([*command, "-shared", "model.o", "-lm", "-o", "libmodel.so"], folder)
    done = subprocess.run([folder / "model_test"], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise GraphError(f"the export's self-test ended with status {done.returncode}: {done.stdout}")
    return runpy.run_path(str(folder / "model.py"))["Model"]()


def verify(
    model: models.Model,
    inputs: arrays.Files = None,
    target: models.Target = "portable",
    threads: models.ExportThreads = 1,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The difference allowed, as a share of the largest value; by default, 1e-3 and rounding."),
    ] = None,
    dim: models.Dims = None,
    constant: models.Constants = None,
    max_dim: models.MaxDims = None,
    method: models.Method = None,
    *,
    reading: Reading,
) -> None:
    """Build a model's export, and compare its results with ONNX Runtime's, LiteRT's or NumPy's."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise typer.BadParameter(f"--tolerance must be finite and not negative, not {tolerance}")
    if target != "native" and not toolchain().runs(target_named(target)):
        raise ParameterError(
            f"this CPU cannot run the {target} target: export it, and run its self-test on one that can"
        )
    function = models.load(model, reading, dim, method, constant=constant)
    maxima, given = models.maxima(function, max_dim), arrays.from_files(function, inputs, reading) if inputs else None
    if given is None:
        bounds = {name: maxima.get(name, LARGEST_TRIED) for name in models.dimensions(function)}
        dims = trials.small_dimensions(function._specification.explicit, bounds)
        at_maxima = {name: maxima.get(name, size) for name, size in dims.items()}
        dims = dims if shapes.unmet(models.requirements(function), at_maxima) else at_maxima
    else:
        dims = arrays.dimensions_of(function, given)
    maxima = {name: max(size, 1) for name, size in dims.items()} | maxima
    maxima = dict.fromkeys(models.unbounded(function), LARGEST_TRIED) | maxima

    with tempfile.TemporaryDirectory(prefix="basalt") as folder:
        function.export(folder, name="model", target=target, threads=threads, max_dims=maxima, inputs=given)
        exported = _built(Path(folder))
        given = arrays.made_up(function, dims, exported.run) if given is None else given
        exported.reset_state()
        calls = CALLS if function._specification.explicit.updates else 1
        try:
            found = [arrays.listed(exported.run(*given)) for _ in range(calls)]
        except ValueError as error:
            raise BasaltError.from_status(getattr(error, "status", -1), f"the export refused: {error}") from error

    allowed: Sequence[float] = ()
    if model.suffix.lower() == ".tflite":
        peer, (known, allowed) = "LiteRT", litert.reference(model, given, calls)
    elif models.is_onnx(model) and calls == 1:  # its state would be a random key, and ONNX Runtime draws other numbers
        peer, known = "ONNX Runtime", [onnx_runtime.reference(model, function, given, models.values_of(constant))]
    else:
        peer, known = "the NumPy reference", comparing.by_reference(function, given, calls)
    comparing.compare(function, given, found, known, peer, tolerance, allowed)
    compared = f"agrees with {peer}" if function.graph.outputs else "has no outputs to compare"
    print(f"The export passes its self-test, and {compared}{', with ' * bool(dims)}{models.spelled(dims)}.")
