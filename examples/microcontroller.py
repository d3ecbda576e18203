"""Train a small convolutional network, quantise it, and classify digits with it on an emulated Cortex-M4.

It needs arm-none-eabi-gcc with newlib, and qemu-system-arm.
"""

import argparse
import re
import shutil
import subprocess
from pathlib import Path

import image_data
import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim

BOARD = Path(__file__).resolve().with_name("cortex_m4")
COMPILER = ["arm-none-eabi-gcc", "-O2", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
EMULATOR = ["qemu-system-arm", "-M", "mps2-an386", "-icount", "shift=0", "-nographic"]


def train(images: np.ndarray, labels: np.ndarray, epochs: int) -> nn.Module:
    first = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()
    second = nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()
    net = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    x, y = bc.input("images", ("batch", 1, 8, 8)), bc.input("labels", ("batch",), "int64")
    step = bc.compile([x, y], bc.cross_entropy(net(x), y), optimizer=optim.AdamW(net.parameters(), lr=5e-3))
    bc.fit(step, (images, labels), epochs=epochs, batch_size=32)
    return net


def classify_on_board(export: Path, images: np.ndarray) -> np.ndarray:
    """For each image, its class and the instructions that it took."""
    board = ["--specs=rdimon.specs", "-T", BOARD / "board.ld", BOARD / "start.c", BOARD / "digits.c"]
    subprocess.run([*COMPILER, *board, "-I.", "model.c", "-lm", "-o", "digits.elf"], cwd=export, check=True)
    images.tofile(export / "images.bin")
    printed = subprocess.check_output([*EMULATOR, "-semihosting", "-kernel", "digits.elf"], input=b"", cwd=export)
    return np.array(printed.split()).astype(int).reshape(-1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--build", type=Path, default=Path("build"), help="where the exports and the programs go")
    options = parser.parse_args()
    if missing := [program for program in (COMPILER[0], EMULATOR[0]) if not shutil.which(program)]:
        parser.exit(1, f"install {' and '.join(missing)} first\n")
    bc.seed(0)
    (seen, seen_labels), (images, labels) = image_data.load(None)
    net = train(seen[:, None], seen_labels, options.epochs)

    image = bc.input("image", (1, 1, 8, 8))  # a fixed batch gives the smallest code and stack
    floats = bc.Graph([image], {"scores": net(image)})
    codes = bc.quantize(floats, seen[:200, None])
    for name, graph in (("float32", floats), ("int8", codes)):
        export = bc.compile(graph).export(options.build / f"digits_{name}", name="model", target="cortex-m4")
        classes, instructions = classify_on_board(export, images).T
        header = (export / "model.h").read_text()
        sizes = dict(re.findall(r"#define MODEL_(WEIGHTS|WORKSPACE)_BYTES (\d+)", header))
        print(f"{name} accuracy on the board: {np.mean(classes == labels):.2%}")
        print(f"  {instructions.max():,} instructions for an image")
        print(f"  {int(sizes['WEIGHTS']):,} bytes of weights, and {int(sizes['WORKSPACE']):,} of workspace")


if __name__ == "__main__":
    main()
