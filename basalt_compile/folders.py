"""Where Basalt keeps files of its own."""

from __future__ import annotations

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
