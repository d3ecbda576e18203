"""Train a classifier in Python, fine-tune its last layer from a C program, and read the result back.

The data is made up: four gestures, as a new sensor with a gain and an offset of its own would see them.
fine_tune_from_c.c is what would run on the device. Give a folder as the argument to keep the files.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim

BATCH, FEATURES, CLASSES, BATCHES = 16, 12, 4, 16
rng = np.random.default_rng(0)
gestures = rng.normal(size=(CLASSES, FEATURES))


def record(batches: int, gain: np.ndarray | float = 1, offset: np.ndarray | float = 0) -> np.ndarray:
    """Labelled readings, laid out as the `struct batch` of fine_tune_from_c.c."""
    data = np.empty(batches, [("readings", "f4", (BATCH, FEATURES)), ("labels", "i8", BATCH)])
    data["labels"] = rng.integers(0, CLASSES, (batches, BATCH))
    data["readings"] = (gestures[data["labels"]] + rng.normal(0, 0.5, data["readings"].shape)) * gain + offset
    return data


def main(folder: Path) -> None:
    readings, labels = bc.input("readings", ("batch", FEATURES)), bc.input("labels", ("batch",), "int64")
    body, head = nn.Sequential(nn.Linear(FEATURES, 48), nn.ReLU()), nn.Linear(48, CLASSES)
    logits = head(body(readings))
    loss = bc.cross_entropy(logits, labels)
    pretrain = bc.compile([readings, labels], loss, optimizer=optim.Adam(body.parameters() + head.parameters(), 3e-3))
    for batch in record(300):
        pretrain(batch["readings"], batch["labels"])

    # Only the head is trained from now on, so the body stays in flash and costs no gradients.
    train = bc.compile([readings, labels], {"loss": loss}, optimizer=optim.SGD(head.parameters(), 0.05, momentum=0.9))
    predict = bc.compile([readings], logits.argmax(-1))
    bc.export({"predict": predict, "train": train}, folder, name="gestures", max_dims={"batch": BATCH})

    recordings = record(2 * BATCHES, gain=rng.uniform(0.3, 1.5, FEATURES), offset=rng.normal(0, 2, FEATURES))
    recordings.tofile(folder / "recordings.bin")
    program = Path(__file__).resolve().with_suffix(".c")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run([*compiler, "-O2", "-I.", program, "gestures.c", "-lm", "-o", "fine_tune"], cwd=folder, check=True)
    subprocess.run(["./fine_tune"], cwd=folder, check=True)

    train.load_state(folder / "state.bin")
    right = [predict(batch["readings"]) == batch["labels"] for batch in recordings[BATCHES:]]
    print(f"accuracy back in Python: {np.mean(right):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
