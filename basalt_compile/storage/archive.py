"""The zip that holds a model: a JSON document, its arrays as safetensors, and the checksums of both."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.rules import DamageError, expect
from basalt_compile.storage.checks import field

FORMAT, VERSION = "basalt", 1
DOCUMENT, ARRAYS, CHECKSUMS = "model.json", "arrays.safetensors", "SHA256SUMS"
MAX_DOCUMENT_BYTES = 2**28
# Basalt compresses nothing, but a user's zip tool may. A member may unpack to this much, and no more.
MAX_EXPANSION, FREE_EXPANSION_BYTES = 100, 2**26

_DTYPES = {
    name.replace("float", "f").replace("uint", "u").replace("int", "i").upper(): dtype  # BF16, U8, I64, BOOL...
    for name, dtype in dtypes.SUPPORTED.items()
}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)


def _checksums(members: Mapping[str, bytes]) -> bytes:
    return "".join(f"{hashlib.sha256(members[name]).hexdigest()}  {name}\n" for name in (DOCUMENT, ARRAYS)).encode()


def write(file: BinaryIO, document: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Write an archive. The same model always gives the same bytes."""
    members = {
        DOCUMENT: json.dumps({"format": FORMAT, "version": VERSION, **document}, separators=(",", ":")).encode(),
        ARRAYS: safetensors.numpy.save({key: np.require(array, requirements="C") for key, array in arrays.items()}),
    }
    if len(members[DOCUMENT]) > MAX_DOCUMENT_BYTES:
        raise UnsupportedError(f"the model's graph is over the limit of {MAX_DOCUMENT_BYTES} bytes of JSON")
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in {**members, CHECKSUMS: _checksums(members)}.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content)


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    expect(name in archive.namelist(), f"it has no {name}")
    entry = archive.getinfo(name)
    expect(entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED), f"{name} has an unknown compression")
    expect(entry.file_size <= limit, f"{name} would unpack to {entry.file_size} bytes, over the limit of {limit}")
    with archive.open(entry) as member:
        return member.read(entry.file_size + 1)  # a bounded read, since the size may be a lie


def _members(content: bytes) -> dict[str, bytes]:
    limit = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * len(content))
    limits = {DOCUMENT: min(limit, MAX_DOCUMENT_BYTES), ARRAYS: limit, CHECKSUMS: 2**12}
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {name: _member(archive, name, most) for name, most in limits.items()}
    except _ZIP_ERRORS as error:
        raise DamageError(f"it is cut short, or is not a whole zip archive ({error})") from error


def _array(entry: Mapping[str, Any]) -> Array:
    """What `safetensors.numpy.load` would give, if it knew bfloat16."""
    expect(entry["dtype"] in _DTYPES, f"an array is {entry['dtype']}")
    array = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]].newbyteorder("<")).reshape(entry["shape"])
    expect(array.dtype != dtypes.BOOL or array.view(np.uint8).max(initial=0) <= 1, "a bool is neither 0 nor 1")
    return np.require(array, dtypes.as_dtype(array.dtype), ("C", "A"))


def read(content: bytes) -> tuple[dict[str, Any], dict[str, Array]]:
    """The document and the arrays of an archive that is whole, and of a version that is known."""
    members = _members(content)
    expect(members[CHECKSUMS] == _checksums(members), "its checksums do not match its contents")
    try:
        document = json.loads(members[DOCUMENT])
        expect(field(document, "format", str) == FORMAT, "it is of another format")
        if (version := field(document, "version", int)) > VERSION:
            raise UnsupportedError(
                f"the model is of format version {version}, and this Basalt reads up to {VERSION}: upgrade Basalt"
            )
        expect(version >= 1, f"there is no format version {version}")
        entries = safetensors.deserialize(members.pop(ARRAYS))  # type: ignore[no-untyped-call]
        arrays = {key: _array(entry) for key, entry in entries}
    except (ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise DamageError(f"its contents cannot be parsed ({error})") from error
    return document, arrays
