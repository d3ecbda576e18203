"""Answering what a graph asks, through `ops.given`, about the tables of a call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import given, leaves, reference
from basalt_compile.ops.arithmetic import equal
from basalt_compile.ops.forest import FOREST
from basalt_compile.ops.given import Kind

Answers = tuple[int, ...]


def check_column_names(table: Any, fitted: Sequence[str]) -> None:
    """Refuse a DataFrame whose columns are not those of the fit, in the same order."""
    labels, fitted = list(getattr(table, "columns", ())), list(fitted)
    if not labels or labels == fitted:
        return
    # The boosters keep a label as text, and LightGBM with underscores for its spaces.
    names = [name if name in fitted else name.replace(" ", "_") for name in map(str, labels)]
    if names == fitted or not (any(isinstance(label, str) for label in labels) or set(names) == set(fitted)):
        return  # columns that are merely numbered have no names
    unseen = [label for label, name in zip(labels, names, strict=True) if name not in fitted]
    missing = [name for name in fitted if name not in names]
    faults = [f"{listed} {fault}" for listed, fault in ((unseen, "are new"), (missing, "are missing")) if listed]
    cause = " and ".join(faults) or f"they must be in the same order, {fitted}, but are {labels}"
    raise ParameterError(f"the columns of X are not the feature names that the model was fitted on: {cause}")


def _column_kind(dtype: Any) -> Kind:
    if (categories := getattr(dtype, "categories", None)) is not None:
        return _column_kind(categories.dtype) | Kind.CATEGORY
    plain = getattr(dtype, "numpy_dtype", dtype)
    return Kind.FRAME | (given.kind_of(plain) if isinstance(plain, np.dtype) else Kind.FLOAT64)


def _kinds(x: Node, table: Any) -> tuple[Kind, ...]:
    """The kind of each column of a table, or one for them all."""
    if hasattr(table, "iloc") and table.shape[1:] == x.shape[1:]:
        kinds = tuple(map(_column_kind, table.dtypes))
    else:
        kinds = (given.kind_of(np.asarray(table).dtype),)
    if x.dtype == dtypes.FLOAT64:
        return kinds
    return tuple(kind & ~given.NUMBERS | given.kind_of(x.dtype) for kind in kinds)


def _check_integers(x: Node, table: Any) -> None:
    """A DataFrame with any column of floats becomes floats as a whole, before its integers can be converted."""
    if (
        hasattr(table, "iloc")
        and dtypes.is_float((array := np.asarray(table)).dtype)
        and (np.abs(array) >= 2.0**53).any()
    ):
        raise ParameterError(f"the input {x.name!r} is {x.dtype}, but some columns are floats: convert them")


class Questions:
    """What a graph asks about its inputs. Tables that give the same answers can share one compiled function."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._places = graph, {x: place for place, x in enumerate(graph._input_nodes)}
        nodes = walk.ordered(graph._output_nodes)
        self._named, self._asked = (
            [node for node in nodes if node.op is op and node.inputs[0] in self._places]
            for op in (given.NAMED_COLUMNS, given.GIVEN_KIND)
        )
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

    def answer(self, arguments: Sequence[Any]) -> Answers | None:
        """Check a call's tables. Gives None if the graph as it stands is right for them."""
        for x, place in self._places.items():
            if x.dtype.kind in "iu":
                _check_integers(x, arguments[place])
        for node in self._named:
            check_column_names(arguments[self._places[node.inputs[0]]], node.attrs["names"])
        answers = self._answers(tuple(_kinds(x, arguments[self._places[x]]) for x in self._tables))
        return None if answers == self._usual else answers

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
