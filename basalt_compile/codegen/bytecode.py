"""Keeping compiled templates between processes: compiling them is half of a small model's warm start."""

from __future__ import annotations

import contextlib
import hashlib

from jinja2.bccache import Bucket, BytecodeCache

from basalt_compile.folders import cache_folder, templates_folder


class CheckedBytecode(BytecodeCache):
    """Each file starts with a digest, since damaged bytecode can crash Python. A folder that fails only costs time."""

    def __init__(self, settings: bytes) -> None:
        self._settings = settings  # they shape the bytecode, but jinja2 checks only the template's source

    def _digest(self, code: bytes) -> bytes:
        return hashlib.sha256(self._settings + code).digest()

    def load_bytecode(self, bucket: Bucket) -> None:
        """Fill the bucket from its file, if that is whole."""
        with contextlib.suppress(OSError):
            data = (templates_folder() / bucket.key).read_bytes()
            if data[:32] == self._digest(data[32:]):
                bucket.bytecode_from_string(data[32:])

    def dump_bytecode(self, bucket: Bucket) -> None:
        """Write the bucket's file."""
        code = bucket.bytecode_to_string()
        with contextlib.suppress(OSError):
            for folder in (cache_folder(), templates_folder()):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (templates_folder() / bucket.key).write_bytes(self._digest(code) + code)
