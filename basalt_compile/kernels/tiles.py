"""Tiles: the C functions that are made from a microkernel, at its full size and for the edges of a product."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from basalt_compile.graph.sizes import Size
from basalt_compile.kernels import spelling
from basalt_compile.kernels.plan import Helper
from basalt_compile.targets.microkernels import Formats, Microkernel

UNROLLED_STEPS = 4
FIXED_STEPS = 8  # in the loop of a fixed tile: so many fit a microcontroller's cache of instructions


def round_up(count: int, multiple: int) -> int:
    """The next multiple."""
    return -(-count // multiple) * multiple


def c_types(formats: Formats) -> Formats:
    """The C type of each format."""
    return Formats(*(spelling.c_type(np.dtype(name)) for name in formats))


class Strides(NamedTuple):
    """Distances that are written into a tile, in elements. Any that is 0 is left to run time."""

    left: int = 0  # between steps
    right: int = 0
    rows: int = 0  # between the left operand's rows

    @staticmethod
    def known(*distances: Size) -> Strides:
        """Those of these distances that are numbers."""
        return Strides(*(each if isinstance(each, int) else 0 for each in distances))


class Fixed(NamedTuple):
    """What is written into the tile of a `fixed` microkernel, in place of its K-block's fields."""

    steps: int = 0  # of all runs; 0 if they are not known
    sums_row: int = 0
    may_add: bool = False


@dataclass(frozen=True)
class Tile(Helper):
    """A function that meets the microkernels' contract. Kernels share it, since it is most of their compile time."""

    microkernel: Microkernel  # cut down to this tile's size
    nested: bool  # a K-block may have several runs
    unrolled: int  # the steps in its loop
    remainder: bool  # a run need not be a multiple of those
    prefetch_every: int  # steps; 0 for never
    strides: Strides
    fixed: Fixed | None = None

    @property
    def template(self) -> str:
        """Its microkernel's."""
        return self.microkernel.template

    @property
    def name(self) -> str:
        """Its size, and a letter and a number for each other field that is set."""
        fields = (self.nested, self.unrolled, self.remainder, self.prefetch_every, *self.strides)
        lettered = zip("nueplrskwa", (*fields, *(self.fixed or Fixed())), strict=True)
        marks = "".join(f"{letter}{number:d}" for letter, number in lettered if number)
        size = f"{self.microkernel.rows}x{self.microkernel.columns}"
        return f"tile_{self.microkernel.instructions.name}_{size}_{marks}".replace("-", "m")

    @property
    def types(self) -> Formats:
        """The C types of its operands and sums."""
        formats = self.microkernel.formats
        return c_types(formats._replace(left="int16") if self.microkernel.widens else formats)


class Choice(NamedTuple):
    """A tile, for where at most so many rows and columns are left. A limit of 0 is none."""

    tile: Tile
    most_rows: int
    most_columns: int


def _heights(full: int, rows: Size) -> list[int]:
    if isinstance(rows, int):
        return sorted({min(rows, full), rows % full} - {0})
    # Each height costs compile time, so these are a few. The tallest, which may be specialised, never overhangs.
    unit = math.gcd(full, *(factor for _, factor in rows.terms))
    return sorted({round_up(height, unit) for height in (1, 2, 4, full - unit, full) if 0 < height <= full})


def choose_tiles(
    microkernel: Microkernel,
    rows: Size,
    columns: Size,
    *,
    length: Size,
    strides: Strides | None,
    nested: bool = False,
    prefetch_every: int = 0,
    fixed: Fixed | None = None,
) -> tuple[Choice, ...]:
    """The tiles that cover a product, first choice first. Each run's steps are a multiple of `length`.

    Given `strides`, the largest tile is specialised to them and unrolled, which costs one more function to compile.
    """
    widths, heights = [microkernel.columns], _heights(microkernel.rows, rows)
    if isinstance(columns, int):
        widths = sorted({round_up(n, microkernel.lanes) for n in (min(columns, widths[0]), columns % widths[0]) if n})
    choices = []
    for width, height in itertools.product(widths, heights):
        limits = height * (height < heights[-1]), width * (width < widths[-1])
        part = replace(microkernel, rows=height, columns=width)
        if fixed and strides:
            tile = Tile(part, False, FIXED_STEPS, False, 0, strides, fixed)
        elif strides is None or any(limits):
            steps = part.ways
            tile = Tile(part, nested, steps, steps > 1, min(prefetch_every, 1), Strides())
        else:
            remainder = length % UNROLLED_STEPS != 0
            tile = Tile(part, nested, UNROLLED_STEPS, remainder, prefetch_every, strides)
        choices.append(Choice(tile, *limits))
    return tuple(choices)
