"""Known answers for the self-test. They come from the program that `compile` runs, and not from the export's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from basalt_compile import program
from basalt_compile.exporting import limits
from basalt_compile.exporting.bundle import Bundle, Entry
from basalt_compile.exporting.running import Runner
from basalt_compile.graph import dtypes, sizes
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node

STEPS = 4  # of a function that writes state
MAX_SAMPLES = 128  # of each output, so that the self-test stays small whatever the model


@dataclass(frozen=True)
class Recipe:
    """Made-up inputs, which the self-test makes again: floats from `low` to 1, and `choices` integers from `first`."""

    low: int
    first: int
    choices: int

    def array(self, node: Node, dims: Mapping[str, int], seed: int) -> Array:
        """An input. templates/export/test.c.j2 has the same formulas, which round nothing."""
        bits = (np.arange(sizes.evaluate(node.count, dims), dtype=np.uint32) + (seed << 24 & 0xFFFFFFFF)) * 0x9E3779B1
        draws = (bits ^ bits >> 15) * 0x85EBCA6B >> 22
        if node.dtype == dtypes.FLOAT16:
            values = (0x3800 + draws).astype(np.uint16).view(np.float16)
        elif node.dtype.kind == "f":
            values = self.low + (1 - self.low) * (2 * draws + 1) / 2048
        else:
            values = self.first + draws % self.choices
        return values.astype(node.dtype).reshape([sizes.evaluate(size, dims) for size in node.shape])


# The first that gives finite results is taken: a logarithm needs positive numbers, and an index may have to be 0.
RECIPES = [Recipe(low, first, choices) for first, choices in ((0, 2), (0, 1), (1, 1)) for low in (-1, 0)]


@dataclass(frozen=True)
class Answers:
    """What calls of a function give, from the first state."""

    dims: Mapping[str, int]
    recipe: Recipe
    status: int  # of the last call
    steps: Sequence[Sequence[Array]]  # the outputs of each call that succeeded

    @property
    def flaws(self) -> tuple[bool, bool]:
        """Lower is better for a test."""
        return self.status != 0, not all(np.isfinite(output).all() for step in self.steps for output in step)


def sampled(output: Array) -> Array:
    """The elements that the self-test compares: evenly spread, with the first and the last."""
    count = min(output.size, MAX_SAMPLES)
    return output.reshape(-1)[np.arange(count) * (output.size - 1) // max(count - 1, 1)]


def known_answers(bundle: Bundle, entry: Entry) -> Answers:
    """Run a function on made-up inputs, over copies of its variables."""
    compiled = program.generate(entry.source.computation, program.current_options(), flush=entry.source.trains)
    routine, computation = compiled.run, compiled.run.schedule.computation
    runner = Runner(compiled, bundle.values)
    if compiled.prepare:
        runner.reset(compiled.prepare)
        runner.run(compiled.prepare, {}, [])
    maxima = {name: bundle.maxima[name] for name in routine.dimensions}
    dims = limits.sample_dimensions(computation.requirements, maxima)

    def attempt(recipe: Recipe) -> Answers:
        runner.reset(routine)
        inputs = [recipe.array(node, dims, seed) for seed, node in enumerate(computation.inputs, 1)]
        steps: list[list[Array]] = []
        for _ in range(STEPS if entry.writes_state else 1):
            status, outputs = runner.run(routine, dims, inputs)
            if status:
                return Answers(dims, recipe, computation.checks[status - 1].code if status > 0 else status, steps)
            steps.append(outputs)
        return Answers(dims, recipe, 0, steps)

    attempts = []
    for recipe in RECIPES:
        attempts.append(attempt(recipe))
        if not any(attempts[-1].flaws):
            break
    return min(attempts, key=lambda answers: answers.flaws)
