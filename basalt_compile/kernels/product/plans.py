"""The plans of products. A task adds up one block of the result in tiles, and applies the epilogue while it is in L1.

The left operand is read through a pointer to each row, so neither a transpose nor a convolution's windows are ever
stored whole.
"""

from __future__ import annotations

from dataclasses import dataclass

from basalt_compile.kernels.plan import Loop, Plan
from basalt_compile.kernels.product.blocking import Blocking
from basalt_compile.kernels.statements import Statement, Sweep
from basalt_compile.kernels.tiles import Choice
from basalt_compile.targets.microkernels import Formats, Microkernel

Epilogue = tuple[tuple[Sweep, tuple[Statement, ...]], ...]  # at `row` and `column`, of the sums at `from`


@dataclass(frozen=True, kw_only=True)
class Product(Plan):
    """What every method has."""

    header = "basalt_product.h"
    microkernel: Microkernel
    types: Formats
    blocking: Blocking
    constants: tuple[tuple[str, str], ...]  # the task's block: `matrix`, `first_row`, `height`, `first_column`, `width`
    left: str  # where `row` of the matrix starts
    right: str  # where the panel starts whose first column is `edge`
    k_block: tuple[tuple[str, str], ...]  # the fields of `struct k_block`
    tiles: tuple[Choice, ...]
    rows_before: str  # in earlier matrices
    epilogue: Epilogue


@dataclass(frozen=True)
class ByRows(Product):
    """Tiles go across the block, so that the result, and whatever the epilogue reads, go through memory in order."""

    template = "product/by_rows"


@dataclass(frozen=True, kw_only=True)
class ByPanels(Product):
    """For each K-block and each panel, which stays in L1, tiles go down the block."""

    template = "product/by_panels"
    outer_depth: tuple[Loop, ...]  # the loops around that of `k`
    k_end: str  # empty if there is a single K-block
    k_steps: int
    last: str  # whether this is the last K-block
    right_start: str  # of the K-block, in a panel
    carry_period: int  # see `carry_sums`; 0 if the product is never that deep
    whole_panels: bool
    left_copy: int  # if each K-block of the left operand is copied, the distance between its steps there
    copies_panels: str  # a test; empty for never
    next_panel: str  # the distance from a packed panel to the one beside it, if that is prefetched


@dataclass(frozen=True)
class Either(Plan):
    """Where a named size decides between two methods, the kernel holds both."""

    template = "product/either"
    header = Product.header
    test: str
    first: Product
    second: Product
