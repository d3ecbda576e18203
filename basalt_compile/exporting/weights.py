"""The weights: one read-only block, with what is frozen and the first value of the state. See docs/export.md."""

from __future__ import annotations

import hashlib
import struct
import zlib

import numpy as np

from basalt_compile.graph.dtypes import Array
from basalt_compile.schedule.memory import aligned

MAGIC, VERSION = b"BASALT-W", 1
HEADER = struct.Struct("<8sIIQ32s8x")  # magic, version, CRC-32 of the rest, bytes in all, a digest of the export
MAX_EMBEDDED_BYTES = 1 << 20  # more would slow the C compiler, and would fit few microcontrollers


class Weights:
    """Collects arrays. Equal bytes are kept once, so functions share the weights that each has packed."""

    def __init__(self) -> None:
        self.data = bytearray(HEADER.size)
        self._offsets: dict[bytes, int] = {}

    def add(self, array: Array) -> int:
        """The offset of an array."""
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        key = hashlib.sha256(content).digest()
        if key not in self._offsets:
            self._offsets[key] = len(self.data)
            self.data += content
            self.data += bytes(aligned(len(content)) - len(content))
        return self._offsets[key]

    def sealed(self, code: str) -> bytearray:
        """The block, with a header that ties it to the code that reads it."""
        digest = hashlib.sha256(b"".join([code.encode(), *self._offsets])).digest()
        with memoryview(self.data) as view:
            HEADER.pack_into(view, 0, MAGIC, VERSION, zlib.crc32(view[HEADER.size :]), len(view), digest)
        return self.data
