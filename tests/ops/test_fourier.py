"""Fourier transforms against NumPy's."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile.frontend.tensor import lift
from basalt_compile.ops import fourier, reference

transform = lift(fourier.transform)
KINDS = {  # the parts of the input, the options, and NumPy's function with no scaling
    "complex": (2, {}, np.fft.fft),
    "real": (1, {}, np.fft.fft),
    "inverse": (2, {"inverse": True}, lambda *given: np.fft.ifft(*given, norm="forward")),
    "to half": (1, {"onesided": True}, np.fft.rfft),
    "from half": (2, {"inverse": True, "onesided": True}, lambda *given: np.fft.irfft(*given, norm="forward")),
}


def assert_transformed(found, x, kind, length, tolerance):
    z = KINDS[kind][2](x.astype(float) @ [1, 1j][: x.shape[-1]], length, 1)
    wanted = z[..., None] if kind == "from half" else np.stack([z.real, z.imag], -1)
    assert found.dtype == x.dtype
    np.testing.assert_allclose(found.astype(float), wanted, 0, tolerance * np.abs(z).max(), strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_graph_is_right_for_lengths_of_every_form_that_are_cut_or_padded(kind, rng):
    parts, options, _ = KINDS[kind]
    for length in (1, 2, 7, 64, 199, 211, 400, 441, 2 * 199, 3 * 211, 16000):
        for given in (length, length // 3 + 1, length + 2):
            x = rng.standard_normal((2, given, 1, parts))
            (found,) = reference.evaluate([transform(bc.constant(x, x.dtype), 1, length, **options)._node], {})
            assert_transformed(found, x, kind, length, 1e-13)


def test_compiled_transforms_round_little(rng):
    cases = [("to half", 400), ("from half", 441), ("inverse", 1009), ("complex", 1 << 16), ("real", 30)]
    feeds = [rng.standard_normal((3, length, KINDS[kind][0]), np.float32) for kind, length in cases]
    inputs = [bc.input(f"x{index}", ("batch", *x.shape[1:])) for index, x in enumerate(feeds)]
    outputs = [transform(x, 1, length, **KINDS[kind][1]) for x, (kind, length) in zip(inputs, cases, strict=True)]
    results = bc.compile(inputs, outputs)(*feeds)
    for found, x, case in zip(results, feeds, cases, strict=True):
        assert_transformed(found, x, *case, 1e-6)
    assert not results[0][:, [0, -1], 1].any()


def test_a_named_length(rng):
    x = bc.input("x", (2, "n", 1))
    function = bc.compile([x], transform(x, 1, x.shape[1], onesided=True))
    for length in (1, 6, 512, 513, 5003):
        signal = rng.standard_normal((2, length, 1), np.float32)
        assert_transformed(function(signal), signal, "to half", length, 1e-6)
