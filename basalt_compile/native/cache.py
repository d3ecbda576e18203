"""The disk cache. An entry is a folder of the source, the library and the library's digest, published by one rename.

Or else it holds only a manifest, which names such an entry.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from basalt_compile.errors import CompileError
from basalt_compile.folders import cache_folder, read_sealed, write_sealed
from basalt_compile.native.toolchain import Toolchain, toolchain

MAX_BYTES = 1 << 30
SOURCE, LIBRARY, DIGEST, MANIFEST = "program.c", "library.so", "digest", "manifest"
_BUILDS_BETWEEN_PRUNINGS = 64
_ABANDONED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Entry:
    """A folder of the cache."""

    path: Path
    bytes: int
    used: float


def entries() -> list[Entry]:
    """What the cache holds, the most recently used first. Other files in its folder are none of its business."""
    found = []
    for path in cache_folder().glob("*"):
        if re.fullmatch(r"[0-9a-f]{40}(\.\w+\.building)?", path.name):
            with contextlib.suppress(OSError):  # another process may be removing it
                found.append(Entry(path, sum(file.stat().st_size for file in path.iterdir()), path.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.used)


def prune(max_bytes: int = MAX_BYTES) -> None:
    """Remove the least recently used entries beyond a size, and what killed processes left half built."""
    total = 0
    for entry in entries():
        total += entry.bytes
        if (time.time() - entry.used > _ABANDONED_SECONDS) if entry.path.suffix else total > max_bytes:
            shutil.rmtree(entry.path, ignore_errors=True)


def _prune_by_chance(name: str) -> None:
    if int(name, 16) % _BUILDS_BETWEEN_PRUNINGS == 0:  # so that short processes share the work
        prune()


def _digest(entry: Path) -> bytes:
    return hashlib.sha256((entry / LIBRARY).read_bytes()).hexdigest().encode()


def _is_whole(entry: Path) -> bool:
    try:
        return (entry / DIGEST).read_bytes() == _digest(entry)
    except OSError:
        return False


def _publish(entry: Path, source: str, units: Sequence[str], compiler: Toolchain) -> None:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".building", f"{entry.name}.", entry.parent) as folder:
        draft = Path(folder, "entry")
        draft.mkdir()
        compiler.build(units, draft / LIBRARY)
        (draft / SOURCE).write_text(source, encoding="utf-8")
        (draft / DIGEST).write_bytes(_digest(draft))
        try:
            draft.rename(entry)
        except OSError:
            # The entry exists: it is damaged, or another process got there first. Each file is replaced in one step.
            if not _is_whole(entry):
                for name in (SOURCE, LIBRARY, DIGEST):
                    (draft / name).replace(entry / name)


def _note_use(entry: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(entry)


def find(name: str) -> Path | None:
    """The entry with this name, if its library is there and whole."""
    if not _is_whole(entry := cache_folder() / name):
        return None
    _note_use(entry)
    return entry


def read_manifest(name: str) -> bytes | None:
    """What `write_manifest` was given, if it is still there and whole."""
    _note_use(entry := cache_folder() / name)
    return read_sealed(entry / MANIFEST, name.encode())


def write_manifest(name: str, content: bytes) -> None:
    """Keep a manifest, if the cache can be written."""
    _prune_by_chance(name)
    write_sealed(cache_folder() / name / MANIFEST, name.encode(), content)


def build(source: str, units: Callable[[], Sequence[str]] | None = None) -> Path:
    """The entry for a program, compiled if need be. `units` gives the same program as several files."""
    compiler = toolchain()
    entry = cache_folder() / hashlib.sha256(repr((compiler.command, compiler.macros, source)).encode()).hexdigest()[:40]
    if find(entry.name):
        return entry
    try:
        _prune_by_chance(entry.name)
        _publish(entry, source, units() if units else [source], compiler)
    except OSError as error:
        advice = "set BASALT_CACHE_DIR to a folder that you can write to"
        raise CompileError(f"cannot write to the cache in {entry.parent} ({error.strerror}): {advice}") from error
    return entry
