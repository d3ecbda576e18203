"""The tables of a call: reading them by their schemas, and answering what `ops.given` asks about them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import columns, feeds
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import Tensor, derived
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import given, leaves, reference, schemas
from basalt_compile.ops.arithmetic import equal
from basalt_compile.ops.forest import FOREST
from basalt_compile.ops.given import Kind
from basalt_compile.ops.schemas import Schema

Answers = tuple[int, ...]


def _column_kind(dtype: Any) -> Kind:
    if (categories := getattr(dtype, "categories", None)) is not None:
        return _column_kind(categories.dtype) | Kind.CATEGORY
    plain = getattr(dtype, "numpy_dtype", dtype)
    return Kind.FRAME | (given.kind_of(plain) if isinstance(plain, np.dtype) else Kind.FLOAT64)


def _kinds(x: Node, table: Any, schema: Schema | None = None) -> tuple[Kind, ...]:
    """The kind of each column of a table, or one for them all."""
    if hasattr(table, "iloc") and table.ndim == 2:
        own = [*map(_column_kind, table.dtypes)]
        places = columns.places_of(columns.labels_of(table), schema) if schema else range(len(own))
        kinds = tuple(Kind.FRAME if place is None else own[place] for place in places)
    else:
        kinds = (given.kind_of(np.asarray(table).dtype),)
    if x.dtype == dtypes.FLOAT64:
        return kinds
    return tuple(kind & ~given.NUMBERS | given.kind_of(x.dtype) for kind in kinds)


class Questions:
    """What a graph asks about its inputs. Tables that give the same answers can share one compiled function."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._inputs = graph, graph._input_nodes
        nodes = walk.ordered(graph._output_nodes)
        self.schemas = schemas.schemas_of(graph._input_nodes, graph._output_nodes)
        self._asked = [node for node in nodes if node.op is given.GIVEN_KIND and node.inputs[0] in self._inputs]
        self._tables = list(dict.fromkeys(node.inputs[0] for node in self._asked))
        self._conditions = _conditions(nodes, self._asked)
        self._known: dict[Any, Answers] = {}
        self._usual = self._answers(tuple((given.kind_of(x.dtype),) for x in self._tables))

    def _answers(self, kinds: tuple[tuple[Kind, ...], ...]) -> Answers:
        if kinds not in self._known:
            by_table, values = dict(zip(self._tables, kinds, strict=True)), {}
            for node in self._asked:
                own = by_table[node.inputs[0]]
                chosen = (own[column % len(own)] for column in node.attrs["columns"])
                values[node] = int(functools.reduce(operator.or_, chosen, Kind(0)))
            self._known[kinds] = tuple(map(int, reference.evaluate(self._conditions, values)))
        return self._known[kinds]

    def _encoded(self, x: Node, table: Any) -> Any:
        what = f"the input {x.name!r}"
        if x not in self.schemas or isinstance(table, Tensor):
            if x.dtype.kind in "iu" and hasattr(table, "iloc"):  # with any column of floats, it becomes floats
                columns.check_integers(np.asarray(table), what)
            return table
        first, *others = (columns.encode(table, schema, x.dtype, what) for schema in self.schemas[x])
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise ParameterError(f"{what} goes to models that read this table differently: give each its own input")
        return first

    def read(self, arguments: Sequence[Any]) -> tuple[list[Array], Answers | None]:
        """A call's arrays, and its answers; or None for those if the graph as it stands is right for its tables."""
        tables = dict(zip(self._inputs, arguments, strict=True))
        arrays = feeds.as_arrays(list(tables), [self._encoded(x, table) for x, table in tables.items()])
        answers = self._answers(tuple(_kinds(x, tables[x], *self.schemas.get(x, [])[:1]) for x in self._tables))
        return arrays, None if answers == self._usual else answers

    def legend(self) -> tuple[list[Schema | None], list[schemas.Meaning | None]]:
        """The columns of each input, and the meaning of each output, where the graph has them."""
        found = [schemas.agreed(x, self.schemas[x]) if x in self.schemas else None for x in self._inputs]
        return found, [*map(schemas.meaning_of, self._graph._output_nodes)]

    def misread_floats(self) -> dict[str, list[str]]:
        """For each input, the floats that the graph as it stands cannot take in place of its own.

        They would be worked on with other roundings, and a threshold or a search for a value can make much of those.
        """
        nodes = walk.ordered(self._graph._output_nodes) if self._tables else ()
        if not any(node.op is FOREST or (node.op is equal and dtypes.is_float(node.inputs[0].dtype)) for node in nodes):
            return {}

        def differs(x: Node, dtype: str) -> bool:
            kinds = (_kinds(each, np.empty(0, dtype if each is x else each.dtype)) for each in self._tables)
            return self._answers(tuple(kinds)) != self._usual

        return {str(x.name): [dtype for dtype in ("float16", "float32") if differs(x, dtype)] for x in self._tables}

    def graph_for(self, answers: Answers | None) -> Graph:
        """The graph for tables that give these answers."""
        if answers is None:
            return self._graph
        settled = {
            node: leaves.scalar(answer, node.dtype) for node, answer in zip(self._conditions, answers, strict=True)
        }
        outputs = walk.substitute(self._graph._output_nodes, settled)
        return Graph(self._graph.inputs, self._graph._packaged([*map(derived, outputs)]))


def _conditions(nodes: Sequence[Node], asked: Sequence[Node]) -> list[Node]:
    """The values that follow from the kinds alone, and that the rest of the graph reads."""
    following, found = set(asked), []
    for node in nodes:
        if any(x in following for x in node.inputs):
            settled = all(x in following or x.op is leaves.CONSTANT for x in node.inputs)
            if settled and node.rank == 0 and node.op.family is Family.ELEMENTWISE:
                following.add(node)
            else:
                found += [x for x in node.inputs if x in following]
    return list(dict.fromkeys(found))
