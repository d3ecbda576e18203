"""`export`, and taking an export's state back."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from basalt_compile.errors import ParameterError
from basalt_compile.exporting import bundle, folder, state
from basalt_compile.frontend.function import Function
from basalt_compile.native.variable import write_all


def sources(functions: Mapping[str, Function]) -> list[bundle.Source]:
    """What the exporter needs of each function."""
    if not isinstance(functions, Mapping) or not functions:
        raise ParameterError('export takes a dict of compiled functions, such as {"predict": predict}')
    for name, function in functions.items():
        if not isinstance(function, Function):
            raise ParameterError(f"{name!r} is a {type(function).__name__}, but export takes what compile returns")
    return [
        bundle.Source(name, function._computation, function.graph._output_names, function.optimizer is not None)
        for name, function in functions.items()
    ]


def export(
    functions: Mapping[str, Function],
    directory: str | os.PathLike[str],
    *,
    name: str,
    target: str = "portable",
    threads: int = 1,
    max_dims: Mapping[str, int] | None = None,
) -> Path:
    """Write compiled functions as standalone C over one copy of their weights, and return the folder.

    Each becomes `NAME_FUNCTION`. What any of them writes is the state, which the caller owns; the rest is frozen at its
    present value. `target` is portable, avx2, avx512, neon or native. With `threads` above 1, calls take a pool.
    `max_dims` has the largest size of each named dimension.
    """
    folder.write(bundle.plan(sources(functions), name, target, threads, max_dims), Path(directory))
    return Path(directory)


def load_state(function: Function, path: str | os.PathLike[str]) -> None:
    """Give a function's variables the values in a state that its export wrote. Either all change, or none."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ParameterError(f"cannot read the state {path}: {error.strerror}") from error
    values = state.read(function._computation, data, str(path))
    write_all({node.attrs["variable"]: value for node, value in values.items()})
