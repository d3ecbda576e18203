"""The state: one block of the caller's, with all that an export writes. docs/export.md gives its format.

It begins with a directory, so that its bytes alone are enough to take it back into Python.
"""

from __future__ import annotations

import builtins
import hashlib
import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.passes.computation import Computation
from basalt_compile.program import variables_of
from basalt_compile.schedule.memory import ALIGNMENT, aligned

MAGIC, VERSION = b"BASALT-S", 2
# The magic, the version, functions, bytes in all, and a seal: 4 bytes of the directory's digest and the CRC-32 of all
# that follows. In format 1 the seal is 8 bytes of the digest, and nothing else differs.
HEADER = struct.Struct("<8sIIQ8s")
CHECKSUM_OFFSET = 28
FUNCTION = struct.Struct("<8sI")  # signature, variables; then each one's offset in units of ALIGNMENT, or 0


@dataclass(frozen=True)
class StateLayout:
    """Where each variable lies, after `directory`."""

    directory: bytes
    offsets: Mapping[Node, int]
    bytes: int
    first_format_header: builtins.bytes


def _byte_count(node: Node) -> int:
    assert isinstance(node.count, int)
    return node.count * node.dtype.itemsize


def _identified(computation: Computation) -> tuple[bytes, list[Node]]:
    """A signature by which a function knows itself in any process, and its variables in a fixed order."""
    variables = sorted(variables_of(computation), key=lambda node: node.name or "")
    facts = [[node.name, list(map(str, node.shape)), node.dtype.name] for node in (*computation.inputs, *variables)]
    return hashlib.sha256(json.dumps(facts).encode()).digest()[:8], variables


def lay_out(computations: Sequence[Computation], kept: Sequence[Node]) -> StateLayout:
    """The state that holds these variables."""
    if not kept:
        return StateLayout(b"", {}, 0, b"")
    functions = [_identified(computation) for computation in computations]
    end = aligned(HEADER.size + sum(FUNCTION.size + 4 * len(variables) for _, variables in functions))
    offsets = {}
    for node in kept:
        offsets[node], end = end, end + aligned(_byte_count(node))
    rows = b"".join(
        FUNCTION.pack(signature, len(variables))
        + struct.pack(f"<{len(variables)}I", *(offsets.get(node, 0) // ALIGNMENT for node in variables))
        for signature, variables in functions
    )
    digest = hashlib.sha256(rows).digest()
    header = HEADER.pack(MAGIC, VERSION, len(functions), end, digest[:4])
    return StateLayout(header + rows, offsets, end, HEADER.pack(MAGIC, 1, len(functions), end, digest[:8]))


def _directory(data: bytes, what: str) -> list[tuple[bytes, tuple[int, ...]]]:
    if len(data) < HEADER.size or not data.startswith(MAGIC):
        raise ParameterError(f"{what} is not the state of an export: write all NAME_STATE_BYTES of the state to it")
    _, version, functions, total, seal = HEADER.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise ParameterError(
            f"{what} is a state of format {version}, but this Basalt reads up to {VERSION}: upgrade it"
        )
    if len(data) != total:
        raise ParameterError(f"{what} has {len(data)} bytes, but its state has {total}: write the whole state, once")
    rows, position = [], HEADER.size
    try:
        for _ in range(functions):
            signature, count = FUNCTION.unpack_from(data, position)
            rows.append((signature, struct.unpack_from(f"<{count}I", data, position + FUNCTION.size)))
            position += FUNCTION.size + 4 * count
    except struct.error:
        rows = []
    digest = seal if version == 1 else seal[:4]
    if not rows or not hashlib.sha256(data[HEADER.size : position]).digest().startswith(digest):
        raise ParameterError(f"{what} is damaged: its directory does not match its digest")
    if version > 1 and int.from_bytes(seal[4:], "little") != zlib.crc32(memoryview(data)[HEADER.size :]):
        raise ParameterError(
            f"{what} does not match its checksum: it is damaged, or a C program wrote it without calling "
            "NAME_state_seal first"
        )
    return rows


def read(computation: Computation, data: bytes, what: str) -> dict[Node, Array]:
    """The values that a state holds for the variables of one of its export's functions."""
    signature, variables = _identified(computation)
    matches = {places for other, places in _directory(data, what) if other == signature}
    if not matches:
        raise ParameterError(
            f"{what} comes from the export of another function: the names, shapes or dtypes of the inputs, the "
            "parameters or the optimizer's state differ"
        )
    if len(matches) > 1:
        raise ParameterError(
            f"{what} holds the state of several functions that look like this one: give their inputs or their "
            "parameters different names before you export them"
        )
    return {
        node: np.frombuffer(data[start : start + _byte_count(node)], node.dtype).reshape(node.attrs["variable"].shape)
        for node, place in zip(variables, matches.pop(), strict=True)
        if (start := place * ALIGNMENT)
    }
