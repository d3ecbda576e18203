"""Writing an export into a folder that may hold other things: a user's files, and other exports."""

from __future__ import annotations

import os
import re
import tempfile
import zlib
from pathlib import Path

from basalt_compile.errors import ParameterError
from basalt_compile.exporting import files, weights
from basalt_compile.exporting.bundle import Bundle

_CHECKSUM = re.compile(rb" CRC ([0-9a-f]{8})\.")
# How the files that two exports may both want, such as CMakeLists.txt, README.md and NAME_test.c, name their own.
_OWNER = re.compile(rb'^(?:project\((\w+) C\)|# (\w+)|name=(\w+)|#include "(\w+)\.h")$', re.MULTILINE)


def _stamped(content: bytes | bytearray) -> bytes | bytearray:
    """A text with its own checksum after the notice, by which a later export knows that nobody has edited it."""
    if content.startswith(weights.MAGIC):
        return content
    notice = files.NOTICE.encode()
    return content.replace(notice, b"%s CRC %08x." % (notice, zlib.crc32(content)), 1)


def _generated_text(path: Path) -> bytes | None:
    """The content of a file that an export wrote; for weights, only their mark."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.readline(200)
        if start.startswith(weights.MAGIC):
            return weights.MAGIC
        return (start + file.read()).replace(b"\r\n", b"\n") if files.NOTICE.encode() in start else None


def _other_owner(path: Path, name: str) -> str | None:
    """The name of the export that wrote a file, if that is another."""
    found = _OWNER.search(_generated_text(path) or b"")
    owner = b"".join(found.groups(b"")).decode() if found else name
    return None if owner == name else owner


def _check_replaceable(path: Path, name: str) -> None:
    if not os.path.lexists(path):
        return
    if (text := _generated_text(path)) is None:
        raise ParameterError(f"the export would replace {path}, which no export wrote: choose another folder")
    if owner := _other_owner(path, name):
        raise ParameterError(f"the export would replace {path}, of the export {owner!r}: choose another name or folder")
    stamp = _CHECKSUM.search(text.partition(b"\n")[0])
    if stamp and int(stamp[1], 16) != zlib.crc32(text.replace(stamp[0], b"", 1)):
        raise ParameterError(f"the export would replace {path}, which has been edited: move it away, or delete it")


def write(bundle: Bundle, folder: Path) -> Path:
    """Write the files, and return the README's path. If any would replace what is not its to replace, none is written.

    In another export's folder, that one keeps CMakeLists.txt and README.md. An Arduino library shares with none.
    """
    name = bundle.name
    try:
        owned = any(_other_owner(folder / shared, name) for shared in files.folder_files(name, guest=False))
        guest = owned and not bundle.arduino
        contents = files.spell_out(bundle, guest=guest)
        for file in contents:
            _check_replaceable(folder / file, name)
        stale = [files.weights_file(name), *files.folder_files(name, guest=True)]
        stale = [file for file in stale if file not in contents and _generated_text(folder / file)]
        for file in stale:
            _check_replaceable(folder / file, name)
        folder.mkdir(parents=True, exist_ok=True)
        # All are written before any is put in place, so that a full disk leaves an earlier export whole.
        with tempfile.TemporaryDirectory(prefix=".export", dir=folder) as draft:
            for file, content in contents.items():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                Path(draft, Path(file).name).write_bytes(_stamped(content))
            for file in contents:
                Path(draft, Path(file).name).replace(folder / file)
        for file in stale:
            (folder / file).unlink()
    except OSError as error:
        raise ParameterError(f"cannot write the export to {folder}: {error.strerror}") from error
    return folder / files.folder_files(name, guest=guest)[1]
