"""`read_table`: a CSV or Parquet file as a DataFrame, with each column read as its model needs it."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from basalt_compile.errors import ParameterError, ShapeError, import_extra
from basalt_compile.frontend.columns import places_of
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.ops import schemas
from basalt_compile.ops.schemas import Column, Schema
from basalt_compile.tables import cells, delimited

PARQUET_SUFFIXES = (".parquet", ".pq")
ALL = "*"  # as the option columns: the file's, in its order
Name = str | int


@dataclass(frozen=True)
class Dialect:
    """How to read a file. What is None is found from the file, if that leaves no doubt."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str = "utf-8"
    empty_rows: bool | None = None
    exact: bool = False
    columns: Sequence[str] | None = None  # of any kind of file

    def __post_init__(self) -> None:
        if self.separator is not None and not re.fullmatch(r'[^"\r\n]', self.separator):
            raise ParameterError(f"the separator must be one character, and no quote, not {self.separator!r}")
        if self.decimal not in (None, *cells.MARKS):
            raise ParameterError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")


def schema_of(graph: Graph) -> Schema:
    """The columns that a graph takes: those of its one input, or one for each of its inputs."""
    inputs = graph._input_nodes
    if len(inputs) == 1 and inputs[0].rank == 2 and isinstance(width := inputs[0].shape[1], int):
        found = schemas.schemas_of(inputs, graph._output_nodes).get(inputs[0])
        return schemas.agreed(inputs[0], found) if found else schemas.of_numbers(width, None)
    if inputs and all(x.rank and x.shape[1:] in ((), (1,)) for x in inputs):
        return schemas.of_numbers(len(inputs), [x.name for x in inputs] if len(inputs) > 1 else None)
    shapes = {x.name: x.shape for x in inputs}
    raise ShapeError(f"a table suits one input of rows and columns, or inputs of one column each, not {shapes}")


def _is_index(name: Name) -> bool:
    return name == "__index_level_0__" or bool(re.fullmatch(r"Unnamed: 0(\.\d+)?", str(name)))


def _folded(name: Name) -> str:
    return cells.tidied(str(name)).casefold().replace(" ", "_")


def _is_numbered(labels: Sequence[Name]) -> bool:
    """Whether names only count the columns, as 0, 1, 2 and x1, x2, x3 do."""
    stem, numbers = re.sub(r"\d+$", "", str(labels[0]).strip()), [str(label).strip() for label in labels]
    return any(numbers == [f"{stem}{start + place}" for place in range(len(labels))] for start in (0, 1))


def _with_names(schema: Schema, chosen: Sequence[str] | None) -> Schema:
    """The columns that the user has chosen from a file, for a model that has no names for them."""
    if chosen is None or list(chosen) == [ALL]:
        return schema
    if schema.names is not None:
        raise ParameterError("the model knows the names of its columns, so the option columns is not for it")
    if isinstance(chosen, str) or len(set(chosen)) != len(chosen) or len(chosen) != len(schema.columns):
        raise ParameterError(f"the option columns must list {len(schema.columns)} distinct names, not {chosen!r:.200}")
    return Schema(tuple(chosen), schema.columns)


def _places(labels: Sequence[Name], schema: Schema, dialect: Dialect) -> dict[Name, tuple[int, Column]]:
    """By its name, where each of a model's columns is in a file. Case and stray spaces count only to tell two apart."""
    if schema.names is None or (labels and all(isinstance(label, int) for label in labels)):
        kept = [place for place, label in enumerate(labels) if not _is_index(label)]
        if len(kept) != len(schema.columns):
            raise ShapeError(
                f"the model takes its {len(schema.columns)} columns by position, but the file has {len(kept)}: "
                f"{[labels[place] for place in kept[:20]]}. Choose them with the option columns"
            )
        if len(kept) > 1 and dialect.columns is None and not _is_numbered([labels[place] for place in kept]):
            raise ParameterError(
                "the model has no names for its columns, so the file's may be in another order: list them in the "
                f"model's order in the option columns, or set it to {ALL!r} if the file has that order"
            )
        return dict(zip(schema.names or range(len(kept)), zip(kept, schema.columns, strict=True), strict=True))
    absent = set(schema.names).difference(labels)
    counts, known = Counter(map(_folded, absent)), set(schema.names)
    spelled = {_folded(name): name for name in absent if counts[_folded(name)] == 1}
    places = places_of([each if each in known else spelled.get(_folded(each), each) for each in labels], schema)
    found = zip(schema.names, places, schema.columns, strict=True)
    return {name: (place, column) for name, place, column in found if place is not None}


def _own_places(labels: Sequence[Name], text: Sequence[Name]) -> dict[Name, tuple[int, Column]]:
    """The same where there is no model: every column but an index, as numbers unless it is among `text`."""
    kept = [place for place, label in enumerate(labels) if not _is_index(label)]
    names = [cells.tidied(label) if isinstance(label := labels[place], str) else label for place in kept]
    if unnamed := [name for name in names if re.fullmatch(r"Unnamed: \d+", str(name))]:
        raise ParameterError(f"column {int(str(unnamed[0]).split()[1]) + 1} has no name: the first line must name all")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ParameterError(f"it has several columns named {repeated[0]!r}: rename one")
    worded = set()
    for given in text:
        if isinstance(given, int) and -len(names) <= given < len(names):
            given = names[given]
        matches = [given] if given in names else [name for name in names if _folded(name) == _folded(given)]
        if len(matches) != 1:
            raise ParameterError(f"it has no column {given!r}: its columns are {names[:50]}")
        names[names.index(matches[0])] = given  # so that the caller finds it
        worded.add(given)
    uses = (schemas.CODE if name in worded else schemas.NUMBER for name in names)
    return {name: (place, Column(use)) for name, place, use in zip(names, kept, uses, strict=True)}


def _holds_numbers(column: Column) -> bool:
    numbered = column.categories and not any(isinstance(category, str) for category in column.categories)
    return column.use == schemas.NUMBER or (column.use == schemas.CODE and bool(numbered))


def _csv(path: Path, schema: Schema | None, text: Sequence[Name], dialect: Dialect) -> dict[Name, Any]:
    rows, separator = delimited.read(path, dialect.separator, dialect.encoding)
    first, has_header = rows[0], dialect.header
    if has_header is None:
        known = {category for column in (schema.columns if schema else ()) for category in column.categories}
        has_header = bool(schema and schema.names) or delimited.is_header(rows, known)
    rows = delimited.below_header(rows) if has_header else rows
    if dialect.empty_rows is None and schema:
        rows = delimited.without_empty(rows)
    elif not dialect.empty_rows:
        rows = [row for row in rows if not row.is_empty]
    found = delimited.columns(rows, first if has_header else None, len(first.fields))
    labels = [column.name for column in found]
    places = _places(labels, schema, dialect) if schema else _own_places(labels, text)
    numeric = {name: found[place] for name, (place, column) in places.items() if _holds_numbers(column)}
    values: dict[Name, Any] = dict(
        zip(numeric, cells.numbers(list(numeric.values()), dialect.decimal, separator), strict=True)
    )
    for name, (place, column) in places.items():
        if name in numeric:
            continue
        if schema:
            listed = cells.categories(found[place], column.categories, exact=dialect.exact)
        else:
            listed = [*cells.texts(found[place], exact=dialect.exact)]
        values[name] = import_extra("pandas", "tables").Series(listed, dtype=object if schema else None)
    return {name: values[name] for name in places}


def _parquet(path: Path, schema: Schema | None, text: Sequence[Name], dialect: Dialect) -> dict[Name, Any]:
    pandas, arrow = import_extra("pandas", "tables"), import_extra("pyarrow", "tables")
    try:
        with path.open("rb") as file:
            table = pandas.read_parquet(file)
    except (arrow.ArrowException, ValueError) as error:
        raise ParameterError(f"it is not a whole Parquet file: {error}") from error
    wanted = [name for name in table.index.names if schema and name in (schema.names or ()) and name not in table]
    table = (table.reset_index(wanted) if wanted else table).reset_index(drop=True)
    labels = [str(label) for label in table.columns]
    places = _places(labels, schema, dialect) if schema else _own_places(labels, text)
    for place, column in places.values():
        values = table.iloc[:, place]
        is_text = pandas.api.types.infer_dtype(getattr(values.dtype, "categories", values)) == "string"
        if is_text and _holds_numbers(column) and values.notna().any():
            raise ParameterError(f"column {labels[place]!r} holds text, but numbers are needed: convert it")
    return {name: table.iloc[:, place] for name, (place, _) in places.items()}


def read(path: Path, schema: Schema | None, dialect: Dialect, text: Sequence[Name] = ()) -> Any:
    """A file's table. With a schema, it has those columns, in their order and under their names."""
    pandas = import_extra("pandas", "tables")
    reader = _parquet if path.suffix.lower() in PARQUET_SUFFIXES else _csv
    try:
        return pandas.DataFrame(reader(path, schema and _with_names(schema, dialect.columns), text, dialect))
    except (ParameterError, ShapeError) as error:
        raise type(error)(f"{path}: {error}") from error


def read_table(
    path: str | os.PathLike[str],
    model: Any = None,
    *,
    text: Name | Sequence[Name] = (),
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    encoding: str = "utf-8",
    empty_rows: bool | None = None,
    exact: bool = False,
) -> Any:
    """A CSV or Parquet file as a DataFrame. Where a file can be read in two ways, the error names the option to set.

    With a `model` (a graph, a function or one of Basalt's estimators), the table has the columns that it takes, each
    read as it needs; if it has no names for them, `columns` lists the file's. Without a model it has all but an index:
    those that `text` lists by name or position are text, and the rest must be numbers. See docs/tables.md.
    """
    text, schema = [text] if isinstance(text, str | int) else text, None
    if model is None and columns is not None:
        raise ParameterError("the option columns is for a model that has no names for them")
    if model is not None:
        if text:
            raise ParameterError("a model says which columns are text, so read_table takes a model or text, not both")
        if hasattr(model, "_schema"):
            model._check_fitted()
            schema = model._schema()
        elif isinstance(model, Graph | Function):
            schema = schema_of(model.graph if isinstance(model, Function) else model)
        else:
            raise ParameterError(f"read_table cannot read for a {type(model).__name__}: import it with from_sklearn")
    return read(Path(path), schema, Dialect(separator, decimal, header, encoding, empty_rows, exact, columns), text)
