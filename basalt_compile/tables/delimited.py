"""The rows and columns of a CSV file: its separator, its header, and its lines that hold nothing."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from basalt_compile.errors import ParameterError
from basalt_compile.tables import cells
from basalt_compile.tables.cells import Cells

SEPARATORS = ",;\t|"
SAMPLED_ROWS = 100


@dataclass(frozen=True)
class Row:
    """A row's fields, and the line on which it ends."""

    __slots__ = ("fields", "line")
    line: int
    fields: list[str]

    @property
    def is_empty(self) -> bool:
        """Whether no field holds anything."""
        return not any(map(str.strip, self.fields))


def _rows(text: str, separator: str) -> Iterator[Row]:
    # Spaces after a separator must be skipped to see the quotes behind them, but may be part of a category.
    padded = separator == " " or f'{separator} "' in text
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=padded, strict=True)
    try:
        for fields in reader:
            yield Row(reader.line_num, fields)
    except csv.Error as error:
        raise ParameterError(f"a quote is misplaced or not closed, by line {reader.line_num}: {error}") from error


def _separator(text: str) -> str:
    """The one that splits the first row; of several, the one that gives the next rows as many fields."""
    widths = {}
    for separator in SEPARATORS:
        found = widths[separator] = list[int]()
        try:
            found.extend(len(row.fields) for row in itertools.islice(_filled(text, separator), SAMPLED_ROWS))
        except ParameterError:
            found.append(0)
    splitting = [separator for separator, found in widths.items() if found and found[0] > 1]
    even = [separator for separator in splitting if len(set(widths[separator])) == 1]
    if len(even) > 1:
        raise ParameterError(f"its fields may be separated by {even[0]!r} or by {even[1]!r}: set the option separator")
    return (even or sorted(splitting, key=lambda separator: -widths[separator][0]) or [","])[0]


def _filled(text: str, separator: str) -> Iterator[Row]:
    return (row for row in _rows(text, separator) if not row.is_empty)


def read(path: Path, separator: str | None, encoding: str) -> tuple[list[Row], str]:
    """The rows from the first that holds anything, all of one width, and their separator."""
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise ParameterError(f"it is not {encoding} text: save it as UTF-8, or set the option encoding") from error
    except LookupError as error:
        raise ParameterError(f"there is no encoding {encoding!r}") from error
    if announced := re.match(r"sep=(.)(?=\n)", text):  # for Excel
        text, separator = text[announced.end() :], separator or announced[1]
    separator = separator or _separator(text)
    rows = list(itertools.dropwhile(lambda row: row.is_empty, _rows(text, separator)))
    if not rows:
        raise ParameterError("it is empty")
    width = len(rows[0].fields)
    for row in rows:
        if len(row.fields) != width and not row.is_empty:
            raise ParameterError(
                f"line {row.line} has {len(row.fields)} fields separated by {separator!r}, but line {rows[0].line} "
                f"has {width}: remove any title above the table, quote fields that hold a separator, or set the "
                "option separator"
            )
    # A blank line is no row, except that it is how a single column shows a gap.
    kept = (row for row in rows if len(row.fields) > 1 or width == 1 or not row.is_empty)
    return [row if len(row.fields) == width else Row(row.line, [""] * width) for row in kept], separator


def _is_number(text: str) -> bool:
    return any(cells.number(text, mark) is not None for mark in cells.MARKS)


def _has_word_above_numbers(rows: list[Row]) -> bool:
    columns = zip(*(row.fields for row in rows[:SAMPLED_ROWS]), strict=True)
    return any(not _is_number(top) and any(below) and all(map(_is_number, below)) for top, *below in columns)


def is_header(rows: list[Row], categories: Collection[object]) -> bool:
    """Whether the first row names the columns, where no names are expected."""
    row = rows[0]
    filled = [text.strip() for text in row.fields if text.strip()]
    numeric = [*filter(_is_number, filled)]
    # A word that may be a value, such as Na or True, may be a name too.
    if not numeric or (not re.search(r"\d", "".join(numeric)) and _has_word_above_numbers(rows)):
        return not any(text in categories for text in filled)
    counted = [int(text) for text in numeric if text.isdecimal()]
    if counted == list(range(len(filled))) and len(filled) > 3:  # as pandas numbers them
        return True
    if len(counted) == len(numeric) and counted == sorted(set(counted)):  # years, perhaps
        raise ParameterError(f"line {row.line} may name the columns, or be the first row: set the option header")
    return False


def below_header(rows: list[Row]) -> list[Row]:
    """The rows after the first, which must not be a title that a spreadsheet has filled up with separators."""
    header, *others = rows
    named = sum(bool(text.strip()) for text in header.fields)
    filled = max((sum(bool(text.strip()) for text in row.fields) for row in others[:SAMPLED_ROWS]), default=0)
    if filled > 2 * named:
        raise ParameterError(f"line {header.line} names only {named} of {filled} columns: remove any title above them")
    return others


def without_empty(rows: list[Row]) -> list[Row]:
    """Rows less the empty ones that a spreadsheet leaves below them. Any other may be a row of missing values."""
    count = len(rows)
    while count and rows[count - 1].is_empty:
        count -= 1
    if (unclear := next((row for row in rows[:count] if row.is_empty), None)) is None:
        columns = zip(*(row.fields for row in rows[:count]), strict=True) if count < len(rows) else ()
        has_gaps = any(not all(column) and any(column) for column in columns)
        unclear = next((row for row in rows[count:] if row.fields and has_gaps), None)
    if unclear:
        raise ParameterError(
            f"line {unclear.line} is empty, and may be a row of missing values or no row at all: delete it, or set "
            "the option empty_rows"
        )
    return rows[:count]


def columns(rows: list[Row], header: Row | None, width: int) -> list[Cells]:
    """The columns. One with no name gets the one that pandas would give it, unless it holds nothing either."""
    lines = [row.line for row in rows]
    found = []
    for place, texts in enumerate(list(zip(*(row.fields for row in rows), strict=True)) or [()] * width):
        name = header.fields[place] if header else place
        if not isinstance(name, str) or name.strip():
            found.append(Cells(name, texts, lines))
        elif any(map(str.strip, texts)) or not place:
            found.append(Cells(f"Unnamed: {place}", texts, lines))
    return found
