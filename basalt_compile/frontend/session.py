"""Running parts of a graph by naming what is wanted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

from basalt_compile.errors import ClosedError, ParameterError
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import Tensor, derived, node_of
from basalt_compile.graph import validation, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves


def _inputs_for(fetches: Sequence[Node], fed: Sequence[Node]) -> list[Node]:
    """The inputs that the fetches read, and those fed ones that they need only for the size of a named dimension."""
    nodes = walk.ordered(fetches)
    inputs, names = [node for node in nodes if node.op is leaves.INPUT], validation.given_dimensions(nodes)
    for node in fed:
        if names.difference(validation.input_dimensions(inputs)).intersection(validation.input_dimensions([node])):
            inputs.append(node)
    if unknown := names.difference(validation.input_dimensions(inputs)):
        raise ParameterError(
            f"the fetches need the size of {min(unknown)!r}: feed an input that has it, with its tensor as the key"
        )
    return inputs


class Session:
    """Computes only what each `run` fetches, and compiles once for each set of fetches."""

    def __init__(self) -> None:
        self._functions: dict[frozenset[Node], Function] | None = {}

    def _compute(self, fetches: Sequence[Tensor], feeds: Mapping[Any, Any]) -> dict[Node, Array]:
        if (functions := self._functions) is None:
            raise ClosedError("the session is closed: make a new one")
        given = {key if isinstance(key, str) else node_of(key, "a key of feeds"): value for key, value in feeds.items()}
        fed = [key for key in given if isinstance(key, Node)]
        if any(node.op is not leaves.INPUT for node in fed):
            raise ParameterError("only a tensor made by input() can be fed")
        wanted = {node_of(tensor, "each fetch"): tensor for tensor in fetches}
        if frozenset(wanted) not in functions:
            graph = Graph([derived(node) for node in _inputs_for(list(wanted), fed)], list(wanted.values()))
            functions[frozenset(wanted)] = Function(graph)
        function = functions[frozenset(wanted)]
        inputs = function.graph._input_nodes
        if missing := [repr(node.name) for node in inputs if node not in given and node.name not in given]:
            raise ParameterError(f"the fetches need a feed for {', '.join(missing)}")
        if twice := [node.name for node in inputs if node in given and node.name in given]:
            raise ParameterError(f"{twice[0]!r} is fed twice, by its tensor and by its name")
        results = function(*(given[node if node in given else str(node.name)] for node in inputs))
        return dict(zip(function.graph._output_nodes, [results] if len(wanted) == 1 else results, strict=True))

    def run(
        self, fetches: Tensor | Sequence[Tensor] | Mapping[Any, Tensor], feeds: Mapping[Any, Any] | None = None
    ) -> Any:
        """The values of a tensor, a list or a dict, in the same form. `feeds` maps inputs or their names to arrays."""
        if isinstance(fetches, Mapping):
            return dict(zip(fetches, self.run(list(fetches.values()), feeds), strict=True))
        if not isinstance(fetches, list | tuple):
            return self.run([cast(Tensor, fetches)], feeds)[0]
        if not isinstance(feeds, Mapping | None):
            raise ParameterError(f"feeds must map inputs, or their names, to arrays, but is a {type(feeds).__name__}")
        values = self._compute(fetches, feeds or {})
        nodes = [tensor._node for tensor in fetches]
        arrays = [values[node].copy() if node in nodes[:index] else values[node] for index, node in enumerate(nodes)]
        return tuple(arrays) if isinstance(fetches, tuple) else arrays

    def close(self) -> None:
        """Drop the compiled functions. Closing twice is harmless."""
        self._functions = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
