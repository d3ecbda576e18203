"""What the cells of a file say: numbers with either decimal mark, text, and gaps. Nothing ambiguous is guessed."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph.dtypes import Array
from basalt_compile.ops.schemas import Category

# What pandas, R, spreadsheets and database dumps write for a missing value.
GAPS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N"])
_WORDS = {"true": 1, "false": 0, "inf": math.inf, "+inf": math.inf, "-inf": -math.inf}
_WORDS |= {"infinity": math.inf, "-infinity": -math.inf, **dict.fromkeys(map(str.lower, GAPS), math.nan)}
MARKS = ".,"
LONGEST_INTEGER = 20  # characters, in 64 bits
_NUMBERS = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d?\d?([{other} '’])\d{{3}}(\2\d{{3}})*)([{mark}]\d*)?(e[-+]?\d+)?")
    for mark, other in zip(MARKS, reversed(MARKS), strict=True)
}
_PLAIN = {mark: re.compile(rf"[-+0-9eE{mark}]*") for mark in MARKS}


@dataclass(frozen=True)
class Cells:
    """A column of a file."""

    name: str | int
    texts: Sequence[str]
    lines: Sequence[int]

    def quoted(self, text: str) -> str:
        """The first cell that holds a text, in a message."""
        return f"line {self.lines[self.texts.index(text)]} has {text!r:.60} in column {self.name!r}"

    def mapped(self, read: Callable[[str], Any]) -> list[Any]:
        """The value of each cell. Equal cells are read once."""
        values = {text: read(text) for text in dict.fromkeys(self.texts)}
        return [values[text] for text in self.texts]


def number(text: str, mark: str) -> int | float | None:
    """A cell's value with this decimal mark, the other being for thousands. A gap is NaN, and anything else None."""
    if text.isdecimal() and len(text) <= LONGEST_INTEGER:
        return int(text)
    if not re.search("[²³¹⁰-₉]", text):  # which would become digits
        text = unicodedata.normalize("NFKC", text)
    if (text := text.strip().lower().replace("−", "-")) in _WORDS:
        return _WORDS[text]
    if not (parts := _NUMBERS[mark].fullmatch(text)):
        return None
    text = text.replace(parts[2] or " ", "").replace(mark, ".")
    try:
        return float(text) if parts[4] or parts[5] or len(text) > LONGEST_INTEGER else int(text)
    except ValueError:  # it has no digits
        return None


def _numbers(column: Cells, mark: str) -> Array | str:
    """A column's values, as integers if it has only those; or else its first cell that is no number."""
    if _PLAIN[mark].fullmatch(joined := "".join(column.texts)) and mark in joined:
        try:
            return np.array([float(text.replace(mark, ".") or "nan") for text in column.texts])
        except ValueError:
            pass
    known = {}
    for text in dict.fromkeys(column.texts):
        if (value := number(text, mark)) is None:
            return text
        known[text] = value
    values = [known[text] for text in column.texts]
    for dtype in (np.int64, np.uint64) if all(isinstance(value, int) for value in values) else ():
        if np.iinfo(dtype).min <= min(values, default=0) and max(values, default=0) <= np.iinfo(dtype).max:
            return np.array(values, dtype)
    return np.array(values, np.float64)


def _read_all(columns: Iterable[Cells], mark: str) -> list[Array] | tuple[Cells, str]:
    found = []
    for column in columns:
        if isinstance(values := _numbers(column, mark), str):
            return column, values
        found.append(values)
    return found


def _refuse(columns: Sequence[Cells], misfits: dict[str, tuple[Cells, str]]) -> NoReturn:
    for column in columns:
        for text in dict.fromkeys(column.texts):
            if all(number(text, mark) is None for mark in MARKS):
                raise ParameterError(f"{column.quoted(text)}, which is not a number: correct it, or leave it empty")
    cells = " and ".join(column.quoted(text) for column, text in misfits.values())
    if len(misfits) == 1:
        raise ParameterError(f"{cells}, which is not a number if the decimal mark is {next(iter(misfits))!r}")
    raise ParameterError(f"{cells}, but a file has one decimal mark: correct one of them")


def _suggests_thousands(column: Cells) -> bool:
    """Whether a column has both 900 and 3.280. Fixed decimals would give 900.000, and the shortest 3.28."""
    return any(map(str.isdecimal, column.texts)) and any(re.search(r"\.\d\d0", text) for text in column.texts)


def numbers(columns: Sequence[Cells], decimal: str | None, separator: str) -> list[Array]:
    """Columns of numbers, with the decimal mark that suits them all. If both do, they must give the same values."""
    readings = {mark: _read_all(columns, mark) for mark in decimal or MARKS}
    whole = [reading for reading in readings.values() if isinstance(reading, list)]
    if not whole:
        _refuse(columns, {mark: reading for mark, reading in readings.items() if isinstance(reading, tuple)})
    for column, first, last in zip(columns, whole[0], whole[-1], strict=True):
        differing = [column.texts[row] for row in np.flatnonzero((first != last) & ~np.isnan(first)).tolist()]
        # Where commas part the fields, a point is the decimal mark unless something speaks against it.
        if differing and (separator != "," or "," in "".join(differing) or _suggests_thousands(column)):
            point, comma = (number(differing[0], mark) for mark in MARKS)
            raise ParameterError(
                f"{column.quoted(differing[0])}, which is ambiguous: {point} with a decimal point, and {comma} with a "
                "decimal comma. Set the option decimal to '.' or ','"
            )
    return whole[0]


def tidied(text: str) -> str:
    """A text without what cannot be seen: the spaces around it, and how its accents are stored."""
    return unicodedata.normalize("NFC", text.strip())


def _likeness(text: str) -> str:
    """What two spellings of one thing share, such as 'ok' and 'OK.', or '1' and '1.0'."""
    return re.sub(r"(?<=\d)[.,]0+$", "", unicodedata.normalize("NFKC", text).casefold().strip(" .\"'\0"))


def texts(column: Cells, *, exact: bool) -> list[str | None]:
    """A column of text that no model knows yet. Only an empty cell is missing."""
    spellings = dict[str, str]()
    for text in () if exact else filter(str.strip, dict.fromkeys(column.texts)):
        if tidied(other := spellings.setdefault(_likeness(tidied(text)), text)) != tidied(text):
            raise ParameterError(
                f"{column.quoted(other)}, and {column.quoted(text)}: spell them alike if they are one thing, or else "
                "set the option exact"
            )
    return column.mapped(lambda text: (text if exact else tidied(text)) or None)


def categories(column: Cells, known: Sequence[Category], *, exact: bool) -> list[Category]:
    """A column of text that a model knows. A category comes before a gap, so one may be called 'None' or 'NA'."""
    words = {category for category in known if isinstance(category, str)}
    values = {category for category in known if isinstance(category, int | float)}
    same, alike = defaultdict[str, list[str]](list), dict[str, str]()
    for word in sorted(words):
        same[tidied(word)].append(word)
        alike[_likeness(tidied(word)).lstrip("0")] = word  # a spreadsheet drops the zeros of 007

    def read(text: str) -> Category:
        if text in words:
            return text
        if not exact and len(same.get(tidied(text), ())) == 1:
            return same[tidied(text)][0]
        if text.strip() in GAPS:
            return None if None in known else math.nan
        if values and (value := number(text, ".")) in values:
            return value
        if not exact and (word := alike.get(_likeness(tidied(text)).lstrip("0"))):
            raise ParameterError(
                f"{column.quoted(text)}, which the model does not know, though it knows {word!r}: correct it, or set "
                "the option exact to take it as an unknown category"
            )
        return text

    return column.mapped(read)
