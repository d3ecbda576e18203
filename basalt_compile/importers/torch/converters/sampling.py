"""Sampling an image or a volume at given points. The bicubic mode is left to PyTorch's decomposition."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from basalt_compile.importers.torch.registry import decomposition

LINEAR, NEAREST = range(2)
ZEROS, BORDER, REFLECTION = range(3)


def _coordinates(at: Tensor, length: Any, padding: int, corners: bool) -> Tensor:
    """Positions from -1 to 1, in elements."""
    at = (at + 1) / 2 * (length - 1) if corners else ((at + 1) * length - 1) / 2
    if padding == REFLECTION:
        low, span = (0, torch.sym_max(length - 1, 1)) if corners else (-0.5, length)
        at = low + span - ((at - low) % (2 * span) - span).abs()
    return at if padding == ZEROS else torch.where(at <= 0, 0, torch.where(at >= length - 1, length - 1, at))


@decomposition("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Any:
    if mode not in (LINEAR, NEAREST):
        return NotImplemented
    sides = []  # for each axis, the places that are read and their weights
    for at, length in zip(grid.flip(-1).unbind(-1), x.shape[2:], strict=True):
        at = _coordinates(at, length, padding, corners)
        first = at.floor() if mode == LINEAR else at.round()
        taps = [(first, 1 - (at - first)), (first + 1, at - first)] if mode == LINEAR else [(first, 1)]
        sides.append([(to.long().clamp(0, length - 1), share * ((to >= 0) & (to < length))) for to, share in taps])
    batch, values = torch.arange(x.shape[0]).view(-1, *[1] * len(sides)), x.movedim(1, -1)
    corners_of_cell = (zip(*taps, strict=True) for taps in itertools.product(*sides))
    terms = [
        values[batch, *places] * functools.reduce(torch.mul, shares)[..., None] for places, shares in corners_of_cell
    ]
    return sum(terms[1:], terms[0]).movedim(-1, 1).contiguous()
