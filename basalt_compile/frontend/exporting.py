"""`export`: several functions as one bundle of C."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.exporting import bundle, folder
from basalt_compile.frontend.function import Function


def sources(functions: Mapping[str, Function], inputs: Mapping[str, Any] | None = None) -> list[bundle.Source]:
    """What the exporter needs of each function."""
    if not isinstance(functions, Mapping) or not functions:
        raise ParameterError('export takes a dict of compiled functions, such as {"predict": predict}')
    for name, function in functions.items():
        if not isinstance(function, Function):
            raise ParameterError(f"{name!r} is a {type(function).__name__}, but export takes what compile returns")
    inputs = {} if inputs is None else inputs
    if not isinstance(inputs, Mapping) or not inputs.keys() <= functions.keys():
        raise ParameterError(f"inputs must be a dict whose keys are among the functions' names, {list(functions)}")
    return [function._as_source(name, inputs.get(name)) for name, function in functions.items()]


def export(
    functions: Mapping[str, Function],
    directory: str | os.PathLike[str],
    *,
    name: str,
    target: str = "portable",
    threads: int = 1,
    max_dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    arduino: bool = False,
) -> Path:
    """Write compiled functions as standalone C over one copy of their weights, and return the folder.

    Each becomes `NAME_FUNCTION`. What any of them writes is the state, which the caller owns; the rest is frozen at its
    present value. `target` is portable, cortex-m4, wasm, native or one such as avx2. With `threads` above 1, calls
    take a pool. `max_dims` has the largest size of each named dimension. `inputs` has, by a function's name, real
    inputs for its self-test, which keeps them: an array, a tuple of them or a dict. Otherwise valid ones are made up.
    `arduino` lays the folder out as a library for Arduino and PlatformIO.
    """
    planned = bundle.plan(sources(functions, inputs), name, target, threads, max_dims, arduino=arduino)
    folder.write(planned, Path(directory))
    return Path(directory)
