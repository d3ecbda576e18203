"""The options that say how to read a command's files. Every command that takes a model has them."""

from __future__ import annotations

import csv
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from basalt_compile.tables.reading import Dialect


@dataclass(frozen=True)
class Reading:
    """Their values."""

    run_pickled_code: Annotated[
        bool, typer.Option("--run-pickled-code", help="Load a pickled model, which runs whatever code is in the file.")
    ] = False
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="A table's columns, for a model with no names; * is all.")
    ] = None
    separator: Annotated[str | None, typer.Option(help=r"CSV: what parts the fields; \t is a tab.")] = None
    decimal: Annotated[str | None, typer.Option(help="CSV: the decimal mark, a point or a comma.")] = None
    header: Annotated[bool | None, typer.Option(help="CSV: whether the first line names the columns.")] = None
    encoding: Annotated[str, typer.Option(help="CSV: the encoding, such as cp1252.")] = "utf-8"
    empty_rows: Annotated[bool | None, typer.Option(help="CSV: whether an empty row is one of missing values.")] = None
    exact: Annotated[bool, typer.Option("--exact", help="CSV: take a category as it is spelled.")] = False

    @property
    def dialect(self) -> Dialect:
        """Those that are about tables."""
        separator = "\t" if self.separator == r"\t" else self.separator
        columns = None if self.columns is None else next(csv.reader([self.columns], skipinitialspace=True))
        return Dialect(separator, self.decimal, self.header, self.encoding, self.empty_rows, self.exact, columns)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """A command whose parameter `reading`, if it has one, is spread into an option for each field."""
    own = inspect.signature(command, eval_str=True).parameters
    if "reading" not in own:
        return command
    hints, keyword = typing.get_type_hints(Reading, include_extras=True), inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter(f.name, keyword, default=f.default, annotation=hints[f.name])
        for f in dataclasses.fields(Reading)
    ]

    @functools.wraps(command)
    def spread(**options: Any) -> None:
        reading = Reading(**{name: options.pop(name) for name in hints})
        command(**options, reading=reading)

    vars(spread)["__signature__"] = inspect.Signature([*(own[name] for name in own if name != "reading"), *added])
    return spread
