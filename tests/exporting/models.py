"""Functions to export."""

import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim


def weight(*shape):
    return bc.parameter(np.random.default_rng(shape).normal(0, 0.3, shape))


def classifier(trained="all", optimizer=optim.AdamW):
    """Functions that predict and train, and the parameters that they share."""
    x, labels = bc.input("x", ("batch", 6)), bc.input("labels", ("batch",), "int64")
    net = nn.Sequential(nn.Linear(6, 19), nn.Tanh(), nn.Linear(19, 3))
    logits = net(x)
    parameters = net.parameters()[-2:] if trained == "head" else net.parameters()
    train = bc.compile([x, labels], bc.cross_entropy(logits, labels), optimizer=optimizer(parameters, lr=0.05))
    return bc.compile([x], logits), train, net.parameters()


def every_kernel():
    """A predicting and a training function that between them have each family of kernels, and each kind of dtype."""
    image, tokens = bc.input("image", ("batch", 2, 8, 8)), bc.input("tokens", ("batch", 5), "int32")
    labels, half = bc.input("labels", ("batch",), "int64"), bc.input("half", ("batch", 7), "float16")
    wide, flags = bc.input("wide", ("batch", 7), "float64"), bc.input("flags", ("batch", 7), "bool")

    seen = bc.conv2d(image, weight(6, 2, 3, 3), weight(6), padding=1)
    seen = bc.max_pool2d(bc.group_norm(seen, 2, weight(6), weight(6)).relu(), 2)
    seen = bc.conv2d(seen, weight(6, 1, 3, 3), padding=1, groups=6).mean((2, 3))
    words = bc.layer_norm(weight(11, 6)[tokens], weight(6), weight(6))
    read = bc.attention(words, words, words, causal=True).mean(1)
    logits = bc.dropout(bc.gelu(bc.concatenate([seen, read], 1)), 0.25) @ weight(12, 4)

    whole = tokens.astype("int8") - 3
    outputs = {
        "probabilities": logits.softmax(-1),
        "class": logits.argmax(-1),
        "best": bc.top_k(wide, 3)[0],
        "order": bc.argsort(wide),
        "running": bc.cumsum(bc.where(flags, bc.sin(wide), bc.exp(wide)), 1) @ np.ones((7, 2)),
        "half": half * half,
        "whole": whole // 2 + whole % 3,
        "positive": wide > 0,
    }
    loss = bc.cross_entropy(logits, labels)
    optimizer = optim.AdamW(bc.Graph([image, tokens, labels], loss).parameters(), lr=0.01, max_grad_norm=1)
    return {
        "predict": bc.compile([image, tokens, half, wide, flags], outputs),
        "train": bc.compile([image, tokens, labels], loss, optimizer=optimizer),
    }


def larger_than_cache():
    """Functions with chains, whose products are large enough for tiles of their own."""
    image, words = bc.input("image", ("batch", 16, 45, 56)), bc.input("words", (8, 64, 64))
    wide = bc.conv2d(image, weight(96, 16, 1, 1)).relu()
    narrow = bc.conv2d(bc.conv2d(wide, weight(96, 1, 3, 3), padding=1, groups=96).relu(), weight(16, 96, 1, 1))
    hidden = bc.gelu(bc.layer_norm(bc.attention(words, words, words), None, None) @ weight(64, 256)) @ weight(256, 256)
    loss = bc.square(hidden).mean()
    optimizer = optim.SGD(bc.Graph([words], loss).parameters(), lr=1e-4)
    return {"predict": bc.compile([image], narrow), "train": bc.compile([words], loss, optimizer=optimizer)}


def loops_and_trees():
    """A recurrent net with running statistics, over two named dimensions; a wide convolution; and a forest."""
    x, target = bc.input("x", ("batch", "time", 3)), bc.input("target", ("batch", 5))
    net = nn.GRU(3, 5), nn.BatchNorm1d(5)
    result = net[1](net[0](x)[0].mean(1))
    optimizer = optim.SGD(net[0].parameters(), lr=0.1, momentum=0.5)
    image, rows = bc.input("image", (1, 64, 16, 16)), np.random.default_rng(0).normal(size=(40, 3))
    forest = bc.ml.RandomForestClassifier(n_estimators=3, random_state=0).fit(rows, rows.argmax(1))
    return {
        "train": bc.compile([x, target], bc.mse(result, target), optimizer=optimizer),
        "predict": bc.compile([x], result),
        "convolve": bc.compile([image], bc.conv2d(image, weight(64, 64, 3, 3), padding=1)),
        "forest": bc.compile(forest.to_graph(method="predict_proba")),
    }
