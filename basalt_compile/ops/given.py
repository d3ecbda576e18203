"""What a call's table was like before it became an input's plain numbers: its columns' types.

An imported model may depend on them, as its library does. `frontend.tables` looks at the caller's table for this
primitive. Where nobody does, as in exported C, the table is an array of the input's own dtype.
"""

from __future__ import annotations

import enum

from basalt_compile.graph import dtypes, rules
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.ops import leaves
from basalt_compile.ops.composite import composite


class Kind(enum.IntFlag):
    """The types among some columns. Integers are told apart by the float to which NumPy promotes them."""

    FLOAT16 = 1
    FLOAT32 = 2
    FLOAT64 = 4
    BYTE = 8
    SHORT = 16
    LONG = 32
    FRAME = 64  # columns of a DataFrame
    CATEGORY = 128  # of pandas' dtype `category`


FLOATS = Kind.FLOAT16 | Kind.FLOAT32 | Kind.FLOAT64
NUMBERS = FLOATS | Kind.BYTE | Kind.SHORT | Kind.LONG


def kind_of(dtype: DType) -> Kind:
    """The kind of a dtype. Libraries turn what is neither a float nor an integer into float64."""
    if dtype.kind in "biu":
        return {1: Kind.BYTE, 2: Kind.SHORT}.get(dtype.itemsize, Kind.LONG)
    return {2: Kind.FLOAT16, 4: Kind.FLOAT32}.get(dtype.itemsize if dtype.kind == "f" else 8, Kind.FLOAT64)


def _valid_given_kind(x: Node, *, columns: tuple[int, ...]) -> None:
    width = x.shape[1] if x.rank == 2 else None
    rules.expect(isinstance(width, int) and all(0 <= column < width for column in columns), "a column does not exist")


GIVEN_KIND = composite(
    "given_kind",
    lambda x, columns: leaves.constant(int(kind_of(x.dtype)), dtypes.INT32),
    reference=lambda x, columns: int(kind_of(x.dtype)),
    gradient=lambda g, y, x: None,
    infer=lambda x, columns: ((), dtypes.INT32),
    valid=_valid_given_kind,
)


def given_kind(x: Node, columns: tuple[int, ...]) -> Node:
    """The union of the kinds that these columns of the input `x` had in the caller's table."""
    return GIVEN_KIND.make(x, columns=columns)
