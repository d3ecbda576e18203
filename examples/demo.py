"""Train a classifier, export it as standalone C, build that, and classify images with the C program."""

import argparse
import os
import shlex
import subprocess
from pathlib import Path

import image_data
import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim


def train(training: image_data.Labelled, test: image_data.Labelled, epochs: int) -> bc.Function:
    height, width = training[0].shape[1:]
    images, labels = bc.input("images", ("batch", height, width)), bc.input("labels", ("batch",), "int64")
    net = nn.Sequential(nn.Flatten(), nn.Linear(height * width, 256), nn.ReLU(), nn.Linear(256, training[1].max() + 1))
    logits = net(images)
    optimizer = optim.AdamW(net.parameters(), lr=3e-3)
    step = bc.compile([images, labels], bc.cross_entropy(logits, labels), optimizer=optimizer)

    print(f"Training on {len(training[0]):,} images of {height} by {width}")
    scheduler = optim.CosineAnnealingLR(optimizer, t_max=epochs)
    bc.fit(step, training, epochs=epochs, batch_size=64, validate=test, scheduler=scheduler, progress=True)
    print(f"\nEach step was one call of the C in {step.source_path}")
    return bc.compile([images], {"classes": logits.argmax(axis=1)})


def classify_in_c(classify: bc.Function, images: np.ndarray, folder: Path) -> np.ndarray:
    export = classify.export(folder / "classifier", name="classifier", max_dims={"batch": 1})
    program, weights = folder.resolve() / "classify", export / "classifier_weights.bin"
    sources = [Path(__file__).with_name("classify.c"), export / "classifier.c"]
    # Small weights are inside classifier.c; large ones come as a file.
    flags = [] if weights.exists() else ["-DEMBEDDED_WEIGHTS"]
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", *flags, "-I", export, *sources, "-o", program, "-lm"]
    print(f"\nExported standalone C to {export}. Building it:\n  {shlex.join(map(str, command))}")
    subprocess.run(command, check=True)
    done = subprocess.run([program, weights], input=images.tobytes(), stdout=subprocess.PIPE, check=True)
    return np.array(done.stdout.split()).astype(np.int64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="IDX files to use instead of scikit-learn's digits")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--build", type=Path, default=Path("build"), help="where the export and the program go")
    options = parser.parse_args()
    training, (images, labels) = image_data.load(options.folder)

    classify = train(training, (images, labels), options.epochs)
    in_python = classify(images)["classes"]
    print(f"test accuracy: {np.mean(in_python == labels):.2%}")

    in_c = classify_in_c(classify, images, options.build)
    print("The C program says:", *in_c[:20])
    print("The labels are:    ", *labels[:20])
    print(f"test accuracy in C: {np.mean(in_c == labels):.2%}")
    print(f"C and Python agree on {np.sum(in_c == in_python):,} of {len(labels):,} images")


if __name__ == "__main__":
    main()
