"""What the maximum of each named dimension decides: the size of buffers, and the sizes that a self-test can use."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.graph import sizes
from basalt_compile.graph.node import MAX_TENSOR_BYTES
from basalt_compile.graph.shapes import Requirement, as_integer, unmet
from basalt_compile.graph.sizes import Atom, Clamped, Quotient, Size
from basalt_compile.passes.computation import Finding
from basalt_compile.schedule.memory import MemoryPlan, aligned

Range = tuple[int, int]  # both ends included
MAX_SPLITS = 2000
MAX_TRIALS = 20_000
SAMPLE_SIZE = 5  # small, and no multiple of a vector or a tile


def check_maxima(
    dimensions: Sequence[str], found: Sequence[Finding], max_dims: Mapping[str, int] | None
) -> dict[str, int]:
    """The maximum of each dimension, in their order. That of a size which depends on data is by default its bound."""
    given, names = {} if max_dims is None else max_dims, [*dict.fromkeys([*dimensions, *(x.name for x in found)])]
    if not isinstance(given, Mapping):
        raise ParameterError(f"max_dims must map each named dimension to its largest size, not {max_dims!r}")
    if unknown := [name for name in given if name not in names]:
        raise ParameterError(f"max_dims has {unknown[0]!r}, but the named dimensions are {names}")
    if missing := [name for name in (*dimensions, *(x.name for x in found if x.most is None)) if name not in given]:
        raise ParameterError(
            f"an export needs the largest size of each named dimension, as in max_dims={dict.fromkeys(missing, 64)}"
        )
    maxima = {name: as_integer(given[name], f"the maximum of {name!r}") for name in names if name in given}
    for name, size in maxima.items():
        if not 1 <= size <= MAX_TENSOR_BYTES:
            raise ParameterError(f"the maximum of {name!r} must be from 1 to 2**47, not {size}")
    for each in found:
        if each.most is not None and each.name not in given:
            maxima[each.name] = max(maxima.get(each.name, 1), largest(each.most, maxima))
    return maxima


def _atom_range(atom: Atom, box: Mapping[str, Range]) -> Range:
    if isinstance(atom, Clamped):
        low, high = _range(atom.size, box)
        return max(low, 0), max(high, 0)
    if isinstance(atom, Quotient):
        low, high = _range(atom.divisor, box)
        divisors = [divisor for divisor in (low, high, -1, 0, 1) if low <= divisor <= high]
        ends = [a // b if b else 0 for a in _range(atom.dividend, box) for b in divisors]
        return min(ends), max(ends)
    return box[atom]


def _range(size: Size, box: Mapping[str, Range]) -> Range:
    """Bounds on a size, by interval arithmetic."""
    if isinstance(size, int):
        return size, size
    low = high = 0
    for monomial, factor in size.terms:
        ends = [factor * math.prod(end) for end in itertools.product(*(_atom_range(atom, box) for atom in monomial))]
        low, high = low + min(ends), high + max(ends)
    return low, high


def largest(size: Size, maxima: Mapping[str, int]) -> int:
    """The most that a size can be. That need not be at the maxima: the padding up to a multiple shrinks as n grows.

    The box with the highest bound is halved until a corner reaches that bound. Stopping early only overestimates.
    """
    names = sorted(sizes.names_in(size))

    def bounded(box: tuple[Range, ...]) -> tuple[int, tuple[Range, ...]]:
        return -_range(size, dict(zip(names, box, strict=True)))[1], box

    boxes = [bounded(tuple((0, maxima[name]) for name in names))]
    for _ in range(MAX_SPLITS):
        bound, box = boxes[0]
        if bounded(tuple((high, high) for _, high in box))[0] == bound:
            break
        axis = max(range(len(box)), key=lambda axis: box[axis][1] - box[axis][0])
        low, high = box[axis]
        heapq.heappop(boxes)
        for half in ((low, (low + high) // 2), ((low + high) // 2 + 1, high)):
            heapq.heappush(boxes, bounded((*box[:axis], half, *box[axis + 1 :])))
    return max(-boxes[0][0], 0)


def workspace_bytes(memory: MemoryPlan, maxima: Mapping[str, int]) -> int:
    """A workspace that serves all dimensions up to their maxima. No offset falls when a buffer grows."""
    most = {size: largest(size, maxima) for size in {temporary.bytes for temporary in memory.below}}
    starts = memory.offsets(most.__getitem__)
    return max((start + aligned(most[temporary.bytes]) for temporary, start in starts.items()), default=0)


def _trials(maxima: Sequence[int]) -> Iterator[Sequence[int]]:
    for size in range(SAMPLE_SIZE, min(max(maxima, default=0), MAX_TRIALS)):
        yield [min(size, most) for most in maxima]
    yield maxima
    choices = (range(1, min(most, MAX_TRIALS) + 1) for most in maxima)
    yield from itertools.islice(itertools.product(*choices), MAX_TRIALS)


def sample_dimensions(requirements: Sequence[Requirement], maxima: Mapping[str, int]) -> dict[str, int]:
    """Small dimensions that a computation accepts."""
    for trial in _trials(list(maxima.values())):
        if not unmet(requirements, dims := dict(zip(maxima, trial, strict=True))):
            return dims
    failed = unmet(requirements, maxima)
    assert failed is not None
    raise ShapeError(f"max_dims leaves no sizes that fit together: {failed.failure(maxima)}")
