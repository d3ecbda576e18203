"""Spectrograms and their inverses, from ONNX and from PyTorch."""

import numpy as np
import pytest

from tests.importers.runtime import assert_like_runtime, model, normal
from tests.pytorch.checking import assert_alike, assert_same_gradients, module, torch


def test_a_mel_spectrogram_and_the_inverse_transform():
    lines = [
        "spectrum = STFT<onesided=0>(x, hop, window)",
        "frames = DFT<inverse=1>(spectrum)",
        "t_half = STFT(x, hop, window)  t_power = ReduceSumSquare<keepdims=0>(t_half, last)",
        "t_filters = MelWeightMatrix(bands, length, rate, low, high)  mel = MatMul(t_power, t_filters)",
    ]
    settings = {"bands": 40, "length": 256, "rate": 16000, "low": np.float32(20), "high": np.float32(7600)}
    source = model("float[b, n, 1] x", lines, hop=160, window=np.hanning(256).astype("f"), last=[-1], **settings)
    assert_like_runtime(source, [{"x": normal(2, 1500, 1)}], atol=2e-3)


@pytest.mark.parametrize("length", [16, 20, 400])
def test_a_negative_sum_has_its_phase_on_the_runtimes_side_of_the_cut(length):
    lines = ["t_spectrum = DFT<onesided=1>(x)  t_sum = Gather<axis=1>(t_spectrum, first)  signs = Sign(t_sum)"]
    assert_like_runtime(model(f"float[b, {length}, 1] x", lines, first=0), [{"x": normal(9, length, 1) / 4 - 1}])


def test_a_spectrogram_is_filtered_and_inverted():
    def forward(self, x):
        spectrum = torch.stft(x, 96, 24, window=self.window, return_complex=True)
        return torch.istft(spectrum * self.gains, 96, 24, window=self.window, length=x.shape[-1])

    net = module(forward, window=torch.hann_window(96), gains=torch.nn.Parameter(torch.rand(49, 1)))
    assert_same_gradients(net, torch.randn(2, 300))


def test_a_padded_transform_of_a_named_length():
    net = module(lambda _, x: torch.fft.irfft(torch.fft.rfft(x, 2 * x.shape[0]) * 1j, norm="ortho"))
    assert_alike(net, (torch.randn(5000),), (torch.randn(37),), dynamic_shapes=({0: "n"},))
