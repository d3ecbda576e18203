"""Reading and writing a module's variables as a dict of arrays."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import StoredTensor, Tensor, derived
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.native.variable import Variable, read_all, write_all
from basalt_compile.ops import leaves, views

MARK = "basalt_layout"  # the name of an extra array, in a dict whose shapes do not tell its layout


class IncompatibleKeys(NamedTuple):
    """The names that a module has and the weights do not, and the other way round."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass(frozen=True, eq=False)
class Entry:
    """One array of a state dict: variables of one shape, each perhaps transposed, joined along the first axis.

    An entry of no variables is a name that is allowed and ignored.
    """

    tensors: tuple[StoredTensor, ...]
    transposed: bool = False

    @property
    def variables(self) -> list[Variable]:
        """Where the values are kept."""
        return [tensor._variable for tensor in self.tensors]

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        shape = self.variables[0].shape[:: -1 if self.transposed else 1]
        return shape if len(self.tensors) == 1 else (shape[0] * len(self.tensors), *shape[1:])

    def joined(self, values: Mapping[Variable, Array]) -> Array:
        """The array. It is contiguous, since safetensors writes memory as it lies, whatever the strides."""
        parts = [values[variable].T if self.transposed else values[variable] for variable in self.variables]
        return np.array(parts, order="C").reshape(self.shape)

    def parts(self, array: Array) -> dict[Variable, Array]:
        """Each variable's share of the array."""
        pieces = [array] if len(self.tensors) == 1 else np.split(array, len(self.tensors))
        return {v: piece.T if self.transposed else piece for v, piece in zip(self.variables, pieces, strict=True)}


def tied_to(weight: Tensor) -> StoredTensor | None:
    """The variable of which a tensor is the transpose, if it is that."""
    source = derived(weight._node.inputs[0]) if weight._node.op is views.TRANSPOSE and weight.ndim == 2 else None
    return source if isinstance(source, StoredTensor) else None


def transposed(name: str, weight: Tensor) -> dict[str, Entry]:
    """PyTorch's entry for a dense weight, which may be tied to another's transpose. A computed weight has none."""
    if isinstance(weight, StoredTensor):
        return {name: Entry((weight,), transposed=True)}
    return {} if (source := tied_to(weight)) is None else {name: Entry((source,))}


def is_torch(layout: str) -> bool:
    """Whether a layout is PyTorch's rather than Basalt's."""
    if layout not in ("basalt", "torch"):
        raise ParameterError(f"layout must be 'basalt' or 'torch', not {layout!r}")
    return layout == "torch"


def read(entries: Mapping[str, Entry]) -> dict[str, Array]:
    """The arrays of these entries."""
    variables = list(dict.fromkeys(variable for entry in entries.values() for variable in entry.variables))
    values = dict(zip(variables, read_all(variables), strict=True))
    return {name: entry.joined(values) for name, entry in entries.items() if entry.tensors}


def _read_otherwise(arrays: Mapping[str, Array], torch: Mapping[str, Entry]) -> list[str]:
    """If PyTorch's entries fit these arrays too, the names of those that they would transpose."""
    if any(name not in torch or array.shape != torch[name].shape for name, array in arrays.items()):
        return []
    return [name for name, array in arrays.items() if torch[name].transposed and array.size > 1]


def marked(arrays: dict[str, Array], torch: Mapping[str, Entry]) -> dict[str, Array]:
    """Arrays in Basalt's layout, with a mark if they could be taken for PyTorch's. An array survives any file."""
    return arrays | {MARK: np.ones(1, np.float32)} if _read_otherwise(arrays, torch) else arrays


def _weights_in(graph: Graph, entries: Mapping[str, Entry]) -> dict[str, Array]:
    """A graph's parameters, and those of its states that the entries ask for, under the entries' names.

    A graph knows a variable by its path in the outermost module, and so does a part of that module.
    """
    named: dict[str, list[Node]] = {}
    for node in walk.ordered(graph._output_nodes):
        if leaves.is_variable(node) and node.name:
            named.setdefault(node.name, []).append(node)
    chosen = {}
    for name, entry in entries.items():
        own = entry.tensors[0].name if len(entry.tensors) == 1 else None
        nodes = named.get(str(own), named.get(name, []))
        if len(nodes) > 1:
            raise ParameterError(
                f"the graph has {len(nodes)} variables called {nodes[0].name}, so nothing was loaded. For distinct "
                "names, hold all layers in one module, and append to an nn.ModuleList and not to a list"
            )
        if nodes:
            chosen[name] = nodes[0]
    taken = set(chosen.values())
    rest = {name: node for name, (node, *_) in named.items() if node.op is leaves.PARAMETER and node not in taken}
    variables = {name: node.attrs["variable"] for name, node in (rest | chosen).items()}
    arrays = dict(zip(variables, read_all(list(variables.values())), strict=True))
    return arrays | ({MARK: np.ones(1)} if any(each.role == "dense" for each in variables.values()) else {})


def _as_mapping(weights: Any, entries: Mapping[str, Entry]) -> Mapping[str, Any]:
    if isinstance(weights, Mapping):
        return weights
    if isinstance(graph := getattr(weights, "graph", weights), Graph):
        return _weights_in(graph, entries)
    if not isinstance(weights, str | os.PathLike):
        raise ParameterError(
            f"weights must be a dict of arrays, a safetensors file, a Graph or a Function, not {type(weights).__name__}"
        )
    try:
        return safetensors.numpy.load_file(weights)
    except Exception as error:  # which kind, for a dtype or a shape that NumPy lacks, depends on the versions
        raise ParameterError(f"{os.fspath(weights)} cannot be read as safetensors: {error}") from error


def write(
    entries: Mapping[str, Entry], weights: Any, rival: Mapping[str, Entry] | None, strict: bool
) -> IncompatibleKeys:
    """Set every variable, or raise one error that lists each name that is missing, extra or misshapen.

    `rival` is PyTorch's entries, if the caller has not said that the weights are in Basalt's layout.
    """
    weights = _as_mapping(weights, entries)
    marks = [name for name in weights if name not in entries and str(name).endswith(MARK)]
    arrays = {
        name: dtypes.to_stored(weights[name], entry.tensors[0].dtype, name)
        for name, entry in entries.items()
        if entry.tensors and name in weights
    }
    covered = {variable for name in arrays for variable in entries[name].variables}
    missing = [name for name, entry in entries.items() if not covered.issuperset(entry.variables)]
    extra = [str(name) for name in weights if name not in entries and name not in marks]
    misshapen = [
        f"{name} is {entries[name].shape} but was given {array.shape}"
        for name, array in arrays.items()
        if array.shape != entries[name].shape
    ]
    faults = ({"missing": missing, "extra": extra} if strict else {}) | {"misshapen": misshapen}
    if any(faults.values()):
        report = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in faults.items() if names)
        if misshapen and any(a.shape[::-1] == entries[name].shape != a.shape for name, a in arrays.items()):
            report += '. Some are transposed: check the layout, which is "torch" for weights from PyTorch'
        raise (ShapeError if misshapen else ParameterError)(f"the weights do not fit, so none was loaded. {report}")
    for name in _read_otherwise(arrays, rival) if rival else ():
        vouched = marks and isinstance(weights[name], np.ndarray)  # a mark says nothing of a tensor put in later
        if not vouched and not np.array_equal(arrays[name], arrays[name].T):
            raise ParameterError(
                f'{name} is square, so its layout cannot be told, and nothing was loaded: pass layout="torch" for '
                'weights from PyTorch, which are [out, in], or layout="basalt" for those that are [in, out]'
            )
    values: dict[Variable, Array] = {}
    given_as: dict[Variable, str] = {}
    for name, array in arrays.items():
        for variable, value in entries[name].parts(array).items():
            if variable in values and not np.array_equal(values[variable], value, equal_nan=True):
                raise ParameterError(f"{given_as[variable]} and {name} are one tensor, but were given different values")
            values[variable], given_as[variable] = value, name
    write_all(values)
    return IncompatibleKeys(missing, extra)
