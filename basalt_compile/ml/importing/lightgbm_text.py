"""The trees in LightGBM's text format.

Treelite does not keep which splits take a zero as missing, so the text is read here. Such a split is given the feature
from a second copy of the table, after the first, in which zeros are NaN.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from basalt_compile.graph.dtypes import Array
from basalt_compile.ops.trees import Trees

# A split's `decision_type` has two flags, and above them what it takes as missing.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_MISSING, _ZERO_MISSING = 0, 1


def sections(text: str) -> list[dict[str, str]]:
    """The fields of the header, and then those of each tree. A bare word has an empty value."""
    parts = re.split(r"^Tree=\d+$", text.partition("\nend of trees\n")[0], flags=re.MULTILINE)
    return [dict(line.partition("=")[::2] for line in part.split("\n")) for part in parts]


def tree(fields: dict[str, str], features: int, output: int) -> Trees:
    """One tree, with its leaves after its splits."""

    def numbers(name: str, dtype: Any = np.int64) -> Array:
        return np.array(fields.get(name, "").split(), dtype)

    decision, threshold, values = numbers("decision_type"), numbers("threshold", float), numbers("leaf_value", float)
    by_set, missing, splits = (decision & _CATEGORICAL) > 0, (decision >> 2) & 3, len(decision)
    # Where nothing is missing, NaN counts as 0. It is never one of the categories.
    missing_left = np.where(missing == _NOTHING_MISSING, threshold >= 0, (decision & _DEFAULT_LEFT) > 0) & ~by_set
    bounds, words = numbers("cat_boundaries"), numbers("cat_threshold", "<u4")
    sets = {}
    for node in np.flatnonzero(by_set).tolist():
        bits = words[bounds[int(threshold[node])] : bounds[int(threshold[node]) + 1]]
        sets[node] = np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little"))
    left, right = (np.where(child < 0, splits + ~child, child) for child in map(numbers, ("left_child", "right_child")))
    feature = numbers("split_feature") + features * ((missing == _ZERO_MISSING) & ~by_set)
    feature, threshold, left, right, missing_left = (
        np.append(each, np.full(len(values), -1)) for each in (feature, threshold, left, right, missing_left)
    )
    values = np.append(np.zeros(splits), values)[:, None]
    return Trees(feature, threshold, left, right, missing_left, values, outputs=[output], sets=sets)
