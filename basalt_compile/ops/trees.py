"""Decision trees as libraries describe them, and their translation into the tables of `ops.forest`.

The kernel knows one test, `value >= threshold`, which NaN fails. So it is given each feature twice, as x and as -x: a
split that sends missing values right reads -x and swaps its children. A feature with categories is also given as a
code: 0 for a value that no split lists, then one for each listed value, and the last for NaN.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Node
from basalt_compile.ops import arithmetic, assembly, forest, indexing, leaves, reductions, views
from basalt_compile.ops.elementwise import cast

Tables = dict[str, Array]
MANY_FEATURES = 256  # of an input with more, only those that some split reads are copied
MOST_SHARING = 16  # a node with several parents is stored once for each path to it, up to this growth


@dataclass(frozen=True)
class Trees:
    """One tree or several, with an entry for each node in all but `roots` and `outputs`.

    A row goes left if its feature is at most the threshold or, at a node in `sets`, if it is one of those values.
    A leaf has a negative `left`. A tree's row of `values` goes to the outputs that start at its entry in `outputs`.
    """

    feature: Array
    threshold: Array
    left: Array
    right: Array
    missing_left: Array
    values: Array
    roots: Sequence[int] = (0,)
    outputs: Sequence[int] = (0,)
    sets: Mapping[int, Array] = field(default_factory=dict)


def just_below(threshold: Array) -> Array:
    """The threshold u for which `x <= u` means `x < threshold`."""
    wide = np.asarray(threshold, np.float64)
    return np.where(wide == -np.inf, np.nan, np.nextafter(wide, -np.inf))


def _joined(parts: Sequence[Trees]) -> Trees:
    placed = list(zip(parts, np.cumsum([0, *(len(part.left) for part in parts)]).tolist(), strict=False))
    return Trees(
        feature=np.concatenate([part.feature for part in parts]).astype(np.int64),
        threshold=np.concatenate([part.threshold for part in parts]).astype(np.float64),
        left=np.concatenate([np.where(part.left < 0, -1, part.left + start) for part, start in placed]),
        right=np.concatenate([part.right + start for part, start in placed]),
        missing_left=np.concatenate([part.missing_left for part in parts]).astype(bool),
        values=np.concatenate([part.values for part in parts]),
        roots=[root + start for part, start in placed for root in part.roots],
        outputs=[output for part in parts for output in part.outputs],
        sets={node + start: listed for part, start in placed for node, listed in part.sets.items()},
    )


def _unfolded(roots: Sequence[int], children: Array) -> list[Array]:
    """The nodes at each depth. A level holds the pairs of children of the splits in the level before."""
    levels, count = [np.asarray(roots)], 0
    while len(level := children[levels[-1]][children[levels[-1], 0] >= 0].reshape(-1)):
        levels.append(level)
        if (count := count + len(level)) > MOST_SHARING * len(children):
            raise ParameterError("the nodes of a tree form a cycle")
    return levels


def _depth_first(roots: Sequence[int], children: Array) -> tuple[Array, Array, Array]:
    """Number the nodes anew. Gives each one's old number, its first child, and the roots.

    A pair of children is followed by what is below the larger of the two, so that a long path stays in few cache lines.
    """
    levels = _unfolded(roots, children)
    splits = [children[level, 0] >= 0 for level in levels]
    below = [np.zeros(len(level), np.int64) for level in levels]
    for depth in reversed(range(len(levels) - 1)):
        below[depth][splits[depth]] = 2 + below[depth + 1].reshape(-1, 2).sum(1)
    root_places = np.cumsum(below[0] + 1) - below[0] - 1
    old, child = np.empty((2, sum(map(len, levels))), np.int64)
    place, start = root_places, root_places + 1  # of each node in a level, and of what is below it
    for depth, (level, split) in enumerate(zip(levels, splits, strict=True)):
        old[place], child[place] = level, np.where(split, start, place)
        if split.any():
            first, second = below[depth + 1].reshape(-1, 2).T
            skipped = np.stack([second * (second > first), first * (second <= first)], axis=1)
            place, start = (start[split, None] + [0, 1]).reshape(-1), (start[split, None] + 2 + skipped).reshape(-1)
    return old, child, root_places


def _thresholds(threshold: Array, negated: Array, dtype: DType) -> Array:
    """What `x > threshold`, or where `negated` `x <= threshold`, becomes as a test `>=` of x or -x in this dtype."""
    with np.errstate(over="ignore"):
        rounded = threshold.astype(dtype)
        floor = np.where(rounded > threshold, np.nextafter(rounded, -np.inf), rounded)
        above = np.where(floor == np.inf, np.nan, np.nextafter(floor, np.inf))
    return np.where(negated, -floor, np.where(np.isnan(floor), -np.inf, above)).astype(dtype)


def _category_tables(trees: Trees) -> Tables:
    """The features that have categories, the values that get codes, and the set of each node in its old order."""
    listed: dict[int, set[float]] = {}
    for node, values in trees.sets.items():
        listed.setdefault(int(trees.feature[node]), set()).update(map(float, values))
    categorical = sorted(listed)
    categories = np.full((len(listed), max(1, *map(len, listed.values()))), np.nan)
    for row, feature in zip(categories, categorical, strict=True):
        row[: len(listed[feature])] = sorted(listed[feature])
    sets = np.zeros(len(trees.left), np.int32)
    members = np.zeros((len(trees.sets) + 1, categories.shape[1] + 2), bool)
    for number, (node, values) in enumerate(trees.sets.items(), 1):
        sets[node] = number
        members[number, 1:-1] = np.isin(categories[categorical.index(trees.feature[node])], values)
        members[number, -1] = trees.missing_left[node]
    return {"categorical": np.array(categorical, np.int64), "categories": categories, "sets": sets, "members": members}


def _distinct_rows(values: Array) -> tuple[Array, Array]:
    """The leaves of a classifier's trees are mostly pure, so few rows differ, and those stay in the cache."""
    rows = np.ascontiguousarray(values).view(f"V{values.shape[1] * values.itemsize}")[:, 0]
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    return values[first], inverse


def tabulate(parts: Sequence[Trees], features: int, compared_as: Any, base: Array) -> Tables:
    """The tables for trees over so many features, which are rounded to a dtype first. Results have `base`'s dtype."""
    if not parts:
        raise ParameterError("the model has no trees")
    trees = _joined(parts)
    splits = trees.left >= 0
    read = np.unique(trees.feature[splits])
    if len(read) and not 0 <= read[0] <= read[-1] < features:
        raise ParameterError(f"the trees read features {read[0]} to {read[-1]}, but the input has {features}")
    tables = _category_tables(trees) if trees.sets else {}
    by_set = tables["sets"] > 0 if trees.sets else np.zeros_like(splits)
    negated, column = splits & (by_set | ~trees.missing_left), trees.feature
    if features > MANY_FEATURES:
        tables["features"] = read if len(read) else np.zeros(1, np.int64)
        column, features = np.searchsorted(read, column), len(tables["features"])
    column = np.where(splits, column + features * negated, 0)
    if trees.sets:
        column[by_set] = 2 * features + np.searchsorted(tables["categorical"], trees.feature[by_set])
    thresholds = _thresholds(trees.threshold, negated, np.dtype(compared_as))
    thresholds[by_set | ~splits] = np.nan

    children = np.stack([trees.left, trees.right], axis=1)
    old, child, roots = _depth_first(trees.roots, np.where(negated[:, None], children[:, ::-1], children))
    value_rows = np.zeros(len(splits), np.int32)
    values, value_rows[~splits] = _distinct_rows(trees.values[~splits].astype(base.dtype))
    if trees.sets:
        tables["sets"] = tables["sets"][old]
    return tables | {
        "base": base,
        "roots": np.stack([roots, np.asarray(trees.outputs)], axis=1).astype(np.int32),
        "links": np.stack([column[old], child], axis=1).astype(np.int32),
        "thresholds": thresholds[old],
        "leaves": value_rows[old],
        "values": values,
    }


def _columns(x: Node, chosen: Array) -> Node:
    return indexing.take(x, leaves.constant(chosen, dtypes.INT64), 1)


def _codes(x: Node, categories: Array) -> Node:
    matches = arithmetic.equal(views.expand_dims(x, 2), leaves.constant(categories, x.dtype, name="categories"))
    numbers = leaves.constant(np.arange(1, categories.shape[1] + 1), x.dtype)
    listed = reductions.max(arithmetic.where(matches, numbers, 0), 2)
    return arithmetic.where(arithmetic.isnan(x), categories.shape[1] + 1, listed)


def walk_trees(x: Node, tables: Tables, combine: str = "add", *, truncate: bool = False) -> Node:
    """The combined leaves for each row of `x`. With `truncate`, a category is the whole part of a value."""
    x = cast(x, tables["thresholds"].dtype)
    read = _columns(x, tables["features"]) if "features" in tables else x
    columns = [read, -read]
    if "categorical" in tables:
        named = _columns(x, tables["categorical"])
        if truncate:
            named = arithmetic.where(named < 0, arithmetic.ceil(named), arithmetic.floor(named))
        columns.append(_codes(named, tables["categories"]))
    operands = [
        leaves.constant(tables[name], tables[name].dtype, name=f"trees.tree_{name}")
        for name in forest.TABLES
        if name in tables
    ]
    return forest.FOREST.make(assembly.concatenate(columns, 1), *operands, combine=combine)
