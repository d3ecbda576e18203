"""The primitive that walks an ensemble of decision trees, stored as tables. `ops.trees` builds them.

After `x[rows, columns]`, its operands are constants:

    base[outputs]           what each row's result starts from
    roots[trees, 2]         a tree's first node, and the first output that it contributes to
    links[nodes, 2]         the column that a node reads, and its first child; the second child is the next node
    thresholds[nodes]       a row goes to the second child if its value is at least this, so NaN goes to the first
    leaves[nodes]           a leaf's row of `values`
    values[distinct, width] what a leaf contributes
    sets[nodes]             only with categories: a node's row of `members`
    members[sets, codes]    only with categories: a row also goes to the second child if its value is marked here

A leaf is its own first child, with a threshold of NaN and an empty set, so every step is the same and needs no branch.
"""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import Family, Node, Op
from basalt_compile.graph.shapes import Shape
from basalt_compile.ops import arithmetic
from basalt_compile.ops.leaves import constant_value

TABLES = ("base", "roots", "links", "thresholds", "leaves", "values", "sets", "members")
COMBINERS = {"add": arithmetic.add, "maximum": arithmetic.maximum, "minimum": arithmetic.minimum}
_REAL = (dtypes.FLOAT32, dtypes.FLOAT64)


def _require(holds: bool | np.bool_, fault: str) -> None:
    if not holds:
        raise ParameterError(f"the tables of a forest are not valid: {fault}")


def _within(indices: Array, count: int) -> bool:
    return indices.size == 0 or (indices.min() >= 0 and indices.max() < count)


def _check_tables(x: Node, tables: list[Array]) -> None:
    """The kernel checks nothing. It stays in bounds and ends because every index is in range and leads forward."""
    base, roots, links, thresholds, leaves, values, *categorical = tables
    _require([table.ndim for table in tables] == [1, 2, 2, 1, 1, 2, 1, 2][: len(tables)], "one has the wrong rank")
    kinds = [base.dtype, dtypes.INT32, dtypes.INT32, x.dtype, dtypes.INT32, base.dtype, dtypes.INT32, dtypes.BOOL]
    _require(base.dtype in _REAL and [t.dtype for t in tables] == kinds[: len(tables)], "one has the wrong dtype")
    nodes, columns = len(thresholds), x.shape[1]
    assert isinstance(columns, int)
    _require(links.shape == (nodes, 2) and len(leaves) == nodes and roots.shape[1] == 2, "their shapes differ")
    _require(len(roots) > 0 and values.size > 0 and nodes < 2**30, "there are no trees, or too many nodes")
    _require(_within(roots[:, 0], nodes), "a root is not one of the nodes")
    _require(_within(roots[:, 1], len(base) - values.shape[1] + 1), "a tree adds to an output that does not exist")
    _require(_within(links[:, 0], columns), f"a node reads a column that is not one of the input's {columns}")
    _require(_within(leaves, len(values)), "a leaf has no value")
    stays = np.isnan(thresholds)
    if categorical:
        sets, members = categorical
        _require(len(sets) == nodes and 0 < members.shape[1] <= 2**24, "the sets have the wrong shape")
        _require(_within(sets, len(members)), "a node has no set of categories")
        stays &= np.count_nonzero(members.view(np.uint8), axis=1)[sets] == 0
    child, own = links[:, 1], np.arange(nodes)
    _require(np.where(child == own, stays, (child > own) & (child < nodes - 1)).all(), "a path does not end at a leaf")


def _infer(x: Node, *operands: Node, combine: str) -> tuple[Shape, DType]:
    tables = [table for operand in operands if (table := constant_value(operand)) is not None]
    _require(len(tables) == len(operands) and len(tables) in (6, 8), "there must be six or eight, all constants")
    _require(x.rank == 2 and isinstance(x.shape[1], int) and x.dtype in _REAL, f"they cannot be applied to {x}")
    _require(combine in COMBINERS, f"trees cannot be combined by {combine!r}")
    _check_tables(x, tables)
    return (x.shape[0], len(tables[0])), tables[0].dtype


def _reference(x: Array, *tables: Array, combine: str) -> Array:
    base, roots, links, thresholds, leaves, values, *categorical = tables
    result, rows = np.tile(base, (len(x), 1)), np.arange(len(x))
    for root, output in roots:
        node = np.full(len(x), root)
        while (links[node, 1] != node).any():
            value = x[rows, links[node, 0]]
            second = value >= thresholds[node]
            if categorical:
                sets, members = categorical
                second |= members[sets[node], np.where((value >= 0) & (value < members.shape[1]), value, 0).astype(int)]
            node = links[node, 1] + second
        part = result[:, output : output + values.shape[1]]
        getattr(np, combine)(part, values[leaves[node]], out=part)
    return result


def _valid_forest(x: Node, *tables: Node, combine: str) -> None:
    """Only the types need checking here: the primitive checks its tables whenever a node is made."""


# Trees are combined in their order, as the libraries that grow them do, so that ties between classes stay ties.
# The result is constant between thresholds, so no gradient flows.
FOREST = Op(
    "forest",
    Family.STANDALONE,
    _infer,
    _reference,
    gradient=lambda g, y, *operands: [None] * len(operands),
    valid=_valid_forest,
)
