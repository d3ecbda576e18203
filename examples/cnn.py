"""Train a convolutional network on scikit-learn's digits, or on a folder of IDX files such as Fashion-MNIST."""

import argparse
from pathlib import Path

import image_data
import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim


def network(height: int, width: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.GroupNorm(8, 32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.DepthwiseSeparableConv2d(32, 64, 3, padding=1),
        nn.GroupNorm(8, 64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * (height // 4) * (width // 4), 128),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(128, classes),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="a folder of IDX files, gzipped or not")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--checkpoint", type=Path, help="where to save the training step after each epoch")
    parser.add_argument("--quantize", action="store_true", help="also test the network in int8")
    options = parser.parse_args()
    training, (test_images, test_labels) = image_data.load(options.folder)

    height, width = test_images.shape[1:]
    images, labels = bc.input("images", ("batch", height, width)), bc.input("labels", ("batch",), "int64")
    net = network(height, width, classes=training[1].max() + 1)
    logits = net(images[:, None])
    optimizer = optim.AdamW(net.parameters(), lr=1e-3)
    step = bc.compile([images, labels], bc.cross_entropy(logits, labels), optimizer=optimizer)
    classify = bc.compile([images], logits.argmax(axis=1))  # the same weights, with dropout off

    def accuracy(classify: bc.Function) -> float:
        chunks = np.array_split(test_images, len(test_images) // 256 + 1)
        return np.mean(np.concatenate([classify(chunk) for chunk in chunks]) == test_labels)

    bc.fit(
        step,
        training,
        epochs=options.epochs,
        batch_size=64,
        validate=lambda: {"accuracy": accuracy(classify)},
        scheduler=optim.CosineAnnealingLR(optimizer, t_max=options.epochs),
        checkpoint=options.checkpoint,
        progress=True,
    )
    print(f"test accuracy: {accuracy(classify):.2%}")
    if options.quantize:
        small = bc.quantize(classify.graph, training[0][:256])
        print(small.report)
        print(f"accuracy in int8: {accuracy(bc.compile(small)):.2%}")


if __name__ == "__main__":
    main()
