"""Whether the results of an export agree with those of a peer, within what rounding explains."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from basalt_compile.cli import litert, models, rounding
from basalt_compile.errors import GraphError, ParameterError
from basalt_compile.exporting import trials
from basalt_compile.exporting.answers import MOST_ROUNDING, SMALLEST_SCALE
from basalt_compile.frontend.function import Function
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.observe.tables import table
from basalt_compile.ops import reference

TOLERANCE = 1e-3


def difference(found: Array, expected: Array, floor: float = SMALLEST_SCALE) -> float:
    """The largest difference, as a share of the largest value. Shapes, integers, NaN and infinities must be equal."""
    if found.shape != expected.shape:
        return math.inf
    finite = np.isfinite(expected)
    if not dtypes.is_float(expected.dtype) or not np.array_equal(finite, np.isfinite(found)):
        return 0.0 if np.array_equal(found, expected) else math.inf
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    wide = expected[finite].astype(np.float64)
    return float(np.abs(found[finite] - wide).max(initial=0) / np.abs(wide).max(initial=floor))


def _is_rounding(found: Array, expected: Array, plain: Array, shaken: Sequence[Array]) -> bool:
    """Whether a difference is no larger than those that other rounding makes in the reference, `plain`."""
    if found.shape != expected.shape:
        return False
    if not dtypes.is_float(expected.dtype):
        flips = max(int(np.sum(other != plain)) for other in shaken)
        return int(np.sum(found != expected)) <= min(2 * flips, max(MOST_ROUNDING * found.size, 1))
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    scale = max(largest, SMALLEST_SCALE)
    noise = max(gap for other in [plain, *shaken] if (gap := difference(other, plain, scale)) < math.inf)
    return difference(found, expected) <= TOLERANCE * largest / scale + min(2 * noise, MOST_ROUNDING)


def by_reference(
    function: Function, inputs: Sequence[Array], calls: int, apply: reference.Apply = reference.apply
) -> list[list[Array]]:
    """The outputs of successive calls, by each primitive's meaning in NumPy."""
    computation = function._specification.explicit
    values: dict[Node, Array] = dict(zip(computation.inputs, inputs, strict=True))
    count, steps = len(computation.outputs), []
    found = [(finding.name, finding.count) for finding in computation.found]
    for _ in range(calls):
        results = reference.evaluate(
            [*computation.outputs, *(value for _, value in computation.updates)], values, apply, found
        )
        values |= zip((node for node, _ in computation.updates), results[count:], strict=True)
        steps.append(results[:count])
    return steps


def compare(
    function: Function,
    inputs: Sequence[Array],
    found: Sequence[Sequence[Array]],
    known: Sequence[Sequence[Array]],
    peer: str,
    tolerance: float | None,
    allowed: Sequence[float] = (),
) -> None:
    """Print each output's difference over all the calls, and raise if one is too large.

    `allowed` has, for each output of a quantised model, a distance that is known to be rounding.
    """
    if function.graph.outputs and not trials.finite_share([output for step in known for output in step]):
        raise ParameterError(f"{peer} gives no finite result on these inputs, so nothing was compared: give others")

    @functools.cache
    def references() -> list[list[list[Array]]]:
        ways = [reference.apply, *map(rounding.shaken, range(rounding.TRIALS))]
        return [by_reference(function, inputs, len(known), apply) for apply in ways]

    def agrees(call: int, index: int) -> bool:
        ours, theirs = found[call][index], known[call][index]
        if tolerance is not None:
            return difference(ours, theirs) <= tolerance
        if difference(ours, theirs, floor=math.ulp(0)) <= TOLERANCE:
            return True
        if allowed and litert.is_within(ours, theirs, allowed[index]):
            return True
        plain, *shaken = (run[call][index] for run in references())
        return _is_rounding(ours, theirs, plain, shaken)

    rows, problems = [], []
    for index, name in enumerate(models.output_names(function)):
        worst = max(difference(ours[index], theirs[index]) for ours, theirs in zip(found, known, strict=True))
        passed = all(agrees(call, index) for call in range(len(known)))
        excused = passed and tolerance is None and worst > TOLERANCE
        size = "some integers" if excused and worst == math.inf else f"{worst:.1e}"
        if excused and allowed and allowed[index]:
            gap = max(litert.gap(ours[index], theirs[index]) for ours, theirs in zip(found, known, strict=True))
            size = f"{gap:.3g} of {allowed[index]:.3g} allowed"
        rows.append((name, f"{size}{', within what rounding explains' * excused}"))
        if not passed:
            limit = "more than rounding explains" if tolerance is None else f"above {tolerance:g}"
            problems.append(f"the output {name!r} differs from {peer} by {worst:.1e}, {limit}")
    print(table([("output", "difference"), *rows]))
    if problems:
        raise GraphError(problems[0])
