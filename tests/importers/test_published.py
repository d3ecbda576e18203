import os
import wave

import numpy as np
import pytest

import basalt_compile as bc
from tests.support import ROOT, needs_module, run_python

if not os.environ.get("CI"):
    pytest.skip("these download published models: set CI=1 to run them", allow_module_level=True)

onnxruntime = needs_module("onnxruntime")
onnx, published = needs_module("onnx"), needs_module("benchmarks.published")


def sentences(rng, batch, length):
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return [rng.integers(0, 30000, mask.shape), mask.astype(np.int64), np.zeros(mask.shape, np.int64)]


def assert_matches_onnx_runtime(path, calls, share=1e-4):
    session, function = onnxruntime.InferenceSession(path), bc.compile(bc.from_onnx(path))
    for arrays in calls:
        feeds = {value.name: array for value, array in zip(session.get_inputs(), arrays, strict=False)}
        (wanted,) = session.run(None, feeds)
        np.testing.assert_allclose(function(**feeds), wanted, rtol=0, atol=share * np.ptp(wanted), strict=True)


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


def test_a_piper_voice_without_its_noise(rng):
    path = published.hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    calls = [
        [rng.integers(14, 60, (len(lengths), max(lengths))), np.array(lengths), np.float32([0, 1, 0])]
        for lengths in ([21], [1], [9, 30])
    ]
    assert_matches_onnx_runtime(path, calls, share=1e-3)


def test_kokoro_but_for_the_phases_of_silence(rng):
    """Where its source is silent, it takes the phase of rounding errors. So ONNX Runtime goes on from our phases."""
    model = onnx.load(published.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (reader,) = (node for node in model.graph.node if "noise_convs.0" in node.name and node.op_type == "Conv")
    spectrum = reader.input[0]  # 11 magnitudes, then 11 phases
    model.graph.output.append(onnx.ValueInfoProto(name=spectrum))
    function = bc.compile(bc.from_onnx(model))
    model.graph.input.append(onnx.helper.make_tensor_value_info("ours", onnx.TensorProto.FLOAT, None))
    for node in model.graph.node:
        node.input[:] = ["ours" if name == spectrum else name for name in node.input]
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def rotors(spectrum):
        return spectrum[:, :11] * np.exp(1j * spectrum[:, 11:])

    for count in (14, 3):
        feeds = {"input_ids": np.r_[0, rng.integers(43, 80, count), 0][None], "speed": np.float32([1])}
        feeds["style"] = rng.standard_normal((1, 256), np.float32) / 100
        samples, ours = function(**feeds)
        wanted, theirs = session.run(None, feeds | {"ours": ours})
        np.testing.assert_allclose(rotors(ours), rotors(theirs), rtol=0, atol=1e-2 * theirs[:, :11].max(), strict=True)
        np.testing.assert_allclose(samples, wanted, rtol=0, atol=1e-3 * np.ptp(wanted), strict=True)
        assert np.mean(np.abs(ours - theirs)[:, 11] > 1) < 0.02, "at frequency 0, the phase is π, not -π"


def test_the_speech_example_writes_a_sentence(tmp_path):
    run_python(ROOT / "examples" / "speak.py", tmp_path / "speech.wav")
    with wave.open(str(tmp_path / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        assert 1 < len(samples) / file.getframerate() < 5
    assert 500 < samples.std() < 10_000
