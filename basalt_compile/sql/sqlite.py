"""Reading a query's rows from SQLite. It has no array type, so an array is JSON, or a BLOB of float32 or .npy."""

from __future__ import annotations

import contextlib
import io
import json
import re
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from basalt_compile.sql.columns import Column


def _decode(value: Any) -> Any:
    if not isinstance(value, bytes):
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if value.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(value), allow_pickle=False)
    if re.fullmatch(rb"\x80[\x04\x05]\x95.{4}\0{4}.*\.", value, re.DOTALL):
        raise ValueError("the BLOB is a pickle, which is never loaded: store float32 bytes, .npy or JSON")
    if re.fullmatch(rb"\s*\[[\s!-~]*\]\s*", value):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    if len(value) % 4:
        raise ValueError(f"a BLOB must hold float32 values, but this one has {len(value)} bytes")
    return np.frombuffer(value, "<f4")


class _Cursor(sqlite3.Cursor):
    """It gives TEXT as `str`, whatever the connection's `text_factory`; as bytes, it would pass for a BLOB."""

    def fetchmany(self, size: int | None = 1) -> list[Any]:
        factory, self.connection.text_factory = self.connection.text_factory, str
        try:
            return super().fetchmany(size)
        finally:
            self.connection.text_factory = factory


def _plain(value: Any) -> Any:
    """sqlite3 would bind a NumPy number as a BLOB, which equals no number and is above all of them."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


@contextlib.contextmanager
def open_cursor(connection: sqlite3.Connection, query: Any, params: Any) -> Iterator[tuple[Any, list[Column]]]:
    """A cursor that steps through the query's rows, and its columns."""
    cursor = connection.cursor(_Cursor)
    cursor.row_factory = None
    try:
        named = isinstance(params, Mapping)
        cursor.execute(query, {name: _plain(params[name]) for name in params} if named else [*map(_plain, params)])
        yield cursor, [Column(name, decode=_decode) for name, *_ in cursor.description or ()]
    finally:
        with contextlib.suppress(sqlite3.ProgrammingError):  # an unfinished epoch may outlive its connection
            cursor.close()
