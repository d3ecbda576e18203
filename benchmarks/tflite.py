"""TensorFlow Lite files on one thread of this CPU, against LiteRT: `python -m benchmarks.tflite FILE...`.

A difference is the mean and the largest distance from LiteRT's reference kernels over seeded inputs, in steps of an
integer output.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import basalt_compile as bc
from benchmarks import tables, timing

CALLS = 64


def by_litert(path, kernels):
    """A model as a function, and its interpreter."""
    interpreter = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def call(*arrays):
        for detail, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(detail["index"]) for detail in outputs]

    return call, interpreter


def made_up(detail, rng):
    """Noise about a level, both of which vary. Noise over all the codes would saturate most classifiers."""
    values = rng.normal(rng.uniform(-0.3, 0.3), rng.uniform(0.02, 0.4), detail["shape"])
    scale, zero = detail["quantization"]
    if not scale:
        return values.astype(detail["dtype"])
    limits = np.iinfo(detail["dtype"])
    middle = zero if limits.min < zero < limits.max else (limits.min + limits.max) / 2
    return np.clip(np.rint(middle + values * limits.max), limits.min, limits.max).astype(detail["dtype"])


def answers(function, batches):
    return np.concatenate([np.ravel(y).astype(float) for batch in batches for y in function(*batch)])


def row(path):
    reference, _ = by_litert(path, OpResolverType.BUILTIN_REF)
    theirs, interpreter = by_litert(path, OpResolverType.AUTO)
    graph = bc.from_tflite(path, dims={"batch": 1})
    ours = bc.compile(graph.inputs, list(graph.outputs), threads=1)
    rng = np.random.default_rng(0)
    batches = [[made_up(detail, rng) for detail in interpreter.get_input_details()] for _ in range(CALLS)]
    expected = answers(reference, batches)
    gaps = [np.abs(answers(function, batches) - expected) for function in (ours, theirs)]
    calls = {"ours": (ours, batches), "theirs": (theirs, batches), "invoke": (interpreter.invoke, [()])}
    turns = {name: functools.partial(timing.take_turn, *call) for name, call in calls.items()}
    times = timing.medians(timing.in_turns(turns))
    cells = [path.stem, *map(tables.duration, times.values()), tables.ratio(times["theirs"], times["ours"])]
    return [*cells, *(f"{gap.mean():.2g}, {gap.max():.2g}" for gap in gaps)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    paths = parser.parse_args().files
    tables.header("model", "Basalt", "LiteRT", "its `invoke` alone", "ratio", "Basalt's difference", "LiteRT's")
    for path in paths:
        tables.row(*row(path))


if __name__ == "__main__":
    main()
