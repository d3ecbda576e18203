"""The categories of a DataFrame, which XGBoost and LightGBM replace by their places in the fit's lists."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from basalt_compile.errors import UnsupportedError
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend.columns import labels_of
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.ml import predictions
from basalt_compile.ml.importing import categories
from basalt_compile.ml.importing.table import Table, columns, has
from basalt_compile.ops.given import Kind

_REMEDY = "import it with from_sklearn(model, example=table), where the table has the dtypes of the fit"


def encoded(table: Table, listed: Mapping[int, Sequence[Any]], *, closed: bool) -> Tensor:
    """The table, with places in these lists for some columns. Another category is missing, or if `closed` an error."""
    others = np.array([column for column in range(len(table.kinds)) if column not in listed], np.int64)
    rest = table.select(others)
    message = "a column has the dtype category, but the model knows no categories for it: give numbers"
    parts = [predictions.guard(rest.real, ~has(rest.kind, Kind.CATEGORY), message)] if len(others) else []
    for column, known in listed.items():
        places = categories.find(table, column, [*known, np.nan], closed=closed, coded=True)
        if closed:
            message = f"column {column} has an unknown category, which XGBoost does not take"
            places = predictions.guard(places, fn.all(places <= len(known)), message)
        parts.append(fn.where(places < len(known), places.astype("float64"), np.nan)[:, None])
    return columns(fn.concatenate(parts, 1), np.argsort([*others, *listed]))


def _in_example(table: Table) -> dict[int, list[Any]]:
    """The categories of each column that has that dtype in the caller's example."""
    source, found = table.source, {}
    labels = [str(label).replace(" ", "_") for label in labels_of(source.example)]
    if not hasattr(source.example, "iloc"):
        return {}
    places = {id(usage): place for place, usage in enumerate(source.usages)}
    if source.names is not None:
        names = (name.replace(" ", "_") for name in source.names)
        places = {key: labels.index(name) for key, name in zip(places, names, strict=True) if name in labels}
    dtypes = dict(enumerate(source.example.dtypes))
    for column, usage in enumerate(table.origins):
        if hasattr(dtype := dtypes.get(places.get(id(usage), -1)), "categories"):
            found[column] = list(dtype.categories)  # type: ignore[union-attr]
    return found


def of_xgboost(stored: Sequence[Mapping[str, Any]], table: Table) -> dict[int, list[Any]]:
    """The categories of each column that has any, from the `enc` of XGBoost's model."""
    found = {}
    for column, entry in enumerate(stored):
        if "offsets" not in entry:
            found[column] = list(entry["values"])
        elif entry["offsets"]:
            found[column] = _texts(bytes(value % 256 for value in entry["values"]), entry["offsets"], column, table)
    return found


def _texts(data: bytes, offsets: list[int], column: int, table: Table) -> list[str]:
    if data.isascii():
        return [data[start:end].decode() for start, end in itertools.pairwise(offsets)]
    # XGBoost counts characters where it needs bytes, so it keeps only as many bytes as there are characters.
    texts = [str(category) for category in _in_example(table).get(column, ())]
    counted = ([0, *itertools.accumulate(map(len, each))] for each in (texts, map(str.encode, texts)))
    if offsets in counted and "".join(texts).encode().startswith(data):
        return texts
    raise UnsupportedError(f"XGBoost cuts short the categories of column {column}, as they are not ASCII: {_REMEDY}")


def _may_hold(summary: str, count: int) -> bool:
    """Whether LightGBM's note on a column (its range, its categories, or `none`) suits codes below `count`."""
    values = [] if summary == "none" else [float(value) for value in summary.strip("[]").split(":")]
    lowest = 0 if summary.startswith("[") else -1
    return all(value.is_integer() and lowest <= value < count for value in values)


def of_lightgbm(listed: Sequence[list[Any]], text: str, summaries: Sequence[str], table: Table) -> dict[int, list[Any]]:
    """Which column each of LightGBM's lists of categories is for. It keeps only their order."""
    if len(shown := _in_example(table)) == len(listed):
        return dict(zip(shown, listed, strict=True))
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]$", text, re.MULTILINE)
    marked = set(map(int, declared[1].split(","))) if declared else set()
    # For each number of lists placed so far: the most marked columns that they can take, and up to two ways to do so.
    best: dict[int, tuple[int, list[tuple[int, ...]]]] = {0: (0, [()])}
    for column, summary in enumerate(summaries):
        for placed, (score, ways) in sorted(best.items(), reverse=True):
            if placed < len(listed) and table.origins[column] and _may_hold(summary, len(listed[placed])):
                score, ways = score + (column in marked), [(*way, column) for way in ways]
                rival, others = best.get(placed + 1, (-1, []))
                if score >= rival:
                    best[placed + 1] = score, (ways + others * (score == rival))[:2]
    if len(ways := best.get(len(listed), (0, []))[1]) != 1:
        raise UnsupportedError(f"this LightGBM model does not tell which columns had the dtype category: {_REMEDY}")
    return dict(zip(ways[0], listed, strict=True))
