"""Each operator against LiteRT's reference kernels. The cases of one format are compiled as one function."""

import functools

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.importers.tflite import registry
from basalt_compile.targets import TARGETS
from tests.support import needs_module
from tests.tflite.building import build, by_litert
from tests.tflite.cases import CASES

reading = needs_module("basalt_compile.importers.tflite.reading")
PAIRS = [(format, name) for name, (_, formats) in CASES.items() for format in formats]


@functools.cache
def built(format, name):
    return build(CASES[name][0], format, name)


@functools.cache
def results(format, target):
    """For each case, each output over successive calls."""
    graphs = {name: bc.from_tflite(built(format, name)[0]) for other, name in PAIRS if other == format}
    outputs = {f"{name}/{at}": y for name, graph in graphs.items() for at, y in enumerate(graph.outputs)}
    with program.using(**({"target": TARGETS[target]} if target else {})):
        function = bc.compile([x for graph in graphs.values() for x in graph.inputs], outputs)
    calls = [function(*arrays) for arrays in zip(*(x for name in graphs for x in built(format, name)[1]), strict=True)]
    return {key: np.stack([call[key] for call in calls]) for key in outputs}


@pytest.mark.parametrize(("format", "target"), [*sorted({(x, None) for x, _ in PAIRS}), ("int8", "cortex-m4")])
def test_operators_are_within_one_step_of_the_reference_kernels(format, target):
    for name in (name for other, name in PAIRS if other == format):
        content, feeds = built(format, name)
        tensors = reading.read(content)[0].outputs
        for at, (expected, tensor) in enumerate(zip(by_litert(content, feeds), tensors, strict=True)):
            found = results(format, target)[f"{name}/{at}"]
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
            allowed = 1 if tensor.is_quantized else 1e-5 if found.dtype.kind == "f" else 0
            rtol = 1e-5 * (found.dtype.kind == "f")
            np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, allowed, err_msg=name)


def test_every_converter_has_a_case():
    subgraphs = (subgraph for pair in PAIRS for subgraph in reading.read(built(*pair)[0]))
    assert {operator.name for subgraph in subgraphs for operator in subgraph.operators} == set(registry.table())
