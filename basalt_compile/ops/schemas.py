"""What the numbers of a model of tables stand for: the columns and categories of its input, and its classes.

Both primitives pass a value on unchanged. They are in the graph so that they are saved and exported with it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from basalt_compile.errors import ParameterError
from basalt_compile.graph import rules, walk
from basalt_compile.graph.node import Node
from basalt_compile.ops import given
from basalt_compile.ops.composite import composite

Category: TypeAlias = str | bool | int | float | None
Label: TypeAlias = str | bool | int | float

# What a model reads of a column: the number, the place of its category, only whether it is missing, or nothing.
NUMBER, CODE, PRESENCE, NOTHING = USES = ("number", "code", "presence", "nothing")
UNKNOWN = -1  # the code of a category that is not listed; that of a missing value is NaN


@rules.record
@dataclass(frozen=True)
class Column:
    """How a model uses a column. One of numbers has `categories` too if an encoder looks for them."""

    use: str = NUMBER
    categories: tuple[Category, ...] = ()
    closed: bool = False  # another category makes a call fail


@dataclass(frozen=True)
class Schema:
    """The columns of an input, with their names if the fit had any."""

    names: tuple[str, ...] | None
    columns: tuple[Column, ...]

    def title(self, index: int) -> str:
        """A column, in a message."""
        return f"column {index if self.names is None else repr(self.names[index])}"


@dataclass(frozen=True)
class Meaning:
    """Which method of which model a result is, and the classes that it is about."""

    model: str
    method: str
    classes: tuple[Label, ...]

    @property
    def is_index(self) -> bool:
        """Whether the result holds places in `classes`, as it does for labels that are text."""
        return self.method == "predict" and any(isinstance(label, str) for label in self.classes)


def _valid_named_columns(x: Node, *, names: tuple[str, ...] | None, columns: tuple[Column, ...] = ()) -> None:
    rules.expect(x.rank == 2 and isinstance(x.shape[1], int), "only a table has columns")
    rules.expect(names is None or len(names) == x.shape[1], "the names are not those of a table's columns")
    rules.expect(len(columns) == x.shape[1] or (names and not columns), "the columns are not those of the table")
    rules.expect(all(column.use in USES for column in columns), "a column has no known use")


def _valid_explained(x: Node, *, model: str, method: str, classes: tuple[Label, ...]) -> None:
    rules.expect(not classes or x.shape[1:] in ((), (len(classes),)), "the classes are not those of the result")


NAMED_COLUMNS, EXPLAINED = (
    composite(name, lambda x, **notes: x, reference=lambda x, **notes: x, gradient=lambda g, y, x: g, valid=valid)
    for name, valid in (("named_columns", _valid_named_columns), ("explained", _valid_explained))
)


def of_numbers(count: int, names: Iterable[Any] | None) -> Schema:
    """The schema of a table that holds only numbers."""
    return Schema(None if names is None else tuple(map(str, names)), (Column(),) * count)


def with_schema(x: Node, schema: Schema) -> Node:
    """The input `x`, which a call may give as a table of these columns."""
    return NAMED_COLUMNS.make(x, names=schema.names, columns=schema.columns)


def explained(result: Node, meaning: Meaning) -> Node:
    """An output, with what it means."""
    return EXPLAINED.make(result, model=meaning.model, method=meaning.method, classes=meaning.classes)


def meaning_of(output: Node) -> Meaning | None:
    """What an output means, if it says."""
    return Meaning(**output.attrs) if output.op is EXPLAINED else None


def schemas_of(inputs: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, list[Schema]]:
    """The distinct schemas of each input that has any. It has several if it goes to several models."""
    nodes, found = walk.ordered(outputs), dict[Node, list[Schema]]()
    read_otherwise = {x for node in nodes if node.op not in (NAMED_COLUMNS, given.GIVEN_KIND) for x in node.inputs}
    for node in nodes:
        if node.op is NAMED_COLUMNS and (x := node.inputs[0]) in inputs:
            names = node.attrs["names"]
            columns = node.attrs.get("columns") or (Column(),) * len(names)
            if x in read_otherwise:
                columns = tuple(each if each.use == CODE else replace(each, use=NUMBER) for each in columns)
            found[x] = list(dict.fromkeys([*found.get(x, ()), Schema(names, columns)]))
    return found


def agreed(x: Node, found: Sequence[Schema]) -> Schema:
    """The one schema that serves all the models that an input goes to."""

    def merged(*columns: Column) -> Column | None:
        uses = {column.use for column in columns}
        coded = {column.categories for column in columns if column.use == CODE}
        if len(coded) > 1 or {NUMBER, CODE} <= uses:
            return None
        chosen = min(columns, key=lambda column: USES.index(column.use))
        return replace(
            chosen, closed=any(column.closed for column in columns if column.categories == chosen.categories)
        )

    names = {schema.names for schema in found if schema.names}
    columns = [*map(merged, *(schema.columns for schema in found))]
    if len(names) > 1 or None in columns:
        raise ParameterError(f"the input {x.name!r} goes to models that read it differently: give each its own input")
    return Schema(min(names, default=None), tuple(filter(None, columns)))
