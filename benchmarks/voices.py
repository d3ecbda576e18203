"""Speech synthesis by published voices, against ONNX Runtime on two threads. Name voices to run only those."""

import statistics
import sys
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import basalt_compile as bc
from benchmarks import tables

ROUNDS = 5
REST_SECONDS = 0.1  # for the other's threads to stop spinning
PHONEMES = (12, 70)


def piper_feeds(rng, phonemes):
    """There is a blank beside each phoneme. With no noise, both runtimes give the same samples."""
    ids = np.zeros((1, 2 * phonemes + 1), np.int64)
    ids[0, 1::2] = rng.integers(14, 60, phonemes)
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}


def kokoro_feeds(rng, phonemes):
    ids = np.pad(rng.integers(43, 80, (1, phonemes)), ((0, 0), (1, 1)))
    return {"input_ids": ids, "style": np.zeros((1, 256), np.float32), "speed": np.float32([1])}


def same_samples(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.ptp(theirs))


def same_loudness(ours, theirs):
    """Kokoro feeds back the phases of rounding noise, so only the loudness of typical frames can be compared."""
    ours, theirs = (samples.reshape(-1, 600).std(1) for samples in (ours, theirs))
    assert np.median(np.abs(ours - theirs) / theirs) < 0.2


VOICES = {
    "Piper": (
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        piper_feeds,
        same_samples,
        22050,
    ),
    "Kokoro": (("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), kokoro_feeds, same_loudness, 24000),
}


def seconds(function, *arguments, **feeds):
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    function(*arguments, **feeds)
    return time.perf_counter() - start


def main(names):
    tables.header("voice", "phonemes", "speech", "Basalt", "ONNX Runtime", "ratio")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    for name in names:
        source, draw, check, rate = VOICES[name]
        path = hf_hub_download(*source)
        speak, session = bc.compile(bc.from_onnx(path), threads=2), onnxruntime.InferenceSession(path, options)
        for phonemes in PHONEMES:
            feeds = draw(np.random.default_rng(0), phonemes)
            check(samples := speak(**feeds), session.run(None, feeds)[0])
            turns = [(seconds(speak, **feeds), seconds(session.run, None, feeds)) for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            times = tables.duration(ours), tables.duration(theirs), tables.ratio(theirs, ours)
            tables.row(name, phonemes, f"{samples.size / rate:.1f} s", *times)


if __name__ == "__main__":
    main(sys.argv[1:] or VOICES)
