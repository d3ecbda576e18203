import pytest

from tests.pytorch.checking import assert_alike, assert_same_gradients, module, torch
from tests.support import needs_module

needs_module("expecttest")
survey = needs_module("tests.pytorch.survey")
architectures = needs_module("tests.pytorch.architectures")

# One operator or more from each family of converters. `python -m tests.pytorch.survey` runs them all.
FAMILIES = {
    "elementwise": "add div.floor_rounding pow atan2 logaddexp xlogy copysign lerp logit nan_to_num lgamma erfinv i0",
    "shapes": "unfold diagonal_scatter as_strided roll split_with_sizes constant_pad_nd repeat cat linspace kron",
    "indexing": "index_put gather index_add scatter_reduce.amax scatter_reduce.prod masked_scatter take_along_dim",
    "reductions": "var_mean prod logsumexp cumprod cummax median topk searchsorted linalg.vector_norm cdist",
    "matrices": "einsum baddbmm linalg.solve linalg.slogdet linalg.cholesky fft.irfft",
    "windows": "conv_transpose2d conv1d max_pool2d avg_pool3d adaptive_max_pool2d interpolate.bicubic pad.circular",
    "layers": "batch_norm group_norm rms_norm embedding embedding_bag scaled_dot_product_attention cross_entropy",
}
KINKED = "abs clamp maximum amax max.reduction_with_dim std norm hypot binary_cross_entropy grid_sample"
KINKED += " relu6 hardswish hardsigmoid hardshrink leaky_relu elu multi_margin_loss"


def assert_pass(names, **options):
    batch = survey.Batch()
    for name in names.split():
        cases = survey.cases_of(name if name in survey.OPERATORS else f"nn.functional.{name}", 2, **options)
        assert cases, name
        for index, case in enumerate(cases):
            batch.add(f"{name}, sample {index}", case)
    assert batch.mistakes() == []


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_are_pytorchs(family):
    assert_pass(FAMILIES[family])


def test_gradients_at_kinks_are_pytorchs():
    assert_pass(KINKED, kinks=True)


def test_complex_numbers_inside_a_model():
    def forward(self, x):
        turned = torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * self.turns[:2, None]).flatten(1)
        spectrum = torch.stft(turned, 8, 4, window=torch.hann_window(8), return_complex=True)
        return spectrum.abs() ** 2 + (spectrum.conj() / (2 + 1j)).imag

    assert_same_gradients(module(forward, turns=torch.polar(torch.ones(3), torch.arange(3.0))), torch.randn(2, 16))


def test_a_singular_matrix_fails_the_call():
    function = assert_alike(module(lambda _, x: x.inverse()), (torch.eye(2).flip(0),))
    with pytest.raises(ValueError, match="singular"):
        function(torch.ones(2, 2).numpy())


def test_a_published_architecture_infers_and_trains():
    architectures.check("llama")
