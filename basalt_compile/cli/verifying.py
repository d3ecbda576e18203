"""`basalt verify`."""

from __future__ import annotations

import math
import runpy
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from basalt_compile.cli import arrays, models
from basalt_compile.errors import BasaltError, GraphError, ParameterError, UnsupportedError, import_extra
from basalt_compile.exporting import limits
from basalt_compile.frontend import feeds
from basalt_compile.frontend.function import Function
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.native.toolchain import run_compiler, toolchain
from basalt_compile.observe.tables import table
from basalt_compile.ops import reference
from basalt_compile.targets import target_named

CALLS = 3  # of a function that writes state
LARGEST_TRIED = 4096  # where a dimension needs a size, and the user gave none
SMALLEST_SCALE = 1e-2  # below it an output may be all rounding, so differences are taken as a share of this


def difference(found: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest value. Shapes, integers, NaN and infinities must be equal."""
    if found.shape != expected.shape:
        return math.inf
    finite = np.isfinite(expected)
    if expected.dtype.kind != "f" or not np.array_equal(finite, np.isfinite(found)):
        return 0.0 if np.array_equal(found, expected) else math.inf
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    wide = expected[finite].astype(np.float64)
    return float(np.abs(found[finite] - wide).max(initial=0) / np.abs(wide).max(initial=SMALLEST_SCALE))


def _by_reference(function: Function, inputs: Sequence[Array], calls: int) -> list[list[Array]]:
    """The outputs of successive calls, by each primitive's meaning in NumPy."""
    computation = function._specification.explicit
    values: dict[Node, Array] = dict(zip(computation.inputs, inputs, strict=True))
    count, steps = len(computation.outputs), []
    for _ in range(calls):
        results = reference.evaluate([*computation.outputs, *(value for _, value in computation.updates)], values)
        values |= zip((node for node, _ in computation.updates), results[count:], strict=True)
        steps.append(results[:count])
    return steps


def _by_onnx_runtime(path: Path, function: Function, inputs: Sequence[Array]) -> list[Array]:
    runtime = import_extra("onnxruntime", "verify")
    runtime.disable_telemetry_events()
    runtime.set_default_logger_severity(4)  # its errors are reported below, once
    named = {node.name: array for node, array in zip(function._computation.inputs, inputs, strict=True)}
    try:
        results = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"]).run(None, named)
    except Exception as error:  # its exceptions have no closer base
        raise UnsupportedError(f"ONNX Runtime cannot run {path}, so nothing was compared: {error}") from error
    if len(results) != len(function.graph.outputs) or not all(
        isinstance(result, np.ndarray) and result.dtype.kind in "biuf" for result in results
    ):
        raise UnsupportedError(f"the outputs of {path} are not all tensors of numbers, so they cannot be compared")
    return results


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
    tolerance: Annotated[float, typer.Option(help="The difference allowed, as a share of the largest value.")] = 1e-3,
    dim: models.Dims = None,
    max_dim: models.MaxDims = None,
    method: models.Method = None,
) -> None:
    """Build a model's export, and compare its results with NumPy's, or for an .onnx file with ONNX Runtime's."""
    if not 0 <= tolerance < math.inf:
        raise typer.BadParameter(f"--tolerance must be finite and not negative, not {tolerance}")
    if target != "native" and not toolchain().runs(target_named(target)):
        raise ParameterError(
            f"this CPU cannot run the {target} target: export it, and run its self-test on one that can"
        )
    function = models.load(model, dim, method)
    maxima, given = models.maxima(function, max_dim), arrays.from_files(function, inputs) if inputs else None
    if given is None:
        bounds = {name: maxima.get(name, LARGEST_TRIED) for name in models.dimensions(function)}
        dims = limits.sample_dimensions(models.requirements(function), bounds)
        dims = dims if limits.unmet(models.requirements(function), dims | maxima) else dims | maxima
    else:
        dims = feeds.read_dimensions(function._computation.inputs, [array.shape for array in given])
    maxima = {name: max(size, 1) for name, size in dims.items()} | maxima

    with tempfile.TemporaryDirectory(prefix="basalt") as folder:
        exported = _built(function.export(folder, name="model", target=target, threads=threads, max_dims=maxima))
        given = arrays.made_up(function, dims, exported.run) if given is None else given
        exported.reset_state()
        calls = CALLS if function._specification.explicit.updates else 1
        try:
            found = [arrays.listed(exported.run(*given)) for _ in range(calls)]
        except ValueError as error:
            raise BasaltError.from_status(getattr(error, "status", -1), f"the export refused: {error}") from error

    peer = "ONNX Runtime" if models.is_onnx(model) else "the NumPy reference"
    known = (
        [_by_onnx_runtime(model, function, given)] if models.is_onnx(model) else _by_reference(function, given, calls)
    )
    worst = {
        name: max(difference(ours[index], theirs[index]) for ours, theirs in zip(found, known, strict=False))
        for index, name in enumerate(models.output_names(function))
    }
    print(table([("output", "difference"), *((name, f"{value:.1e}") for name, value in worst.items())]))
    if wrong := [name for name, value in worst.items() if value > tolerance]:
        raise GraphError(f"the output {wrong[0]!r} differs from {peer} by {worst[wrong[0]]:.1e}, above {tolerance:g}")
    print(f"The export passes its self-test, and agrees with {peer}{', with ' * bool(dims)}{models.spelled(dims)}.")
