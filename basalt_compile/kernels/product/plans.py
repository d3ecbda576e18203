"""The plans of products. A task adds up one block of the result in tiles, and applies the epilogue while it is in L1.

The left operand is read through a pointer to each row, so neither a transpose nor a convolution's windows are ever
stored whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from basalt_compile.graph.sizes import Size
from basalt_compile.kernels.plan import Loop, Plan
from basalt_compile.kernels.product.blocking import Blocking
from basalt_compile.kernels.statements import Statement, Sweep
from basalt_compile.kernels.tiles import Choice
from basalt_compile.targets.microkernels import Formats, Microkernel, WeightFormat

Epilogue = tuple[tuple[Sweep, tuple[Statement, ...]], ...]  # at `row` and `column`, of the sums at `from`


class Depth(NamedTuple):
    """The loops over the K-blocks."""

    outer: tuple[Loop, ...]  # those around the loop of `k`
    end: str  # of that; empty if there is a single K-block
    steps: int
    last: str  # whether this K-block is the last
    fields: tuple[tuple[str, str], ...]  # of its `struct k_block`
    carry_period: int  # see `carry_sums`; 0 if the product is never that deep


class Task(NamedTuple):
    """One task's block."""

    blocking: Blocking
    constants: tuple[tuple[str, str], ...]  # `matrix`, `first_row`, `height`, `first_column` and `width`
    rows_before: str  # in earlier matrices
    left: str  # where `row` starts
    right: str  # where the K-block starts in the panel whose first column is `edge`


class Expansion(NamedTuple):
    """How a panel of narrow weights becomes floats. `Task.right` then points at its first step."""

    format: WeightFormat
    first_step: str  # of the K-block
    room: int  # the most steps in one
    scales: str  # where the panel's start, if there are any
    zeros: str  # the same
    zero: int  # if there are none
    group: Size  # the steps that share them


class Widening(NamedTuple):
    """How a tile's rows of a K-block become a copy in int16."""

    spacing: int  # between the rows of the copy
    length: str  # the elements of a run. Zeros fill its last step
    stride: str  # between them


@dataclass(frozen=True)
class Product(Plan):
    """What both orders of the tiles have."""

    header = "basalt_product.h"
    microkernel: Microkernel
    types: Formats
    tiles: tuple[Choice, ...]
    task: Task
    depth: Depth
    epilogue: Epilogue


@dataclass(frozen=True)
class ByPanels(Product):
    """A panel of the right operand stays in L1, while tiles go down the block."""

    template = "product/by_panels"
    whole_panels: bool
    rows_to_copy: int  # a block of so many copies each panel; 0 for never
    next_panel: str  # the distance from a packed panel to the one beside it, if that is prefetched
    expansion: Expansion | None


@dataclass(frozen=True)
class ByRows(Product):
    """Some rows of the left operand stay in L1, while tiles go across the block. The epilogue then goes in order."""

    template = "product/by_rows"
    left_copy: int  # if those rows are copied, the distance between their steps in the copy
    widening: Widening | None = None
    short_tiles: tuple[Choice, ...] = ()  # fixed ones, for a K-block that has fewer steps than the rest
