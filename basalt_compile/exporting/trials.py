"""Inputs on which to try a model: made up, the most telling first."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from basalt_compile.errors import ShapeError
from basalt_compile.exporting import limits
from basalt_compile.exporting.domains import Domain, domains
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Requirement
from basalt_compile.passes.computation import Computation

LEVELS = 1024  # of one draw


def _draws(count: int, seed: int) -> Array:
    bits = (np.arange(count, dtype=np.uint32) + (seed << 24 & 0xFFFFFFFF)) * 0x9E3779B1
    return ((bits ^ bits >> 15) * 0x85EBCA6B >> 22).astype(np.int64)


@dataclass(frozen=True)
class Recipe:
    """Numbers from `first` up to `first + span`, which the self-test makes again instead of holding them."""

    first: int
    span: int

    def flat(self, dtype: dtypes.DType, count: int, seed: int) -> Array:
        """The elements. templates/export/test.c.j2 has the same formulas, which round nothing."""
        draws = _draws(count, seed)
        if dtype == dtypes.FLOAT16:  # from 0.5 to 1, by their bits
            return (0x3800 + draws).astype(np.uint16).view(np.float16)
        if dtype == dtypes.BFLOAT16:
            return (0x3F00 + draws // 8).astype(np.uint16).view(dtype)
        if dtypes.is_float(dtype):
            return (self.first + self.span * (2 * draws + 1) / (2 * LEVELS)).astype(dtype)
        return (self.first + draws * self.span // LEVELS).astype(dtype)


Trial: TypeAlias = Sequence[Recipe | Array]  # one for each input

# A logarithm needs positive numbers, and arccosh some above 1. Integers of no known range are most often masks.
_FLOATS = (Recipe(-1, 2), Recipe(0, 1), Recipe(1, 1), Recipe(0, 256))
_INTEGERS = (Recipe(0, 2), Recipe(0, 1), Recipe(1, 1))


def arrays(trial: Trial, inputs: Sequence[Node], dims: Mapping[str, int]) -> list[Array]:
    """The inputs of a trial."""
    made = [
        each.flat(node.dtype, sizes.evaluate(node.count, dims), seed) if isinstance(each, Recipe) else each
        for seed, (node, each) in enumerate(zip(inputs, trial, strict=True), 1)
    ]
    return [x.reshape([sizes.evaluate(size, dims) for size in n.shape]) for n, x in zip(inputs, made, strict=True)]


def _within(domain: Domain, node: Node, plain: Recipe, seed: int) -> Recipe | Array:
    """An input that keeps to its domain, and is made by `plain` where that says nothing."""
    bounded = domain.count > 0
    listed = ~bounded & (domain.categories > 1)  # a lone value marks what is missing or masked
    if not bounded.any() and not listed.any():
        is_pixel = node.dtype.kind in "iu" and node.dtype.itemsize == 1 and plain is _INTEGERS[0]
        return Recipe(int(np.iinfo(node.dtype).min), 256) if is_pixel else plain
    first, count = domain.first.astype(np.int64), domain.count
    if not dtypes.is_float(node.dtype):
        count = np.minimum(count, min(int(dtypes.extremes(node.dtype)[1]), 2**31) - first + 1)
        if bounded.all() and np.ptp(first) == np.ptp(count) == 0:
            return Recipe(int(first[0]), int(count[0]))
    values = plain.flat(node.dtype, len(count), seed)
    values[listed] = domain.category[listed]
    values[bounded] = (first + _draws(len(count), seed) * count // LEVELS)[bounded]
    return values


def made_up(computation: Computation, dims: Mapping[str, int]) -> Iterator[Trial]:
    """Distinct trials for a computation whose checks are listed: within the inputs' domains, and then without."""
    known, seen = domains(computation, dims), set()
    for guided, integers, floats in itertools.product((True, False), _INTEGERS, _FLOATS):
        trial: list[Recipe | Array] = []
        for seed, (node, domain) in enumerate(zip(computation.inputs, known, strict=True), 1):
            plain = floats if dtypes.is_float(node.dtype) else integers
            trial.append(_within(domain, node, plain, seed) if guided else plain)
        if (key := tuple(each if isinstance(each, Recipe) else each.tobytes() for each in trial)) not in seen:
            seen.add(key)
            yield trial


def small_dimensions(computation: Computation, maxima: Mapping[str, int]) -> dict[str, int]:
    """Small dimensions that a computation accepts, and if possible with which no output is empty."""
    filled = [Requirement(node.count, ">=", 1, "") for node in computation.outputs if node.count != 0]
    with contextlib.suppress(ShapeError):
        return limits.sample_dimensions([*computation.requirements, *filled], maxima)
    return limits.sample_dimensions(computation.requirements, maxima)


def finite_share(outputs: Sequence[Array]) -> float:
    """How much these results can tell: NaN agrees with NaN whatever was computed. It is 0 if they tell nothing."""
    return float(np.mean([np.isfinite(output).mean() for output in outputs if output.size] or [0]))
