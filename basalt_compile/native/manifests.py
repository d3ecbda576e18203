"""What a call needs to know of its program. It is cached by computation, so a warm start runs no pass.

The key covers all that the C depends on: the graph with the bits of its constants, the options, the tables that users
may extend, the compiler, and Basalt's own files. What cannot be covered, such as a user's primitive, gets no key.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from basalt_compile import ops, sources
from basalt_compile.graph import sizes, walk
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Requirement, Shape
from basalt_compile.graph.sizes import Size, Symbolic
from basalt_compile.native import cache
from basalt_compile.native.cpus import usable_cpus
from basalt_compile.native.toolchain import toolchain
from basalt_compile.native.variable import Variable
from basalt_compile.ops.leaves import Data
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.targets import FEATURES
from basalt_compile.targets.microkernels import MICROKERNELS, WEIGHT_FORMATS

LARGE_CONSTANT = 1 << 18  # bytes, from which hashing is worth a thread
_TRUSTED_PACKAGES = ("basalt_compile", "builtins", "copyreg", "ml_dtypes", "numpy")


class Slot(NamedTuple):
    """An entry of the routines' `stored` table."""

    content: Variable | Data | int  # or the bytes of a value that `prepare` computes
    written: bool  # by a call
    source: bool  # of what `prepare` computes


class Workspace(NamedTuple):
    """A routine's temporaries, from the lowest up: the bytes of each, and the numbers of those just below it."""

    temporaries: Sequence[tuple[Size, Sequence[int]]]
    alignment: int

    def bytes(self, dims: Mapping[str, int]) -> int:
        """Its size for these dimensions."""
        value_of = sizes.evaluator(dims)
        lengths = {size: max(value_of(size), 0) for size in {size for size, _ in self.temporaries}}
        ends: list[int] = []
        for size, below in self.temporaries:
            end = max((ends[other] for other in below), default=0) + lengths[size]
            ends.append(end + -end % self.alignment)
        return max(ends, default=0)


@dataclass(frozen=True)
class Manifest:
    """A program's interface. It holds plain data, sizes, variables and constants: nothing of a graph or a schedule."""

    entry: str  # the library's, in the cache
    dimensions: Sequence[str]
    found: Sequence[tuple[str, Size | None]]  # the sizes that depend on data, in their order, each with any bound
    requirements: Sequence[Requirement]
    checks: Sequence[tuple[int, str]]  # the code and the message of each
    outputs: Sequence[tuple[Shape, DType]]
    varying: Sequence[tuple[Shape, DType]]  # the tensors whose sizes a call decides
    slots: Sequence[Slot]
    workspace: Workspace
    prepare_bytes: int | None  # the workspace of `prepare`, if there is one


class _Spelling(pickle.Pickler):
    """Writes a computation as bytes that only an equal one has. They are never read back."""

    def __init__(self, file: io.BytesIO, nodes: Sequence[Node]) -> None:
        super().__init__(file)
        self.fast = True  # with no memo, so that equal values are written alike whether or not they are one object
        self._numbers: dict[Node | Symbolic, int] = {node: index for index, node in enumerate(nodes)}
        self.stored: dict[Variable | Data, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Node):
            return Node, (self._numbers[value],)
        if isinstance(value, Symbolic):
            if value in self._numbers:
                return Symbolic, (self._numbers[value],)
            self._numbers[value] = len(self._numbers)
        elif isinstance(value, Data):
            return Data, (self.stored.setdefault(value, len(self.stored)),)
        elif isinstance(value, Variable):
            return Variable, (self.stored.setdefault(value, len(self.stored)), value.name, value.shape, value.dtype)
        elif isinstance(value, np.dtype):
            return np.dtype, (value.type,)
        elif isinstance(value, type | FunctionType) and value.__module__.partition(".")[0] not in _TRUSTED_PACKAGES:
            raise pickle.PicklingError(f"{value} may mean something else in another process")
        return NotImplemented


def _digests(constants: Sequence[Data]) -> list[bytes]:
    if large := [data for data in constants if data.array.nbytes >= LARGE_CONSTANT]:
        with ThreadPoolExecutor(usable_cpus()) as pool:
            list(pool.map(Data.digest, sorted(large, key=lambda data: -data.array.nbytes)))
    return [data.digest() for data in constants]


@dataclass(frozen=True)
class Key:
    """Where a computation's manifest is cached. That refers to the computation's variables and constants by number."""

    name: str
    stored: Mapping[Variable | Data, int]

    @staticmethod
    def of(computation: Computation, options: Options, flush: bool) -> Key | None:
        """The key, if this computation can have one."""
        variables = (variable for variable, _ in computation.updates)
        nodes = walk.ordered([*computation.inputs, *computation.roots, *variables])
        if options.verify or not ops.BUILT_IN.issuperset(node.op for node in nodes):
            return None
        spelling = _Spelling(text := io.BytesIO(), nodes)
        volatile = [node for node in nodes if node in options.volatile]
        try:
            if (own := sources.digest()) is None:
                return None
            spelling.dump((own, sys.version, np.__version__, toolchain(), FEATURES, MICROKERNELS, WEIGHT_FORMATS))
            spelling.dump((dataclasses.replace(options, skipped=frozenset(), volatile=frozenset()), flush))
            spelling.dump((sorted(options.skipped), volatile, computation))
            spelling.dump([(node.op.name, node.inputs, sorted(node.attrs.items())) for node in nodes])
        except (pickle.PicklingError, OSError, RecursionError, AttributeError, KeyError, TypeError, ValueError):
            return None
        spelling.dump(_digests([each for each in spelling.stored if isinstance(each, Data)]))
        return Key(hashlib.sha256(text.getvalue()).hexdigest()[:40], spelling.stored)

    def recall(self) -> Manifest | None:
        """The manifest, if the cache has both it and its library whole."""
        if (content := cache.read_manifest(self.name)) is None:
            return None
        stored = list(self.stored)

        class Reader(pickle.Unpickler):
            def persistent_load(self, number: int) -> Variable | Data:
                return stored[number]

        manifest: Manifest = Reader(io.BytesIO(content)).load()
        return manifest if cache.find(manifest.entry) else None

    def remember(self, manifest: Manifest) -> None:
        """Put the manifest in the cache, unless the key's files are no longer those that made it."""
        stored = self.stored

        class Writer(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return stored.get(value) if isinstance(value, Variable | Data) else None

        if sources.are_as_imported():
            Writer(content := io.BytesIO()).dump(manifest)
            cache.write_manifest(self.name, content.getvalue())
