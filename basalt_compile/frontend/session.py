"""Running parts of a graph by naming what is wanted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from basalt_compile.errors import ClosedError, ParameterError
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import Tensor, derived, node_of
from basalt_compile.graph import walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves


class Session:
    """Computes only what each `run` fetches, and compiles once for each set of fetches."""

    def __init__(self) -> None:
        self._functions: dict[frozenset[Node], Function] | None = {}

    def _function(self, fetches: Sequence[Tensor]) -> Function:
        if (functions := self._functions) is None:
            raise ClosedError("the session is closed: make a new one")
        wanted = {node_of(tensor, "each fetch"): tensor for tensor in fetches}
        if frozenset(wanted) not in functions:
            inputs = [derived(node) for node in walk.ordered(wanted) if node.op is leaves.INPUT]
            functions[frozenset(wanted)] = Function(Graph(inputs, list(wanted.values())))
        return functions[frozenset(wanted)]

    def run(
        self, fetches: Tensor | Sequence[Tensor] | Mapping[Any, Tensor], feeds: Mapping[Any, Any] | None = None
    ) -> Any:
        """The values of a tensor, a list or a dict, in the same form. `feeds` maps inputs, or their names, to arrays."""
        tensors = list(
            fetches.values()
            if isinstance(fetches, Mapping)
            else fetches
            if isinstance(fetches, list | tuple)
            else [fetches]
        )
        function = self._function(tensors)
        given = {
            key if isinstance(key, str) else node_of(key, "each key of feeds"): value
            for key, value in (feeds or {}).items()
        }
        if any(isinstance(key, Node) and key.op is not leaves.INPUT for key in given):
            raise ParameterError("only a tensor made by input() can be fed")
        inputs = function.graph._input_nodes
        if missing := [repr(node.name) for node in inputs if node not in given and node.name not in given]:
            raise ParameterError(f"the fetches need a feed for {', '.join(missing)}")
        results = function(*(given[node if node in given else str(node.name)] for node in inputs))
        values = dict(
            zip(function.graph._output_nodes, results if isinstance(results, tuple) else [results], strict=True)
        )
        nodes = [tensor._node for tensor in tensors]
        arrays = [values[node].copy() if node in nodes[:index] else values[node] for index, node in enumerate(nodes)]
        if isinstance(fetches, Mapping):
            return dict(zip(fetches, arrays, strict=True))
        return arrays[0] if isinstance(fetches, Tensor) else tuple(arrays) if isinstance(fetches, tuple) else arrays

    def close(self) -> None:
        """Drop the compiled functions. Closing twice is harmless."""
        self._functions = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
