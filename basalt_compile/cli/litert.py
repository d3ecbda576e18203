"""LiteRT as the reference for a .tflite file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from basalt_compile.errors import UnsupportedError, import_extra
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import Array

TRIALS = 8
MOVED_SHARE = 1 / 8  # of an input's elements, in a trial


class Reference(NamedTuple):
    """Each call's outputs by the reference kernels, and for a quantised model how far each output may be from them."""

    calls: list[list[Array]]
    allowed: list[float]


def _moved(x: Array, random: np.random.Generator) -> Array:
    """Some elements moved by a step of 8 bits. Wide integers stay, since they are indices."""
    steps = random.choice([-1, 1], x.shape) * (random.random(x.shape) < MOVED_SHARE)
    if dtypes.is_float(x.dtype):
        return (x + steps * np.abs(x[np.isfinite(x)]).max(initial=0) / 127).astype(x.dtype)
    return np.clip(x + steps, *dtypes.extremes(x.dtype)).astype(x.dtype) if x.itemsize <= 2 and x.dtype != bool else x


def gap(a: Array, b: Array) -> float:
    """The largest finite difference."""
    gaps = np.abs(a.astype(np.float64) - b)
    return float(gaps[np.isfinite(gaps)].max(initial=0))


def reference(path: Path, inputs: Sequence[Array], count: int) -> Reference:
    """The results of so many calls.

    Sound kernels round a few codes differently, and later layers magnify that. So a quantised output is allowed twice
    what it moves in LiteRT itself when a few of the inputs move by a step, and one step at least.
    """
    litert = import_extra("ai_edge_litert.interpreter", "verify")

    def run(arrays: Sequence[Array]) -> tuple[list[list[Array]], list[float], bool]:
        kernels = litert.OpResolverType.BUILTIN_REF
        interpreter, calls = litert.Interpreter(str(path), experimental_op_resolver_type=kernels), []
        fed = list(zip((detail["index"] for detail in interpreter.get_input_details()), arrays, strict=True))
        for index, array in fed:
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        outputs = interpreter.get_output_details()
        for _ in range(count):
            for index, array in fed:
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            calls.append([interpreter.get_tensor(detail["index"]) for detail in outputs])
        quantised = any(len(each["quantization_parameters"]["scales"]) for each in interpreter.get_tensor_details())
        return calls, [float(bool(detail["quantization"][0])) for detail in outputs], quantised

    try:
        calls, allowed, quantised = run(inputs)
        random = np.random.default_rng(0)
        for _ in range(TRIALS if quantised else 0):
            for plain, moved in zip(calls, run([_moved(x, random) for x in inputs])[0], strict=True):
                allowed = [max(most, 2 * gap(a, b)) for most, a, b in zip(allowed, plain, moved, strict=True)]
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"LiteRT cannot run {path}, so nothing was compared: {error}") from error
    return Reference(calls, allowed)


def is_within(found: Array, expected: Array, allowed: float) -> bool:
    """Whether no element is further than that from its reference."""
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
