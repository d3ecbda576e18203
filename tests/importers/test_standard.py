import os
from pathlib import Path

import numpy as np
import pytest

import basalt_compile as bc
from tests.support import needs_module

onnx = needs_module("onnx")
suite = needs_module("tests.importers.suite")

SHARDS = 32
STEP = int(os.environ.get("BASALT_ONNX_STEP", 2))  # between the shards that are run; 1 runs every case
REFUSED = set(suite.REFUSED.read_text(encoding="utf-8").split())
LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
LIGHT_MODELS = [
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
]


@pytest.mark.parametrize("shard", range(0, SHARDS, STEP))
def test_each_node_case_passes_or_is_listed_as_refused(shard):
    outcomes = {case.name: suite.outcome(case) for case in suite.cases()[shard::SHARDS]}
    assert outcomes == {name: "refused" if name in REFUSED else "passed" for name in outcomes}


def test_the_operator_table_is_current():
    assert len(suite.cases()) - len(REFUSED) - len(suite.NOT_COMPARED) >= 1950
    assert suite.TABLE.read_text(encoding="utf-8") == suite.table(REFUSED), "run python -m tests.importers.suite"


@pytest.mark.parametrize("name", LIGHT_MODELS)
def test_a_light_model_matches_its_bundled_output(name):
    graph = bc.from_onnx(LIGHT / f"light_{name}.onnx")
    (shape,) = (tensor.shape for tensor in graph.inputs)
    image = (np.arange(np.prod(shape)) / np.prod(shape)).reshape(shape)  # the input that the standard's runner makes
    wanted = onnx.numpy_helper.to_array(onnx.load_tensor(LIGHT / f"light_{name}_output_0.pb"))
    np.testing.assert_allclose(bc.compile(graph)(image), wanted, rtol=1e-3, atol=1e-7)
