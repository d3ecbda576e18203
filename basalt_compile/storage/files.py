"""Writing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from basalt_compile.errors import ParameterError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, with its permissions, once the block has ended and it is on the disk."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device must stay one
        with Path(path).open("wb") as file:
            yield file
        return
    target = Path(path).resolve()
    partial = target.parent / f".{target.name[:50]}.{secrets.token_hex(8)}.partial"
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_over_own(path: str | os.PathLike[str], text: str, what: str, mark: str) -> Path:
    """Write a text whole or not at all. A file in its way must be of its kind, with `mark` near its start, or empty."""
    target = Path(path)
    if target.is_file():
        with target.open("rb") as old:
            start = old.read(1024)
        if start and mark.encode() not in start:
            raise ParameterError(f"{target} is not {what}, so it is not replaced: choose another path, or delete it")
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
    return target
