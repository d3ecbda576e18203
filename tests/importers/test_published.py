import os

import numpy as np
import pytest

import basalt_compile as bc
from tests.support import ROOT, needs_module, run_python

if not os.environ.get("CI"):
    pytest.skip("these download published models: set CI=1 to run them", allow_module_level=True)

onnxruntime = needs_module("onnxruntime")
published = needs_module("benchmarks.published")


def sentences(rng, batch, length):
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return [rng.integers(0, 30000, mask.shape), mask.astype(np.int64), np.zeros(mask.shape, np.int64)]


def assert_matches_onnx_runtime(path, calls):
    session, function = onnxruntime.InferenceSession(path), bc.compile(bc.from_onnx(path))
    for arrays in calls:
        feeds = {value.name: array for value, array in zip(session.get_inputs(), arrays, strict=False)}
        (wanted,) = session.run(None, feeds)
        np.testing.assert_allclose(function(**feeds), wanted, rtol=0, atol=1e-4 * np.ptp(wanted), strict=True)


def test_minilm(rng, tmp_path):
    calls = [sentences(rng, *size) for size in ((1, 1), (1, 12), (3, 37), (8, 128))]
    assert_matches_onnx_runtime(published.minilm(tmp_path), calls)


def test_minilm_after_onnx_runtimes_optimiser(rng, tmp_path):
    optimiser = needs_module("onnxruntime.transformers.optimizer")
    fused = optimiser.optimize_model(published.minilm(tmp_path), "bert", num_heads=12, hidden_size=384)
    assert fused.get_fused_operator_statistics()["Attention"] == 6
    fused.save_model_to_file(str(tmp_path / "fused.onnx"))
    assert_matches_onnx_runtime(tmp_path / "fused.onnx", [sentences(rng, *size) for size in ((1, 1), (3, 37))])


def test_resnet18(rng, tmp_path):
    calls = [[rng.standard_normal((batch, 3, 224, 224), np.float32)] for batch in (1, 3)]
    assert_matches_onnx_runtime(published.resnet18(tmp_path), calls)


def test_distilgpt2(rng, tmp_path):
    calls = [sentences(rng, *size) for size in ((1, 5), (3, 19))]
    assert_matches_onnx_runtime(published.distilgpt2(tmp_path), calls)


def test_the_search_example_finds_the_sentence_with_the_same_meaning():
    best = run_python(ROOT / "examples" / "sentence_search.py").splitlines()[1]
    assert "password" in best
