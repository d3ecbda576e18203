"""A data set, in any of the forms that `fit` takes, as the arguments of one call after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend import feeds
from basalt_compile.frontend.graph import Graph
from basalt_compile.graph.shapes import as_integer


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _arguments(graph: Graph, value: Any) -> list[Any]:
    """An array for each input, from a tuple, a dict by name, or a lone array."""
    if isinstance(value, Mapping):
        return graph._in_order((), value)
    return graph._in_order(value if isinstance(value, tuple | list) else [value], {})


class Rows:
    """Arrays in memory, cut along their first axis. With a generator, each pass takes them in a new order."""

    def __init__(self, graph: Graph, data: Any, batch_size: Any, shuffler: np.random.Generator | None) -> None:
        if batch_size is None or as_integer(batch_size, "batch_size") < 1:
            raise ParameterError(f"arrays need a batch_size of at least 1, not {batch_size}")
        arguments = _arguments(graph, data)
        try:
            self._arrays = [np.asanyarray(array) for array in arguments]
        except ValueError as error:
            raise ShapeError(f"a tuple must hold an array for each input; give batches in a list: {error}") from error
        self._size, self._shuffler = int(batch_size), shuffler
        lengths = {array.shape[:1] for array in self._arrays}
        if len(lengths) != 1 or lengths == {()}:
            given = ", ".join(f"{x.name!r} is {a.shape}" for x, a in zip(graph.inputs, self._arrays, strict=True))
            raise ShapeError(f"the arrays must have equally many rows, but {given}")
        self._rows = len(self._arrays[0])
        sizes = {min(self._size, self._rows), self._rows % self._size or self._size}
        for x in graph.inputs:
            if self._rows and x.ndim and isinstance(x.shape[0], int) and sizes != {x.shape[0]}:
                raise ShapeError(
                    f"the input {x.name!r} takes exactly {x.shape[0]} rows, but {self._rows} rows make batches of "
                    f'{" and ".join(map(str, sorted(sizes, reverse=True)))}: name its first dimension, as "batch"'
                )

    def __len__(self) -> int:
        return -(-self._rows // self._size)

    def __str__(self) -> str:
        return f"{self._rows} {'shuffled ' if self._shuffler else ''}rows in batches of {self._size}"

    def state_dict(self) -> Any:
        """The state of the shuffle."""
        return self._shuffler and self._shuffler.bit_generator.state

    def load_state_dict(self, state: Any) -> None:
        """Shuffle as from that state."""
        if self._shuffler and state:
            self._shuffler.bit_generator.state = state

    def after(self, skipped: int) -> Iterator[list[Any]]:
        """One pass, but for its first batches."""
        order = self._shuffler.permutation(self._rows) if self._shuffler else None
        for start in range(skipped * self._size, self._rows, self._size):
            rows = slice(start, start + self._size)
            yield [array[rows if order is None else order[rows]] for array in self._arrays]


class Batches:
    """One pass after another over a data set. `count` is the number of batches in a pass, once that is known.

    A share of the data, which is one rank's, may have no batches.
    """

    def __init__(
        self,
        graph: Graph,
        data: Any,
        what: str,
        passes: int,
        batch_size: Any,
        shuffler: np.random.Generator | None,
        is_share: bool = False,
    ) -> None:
        self._graph, self._what, self._is_share = graph, what, is_share
        if self._holds_arrays(data):
            data = Rows(graph, data, batch_size, shuffler)
        elif not isinstance(data, Iterable) or isinstance(data, str | bytes):
            raise ParameterError(f"{what} must be a tuple of arrays, or batches, not {type(data).__name__}")
        elif isinstance(data, Iterator) and passes > 1:
            raise ParameterError(
                f"{what} is an iterator, which would be empty after the first of {passes} epochs: give a list, or an "
                "object whose __iter__ starts anew"
            )
        self._source: Any = data
        self._rows_at = feeds.position_of_rows(graph._input_nodes)
        self.count = len(data) if isinstance(data, Rows | Sequence) else None
        self.outline = str(data) if isinstance(data, Rows) else f"{self.count or 'its own'} batches"

    def _holds_arrays(self, data: Any) -> bool:
        if isinstance(data, tuple):
            return not all(isinstance(item, tuple | Mapping) for item in data)
        if isinstance(data, list):  # a bare array can be a batch only where there is one input
            return len(self._graph.inputs) > 1 and any(map(_is_array, data))
        return isinstance(data, Mapping) or _is_array(data)

    def rows_in(self, batch: Sequence[Any]) -> int:
        """How much a batch weighs in an average."""
        return 1 if self._rows_at is None else len(batch[self._rows_at])

    def state_dict(self) -> dict[str, Any]:
        """What decides the next pass, if the data tells."""
        has_state = hasattr(self._source, "state_dict") and hasattr(self._source, "load_state_dict")
        return {type(self._source).__name__: self._source.state_dict()} if has_state else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the one that was next then. Data of another class keeps its own order."""
        if (kind := type(self._source).__name__) in state:
            self._source.load_state_dict(state[kind])

    def __iter__(self) -> Iterator[list[Any]]:
        return self.after(0)

    def after(self, skipped: int) -> Iterator[list[Any]]:
        """One pass, but for its first batches."""
        count = 0
        if isinstance(self._source, Rows):
            count = len(self._source)
            yield from self._source.after(skipped)
        else:
            for count, batch in enumerate(self._source, 1):
                if count > skipped:
                    yield _arguments(self._graph, batch)
        if not count and (self.count or not self._is_share):
            advice = ": its __iter__ must start anew for each epoch" if self.count else ""
            raise ParameterError(f"{self._what} gave no batches{advice}")
        self.count = count
