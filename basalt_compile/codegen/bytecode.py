"""Keeping compiled templates between processes, since compiling them takes longer than a small model's passes."""

from __future__ import annotations

from jinja2.bccache import Bucket, BytecodeCache

from basalt_compile.folders import read_sealed, templates_folder, write_sealed


class CheckedBytecode(BytecodeCache):
    """Each file is sealed, since damaged bytecode can crash Python."""

    def __init__(self, settings: bytes) -> None:
        self._settings = settings  # they shape the bytecode, but jinja2 checks only the template's source

    def load_bytecode(self, bucket: Bucket) -> None:
        """Fill the bucket from its file, if that is whole."""
        if code := read_sealed(templates_folder() / bucket.key, self._settings):
            bucket.bytecode_from_string(code)

    def dump_bytecode(self, bucket: Bucket) -> None:
        """Write the bucket's file."""
        write_sealed(templates_folder() / bucket.key, self._settings, bucket.bytecode_to_string())
