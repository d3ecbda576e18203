"""What an export says about a model of tables: its columns, their categories and its classes, and their C names."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from basalt_compile.exporting.bundle import Argument, Entry
from basalt_compile.ops import schemas
from basalt_compile.ops.schemas import Category, Meaning

LONGEST_WORD = 32  # of a macro's parts


@dataclass(frozen=True)
class Listing:
    """Things that C knows by their numbers. It has a macro for each, for their count, and for all their texts."""

    stem: str
    values: Sequence[Category]
    words: Sequence[str]

    @property
    def macros(self) -> list[str]:
        """The name of each one's number."""
        return [f"{self.stem}_{word}" for word in self.words]

    @property
    def defined(self) -> list[str]:
        """Those, and the names of the count and of the texts."""
        return [*self.macros, f"{self.stem}_COUNT", f"{self.stem}_NAMES"]

    @property
    def c_strings(self) -> list[str]:
        """Each as a C string in UTF-8. Octal escapes have a fixed length, and a question mark could be a trigraph's."""
        encoded = (str(value).encode(errors="surrogatepass") for value in self.values)
        escaped = (re.sub(rb'[^ -~]|["?\\]', lambda found: b"\\%03o" % found[0][0], text) for text in encoded)
        return ["NULL" if v is None else f'"{text.decode()}"' for v, text in zip(self.values, escaped, strict=True)]


@dataclass(frozen=True)
class Table:
    """An input with columns, and by column the categories that are passed as codes."""

    argument: Argument
    schema: schemas.Schema
    columns: Listing | None
    vocabularies: dict[int, Listing]


@dataclass(frozen=True)
class Result:
    """An output that says what it is."""

    argument: Argument
    meaning: Meaning
    classes: Listing | None


@dataclass(frozen=True)
class Legend:
    """All that is known about one function's arguments."""

    tables: Sequence[Table]
    results: Sequence[Result]

    @property
    def classes(self) -> list[Listing]:
        """The distinct lists of classes."""
        return list({result.classes.stem: result.classes for result in self.results if result.classes}.values())

    @property
    def macros(self) -> list[str]:
        """Every name that the header defines for it."""
        listings = [each for table in self.tables for each in (table.columns, *table.vocabularies.values()) if each]
        return [name for each in [*listings, *self.classes] for name in each.defined]


def _word(value: Category) -> str:
    text = unicodedata.normalize("NFKD", re.sub(r"^-(?=\d)", "minus ", str(value))).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[A-Z0-9]+", text.upper()))[:LONGEST_WORD].rstrip("_")


def _listing(stem: str, values: Sequence[Category]) -> Listing:
    """Where a text gives no word of its own, its number tells it apart."""
    words = [*map(_word, values)]
    counts = Counter([*words, "", "COUNT", "NAMES"])
    is_own = [counts[word] == 1 and not re.search(r"(^|_)AT_\d+$", word) for word in words]
    return Listing(stem, values, [word if is_own[i] else f"{word}_AT_{i}".lstrip("_") for i, word in enumerate(words)])


def _table(argument: Argument, schema: schemas.Schema, prefix: str) -> Table:
    columns = _listing(f"{prefix}_COLUMN", schema.names) if schema.names else None
    words = {i: columns.words[i] if columns else str(i) for i, c in enumerate(schema.columns) if c.use == schemas.CODE}

    def vocabularies(stem: str) -> dict[int, Listing]:
        return {i: _listing(prefix + stem.format(i, word), schema.columns[i].categories) for i, word in words.items()}

    plain = vocabularies("_CODE_{1}")
    # The category "b c" of a column "a" would meet the category "c" of a column "a b".
    names = [name for each in plain.values() for name in each.defined]
    return Table(argument, schema, columns, plain if len(set(names)) == len(names) else vocabularies("_CODE_{0}_{1}"))


def of(entry: Entry, name: str) -> Legend:
    """The legend of a function of the export `name`. A macro names its argument only where there are several."""
    source = entry.source

    def prefix(argument: Argument, count: int) -> str:
        return "_".join([name, source.name, *[argument.identifier] * (count > 1)]).upper()

    described = [(each, schema) for each, schema in zip(entry.inputs, source.schemas, strict=True) if schema]
    explained = [(each, meaning) for each, meaning in zip(entry.outputs, source.meanings, strict=True) if meaning]
    owners = {meaning.classes: each for each, meaning in reversed(explained) if meaning.classes}
    classes = {labels: _listing(f"{prefix(each, len(owners))}_CLASS", labels) for labels, each in owners.items()}
    return Legend(
        [_table(each, schema, prefix(each, len(described))) for each, schema in described],
        [Result(each, meaning, classes.get(meaning.classes)) for each, meaning in explained],
    )
