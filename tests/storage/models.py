"""Models to save, and tools for taking an archive apart and sealing it again."""

import io
import json
import zipfile

import numpy as np
import safetensors.numpy

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.storage import archive


def training_step():
    images, labels = bc.input("images", ("batch", 1, 6, 6)), bc.input("labels", ("batch",), "int64")
    features = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*features, nn.Dropout(0.25), nn.Linear(16, 3))
    optimizer = optim.AdamW(model.parameters(), 1e-2, (0.8, 0.9), 1e-6, 0.1, max_grad_norm=2)
    return bc.compile([images, labels], bc.cross_entropy(model(images), labels), optimizer=optimizer)


def batch(step):
    return np.sin(np.arange(288.0) * (step + 1)).reshape(8, 1, 6, 6), (np.arange(8) + step) % 3


def varied_graph():
    """A graph with every kind of attribute, and most primitives."""
    x, indices = bc.input("x", ("batch", 4, "side", 5)), bc.input("a*/b 输入", ("batch",), "int64")
    w, table = bc.parameter(np.sin(np.arange(72.0)).reshape(4, 2, 3, 3), "w"), bc.state(np.eye(4), "table")
    y = bc.group_norm(bc.conv2d(x, w, stride=2, padding=1, groups=2), 2, None, None)
    rows = bc.dropout(bc.max_pool2d(y, 2).mean((2, 3)), 0.5) @ table + table[indices]
    rows = bc.concatenate([rows.softmax(), rows.log_softmax()[:, ::-2], bc.pad(rows.softplus(), ((0, 0), (1, 2)))], 1)
    total = bc.logsumexp(bc.top_k(rows.cumsum(1), 3)[0]) + bc.where(rows > 0, rows, -rows).max()
    return bc.Graph([x, indices], {"rows": rows, "total": total, "slope": bc.grad(total, x)})


def varied_feeds():
    return np.cos(np.arange(300.0)).reshape(3, 4, 5, 5), np.array([0, 3, 1])


def to_bytes(model):
    file = io.BytesIO()
    bc.save(file, model)
    return file.getvalue()


def from_bytes(content):
    return bc.load(io.BytesIO(content))


def opened(content):
    with zipfile.ZipFile(io.BytesIO(content)) as members:
        return json.loads(members.read(archive.DOCUMENT)), safetensors.numpy.load(members.read(archive.ARRAYS))


def sealed(document, arrays):
    file = io.BytesIO()
    archive.write(file, document, arrays)
    return file.getvalue()
