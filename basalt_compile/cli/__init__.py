"""The `basalt` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import basalt_compile
from basalt_compile.cli import (
    benchmarking,
    exporting,
    inspecting,
    installation,
    quantizing,
    reading,
    running,
    verifying,
)
from basalt_compile.errors import BasaltError

__all__ = ["main"]

# Without markup, help is plain text, and brackets in it stay as they are.
_app = typer.Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)
for _command in (
    exporting.export,
    running.run,
    inspecting.inspect,
    benchmarking.bench,
    verifying.verify,
    quantizing.quantize,
    installation.cache,
    installation.doctor,
):
    _app.command()(reading.with_options(_command))


@_app.callback(invoke_without_command=True)
def _basalt(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Run, measure and export models: those that Basalt saved, and other libraries' files."""
    if version or context.invoked_subcommand is None:
        print(f"basalt {basalt_compile.__version__}" if version else context.get_help())
        raise typer.Exit


def _fail(message: str, status: int) -> int:
    print(f"basalt: {' '.join(message.split())}", file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its status: 0, 1 if it failed, or 2 if it was not understood."""
    try:
        return typer.main.get_command(_app).main(arguments, "basalt", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(error.format_message(), 2)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except (BasaltError, MemoryError) as error:
        return _fail(str(error) or "out of memory", 1)
