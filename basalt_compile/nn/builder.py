"""Models whose layers form a graph, described by name."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from basalt_compile.errors import BasaltError, GraphError, ParameterError, ShapeError
from basalt_compile.frontend import functions
from basalt_compile.frontend.graph import in_order
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import shapes
from basalt_compile.nn.module import Module


@dataclass(frozen=True)
class _Vertex:
    name: str
    layer: Callable[..., Any]
    inputs: tuple[str, ...]


class Add(Module):
    """The sum of its inputs."""

    def forward(self, *tensors: Tensor) -> Any:
        """Apply the vertex."""
        return functools.reduce(operator.add, tensors)


class Merge(Module):
    """Its inputs, joined along an axis."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = shapes.as_integer(axis, "a merge's axis")

    def forward(self, *tensors: Tensor) -> Any:
        """Apply the vertex."""
        return functions.concatenate(tensors, self.axis)


class Subset(Module):
    """Its input's positions from `start` up to, but not including, `stop` along an axis."""

    def __init__(self, start: int, stop: int, axis: int = -1) -> None:
        self.start, self.stop, self.axis = (
            shapes.as_integer(n, "a subset's bound or axis") for n in (start, stop, axis)
        )
        if not 0 <= self.start < self.stop:
            raise ParameterError(f"a subset needs 0 <= start < stop, but was given {start} and {stop}")

    def forward(self, x: Tensor) -> Tensor:
        """Apply the vertex."""
        axis = shapes.as_axis(self.axis, x.ndim, "a subset")
        if isinstance(length := x.shape[axis], int) and length < self.stop:
            raise ShapeError(f"the subset stops at {self.stop}, but axis {axis} of {x.shape} is shorter")
        return x[(slice(None),) * axis + (slice(self.start, self.stop),)]


class GraphModule(Module):
    """What a `GraphBuilder` builds. Call it by position or by name; `model[name]` is one of its layers."""

    def __init__(self, inputs: Sequence[str], vertices: Sequence[_Vertex], outputs: Sequence[str]) -> None:
        self._inputs, self._vertices, self._outputs = tuple(inputs), tuple(vertices), tuple(outputs)
        for name, layer in self._attributes().items():
            self._adopt(name, layer)

    def _attributes(self) -> Mapping[str, Any]:
        # Layers are not attributes, since their names may be any text, "forward" included.
        return {vertex.name: vertex.layer for vertex in self._vertices}

    def __getitem__(self, name: str) -> Any:
        return self._attributes()[name]

    def forward(self, /, *tensors: Tensor, **named: Tensor) -> Any:
        """One output as a tensor, and several as a tuple."""
        values = dict(zip(self._inputs, in_order(self._inputs, tensors, named), strict=True))
        for vertex in self._vertices:
            try:
                values[vertex.name] = vertex.layer(*(values[name] for name in vertex.inputs))
            except BasaltError as error:
                raise BasaltError.from_status(error.code, f"in the node {vertex.name!r}: {error}") from error
        results = tuple(values[name] for name in self._outputs)
        return results[0] if len(results) == 1 else results


def _names(names: Sequence[Any]) -> tuple[str, ...]:
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise ParameterError(f"a node's name must be a string that is not blank, not {name!r}")
    return tuple(names)


class GraphBuilder:
    """Collects named inputs, layers and outputs, in any order. Every method but `build` returns the builder."""

    def __init__(self) -> None:
        self._inputs: list[str] = []
        self._vertices: list[_Vertex] = []
        self._outputs: tuple[str, ...] = ()

    def add_inputs(self, *names: str) -> Self:
        """Name inputs, in the order in which a call gives them."""
        self._inputs += _names(names)
        return self

    def add_layer(self, name: str, module: Callable[..., Any], *inputs: str) -> Self:
        """Apply a module, or any function of tensors, to the named nodes."""
        _names([name, *inputs])
        if not callable(module) or isinstance(module, type):
            raise ParameterError(f"the node {name!r} needs a layer, such as nn.ReLU(), not {module!r}")
        self._vertices.append(_Vertex(name, module, inputs))
        return self

    def add_add_vertex(self, name: str, *inputs: str) -> Self:
        """Add the named nodes, as in a residual connection."""
        return self.add_layer(name, Add(), *inputs)

    def add_merge_vertex(self, name: str, *inputs: str, axis: int = -1) -> Self:
        """Join the named nodes along an axis."""
        return self.add_layer(name, Merge(axis), *inputs)

    def add_subset_vertex(self, name: str, input: str, start: int, stop: int, *, axis: int = -1) -> Self:
        """Take `start:stop` of a node along an axis."""
        return self.add_layer(name, Subset(start, stop, axis), input)

    def set_outputs(self, *names: str) -> Self:
        """Choose the nodes that the model returns."""
        self._outputs = _names(names)
        return self

    def _check_names(self) -> None:
        if not self._inputs:
            raise GraphError("the graph has no inputs: name them with add_inputs")
        if not self._outputs:
            raise GraphError("the graph has no outputs: name them with set_outputs")
        counts = collections.Counter([*self._inputs, *(vertex.name for vertex in self._vertices)])
        if duplicates := [repr(name) for name, count in counts.items() if count > 1]:
            raise GraphError(f"each node needs its own name, but there is a duplicate of {', '.join(duplicates)}")
        readers = {f"the node {vertex.name!r}": vertex.inputs for vertex in self._vertices}
        for reader, names in (readers | {"set_outputs": self._outputs}).items():
            if not names:
                raise GraphError(f"{reader} has no inputs")
            if unknown := [repr(name) for name in names if name not in counts]:
                raise GraphError(f"{reader} refers to the unknown node {', '.join(unknown)}")

    def build(self) -> GraphModule:
        """The model. It shares its layers with the builder, and is not changed by what is added later."""
        self._check_names()
        vertices = {vertex.name: vertex for vertex in self._vertices}
        import networkx as nx  # which takes longer to import than all of `nn`

        wiring: nx.DiGraph[str] = nx.DiGraph()
        wiring.add_edges_from((source, vertex.name) for vertex in self._vertices for source in vertex.inputs)
        if not nx.is_directed_acyclic_graph(wiring):
            cycle = [repr(edge[0]) for edge in nx.find_cycle(wiring)]
            raise GraphError(f"the graph has a cycle: {' -> '.join([*cycle, cycle[0]])}")
        position = {name: index for index, name in enumerate([*self._inputs, *vertices])}
        order = nx.lexicographical_topological_sort(wiring, key=position.__getitem__)
        return GraphModule(self._inputs, [vertices[name] for name in order if name in vertices], self._outputs)
