"""Writing an export into a folder that may hold other things."""

from __future__ import annotations

import tempfile
from pathlib import Path

from basalt_compile.errors import ParameterError
from basalt_compile.exporting import files, weights
from basalt_compile.exporting.bundle import Bundle


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.readline(100)
    return start.startswith(weights.MAGIC) or files.MARK.encode() in start


def write(bundle: Bundle, folder: Path) -> None:
    """Write the files. Those of an earlier export are replaced; if any other is in the way, nothing is written."""
    contents = files.spell_out(bundle)
    try:
        for path in (folder / name for name in contents):
            if path.exists() and not _is_ours(path):
                raise ParameterError(f"the export would replace {path}, which no export wrote: choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        # All are written before any is put in place, so that a full disk leaves an earlier export whole.
        with tempfile.TemporaryDirectory(prefix=".export", dir=folder) as draft:
            for name, content in contents.items():
                Path(draft, name).write_bytes(content)
            for name in contents:
                Path(draft, name).replace(folder / name)
        if bundle.embedded and _is_ours(stale := folder / files.weights_file(bundle.name)):
            stale.unlink()
    except OSError as error:
        raise ParameterError(f"cannot write the export to {folder}: {error.strerror}") from error
