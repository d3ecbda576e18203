"""Every row of the table against NumPy, called as its contract says, at and around its edges."""

import ctypes
import itertools

import numpy as np
import pytest

from basalt_compile.codegen.rendering import spelled
from basalt_compile.graph import sizes
from basalt_compile.kernels.tiles import Strides, choose_tiles
from basalt_compile.native.toolchain import toolchain
from basalt_compile.sources import amalgamate
from basalt_compile.targets import ALL_TARGETS
from basalt_compile.targets.microkernels import MICROKERNELS, microkernels_for

LEFT_STEP, SPACING, GUARD, VALUES = 3, 200, 5, 17000
FIELDS = "runs length left_start left_run left_step right_run right_step sums_row"


class KBlock(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_ssize_t) for name in FIELDS.split()),
        ("add", ctypes.c_int),
        ("ahead", ctypes.c_size_t * 2),
    )


def tiles_of(row):
    """The whole tile, specialised and not, and one at each edge."""
    columns = row.columns * 2 - (0 if row.registers_across else row.lanes)
    for strides in (None, Strides(LEFT_STEP, row.columns * row.step, SPACING)):
        options = {"length": sizes.named("n"), "strides": strides, "nested": True, "prefetch_every": 2}
        yield from (choice.tile for choice in choose_tiles(row, row.rows + 1, columns, **options))


def values(rng, dtype):
    """Floats that multiply exactly, or integers of which many are at their limits."""
    if np.dtype(dtype).kind == "f":
        return rng.integers(-4, 5, VALUES).astype(dtype)
    limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.where(rng.random(VALUES) < 0.7, rng.choice(limits, VALUES), rng.integers(*limits, VALUES, dtype))


def step_of(row, right, columns):
    """One step of a panel, as [depth, columns]."""
    if not row.scaled:
        return right[: columns * row.depth].reshape(columns, row.depth).T
    words, scales = np.split(right[: columns * row.step].reshape(-1, row.step * row.lanes), [-row.lanes], 1)
    scales[...] = np.exp2(scales % 3, dtype=np.float32).view(np.uint32) >> 16  # so that the sums stay exact
    nibbles = words.reshape(len(words), -1, row.lanes, 2, 1).astype(int) >> np.arange(0, 16, 4) & 15
    codes = ((nibbles ^ 8) - 8).transpose(1, 4, 3, 0, 2).reshape(row.depth, columns)
    return codes * (scales.reshape(-1).astype(np.uint32) << 16).view(np.float32)


def check(function, row, tile, runs, length, add, rng):
    left, right = (values(rng, name) for name in row.formats[:2])
    left //= 16 if row.scaled else 1
    sums = rng.integers(-4, 5, (tile.rows + 1, tile.columns + GUARD)).astype(row.formats.sums)
    run_step = 13 * row.columns * row.step + 7
    block = KBlock(runs, length, 2, 50, LEFT_STEP, run_step, row.columns * row.step, sums.shape[1], add)
    wanted = sums.copy()
    wanted[: tile.rows, : tile.columns] *= add
    for run, step in np.ndindex(runs, length):
        a = left[2 + run * 50 + step * LEFT_STEP + np.arange(tile.rows)[:, None] * SPACING + np.arange(row.depth)]
        b = step_of(row, right[run * run_step + step * row.columns * row.step :], tile.columns)
        wanted[: tile.rows, : tile.columns] += a.astype(sums.dtype) @ b.astype(sums.dtype)
    rows = np.uintp(left.ctypes.data + np.arange(tile.rows) * SPACING * left.itemsize)
    function(*(ctypes.c_void_p(each.ctypes.data) for each in (sums, rows, right)), ctypes.byref(block))
    np.testing.assert_array_equal(sums, wanted, err_msg=f"{tile} with {runs} runs of {length}")


def rows_of(target):
    """Each row is left to the plainest target that has its features."""
    rows = (row for formats in {row.formats for row in MICROKERNELS} for row in microkernels_for(target, formats))
    plainest_first = sorted(ALL_TARGETS.values(), key=lambda each: len(each.features))
    return [row for row in rows if next(x for x in plainest_first if {*row.features} <= {*x.features}) is target]


def test_every_row_serves_some_target():
    assert {row for target in ALL_TARGETS.values() for row in rows_of(target)} == set(MICROKERNELS)


@pytest.mark.parametrize("target", ALL_TARGETS.values(), ids=ALL_TARGETS)
def test_microkernels_keep_their_contract(target, tmp_path, rng):
    """A fixed row is written for its product; tests/exporting/test_microcontrollers.py runs those, on their own CPU."""
    cases = [(row, tile) for row in rows_of(target) if not row.fixed for tile in dict.fromkeys(tiles_of(row))]
    source = [f"#define LANES {target.lanes}", amalgamate("basalt_microkernel.h")]
    source += [spelled(tile).replace("static NOINLINE", "") for tile in dict.fromkeys(tile for _, tile in cases)]
    toolchain().build(["\n".join(source)], tmp_path / "tiles.so")
    library = ctypes.CDLL(str(tmp_path / "tiles.so"))
    for (row, tile), runs, length in itertools.product(cases, (1, 3), (0, 1, 3, 4, 5, 13)):
        check(getattr(library, tile.name), row, tile.microkernel, runs, length, (runs + length) % 2, rng)
