"""ONNX files as PyTorch writes them."""

import io

import numpy as np
import pytest

import basalt_compile as bc
from tests.support import needs_module

torch = needs_module("torch")
needs_module("onnx")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore")


def vision():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Hardswish(), nn.AvgPool2d(3, 2, ceil_mode=True)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.GroupNorm(2, 8), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4), nn.LogSoftmax(-1)),
    )
    net(torch.randn(4, 3, 10, 10))  # so that batch norm has statistics
    return net, lambda batch, side: torch.randn(batch, 3, 10, 10), {0: "batch"}


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(32, 16)
        self.norm, self.mix, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 20, bias=False)
        self.out.weight = self.words.weight

    def forward(self, ids):
        batch, length = ids.shape
        h = self.words(ids) + self.places(torch.arange(length))
        q, k, v = (part.view(batch, length, 2, 8).transpose(1, 2) for part in self.mix(self.norm(h)).split(16, -1))
        seen = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(nn.functional.gelu(h + seen.transpose(1, 2).reshape(batch, length, 16)))[:, -1]


def text():
    return Text(), lambda batch, length: torch.randint(20, (batch, length)), {0: "batch", 1: "length"}


def assert_close(found, wanted):
    wanted = wanted.detach().numpy()
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 * np.ptp(wanted) + 1e-6)


@pytest.mark.parametrize("build", [vision, text])
def test_what_pytorch_exports_keeps_its_free_sizes(build):
    torch.manual_seed(0)
    (net, draw, free), file = build(), io.BytesIO()
    torch.onnx.export(net, (draw(2, 5),), file, dynamo=False, input_names=["x"], dynamic_axes={"x": free})
    function = bc.compile(bc.from_onnx(file.getvalue()))
    for x in (draw(1, 1), draw(3, 9)):
        assert_close(function(x.numpy()), net.eval()(x))
