"""What the registry needs of a database: transactions, and the few words in which the two dialects differ."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from basalt_compile.errors import ParameterError, import_extra

Execute: TypeAlias = Callable[..., Any]  # takes a statement with ? for each parameter, and those; gives a cursor
LOCK_SECONDS = 60  # how long a SQLite writer waits for another
# What was meant for a server, and must not become a file's name: a URL, even through `Path`, or libpq's key=value.
_ADDRESS = re.compile(r"://|^(postgres(ql)?|sqlite):|(^|\s)(host|hostaddr|port|dbname|user|password|service)\s*=", re.I)


class SQLite:
    """A SQLite file."""

    serial, binary = "INTEGER PRIMARY KEY", "BLOB"
    find_table = "SELECT 1 FROM sqlite_master WHERE name = ?"

    def __init__(self, path: str, options: str = "") -> None:
        self.description = str(Path(path).expanduser().absolute())
        self._uri = f"{Path(self.description).as_uri()}?{options}"
        self.failure: type[Exception] = sqlite3.Error
        self.conflict: tuple[type[Exception], ...] = (sqlite3.IntegrityError,)

    @property
    def awaits_creation(self) -> bool:
        """Whether connecting would make the file."""
        path = Path(self.description)
        return not path.exists() and path.parent.is_dir()

    @contextlib.contextmanager
    def transaction(self, *, writing: bool) -> Iterator[Execute]:
        """A new connection, whose work is committed if the block ends well."""
        with contextlib.closing(sqlite3.connect(self._uri, LOCK_SECONDS, isolation_level=None, uri=True)) as connection:
            connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")  # a reader cannot wait to become a writer
            yield lambda statement, *params: connection.execute(statement, params)
            connection.execute("COMMIT")


class PostgreSQL:
    """A database on a PostgreSQL server."""

    serial, binary = "BIGSERIAL PRIMARY KEY", "BYTEA"
    find_table = "SELECT 1 FROM pg_catalog.pg_class WHERE relname = ? AND pg_catalog.pg_table_is_visible(oid)"
    description = "PostgreSQL"  # a URL may hold a password
    awaits_creation = False

    def __init__(self, url: str) -> None:
        self._url, self._psycopg = url, import_extra("psycopg", "postgres")
        errors = self._psycopg.errors
        self.failure: type[Exception] = errors.Error
        self.conflict = (errors.UniqueViolation, errors.DuplicateTable, errors.DuplicateObject)
        try:
            self._psycopg.conninfo.conninfo_to_dict(url)
        except errors.ProgrammingError:  # its message quotes the URL
            raise ParameterError(
                "the PostgreSQL URL is malformed: check its options, and percent-encode its password, as in %25 for %"
            ) from None

    @contextlib.contextmanager
    def transaction(self, *, writing: bool) -> Iterator[Execute]:
        """A new connection, whose work is committed if the block ends well."""
        with contextlib.closing(self._psycopg.connect(self._url, client_encoding="utf8")) as connection:
            connection.read_only = not writing
            yield lambda statement, *params: connection.execute(statement.replace("?", "%s"), params, binary=True)
            connection.commit()


def _sqlite_file(place: str) -> tuple[str, str]:
    """The path and the options in a path, a file: URI, or a sqlite:/// URL. The name of a file is never a URI."""
    path = place.removeprefix("sqlite:///")
    if os.path.isfile(path):
        return path, ""
    if path.startswith("file:"):
        parts = urllib.parse.urlsplit(path)
        if parts.netloc not in ("", "localhost"):
            raise ParameterError("a registry needs a file: URI with no host, such as file:///folder/models.db")
        return urllib.parse.unquote(parts.path, errors="surrogateescape"), parts.query
    before, _, options = path.partition("?")
    return (path, "") if path == place else (before, options)


def database_at(path_or_url: str | os.PathLike[str]) -> SQLite | PostgreSQL:
    """The database that a path or a URL names."""
    if not isinstance(path_or_url, str | os.PathLike):
        raise ParameterError(f"a registry needs a path or a URL, not {type(path_or_url).__name__}")
    place = os.fspath(path_or_url)
    if place.startswith(("postgresql://", "postgres://")):
        return PostgreSQL(place)
    path, options = _sqlite_file(place)
    in_memory = path in ("", ":memory:") or re.search(r"(^|&)(mode=memory|vfs=memdb)(&|$)", options)
    if in_memory or (_ADDRESS.search(path) and not os.path.isfile(path)):
        raise ParameterError(
            "a registry needs the path or the file: URI of a SQLite file, or a URL that starts with postgresql://"
        )
    return SQLite(path, options)
