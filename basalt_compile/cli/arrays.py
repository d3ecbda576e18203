"""The arrays that a command feeds to a model: from files, or made up."""

from __future__ import annotations

import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from basalt_compile.cli.reading import Reading
from basalt_compile.errors import GraphError, ParameterError
from basalt_compile.exporting import trials
from basalt_compile.frontend import columns, feeds
from basalt_compile.frontend.function import Function
from basalt_compile.graph.dtypes import Array
from basalt_compile.tables import reading as tables

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUTS]...",
        help="A CSV or Parquet file; or FILE.npy in order, NAME=FILE.npy, or FILE.npz by name.",
    ),
]
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *tables.PARQUET_SUFFIXES)


def _read(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise ParameterError(
            f"{path} is not a whole .npy or .npz file of numbers: use numpy.save, or name a table .csv"
        ) from error


def has_table(texts: Sequence[str]) -> bool:
    """Whether a command's inputs are a table's file."""
    return any(Path(text).suffix.lower() in TABLE_SUFFIXES for text in texts)


def _from_table(function: Function, texts: Sequence[str], reading: Reading) -> list[Any]:
    if len(texts) > 1:
        raise ParameterError(f"a table gives all of a model's inputs, so it must be the only file, not one of {texts}")
    inputs, schema = function._computation.inputs, tables.schema_of(function.graph)
    table = tables.read(Path(texts[0]), schema, reading.dialect)
    if function._questions.schemas and len(inputs) == 1:
        return [table]
    if len(inputs) == 1 and inputs[0].rank == 2:
        return [columns.encode(table, schema, inputs[0].dtype, texts[0])]
    return [np.asarray(table[name]).reshape(-1, *[1] * (x.rank - 1)) for name, x in zip(table, inputs, strict=True)]


def from_files(function: Function, texts: Sequence[str], reading: Reading) -> list[Array]:
    """An array for each input, checked, and in the input's dtype."""
    return function._questions.read(as_stored(function, texts, reading))[0]


def as_stored(function: Function, texts: Sequence[str], reading: Reading) -> list[Any]:
    """An array or a table for each input, in the file's dtypes, on which an imported model's results may depend."""
    if has_table(texts):
        return _from_table(function, texts, reading)
    names = [str(node.name) for node in function._computation.inputs]
    positional: list[Array] = []
    named: dict[str, Array] = {}
    for text in texts:
        # The longest name wins, since a name may itself hold "=".
        name = max((name for name in names if text.startswith(f"{name}=")), key=len, default="")
        if not name and "=" in text and not Path(text).exists():
            raise ParameterError(f"there is no input {text.partition('=')[0]!r} and no file {text}: inputs are {names}")
        content = _read(Path(text.removeprefix(f"{name}=") if name else text))
        if name and isinstance(content, dict):
            raise ParameterError(f"{text}: a name goes with an .npy file, since an .npz file names its own arrays")
        for key, array in content.items() if isinstance(content, dict) else [(name, content)]:
            if key in named:
                raise ParameterError(f"{key!r} was given twice")
            # numpy.savez calls the arrays that it is given by position arr_0, arr_1 and so on.
            if not key or (key not in names and key == f"arr_{len(positional)}"):
                positional.append(array)
            else:
                named[key] = array
    return function.graph._in_order(positional, named)


def listed(results: Any) -> list[Array]:
    """The results of a call, whichever form they came in."""
    if isinstance(results, dict):
        return list(results.values())
    return list(results) if isinstance(results, tuple) else [results]


def dimensions_of(function: Function, inputs: Sequence[Array]) -> dict[str, int]:
    """The named dimensions that inputs give."""
    return feeds.read_dimensions(function._computation.inputs, [array.shape for array in inputs])


def made_up(function: Function, dims: Mapping[str, int], call: Callable[..., Any]) -> list[Array]:
    """Inputs that `call` accepts, and if possible such that its results are finite."""
    computation = function._specification.explicit
    best, best_worth, refusal = None, -1.0, None
    for trial in trials.made_up(computation, dims):
        inputs = trials.arrays(trial, computation.inputs, dims)
        try:
            worth = trials.finite_share(listed(call(*inputs)))
        except (ValueError, GraphError) as error:
            refusal = refusal or error
            continue
        if worth > best_worth:
            best, best_worth = inputs, worth
        if worth == 1:
            break
    if best is None:
        raise ParameterError(
            f"the model refuses made-up inputs ({refusal}): give real ones, as .npy or .npz files, or as a table"
        )
    return best
