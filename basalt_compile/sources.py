"""Basalt's own files: the runtime's C, the templates, and a digest of all that decides what is generated."""

from __future__ import annotations

import functools
import hashlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries these two folders inside the package; a checkout has them beside it.
_RESOURCES = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
TEMPLATES, RUNTIME = _RESOURCES / "templates", _RESOURCES / "runtime_c"
_FIRST_IMPORT = time.time() - 1  # files have coarse clocks


@functools.cache
def runtime_file(name: str) -> str:
    """A file of runtime_c/."""
    return (RUNTIME / name).read_text(encoding="utf-8")


def amalgamate(*names: str, given: Iterable[str] = ()) -> str:
    """Files of runtime_c/ as one text. Each header is written out where it is first included, unless it is `given`."""
    seen = set(given)

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return re.sub(r'#include "(.+)"\n', lambda match: expand(match[1]), runtime_file(name))

    return "\n".join(map(expand, names))


@functools.cache
def _files() -> list[Path]:
    found = [*_PACKAGE.rglob("*.py"), *TEMPLATES.rglob("*.j2"), *RUNTIME.glob("*.[ch]")]
    return sorted(found, key=str)


@functools.cache
def digest() -> bytes | None:
    """What tells this Basalt from every other, or None if its files cannot."""
    if Path(__file__).suffix != ".py" or not are_as_imported():
        return None
    total = hashlib.sha256()
    for path in _files():
        content = path.read_bytes()
        total.update(f"{path.name} {len(content)}\n".encode() + content)
    return total.digest()


def are_as_imported() -> bool:
    """Whether the files are those that this process runs. An edit or an upgrade may have replaced them since."""
    try:
        return all(path.stat().st_ctime < _FIRST_IMPORT for path in _files())
    except OSError:
        return False
