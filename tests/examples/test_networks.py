import gzip
import re
import struct

import numpy as np
import pytest

from examples import image_data
from tests.support import ROOT, needs_program, run_python


def run(name, *arguments, cwd):
    return run_python(ROOT / "examples" / name, *arguments, cwd=cwd)


def figure(label, printed):
    return float(re.search(rf"{label}: ([\d.]+)%", printed)[1])


def write_idx(folder, pack=bytes, ending=""):
    labels = np.arange(200, dtype=np.uint8) % 4
    images = np.zeros((200, 32, 40), np.uint8)
    images[np.arange(200), labels] = 255
    for part in ("train", "t10k"):
        for kind, array in (("images", images), ("labels", labels)):
            content = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
            (folder / f"{part}-{kind}-idx{array.ndim}-ubyte{ending}").write_bytes(pack(content))
    return images / 255, labels


@pytest.mark.parametrize(("pack", "ending"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_files_are_read_packed_or_not_and_damage_is_named(pack, ending, tmp_path):
    expected = write_idx(tmp_path, pack, ending)
    np.testing.assert_equal(image_data.load(tmp_path), (expected, expected))
    damaged = tmp_path / f"t10k-images-idx3-ubyte{ending}"
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(SystemExit, match="t10k-images"):
        image_data.load(tmp_path)


def test_the_demo_classifies_from_c(tmp_path):
    printed = run("demo.py", cwd=tmp_path)
    assert figure("test accuracy", printed) > 93
    assert "agree on 360 of 360" in printed


def test_the_demo_takes_a_folder_whose_model_needs_a_file_of_weights(tmp_path):
    write_idx(tmp_path)
    assert figure("test accuracy in C", run("demo.py", tmp_path, "--epochs", 2, cwd=tmp_path)) == 100
    assert (tmp_path / "build/classifier/classifier_weights.bin").exists()


def test_the_cnn_learns_digits(tmp_path):
    printed = run("cnn.py", "--epochs", 3, "--quantize", cwd=tmp_path)
    assert min(figure("test accuracy", printed), figure("accuracy in int8", printed)) > 85


def test_the_towers_beat_chance(tmp_path):
    printed = run("two_towers.py", "--epochs", 2, cwd=tmp_path)
    assert figure("new users", printed) > 2 * figure("by chance", printed)


def test_the_transformer_learns_a_text(tmp_path):
    (tmp_path / "text").write_text("lava cools → basalt. " * 20, encoding="utf-8-sig")
    arguments = "text", "--epochs", 4, "--steps", 20, "--length", 70, "--temperature", 0
    assert "lava cools → basalt. lava" in run("char_transformer.py", *arguments, cwd=tmp_path)


def test_a_quantised_network_classifies_on_an_emulated_board(tmp_path):
    needs_program("arm-none-eabi-gcc")
    needs_program("qemu-system-arm")
    printed = run("microcontroller.py", "--epochs", 4, cwd=tmp_path)
    assert figure("float32 accuracy on the board", printed) > 93
    assert figure("int8 accuracy on the board", printed) > 93
