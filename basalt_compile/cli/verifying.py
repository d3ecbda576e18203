"""`basalt verify`."""

from __future__ import annotations

import functools
import math
import runpy
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from basalt_compile.cli import arrays, litert, models, rounding
from basalt_compile.cli.reading import Reading
from basalt_compile.errors import BasaltError, GraphError, ParameterError, UnsupportedError, import_extra
from basalt_compile.exporting import trials
from basalt_compile.exporting.answers import MOST_ROUNDING, SMALLEST_SCALE
from basalt_compile.frontend.function import Function
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.native.toolchain import run_compiler, toolchain
from basalt_compile.observe.tables import table
from basalt_compile.ops import reference, schemas
from basalt_compile.targets import target_named

CALLS = 3  # of a function that writes state
LARGEST_TRIED = 4096  # where a dimension needs a size, and the user gave none
TOLERANCE = 1e-3


def difference(found: Array, expected: Array, floor: float = SMALLEST_SCALE) -> float:
    """The largest difference, as a share of the largest value. Shapes, integers, NaN and infinities must be equal."""
    if found.shape != expected.shape:
        return math.inf
    finite = np.isfinite(expected)
    if not dtypes.is_float(expected.dtype) or not np.array_equal(finite, np.isfinite(found)):
        return 0.0 if np.array_equal(found, expected) else math.inf
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    wide = expected[finite].astype(np.float64)
    return float(np.abs(found[finite] - wide).max(initial=0) / np.abs(wide).max(initial=floor))


def _is_rounding(found: Array, expected: Array, plain: Array, shaken: Sequence[Array]) -> bool:
    """Whether a difference is no larger than those that other rounding makes in the reference, `plain`."""
    if found.shape != expected.shape:
        return False
    if not dtypes.is_float(expected.dtype):
        flips = max(int(np.sum(other != plain)) for other in shaken)
        return int(np.sum(found != expected)) <= min(2 * flips, max(MOST_ROUNDING * found.size, 1))
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    scale = max(largest, SMALLEST_SCALE)
    noise = max(gap for other in [plain, *shaken] if (gap := difference(other, plain, scale)) < math.inf)
    return difference(found, expected) <= TOLERANCE * largest / scale + min(2 * noise, MOST_ROUNDING)


def _by_reference(
    function: Function, inputs: Sequence[Array], calls: int, apply: reference.Apply = reference.apply
) -> list[list[Array]]:
    """The outputs of successive calls, by each primitive's meaning in NumPy."""
    computation = function._specification.explicit
    values: dict[Node, Array] = dict(zip(computation.inputs, inputs, strict=True))
    count, steps = len(computation.outputs), []
    found = [(finding.name, finding.count) for finding in computation.found]
    for _ in range(calls):
        results = reference.evaluate(
            [*computation.outputs, *(value for _, value in computation.updates)], values, apply, found
        )
        values |= zip((node for node, _ in computation.updates), results[count:], strict=True)
        steps.append(results[:count])
    return steps


def _as_tensor(result: Any, meaning: schemas.Meaning | None) -> Any:
    """A classifier's maps as a table, and its text labels as their indices."""
    if meaning and isinstance(result, list):
        return np.array([[row[label] for label in meaning.classes] for row in result]).reshape(-1, len(meaning.classes))
    return np.array([*map(meaning.classes.index, result)], np.int64) if meaning and meaning.is_index else result


def _by_onnx_runtime(path: Path, function: Function, inputs: Sequence[Array], bound: Mapping[str, Any]) -> list[Array]:
    runtime = import_extra("onnxruntime", "verify")
    runtime.disable_telemetry_events()
    runtime.set_default_logger_severity(4)  # its errors are reported below, once
    options = runtime.SessionOptions()  # some of its rewrites are approximate, and its fused int8 kernels can saturate
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    named = {node.name: array for node, array in zip(function._computation.inputs, inputs, strict=True)}
    try:
        session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        for each in (each for each in session.get_inputs() if each.name in bound):
            element = each.type.removeprefix("tensor(").removesuffix(")")
            named[each.name] = np.array(bound[each.name], "float32" if element == "float" else element)
        results = session.run(None, named)
    except Exception as error:  # its exceptions have no closer base
        raise UnsupportedError(f"ONNX Runtime cannot run {path}, so nothing was compared: {error}") from error
    meanings = map(schemas.meaning_of, function.graph._output_nodes)
    results = [_as_tensor(result, next(meanings, None)) for result in results]
    if len(results) != len(function.graph.outputs) or not all(
        isinstance(result, np.ndarray) and dtypes.is_real(result.dtype) for result in results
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


def _compare(
    function: Function,
    inputs: Sequence[Array],
    found: Sequence[Sequence[Array]],
    known: Sequence[Sequence[Array]],
    peer: str,
    tolerance: float | None,
    allowed: Sequence[float] = (),
) -> None:
    """Print each output's difference over all the calls, and raise if one is too large.

    `allowed` has, for each output of a quantised model, a distance that is known to be rounding.
    """
    if function.graph.outputs and not trials.finite_share([output for step in known for output in step]):
        raise ParameterError(f"{peer} gives no finite result on these inputs, so nothing was compared: give others")

    @functools.cache
    def references() -> list[list[list[Array]]]:
        ways = [reference.apply, *map(rounding.shaken, range(rounding.TRIALS))]
        return [_by_reference(function, inputs, len(known), apply) for apply in ways]

    def agrees(call: int, index: int) -> bool:
        ours, theirs = found[call][index], known[call][index]
        if tolerance is not None:
            return difference(ours, theirs) <= tolerance
        if difference(ours, theirs, floor=math.ulp(0)) <= TOLERANCE:
            return True
        if allowed and litert.is_within(ours, theirs, allowed[index]):
            return True
        plain, *shaken = (run[call][index] for run in references())
        return _is_rounding(ours, theirs, plain, shaken)

    rows, problems = [], []
    for index, name in enumerate(models.output_names(function)):
        worst = max(difference(ours[index], theirs[index]) for ours, theirs in zip(found, known, strict=True))
        passed = all(agrees(call, index) for call in range(len(known)))
        excused = passed and tolerance is None and worst > TOLERANCE
        size = "some integers" if excused and worst == math.inf else f"{worst:.1e}"
        if excused and allowed and allowed[index]:
            gap = max(litert.gap(ours[index], theirs[index]) for ours, theirs in zip(found, known, strict=True))
            size = f"{gap:.3g} of {allowed[index]:.3g} allowed"
        rows.append((name, f"{size}{', within what rounding explains' * excused}"))
        if not passed:
            limit = "more than rounding explains" if tolerance is None else f"above {tolerance:g}"
            problems.append(f"the output {name!r} differs from {peer} by {worst:.1e}, {limit}")
    print(table([("output", "difference"), *rows]))
    if problems:
        raise GraphError(problems[0])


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
        peer, known = "ONNX Runtime", [_by_onnx_runtime(model, function, given, models.values_of(constant))]
    else:
        peer, known = "the NumPy reference", _by_reference(function, given, calls)
    _compare(function, given, found, known, peer, tolerance, allowed)
    compared = f"agrees with {peer}" if function.graph.outputs else "has no outputs to compare"
    print(f"The export passes its self-test, and {compared}{', with ' * bool(dims)}{models.spelled(dims)}.")
