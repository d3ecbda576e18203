"""Where Basalt keeps files of its own."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from basalt_compile.errors import CompileError


def cache_folder() -> Path:
    """Where compiled programs are kept."""
    try:
        return Path(os.environ.get("BASALT_CACHE_DIR") or platformdirs.user_cache_dir("basalt")).expanduser().absolute()
    except RuntimeError as error:
        raise CompileError("there is no home folder to keep compiled code in: set BASALT_CACHE_DIR") from error


def templates_folder() -> Path:
    """Where compiled templates are kept."""
    return cache_folder() / "jinja2-bytecode"


def read_sealed(path: Path, seal: bytes) -> bytes | None:
    """What `write_sealed` wrote with this seal, if the file is there and whole."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return data[32:] if data[:32] == hashlib.sha256(seal + data[32:]).digest() else None


def write_sealed(path: Path, seal: bytes, content: bytes) -> None:
    """Write a file, behind a digest, into a folder of the cache. It only saves time, so a failure is no error."""
    with contextlib.suppress(OSError):
        for folder in (cache_folder(), path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(seal + content).digest() + content)
