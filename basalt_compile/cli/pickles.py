"""Models that are pickles, or hold any. Loading one runs code, so the user must have agreed to that."""

from __future__ import annotations

import io
import json
import zipfile
from pathlib import Path
from typing import Any

from basalt_compile.errors import ParameterError, import_extra

SUFFIXES = (".pkl", ".pickle", ".joblib")


def _refusal(path: Path) -> ParameterError:
    return ParameterError(
        f"{path} holds a pickle, and loading one runs whatever code is in it: if you trust the file, pass "
        "--run-pickled-code"
    )


def is_pickle(path: Path) -> bool:
    """Whether a file is named as a pickle is, or begins as one."""
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(1) == b"\x80"


def load(path: Path, *, trusted: bool) -> Any:
    """What pickle or joblib saved."""
    if not trusted:
        raise _refusal(path)
    joblib = import_extra("joblib", "sklearn")
    try:
        return joblib.load(path)
    except Exception as error:  # the file's code may raise anything
        raise ParameterError(f"{path} cannot be unpickled: {error!r}") from error


def check_program(path: Path, *, trusted: bool) -> None:
    """Refuse a .pt2 file from which PyTorch would unpickle more than tensors, unless it is trusted."""
    if trusted or not zipfile.is_zipfile(path):
        return
    torch = import_extra("torch", "torch")
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".pt") and member.file_size:
                    torch.load(io.BytesIO(archive.read(member)), weights_only=True)
                elif member.filename.endswith("_config.json"):
                    payloads = json.loads(archive.read(member))["config"].values()
                    if any(each["use_pickle"] or "obj_" in each["path_name"] for each in payloads):
                        raise ValueError("a weight or a constant is pickled")
    except zipfile.BadZipFile as error:
        raise ParameterError(f"{path} is damaged: {error}") from error
    except Exception as error:  # what cannot be seen to be plain is not loaded
        raise _refusal(path) from error
