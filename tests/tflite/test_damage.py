"""Whatever a file holds, it is imported or gets one of Basalt's errors."""

import collections

import numpy as np
import pytest

import basalt_compile as bc
from tests.tflite import cases
from tests.tflite.building import Builder, build, schema

AWKWARD = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 5, 6, 100, 65536, 2**31 - 1]


def damaged(content, rng):
    """Any byte changed; or one of the small words, which are sizes, indices, lengths and options."""
    changed = bytearray(content)
    words = np.frombuffer(changed, np.int32, len(changed) // 4)
    for _ in range(rng.integers(1, 3)):
        if rng.random() < 0.3:
            changed[rng.integers(len(changed))] = rng.integers(256)
        else:
            words[rng.choice(np.flatnonzero((words >= -1) & (words < 40)))] = rng.choice(AWKWARD)
    return changed


@pytest.mark.filterwarnings("error")
def test_random_damage():
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    for name, (case, formats) in cases.CASES.items():
        content, _ = build(case, formats[-1], name)
        for trial in range(16):
            try:
                bc.from_tflite(damaged(content, rng), trainable=trial == 0)
                outcomes["imported"] += 1
            except bc.BasaltError:
                outcomes["refused"] += 1
    assert min(outcomes["imported"], outcomes["refused"]) > 200


def test_a_file_that_is_cut_short_or_is_something_else(tmp_path):
    content, _ = build(cases.network, "int8")
    for length in range(8, len(content) - 8, 97):
        with pytest.raises(bc.ParameterError, match="damaged"):
            bc.from_tflite(content[:length])
    for other in (b"", b"version https://git-lfs.github.com/spec/v1\n"):
        (tmp_path / "model.tflite").write_bytes(other)
        with pytest.raises(bc.ParameterError, match=r"model\.tflite is not a TensorFlow Lite model"):
            bc.from_tflite(tmp_path / "model.tflite")


def test_one_error_names_all_the_unknown_operators():
    m = Builder()
    y = m.op("CUSTOM", m.op("UNIQUE", m.op("ABS", m.input(3))))
    m.model.operatorCodes[-1].customCode = "TFLite_Detection_PostProcess"
    with pytest.raises(bc.UnsupportedError, match=r"UNIQUE \(making 'model/2'\).*\n.*'TFLite_Detection_PostProcess'"):
        bc.from_tflite(m.content(y))


@pytest.mark.parametrize(
    ("shape", "more", "message"),
    [
        ((0, 2**31 - 1, 2**31 - 1, 9), {}, "too large"),
        ((2**20, 2**20), {"isVariable": True}, "more than 268,435,456 elements"),
        ((4,), {}, "nothing gives the tensor"),
        ((4,), {"sparsity": schema.SparsityParametersT(), "isVariable": True}, "sparse"),
    ],
)
def test_a_tensor_that_cannot_be(shape, more, message):
    m = Builder()
    x = m.tensor(shape, "float32")
    vars(x.record).update(more)
    with pytest.raises(bc.BasaltError, match=message):
        bc.from_tflite(m.content(m.op("ABS", x)))
