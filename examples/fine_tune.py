"""Fine-tune a PyTorch network in Basalt, and export its training step as C: python examples/fine_tune.py.

The network learns scikit-learn's digits in PyTorch. Then the digits come mirrored, and Basalt adapts it to them.
It needs the `torch` and `sklearn` extras.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits

import basalt_compile as bc
from basalt_compile import optim

TRAINING_ROWS = 1500


def pretrained(images: np.ndarray, labels: np.ndarray) -> torch.nn.Module:
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(512, 10)
    )
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(torch.tensor(images)), torch.tensor(labels)).backward()
        optimizer.step()
    return net


def main() -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, targets = (digits.images[order, None] / 16).astype("float32"), digits.target[order]
    net = pretrained(images[:TRAINING_ROWS], targets[:TRAINING_ROWS])

    model = bc.from_torch(net, (images[:2],), dynamic_shapes=({0: "batch"},), trainable=True)
    labels = bc.input("labels", ("batch",), "int64")
    loss = bc.cross_entropy(model.outputs[0], labels)
    step = bc.compile([*model.inputs, labels], loss, optimizer=optim.AdamW(model.parameters(), lr=1e-2))
    predict = bc.compile(model)  # shares the weights that `step` trains

    mirrored = images[..., ::-1]

    def accuracy() -> float:
        return (predict(mirrored[TRAINING_ROWS:]).argmax(-1) == targets[TRAINING_ROWS:]).mean()

    print(f"accuracy on mirrored digits, as imported: {accuracy():.3f}")
    for _ in range(5):
        for start in range(0, TRAINING_ROWS, 50):
            step(mirrored[start : start + 50], targets[start : start + 50])
    print(f"accuracy on mirrored digits, fine-tuned: {accuracy():.3f}")

    bundle = bc.export({"predict": predict, "train": step}, "build/fine_tune", name="digits", max_dims={"batch": 50})
    print(f"exported to {bundle}")


if __name__ == "__main__":
    main()
