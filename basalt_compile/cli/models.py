"""The model that a command works on, and the options that describe it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from basalt_compile import importers, saving
from basalt_compile.errors import ParameterError, ShapeError, UnsupportedError
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.specification import Specification
from basalt_compile.graph import validation
from basalt_compile.graph.shapes import Requirement, unmet
from basalt_compile.importers.common.known import NotKnownError
from basalt_compile.native.context import check_threads
from basalt_compile.passes.computation import Finding
from basalt_compile.targets import ALL_TARGETS

Model = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A file that Basalt saved, or an .onnx, .tflite or .pt2 file.")
]
Dims = Annotated[list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="Fix a named dimension.")]
MaxDims = Annotated[
    list[str] | None,
    typer.Option("--max-dim", metavar="NAME=SIZE", help="The largest size of a dimension that stays an argument."),
]
Constants = Annotated[
    list[str] | None,
    typer.Option("--constant", metavar="NAME=VALUE", help="Bind an input of an .onnx file to a number or a JSON list."),
]
Method = Annotated[str | None, typer.Option(help="What to take of a saved estimator; by default, predict.")]
Target = Annotated[str, typer.Option(help=f"native, {', '.join(ALL_TARGETS)}.")]
Threads = Annotated[int | None, typer.Option(help="How many threads; by default, one for each CPU.")]
ExportThreads = Annotated[int, typer.Option(help="Above 1, the export's calls take a pool of threads.")]

SIZED_ON_IMPORT: dict[str, Callable[..., Graph]] = {".onnx": importers.from_onnx, ".tflite": importers.from_tflite}


def is_onnx(path: Path) -> bool:
    """Whether a model is to be imported."""
    return path.suffix.lower() == ".onnx"


def sizes_of(texts: Sequence[str] | None, option: str) -> dict[str, int]:
    """The sizes in options of the form NAME=SIZE."""
    found: dict[str, int] = {}
    for text in texts or ():
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal():
            raise typer.BadParameter(f"{option} takes NAME=SIZE, as in batch=64, not {text!r}")
        if found.setdefault(name, int(size)) != int(size):
            raise typer.BadParameter(f"{option} gives {name!r} two sizes")
    return found


def values_of(texts: Sequence[str] | None) -> dict[str, Any]:
    """The values in the options --constant NAME=VALUE."""
    found: dict[str, Any] = {}
    for text in texts or ():
        name, _, written = text.rpartition("=")
        try:
            value = json.loads(written if name else "")
        except ValueError:
            raise typer.BadParameter(
                f"--constant takes NAME=VALUE, as in rate=16000 or axes=[0,2], not {text!r}"
            ) from None
        if found.setdefault(name, value) != value:
            raise typer.BadParameter(f"--constant gives {name!r} two values")
    return found


def _imported(read: Callable[..., Graph], path: Path, **options: Any) -> Graph:
    """An importer's graph. Its advice is put in the command's words."""
    try:
        return read(path, **options)
    except NotKnownError as error:
        wanted = [
            *(f"--dim {name}=SIZE" for name in error.dims),
            *(f"--constant {name}=VALUE" for name in error.inputs),
        ]
        causes = str(error).replace(" with dims=", ".").replace(" with constants=", ".")
        raise UnsupportedError(f"{causes} Give {' '.join(wanted)}" if wanted else causes) from error


def _check_known(given: Mapping[str, int], dimensions: Sequence[str], option: str) -> None:
    if unknown := [name for name in given if name not in dimensions]:
        raise ParameterError(f"{option} names {unknown[0]!r}, but the model's open dimensions are {list(dimensions)}")


def load(
    path: Path,
    dim: Sequence[str] | None,
    method: str | None,
    threads: int | None = None,
    *,
    constant: Sequence[str] | None = None,
    profile: bool = False,
) -> Function:
    """A model, as a function that is built if the command calls it."""
    dims = sizes_of(dim, "--dim")
    if not path.is_file():
        raise ParameterError(f"{path} is not a file: give a model that Basalt saved, or an .onnx, .tflite or .pt2 file")
    read = importers.from_torch if path.suffix.lower() == ".pt2" else saving.load
    sized = SIZED_ON_IMPORT.get(path.suffix.lower())
    if constant and not is_onnx(path):
        raise ParameterError(f"--constant is for an .onnx file, but {path} is not one")
    bound = {"constants": values_of(constant)} if constant else {}
    model = _imported(sized, path, dims=dims, **bound) if sized else read(path)
    if not isinstance(model, Graph | Function):
        model = model.to_graph(method=method or "predict")
    elif method:
        raise ParameterError(f"--method is for a saved estimator, but {path} is not one")
    specification = model._specification if isinstance(model, Function) else Specification.of(model)
    if dims and not sized:
        _check_known(dims, validation.input_dimensions(specification.computation.inputs), "--dim")
        specification = specification.with_dims(dims)
    if threads is not None:
        specification = dataclasses.replace(specification, threads=check_threads(threads))
    return Function._unbuilt(specification, profile)


def dimensions(function: Function) -> tuple[str, ...]:
    """The named dimensions that are still open."""
    return validation.input_dimensions(function._computation.inputs)


def findings(function: Function) -> Sequence[Finding]:
    """The sizes that depend on data."""
    return function._specification.explicit.found


def unbounded(function: Function) -> list[str]:
    """Those of them for which an export needs a maximum."""
    return [finding.name for finding in findings(function) if finding.most is None]


def requirements(function: Function) -> Sequence[Requirement]:
    """What must hold of those dimensions."""
    return function._specification.explicit.requirements


def maxima(function: Function, max_dim: Sequence[str] | None) -> dict[str, int]:
    """The sizes that --max-dim gives."""
    given = sizes_of(max_dim, "--max-dim")
    _check_known(given, [*dimensions(function), *(finding.name for finding in findings(function))], "--max-dim")
    return given


def sizes_or_ones(function: Function, given: Mapping[str, int]) -> dict[str, int]:
    """A size for each open dimension: the one given, or else 1."""
    dims = {name: given.get(name, 1) for name in dimensions(function)}
    if failed := unmet(requirements(function), dims):
        raise ShapeError(f"{failed.failure(dims)}. Give sizes with --dim NAME=SIZE")
    return dims


def spelled(dims: Mapping[str, int]) -> str:
    """Sizes, in words."""
    return ", ".join(f"{name} = {size}" for name, size in dims.items())


def output_names(function: Function) -> list[str]:
    """What the outputs are called in files and tables."""
    return list(function.graph._output_names or (f"output{index}" for index in range(len(function.graph.outputs))))
