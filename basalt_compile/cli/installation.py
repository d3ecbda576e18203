"""`basalt cache` and `basalt doctor`."""

from __future__ import annotations

import importlib.util
import platform
import shlex
import shutil
from collections.abc import Callable
from typing import Annotated

import numpy as np
import typer

import basalt_compile as bc
from basalt_compile.errors import BasaltError, CompileError
from basalt_compile.folders import cache_folder, templates_folder
from basalt_compile.native import cache as disk
from basalt_compile.native.context import resolve_threads
from basalt_compile.native.toolchain import run_compiler, toolchain
from basalt_compile.observe.tables import table

_EXTRAS = {
    "onnx": "onnx",
    "verify": "onnxruntime",
    "torch": "torch",
    "tflite": "tflite",
    "sklearn": "sklearn",
    "trees": "treelite",
    "boosters": "lightgbm",
    "tables": "pyarrow",
    "plot": "matplotlib",
    "postgres": "psycopg",
    "mpi": "mpi4py",
}


def _cache_summary() -> str:
    entries = disk.entries()
    used = sum(entry.bytes for entry in entries)
    programs = sum((entry.path / disk.LIBRARY).exists() for entry in entries)
    return f"{cache_folder()}: {programs:,} programs, {used / 2**20:,.1f} of {disk.MAX_BYTES / 2**20:,.0f} MiB"


def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove the compiled programs.")] = False) -> None:
    """Show the cache of compiled programs, or clear it."""
    if clear:
        disk.prune(0)
        shutil.rmtree(templates_folder(), ignore_errors=True)
    print(_cache_summary())


def _trial() -> str:
    x = bc.input("x", ("n", 2))
    if not np.array_equal(bc.compile([x], x @ bc.constant([[1.0], [10.0]]))([[1, 2], [3, 4]]), [[21], [43]]):
        raise CompileError("a small product came out wrong: check CC and CFLAGS")
    return "a small program compiles, loads and gives the right answer"


def _extras(installed: bool) -> str:
    found = [extra for extra, module in _EXTRAS.items() if bool(importlib.util.find_spec(module)) == installed]
    return ", ".join(found) or "none"


def doctor() -> None:
    """Check that Basalt can compile and run here, and show what it uses."""
    probes: dict[str, Callable[[], str]] = {
        "Basalt": lambda: bc.__version__,
        "Python": lambda: f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "compiler": lambda: run_compiler([*toolchain().command, "--version"]).partition("\n")[0],
        "command": lambda: shlex.join(toolchain().command),
        "target": lambda: toolchain().native_target.name,
        "threads": lambda: str(resolve_threads(0)),
        "trial": _trial,
        "cache": _cache_summary,
        "extras": lambda: _extras(True),
        "not installed": lambda: _extras(False),
    }
    rows, errors = [], []
    for label, probe in probes.items():
        try:
            rows.append((label, probe()))
        except BasaltError as error:
            rows.append((label, "FAILED"))
            errors.append(error)
    print(table(rows))
    if errors:
        raise errors[0]
