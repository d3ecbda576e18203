"""A query's rows as batches of arrays."""

from __future__ import annotations

import functools
import itertools
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.shapes import as_integer
from basalt_compile.sql import grouping, sqlite
from basalt_compile.sql.columns import Column, Stacker


@dataclass(frozen=True, repr=False)
class _Batches:
    open_cursor: Callable[[], AbstractContextManager[tuple[Any, list[Column]]]]
    batch_size: int
    fill: Any
    inputs: Sequence[grouping.Input] | None

    def _first_value(self, position: int) -> Any:
        """A column's first value that is not NULL, from a cursor of its own."""
        with self.open_cursor() as (cursor, _):
            rows = itertools.chain.from_iterable(iter(lambda: cursor.fetchmany(self.batch_size), []))
            return next((row[position] for row in rows if row[position] is not None), None)

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        with self.open_cursor() as (cursor, columns):
            names = [column.name for column in columns]
            if not names:
                raise ParameterError("the query gives no columns: batches needs a SELECT")
            fills = self.fill if isinstance(self.fill, Mapping) else dict.fromkeys(names, self.fill)
            if unknown := [name for name in fills if name not in names]:
                raise ParameterError(f"fill names the column {unknown[0]!r}, but the query gives {names}")
            stackers = [
                Stacker(column, fills.get(column.name), functools.partial(self._first_value, position))
                for position, column in enumerate(columns)
            ]
            group = tuple if self.inputs is None else grouping.grouper(self.inputs, names)
            while rows := cursor.fetchmany(self.batch_size):
                yield group([*map(Stacker.stack, stackers, zip(*rows, strict=True))])


def _checked_params(params: Any) -> Mapping[str, Any] | Sequence[Any]:
    """The values for a query's placeholders, in a form that every epoch can read again."""
    if params is None:
        return ()
    if isinstance(params, Mapping | list | tuple):
        return params
    is_ordered = isinstance(params, Iterable) and not isinstance(params, str | bytes | bytearray | Set)
    if not is_ordered or getattr(params, "ndim", 1) != 1:
        raise ParameterError(
            f"params must have a value for each placeholder, in order or by name, as in (value,), not {params!r:.60}"
        )
    return list(params)


def batches(
    connection: Any,
    query: Any,
    params: Any = (),
    *,
    batch_size: int,
    fill: float | Mapping[str, float] | None = None,
    inputs: Sequence[grouping.Input] | None = None,
) -> Iterable[tuple[Array, ...]]:
    """The rows of a query, as tuples with an array for each column. The last batch may be short.

    `connection` is from psycopg or sqlite3. Each iteration runs the query anew, and holds one batch in memory.
    NULL, as a value or inside an array, is an error unless `fill` gives a number for it: one, or one by column name.
    With `inputs`, a tuple has an array for each of those instead: a column's name, a list of names to put side by side,
    or `...` for all the other columns side by side.
    """
    if as_integer(batch_size, "batch_size") < 1:
        raise ParameterError(f"batch_size must be at least 1, not {batch_size}")
    for number in fill.values() if isinstance(fill, Mapping) else [fill]:
        if not isinstance(number, int | float | np.integer | np.floating | np.bool_ | None):
            raise ParameterError(f"fill must be a number, or a dict of numbers by column name, not {fill!r}")
    if isinstance(connection, sqlite3.Connection):
        open_cursor = sqlite.open_cursor
    elif "psycopg" in sys.modules and isinstance(connection, sys.modules["psycopg"].Connection):
        from basalt_compile.sql import postgres  # it needs psycopg, which is an extra

        open_cursor = postgres.open_cursor
    else:
        kind = f"{type(connection).__module__}.{type(connection).__qualname__}"
        raise ParameterError(f"batches needs a connection from sqlite3.connect or psycopg.connect, not a {kind}")
    opener = functools.partial(open_cursor, connection, query, _checked_params(params))
    return _Batches(opener, int(batch_size), fill, None if inputs is None else grouping.checked(inputs))
