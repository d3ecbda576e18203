"""The model that a command works on, and the options that describe it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import basalt_compile
from basalt_compile import importers, saving
from basalt_compile.cli import boosters, pickles
from basalt_compile.cli.reading import Reading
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

_KINDS = "file that Basalt, XGBoost or LightGBM saved, or an .onnx, .tflite or .pt2 file"
Model = Annotated[Path, typer.Argument(metavar="MODEL", help=f"A {_KINDS}.")]
Dims = Annotated[list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="Fix a named dimension.")]
MaxDims = Annotated[
    list[str] | None,
    typer.Option("--max-dim", metavar="NAME=SIZE", help="The largest size of a dimension that stays an argument."),
]
Constants = Annotated[
    list[str] | None,
    typer.Option("--constant", metavar="NAME=VALUE", help="Bind an input of an .onnx file to a number or a JSON list."),
]
Method = Annotated[str | None, typer.Option(help="What to take of an estimator; by default, predict.")]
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


def _read(path: Path, method: str | None, reading: Reading, **on_import: Any) -> Graph | Function:
    if not path.is_file():
        raise ParameterError(f"{path} is not a file: give a {_KINDS}")
    model: Any
    if sized := SIZED_ON_IMPORT.get(path.suffix.lower()):
        model = _imported(sized, path, **on_import)
    elif path.suffix.lower() == ".pt2":
        pickles.check_program(path, trusted=reading.run_pickled_code)
        model = importers.from_torch(path)
    elif pickles.is_pickle(path):
        model = pickles.load(path, trusted=reading.run_pickled_code)
    elif (model := boosters.read(path)) is None:
        model = saving.load(path)
    if not isinstance(model, Graph | Function):
        convert = type(model).to_graph if hasattr(model, "to_graph") else basalt_compile.from_sklearn
        return convert(model, method=method or "predict")
    if method:
        raise ParameterError(f"--method is for a saved estimator, but {path} is not one")
    return model


def load(
    path: Path,
    reading: Reading,
    dim: Sequence[str] | None,
    method: str | None,
    threads: int | None = None,
    *,
    constant: Sequence[str] | None = None,
    profile: bool = False,
) -> Function:
    """A model, as a function that is built if the command calls it."""
    dims = sizes_of(dim, "--dim")
    if constant and not is_onnx(path):
        raise ParameterError(f"--constant is for an .onnx file, but {path} is not one")
    model = _read(path, method, reading, dims=dims, **({"constants": values_of(constant)} if constant else {}))
    specification = model._specification if isinstance(model, Function) else Specification.of(model)
    if dims and path.suffix.lower() not in SIZED_ON_IMPORT:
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
