"""The workloads. Each model is written once, over a `Builder` that every framework implements."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

ADAMW = {"lr": 1e-3, "weight_decay": 0.01}


def mlp(b, x, *, widths, activation):
    for width in widths[:-1]:
        x = getattr(b, activation)(b.linear(x, width))
    return b.linear(x, widths[-1])


def towers(b, user, item, *, widths):
    user, item = (b.tanh(mlp(b, x, widths=widths, activation="relu")) for x in (user, item))
    return (user * item).sum(-1)


def dscnn(b, x, *, width):
    x = b.relu(b.conv(b.image(x), width, 5, stride=2))
    for _ in range(4):
        x = b.relu(b.conv(b.relu(b.conv(x, width, 3, groups=width)), width, 1))
    return b.linear(b.spatial_mean(x), 12)


def resnet18(b, x, *, width):
    x = b.max_pool(b.relu(b.conv(b.image(x), width, 7, stride=2)), 3, 2, 1)
    for stage in range(4):
        for stride in (2 if stage else 1, 1):
            y = b.conv(b.relu(b.conv(x, width << stage, 3, stride=stride)), width << stage, 3)
            x = b.relu(y + (b.conv(x, width << stage, 1, stride=2) if stride == 2 else x))
    return b.linear(b.spatial_mean(x), 1000)


def mobilenet(b, x, *, scale):
    # expansion, channels, repeats, stride
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    width = round(32 * scale)
    x = b.relu(b.conv(b.image(x), width, 3, stride=2))
    for expansion, channels, repeats, stride in stages:
        for repeat in range(repeats):
            y = b.relu(b.conv(x, width * expansion, 1)) if expansion > 1 else x
            y = b.relu(b.conv(y, width * expansion, 3, stride=1 if repeat else stride, groups=width * expansion))
            width = round(channels * scale)
            x = b.conv(y, width, 1) + x if repeat else b.conv(y, width, 1)
    return b.linear(b.spatial_mean(b.relu(b.conv(x, round(1280 * scale), 1))), 1000)


def cnn(b, x, *, width):
    x = b.max_pool(b.relu(b.group_norm(b.conv(b.image(x), width, 3), 4)), 2, 2, 0)
    x = b.conv(b.conv(x, width, 3, groups=width), 2 * width, 1)
    x = b.max_pool(b.relu(b.group_norm(x, 4)), 2, 2, 0)
    return b.linear(b.flatten(b.relu(b.conv(x, 2 * width, 3))), 10)


def gpt(b, tokens, *, width, heads=4, vocabulary=256, blocks=2):
    x = b.embedding(tokens, vocabulary, width) + b.weight((tokens.shape[1], width), 0.02)
    for _ in range(blocks):
        y = b.layer_norm(x)
        q, k, v = (b.linear(y, width).reshape(*x.shape[:2], heads, width // heads) for _ in range(3))
        x = x + b.linear(b.causal_attention(q, k, v).reshape(x.shape), width)
        x = x + b.linear(b.gelu(b.linear(b.layer_norm(x), 4 * width)), width)
    return b.linear(b.layer_norm(x), vocabulary)


@dataclasses.dataclass(frozen=True)
class Feed:
    """An input. With `below`, it holds integers from 0 up to that; with `ones`, only ones."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    below: int = 0
    ones: bool = False

    def draw(self, rng):
        if self.ones:
            return np.ones(self.shape, self.dtype)
        values = rng.integers(0, self.below, self.shape) if self.below else rng.standard_normal(self.shape)
        return values.astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and its feeds. With a `loss` it trains, and the last feed is the target.

    With no model, it is a `published` one. With `int8`, every framework runs one quantised file: MiniLM's published
    one, or else what ONNX Runtime makes of the model.
    """

    name: str
    model: Callable | None
    feeds: tuple[Feed, ...]
    loss: str = ""
    published: str = ""
    int8: bool = False

    def batches(self, count=4):
        rng = np.random.default_rng(0)
        return [tuple(feed.draw(rng) for feed in self.feeds) for _ in range(count)]

    def with_batch(self, size):
        """The same model at another batch size."""
        feeds = tuple(dataclasses.replace(feed, shape=(size, *feed.shape[1:])) for feed in self.feeds)
        return dataclasses.replace(self, feeds=feeds)

    def in_float32(self):
        return dataclasses.replace(self, name=self.name.replace("int8", "run"), int8=False)

    @property
    def has_named_form(self):
        """Whether Basalt can also take it with named sizes. The files that are exported here have fixed ones."""
        return self.published == "minilm" or not (self.published or self.int8)

    @property
    def reads_tokens(self):
        return self.feeds[0].dtype == "int64"

    def with_length(self, length):
        """The same model on one sequence of so many tokens."""
        feeds = tuple(dataclasses.replace(feed, shape=(1, length)) for feed in self.feeds)
        return dataclasses.replace(self, feeds=feeds)

    def result(self, builder, *inputs):
        """The model's output, or its loss."""
        builder.restart()
        if not self.loss:
            return self.model(builder, *inputs)
        return getattr(builder, self.loss)(self.model(builder, *inputs[:-1]), inputs[-1])


def _workloads(pick):
    """The workloads, with `pick` choosing between each usual size and an awkward one."""
    model = functools.partial
    batch, features, side, tokens = pick(256, 199), pick(768, 700), pick(224, 199), (1, pick(128, 99))
    pair, tower = (Feed((batch, features)),) * 2, model(towers, widths=pick((128, 64), (100, 50)))
    image, text = (Feed((1, 3, side, side)),), Feed(pick((16, 64), (13, 50)), "int64", 256)
    long_text = Feed((1, pick(2048, 1777)), "int64", 256)
    tiny, dense, small = pick(32, 37), pick(128, 199), pick(64, 50)

    def labels(count):
        return Feed((count,), "int64", 10)

    policy = model(mlp, widths=pick((64, 64, 8), (50, 50, 7)), activation="tanh")
    sentence = (Feed(tokens, "int64", 30000), Feed(tokens, "int64", ones=True), Feed(tokens, "int64", 1))
    listed = [
        ("run-policy", policy, (Feed((1, pick(32, 27))),)),
        ("run-tower", tower, pair),
        ("run-dscnn", model(dscnn, width=pick(64, 50)), (Feed((1, 1, *pick((49, 10), (51, 13)))),)),
        ("run-resnet18", model(resnet18, width=pick(64, 50)), image),
        ("run-mobilenet", model(mobilenet, scale=pick(1, 0.78)), image),
        ("run-minilm", None, sentence, "", "minilm"),
        ("run-dinov2", None, (Feed((1, 3, *[pick(224, 182)] * 2)),), "", "dinov2"),
        ("run-whisper", None, (Feed((1, 80, 3000)),), "", "whisper"),
        (
            "train-tiny",
            model(mlp, widths=(pick(16, 13), 1), activation="relu"),
            (Feed((tiny, pick(8, 7))), Feed((tiny, 1))),
            "mse",
        ),
        (
            "train-mlp",
            model(mlp, widths=(pick(256, 100), 10), activation="relu"),
            (Feed((dense, pick(784, 777))), labels(dense)),
            "cross_entropy",
        ),
        ("train-tower", tower, (*pair, Feed((batch,), below=2)), "bce_with_logits"),
        (
            "train-cnn",
            model(cnn, width=pick(16, 20)),
            (Feed((small, 1, *pick((28, 28), (30, 26)))), labels(small)),
            "cross_entropy",
        ),
        ("train-gpt", model(gpt, width=pick(128, 100)), (text, text), "cross_entropy"),
        ("train-gpt-long", model(gpt, width=pick(128, 100)), (long_text, long_text), "cross_entropy"),
    ]
    found = {name: Workload(name, *rest) for name, *rest in listed}
    for name in ("dscnn", "resnet18", "mobilenet", "minilm"):
        found[f"int8-{name}"] = dataclasses.replace(found[f"run-{name}"], name=f"int8-{name}", int8=True)
    return found


WORKLOADS = _workloads(lambda usual, awkward: usual)
AWKWARD = _workloads(lambda usual, awkward: awkward)
