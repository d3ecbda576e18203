"""Reading and writing a module's variables as a dict of arrays."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend.tensor import StoredTensor
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.native.variable import Variable, read_all, write_all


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


def _as_mapping(weights: Any) -> Mapping[str, Any]:
    if isinstance(weights, Mapping):
        return weights
    if not isinstance(weights, str | os.PathLike):
        raise ParameterError(f"weights must be a dict of arrays or a safetensors file, not {type(weights).__name__}")
    try:
        return safetensors.numpy.load_file(weights)
    except (safetensors.SafetensorError, OSError, TypeError) as error:  # the last is for dtypes that NumPy lacks
        raise ParameterError(f"{os.fspath(weights)} cannot be read as safetensors: {error}") from error


def write(entries: Mapping[str, Entry], weights: Any) -> None:
    """Set every variable, or raise one error that lists each name that is missing, extra or misshapen."""
    weights = _as_mapping(weights)
    arrays = {
        name: dtypes.to_stored(weights[name], entry.tensors[0].dtype, name)
        for name, entry in entries.items()
        if entry.tensors and name in weights
    }
    covered = {variable for name in arrays for variable in entries[name].variables}
    missing = [name for name, entry in entries.items() if not covered.issuperset(entry.variables)]
    extra = [str(name) for name in weights if name not in entries]
    misshapen = [
        f"{name} is {entries[name].shape} but was given {array.shape}"
        for name, array in arrays.items()
        if array.shape != entries[name].shape
    ]
    if missing or extra or misshapen:
        faults = {"missing": missing, "extra": extra, "misshapen": misshapen}
        report = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in faults.items() if names)
        if misshapen and any(a.shape[::-1] == entries[name].shape != a.shape for name, a in arrays.items()):
            report += '. Some are transposed: check the layout, which is "torch" for weights from PyTorch'
        raise (ShapeError if misshapen else ParameterError)(f"the weights do not fit, so none was loaded. {report}")
    values: dict[Variable, Array] = {}
    given_as: dict[Variable, str] = {}
    for name, array in arrays.items():
        for variable, value in entries[name].parts(array).items():
            if variable in values and not np.array_equal(values[variable], value, equal_nan=True):
                raise ParameterError(f"{given_as[variable]} and {name} are one tensor, but were given different values")
            values[variable], given_as[variable] = value, name
    write_all(values)
