"""The state: one block of the caller's, with all that an export writes. docs/export.md gives its format.

It begins with a directory, so that its bytes alone are enough to take it back into Python.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.passes.computation import Computation
from basalt_compile.program import variables_of
from basalt_compile.schedule.memory import ALIGNMENT, aligned

MAGIC, VERSION = b"BASALT-S", 1
HEADER = struct.Struct("<8sIIQ8s")  # magic, version, functions, bytes in all, a digest of the directory
FUNCTION = struct.Struct("<8sI")  # signature, variables; then each one's offset in units of ALIGNMENT, or 0


@dataclass(frozen=True)
class StateLayout:
    """Where each variable lies, after `directory`."""

    directory: bytes
    offsets: Mapping[Node, int]
    bytes: int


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
        return StateLayout(b"", {}, 0)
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
    header = HEADER.pack(MAGIC, VERSION, len(functions), end, hashlib.sha256(rows).digest()[:8])
    return StateLayout(header + rows, offsets, end)


def _directory(data: bytes, what: str) -> list[tuple[bytes, tuple[int, ...]]]:
    if len(data) < HEADER.size or not data.startswith(MAGIC):
        raise ParameterError(f"{what} is not the state of an export: write all NAME_STATE_BYTES of the state to it")
    _, version, functions, total, digest = HEADER.unpack_from(data)
    if version != VERSION:
        raise ParameterError(f"{what} is a state of format {version}, but this Basalt reads {VERSION}: upgrade it")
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
    if not rows or hashlib.sha256(data[HEADER.size : position]).digest()[:8] != digest:
        raise ParameterError(f"{what} is damaged: its directory does not match its digest")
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
