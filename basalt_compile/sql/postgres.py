"""Reading a query's rows from PostgreSQL: a server-side cursor, and arrays taken straight from the binary format."""

from __future__ import annotations

import contextlib
import functools
import math
import struct
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import psycopg
from psycopg.adapt import Loader, PyFormat, Transformer
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import tuple_row

from basalt_compile.errors import ParameterError
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.sql.columns import Column

_TYPES = psycopg.postgres.types
_FIXED_WIDTH = {"bool": "?", "int2": "i2", "int4": "i4", "int8": "i8", "float4": "f4", "float8": "f8"}
_SCALARS = {_TYPES[name].oid: np.dtype(code) for name, code in {**_FIXED_WIDTH, "numeric": "f8"}.items()}
_ARRAYS = {_TYPES[name].array_oid: np.dtype(code) for name, code in _FIXED_WIDTH.items()}
_VECTORS: dict[str, DType] = {"vector": np.dtype("f4"), "halfvec": np.dtype("f2")}  # pgvector's types


class _Undecoded(Loader):
    format = Format.BINARY

    def load(self, data: Any) -> bytes:
        return bytes(data)


def _decode_arrays(dtype: DType, values: Sequence[bytes | None]) -> Array | None:
    """Arrays with equal headers and no NULL, as one strided copy.

    An array is its rank, a flag for NULLs and its element type; a length and a lower bound for each axis; then each
    element behind its size in bytes. All of it is big-endian, and all but the elements are int32.
    """
    if values[0] is None:
        return None
    rank, has_nulls = struct.unpack_from(">ii", values[0])
    header = values[0][: 12 + 8 * rank]
    alike = [value for value in values if value is not None and value.startswith(header)]
    if has_nulls or not rank or len(alike) < len(values):
        return None
    shape = struct.unpack_from(f">{2 * rank}i", header, 12)[::2]
    element = np.dtype([("size", ">i4"), ("value", dtype.newbyteorder(">"))])
    row = np.dtype([("header", f"V{len(header)}"), ("elements", element, (math.prod(shape),))])
    return np.frombuffer(b"".join(alike), row)["elements"]["value"].astype(dtype).reshape(len(values), *shape)


def _column(described: Any, vectors: Mapping[int, DType]) -> Column:
    name, oid = described.name, described.type_code
    if oid in _SCALARS:
        return Column(name, _SCALARS[oid])
    if oid in _ARRAYS:
        as_lists = Transformer().get_loader(oid, Format.BINARY).load
        return Column(name, _ARRAYS[oid], True, as_lists, functools.partial(_decode_arrays, _ARRAYS[oid]))
    if oid == _TYPES["numeric"].array_oid:
        return Column(name, np.dtype("f8"), True)
    if oid in vectors:  # its length and a spare field, each int16, and then big-endian floats
        return Column(name, vectors[oid], True, lambda data: np.frombuffer(data, vectors[oid].newbyteorder(">"), -1, 4))
    kind = known.name + "[]" * (oid == known.array_oid) if (known := _TYPES.get(oid)) else f"the type with OID {oid}"
    raise ParameterError(
        f"the column {name!r} is {kind}, but only numbers and their arrays can be read: cast it, or leave it out"
    )


def _adapted(params: Any, cursor: Any) -> Any:
    """NumPy's arrays and numbers as Python's, unless an adapter for them, such as pgvector's, is registered."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            try:
                cursor.adapters.get_dumper(type(value), PyFormat.AUTO)
            except psycopg.ProgrammingError:
                return value.tolist()
        return value

    return {name: plain(params[name]) for name in params} if isinstance(params, Mapping) else [*map(plain, params)]


def _close(connection: Any, cursor: Any) -> None:
    if connection.info.transaction_status in (TransactionStatus.IDLE, TransactionStatus.INTRANS):
        # A rollback may have taken the cursor already; the savepoint keeps that from spoiling the caller's transaction.
        with contextlib.suppress(psycopg.errors.InvalidCursorName), connection.transaction():
            cursor.close()
    else:
        cursor.close()


@contextlib.contextmanager
def open_cursor(connection: Any, query: Any, params: Any) -> Iterator[tuple[Any, list[Column]]]:
    """A server-side cursor over the query, and its columns. It never commits or rolls back the caller's work."""
    with connection.cursor(row_factory=tuple_row) as catalog:
        catalog.execute("SELECT oid, typname FROM pg_catalog.pg_type WHERE typname IN ('vector', 'halfvec')")
        vectors = {oid: _VECTORS[name] for oid, name in catalog}
    # WITH HOLD lets the cursor work under autocommit, and outlive a commit in the middle of an epoch.
    cursor = connection.cursor(f"basalt_{uuid.uuid4().hex}", binary=True, row_factory=tuple_row, withhold=True)
    for oid in (*_ARRAYS, *vectors):
        cursor.adapters.register_loader(oid, _Undecoded)
    try:
        cursor.execute(query, _adapted(params, cursor) or None)  # with None, a % in the query is not a placeholder
        yield cursor, [_column(described, vectors) for described in cursor.description or ()]
    finally:
        _close(connection, cursor)
