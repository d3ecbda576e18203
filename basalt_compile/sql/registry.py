"""Saved models by name and version, in SQLite or PostgreSQL."""

from __future__ import annotations

import builtins
import contextlib
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

import numpy as np

from basalt_compile import saving
from basalt_compile.errors import BasaltError, ParameterError, UnsupportedError
from basalt_compile.sql.databases import Execute, database_at

SCHEMA_VERSION = 1
_MODELS = """CREATE TABLE basalt_models (
    id {serial},
    name TEXT NOT NULL,
    version TEXT NOT NULL,
    framework_version TEXT NOT NULL,
    data_version TEXT,
    metrics TEXT NOT NULL,
    created_at TEXT NOT NULL,
    model {binary} NOT NULL,
    UNIQUE (name, version)
)"""
_DETAILS = "name, version, framework_version, data_version, metrics, created_at"


@dataclass(frozen=True)
class ModelVersion:
    """What the registry knows of one model."""

    name: str
    version: str
    framework_version: str
    data_version: str | None
    metrics: dict[str, Any]
    created_at: datetime


def _from_row(row: tuple[Any, ...]) -> ModelVersion:
    name, version, framework_version, data_version, metrics, created_at = row
    created = datetime.fromisoformat(created_at)
    return ModelVersion(name, version, framework_version, data_version, json.loads(metrics), created)


def _label(value: Any, what: str) -> str:
    """A name or a version as text. A float is refused, since 1.10 and 1.1 are the same one."""
    if isinstance(value, bool) or not isinstance(value, str | int | np.integer) or not str(value).strip():
        raise ParameterError(f"{what} must be an integer, or a string that is not blank, not {value!r}")
    if found := re.search("[\0\ud800-\udfff]", str(value)):
        raise ParameterError(f"{what} cannot hold the character {found[0]!r}")
    return str(value)


def _as_json(metrics: Mapping[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else json.JSONEncoder().default(value)

    if not isinstance(metrics, Mapping):
        raise ParameterError(f"metrics must be a dict, not {type(metrics).__name__}")
    try:
        return json.dumps(dict(metrics), allow_nan=False, default=plain)
    except (TypeError, ValueError) as error:
        raise ParameterError(f"metrics must be valid JSON, with no NaN or infinity: {error}") from error


class Registry:
    """Models in a SQLite file, or at a postgresql:// URL. `create` or the first `register` makes one.

    Each change is one transaction on a connection of its own, so threads and processes may share a registry.
    """

    def __init__(self, path_or_url: str | os.PathLike[str], *, create: bool = False) -> None:
        self._database = database = database_at(path_or_url)
        try:
            if not self._is_made() and create:
                self._create()
        except database.failure as error:
            raise ParameterError(f"cannot open a registry in {database.description}: {error}") from error

    def _is_made(self) -> bool:
        if self._database.awaits_creation:
            return False
        with self._database.transaction(writing=False) as execute:
            if exists := self._exists(execute):
                self._check_schema(execute)
        return exists

    def _exists(self, execute: Execute) -> bool:
        return execute(self._database.find_table, "basalt_schema").fetchone() is not None

    def _create(self) -> None:
        database = self._database  # a conflict means that another process has just done the same
        with contextlib.suppress(*database.conflict), database.transaction(writing=True) as execute:
            if not self._exists(execute):
                execute("CREATE TABLE basalt_schema (version INTEGER NOT NULL)")
                execute("INSERT INTO basalt_schema VALUES (?)", SCHEMA_VERSION)
                execute(_MODELS.format(serial=database.serial, binary=database.binary))

    def _check_schema(self, execute: Execute) -> None:
        (found,) = execute("SELECT max(version) FROM basalt_schema").fetchone()
        if found != SCHEMA_VERSION:
            raise UnsupportedError(
                f"the registry in {self._database.description} has schema version {found}, but this Basalt reads "
                f"version {SCHEMA_VERSION}: upgrade Basalt"
            )

    @contextlib.contextmanager
    def _transaction(self, *, writing: bool = False, creating: bool = False) -> Iterator[Execute]:
        database = self._database
        try:
            if not self._is_made():
                if not creating:
                    raise ParameterError(
                        f"there is no registry in {database.description}: check the place, or pass create=True"
                    )
                self._create()
            with database.transaction(writing=writing) as execute:
                self._check_schema(execute)
                yield execute
        except database.failure as error:
            raise BasaltError(f"the registry in {database.description} failed: {error}") from error

    def register(
        self,
        name: str,
        version: str | int,
        model: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        data_version: str | int | None = None,
    ) -> ModelVersion:
        """Store anything that `save` takes. A version is text, so 1 and "1" are the same, and is never overwritten."""
        row = (
            _label(name, "name"),
            _label(version, "version"),
            import_module("basalt_compile").__version__,
            None if data_version is None else _label(data_version, "data_version"),
            _as_json({} if metrics is None else metrics),
            datetime.now(UTC).isoformat(),
        )
        saved = io.BytesIO()
        saving.save(saved, model)
        with self._transaction(writing=True, creating=True) as execute:
            try:
                execute(
                    f"INSERT INTO basalt_models ({_DETAILS}, model) VALUES (?, ?, ?, ?, ?, ?, ?)",
                    *row,
                    saved.getvalue(),
                )
            except self._database.conflict as error:
                raise ParameterError(
                    f"version {row[1]!r} of {row[0]!r} is already registered, and is never overwritten: choose another"
                ) from error
        return _from_row(row)

    def list(self, name: str | None = None) -> builtins.list[ModelVersion]:
        """The versions of one model, or of all, in the order in which they were registered."""
        condition, params = ("", ()) if name is None else ("WHERE name = ?", (_label(name, "name"),))
        with self._transaction() as execute:
            rows = execute(f"SELECT {_DETAILS} FROM basalt_models {condition} ORDER BY id", *params).fetchall()
        return [_from_row(row) for row in rows]

    def load(self, name: str, version: str | int | None = None) -> Any:
        """A model, as `basalt_compile.load` gives it. Without a version, the one that was registered last."""
        versions = [entry.version for entry in self.list(name)]
        if not versions:
            raise ParameterError(f"the registry has no model named {name!r}")
        wanted = versions[-1] if version is None else _label(version, "version")
        with self._transaction() as execute:
            row = execute(
                "SELECT model FROM basalt_models WHERE name = ? AND version = ?", str(name), wanted
            ).fetchone()
        if row is None:
            raise ParameterError(f"{name!r} has no version {wanted!r}: its latest are {versions[-10:]}")
        return saving.load(io.BytesIO(row[0]))

    def delete(self, name: str, version: str | int) -> None:
        """Remove one version for good. It may then be registered again."""
        key = _label(name, "name"), _label(version, "version")
        with self._transaction(writing=True) as execute:
            if not execute("DELETE FROM basalt_models WHERE name = ? AND version = ?", *key).rowcount:
                raise ParameterError(f"the registry has no version {key[1]!r} of {key[0]!r}")
