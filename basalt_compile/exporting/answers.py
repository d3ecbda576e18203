"""Known answers for the self-test. They come from the program that `compile` runs, and not from the export's own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from basalt_compile import program
from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.exporting import trials
from basalt_compile.exporting.bundle import Bundle, Entry
from basalt_compile.exporting.running import Runner
from basalt_compile.graph import dtypes, shapes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.ops.quantization import QUANTIZE
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.targets import TARGETS

STEPS = 4  # of a function that writes state
MAX_SAMPLES = 128  # of each output, so that the self-test stays small whatever the model
WHOLE_BYTES, MAX_INPUT_BYTES = 1 << 16, 1 << 24  # real inputs above the first are cut, and above the second left out
NUDGES, NUDGE_PLACES = 3, 128  # pairs of runs that measure a result's rounding, and their size in last places
MOST_ROUNDING = 0.05  # of an output's largest value; more is never put down to rounding
NARROW_SHARES = {dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2}  # four units in the last place
SMALLEST_SCALE = 1e-2  # below it an output may be all rounding, so differences are taken as a share of this


@dataclass(frozen=True)
class Known:
    """Samples of one result, and how far a float may be from its sample, or how many integers may differ."""

    samples: Array
    allowed: float


@dataclass(frozen=True)
class Answers:
    """What calls of a function give, from the first state."""

    dims: Mapping[str, int]
    inputs: trials.Trial
    watched: Sequence[Node]  # variables that are compared after the outputs
    steps: Sequence[Sequence[Known]]  # for each call
    found: Sequence[Mapping[str, int]]  # and its dimensions, with those that depend on data


def _sampled(output: Array) -> Array:
    """The elements that the self-test compares: evenly spread, with the first and the last."""
    count = min(output.size, MAX_SAMPLES)
    return output.reshape(-1)[np.arange(count) * (output.size - 1) // max(count - 1, 1)]


def _nudged(array: Array, seed: int) -> Array:
    """Floats moved a little, and by -seed the opposite way. Whole numbers stay: they may be indices or categories."""
    if array.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return array.copy()
    places = np.random.default_rng(abs(seed)).integers(-NUDGE_PLACES, NUDGE_PLACES + 1, 1021) * np.sign(seed)
    factors = np.resize((1 + places * np.finfo(array.dtype).eps).astype(array.dtype), array.shape)
    with np.errstate(all="ignore"):
        return np.where(array == np.rint(array), array, array * factors)


def _known(result: Array, pairs: Sequence[tuple[Array, Array]], call: int) -> Known:
    """CPUs round in different ways, and so do the runs of `pairs`, which lie on either side of the result.

    Their second difference cancels the slope and leaves the rounding. The median leaves out a jump at a threshold.
    """
    samples, pairs = _sampled(result), [(up, down) for up, down in pairs if up.shape == down.shape == result.shape]
    if not dtypes.is_float(result.dtype):
        flipped = np.median([np.mean(up != result) for up, _ in pairs if result.size] or [0])
        return Known(samples, min(np.ceil(flipped * len(samples)), len(samples) // 8))
    share = NARROW_SHARES.get(result.dtype, 1e-3 if call else 1e-4)  # a call builds on those before it
    with np.errstate(all="ignore"):
        gaps = [np.abs(up.astype(np.float64) + down - result - result) for up, down in pairs]
    noise = 4 * float(np.median([gap[np.isfinite(gap)].max(initial=0) for gap in gaps] or [0]))
    largest = float(np.abs(samples[np.isfinite(samples)]).max(initial=0))
    is_precise = noise < share * largest and any((up != result).any() for up, _ in pairs)
    scale = largest if is_precise else max(largest, SMALLEST_SCALE)
    return Known(samples, max(share * scale, min(noise, MOST_ROUNDING * scale)))


def _real_trials(
    given: Sequence[Array], computation: Computation, dims: Mapping[str, int], maxima: Mapping[str, int]
) -> Iterator[tuple[Mapping[str, int], trials.Trial]]:
    """The user's inputs, whole or cut to their first rows, if the export can take them and the self-test hold them."""
    choices = [dims] if all(dims[name] <= most for name, most in maxima.items()) else []
    if not choices or sum(array.nbytes for array in given) > WHOLE_BYTES:
        with contextlib.suppress(ShapeError):
            choices.insert(0, trials.small_dimensions(computation, {n: min(dims[n], maxima[n]) for n in maxima}))
    for chosen in choices:
        shapes = [walk.resized(node.shape, chosen) for node in computation.inputs]
        cut = [np.array(array[tuple(map(slice, shape))], order="C") for array, shape in zip(given, shapes, strict=True)]
        if [array.shape for array in cut] == shapes and sum(array.nbytes for array in cut) <= MAX_INPUT_BYTES:
            yield chosen, cut


def _options(bundle: Bundle, computation: Computation) -> Options:
    """Some targets round a few codes the other way, which later layers magnify: their answers must do the same."""
    target, options = bundle.module.target, program.current_options()
    alike = TARGETS["portable"] if target.fixed_point else options.target if target.fuses else target
    rounds = any(node.op is QUANTIZE for node in walk.ordered(computation.roots))
    return replace(options, target=alike) if rounds else options


class _Caller:
    """Calls a function from its first state, over copies of its variables."""

    def __init__(self, bundle: Bundle, entry: Entry) -> None:
        source = entry.source
        compiled = program.generate(source.computation, _options(bundle, source.computation), flush=source.trains)
        self._routine, self._runner = compiled.run, Runner(compiled, bundle.values)
        if compiled.prepare:
            self._runner.reset(compiled.prepare)
            self._runner.run(compiled.prepare, {}, [])
        self._runner.reset(compiled.run)
        self._first, self._calls = dict(self._runner.stored), STEPS if entry.writes_state else 1
        self._computation = compiled.run.schedule.computation
        silent = all(node.count == 0 for node in source.computation.outputs)
        self.watched = [node for node, _ in self._computation.updates if silent]
        self._maxima = {name: bundle.maxima[name] for name in entry.found}
        self.refusal = ""
        self.found: list[Mapping[str, int]] = []  # the dimensions of the latest calls

    def _refusal(self, status: int, dims: Mapping[str, int]) -> str:
        checks = self._computation.checks
        if status <= len(checks):
            return checks[status - 1].message if status > 0 else f"status {status}"
        name = self._computation.found[status - len(checks) - 1].name
        return f"{name} is {dims[name]}, which does not fit; its maximum is {self._maxima[name]}"

    def results(self, dims: Mapping[str, int], inputs: Sequence[Array], nudge: int = 0) -> list[list[Array]]:
        """The outputs and the watched variables after each call, up to the first that fails."""
        runner, steps, self.found = self._runner, [], []
        runner.stored = dict(self._first)
        runner.reset(self._routine)
        if nudge:
            runner.stored = {node: _nudged(array, nudge) for node, array in runner.stored.items()}
            inputs = [_nudged(array, 100 * nudge) for array in inputs]
        for _ in range(self._calls):
            status, outputs, found = runner.run(self._routine, {**dims, **self._maxima}, inputs)
            if status:
                self.refusal = self._refusal(status, found)
                break
            self.found.append(found)
            steps.append([*outputs, *(runner.stored[node].copy() for node in self.watched)])
        return steps


def known_answers(bundle: Bundle, entry: Entry) -> Answers:
    """Run a function on the user's inputs, or else on the first made-up ones that give finite results."""
    source, caller = entry.source, _Caller(bundle, entry)
    computation, maxima = source.explicit, {name: bundle.maxima[name] for name in entry.routine.dimensions}
    real: list[tuple[Mapping[str, int], trials.Trial]] = []
    if source.examples:
        shapes.check_met(computation.requirements, source.examples.dims)
        real += _real_trials(source.examples.arrays, computation, source.examples.dims, maxima)
    small = trials.small_dimensions(computation, maxima)
    best = None
    for dims, trial in real or ((small, each) for each in trials.made_up(computation, small)):
        steps = caller.results(dims, trials.arrays(trial, computation.inputs, dims))
        worth = trials.finite_share([_sampled(result) for step in steps for result in step])
        if best is None or worth * len(steps) > best[0]:
            best = worth * len(steps), dims, trial, steps, caller.found
        if worth == 1 and len(steps) == (STEPS if entry.writes_state else 1):
            break
    assert best is not None
    worth, dims, trial, steps, found = best
    has_results = any(node.count != 0 for node in (*computation.outputs, *caller.watched))
    if not steps or (has_results and not worth):
        cause = "it gives no finite result" if steps else caller.refusal
        advice = "give others" if real else "give real ones, with inputs= or as files after the command's arguments"
        raise ParameterError(
            f"the self-test of {source.name!r} would compare nothing, since on {'the given' if real else 'made-up'} "
            f"inputs it fails ({cause}): {advice}"
        )
    inputs = trials.arrays(trial, computation.inputs, dims)
    nudged = [[caller.results(dims, inputs, way * seed) for way in (1, -1)] for seed in range(1, NUDGES + 1)]
    known = []
    for call, step in enumerate(steps):
        pairs = [(up[call], down[call]) for up, down in nudged if call < min(len(up), len(down))]
        known.append([_known(x, [(up[at], down[at]) for up, down in pairs], call) for at, x in enumerate(step)])
    return Answers(dims, trial, caller.watched, known, found)
