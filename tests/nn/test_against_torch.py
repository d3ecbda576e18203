import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.frontend.tensor import lift
from basalt_compile.ops import convolution, pooling
from tests.nn.cases import DRAWS, ints, normal, placeholder, randomised
from tests.nn.comparison import Comparison, close, twinned
from tests.support import needs_module

torch = needs_module("torch")
F = torch.nn.functional


@pytest.mark.parametrize(
    ("kind", "training"), [*((kind, True) for kind in DRAWS), ("BatchNorm1d", False), ("BatchNorm2d", False)]
)
def test_outputs_gradients_and_statistics(kind, training, rng):
    comparison = Comparison(rng)
    for _ in range(8 if "Conv" in kind or "Pool" in kind else 4):
        case = DRAWS[kind](rng)
        layer = case.build(rng)
        twin = twinned(layer, getattr(torch.nn, kind)(*case.arguments, **case.options)).train(training)
        x, theirs = comparison.feed(normal(rng, case.shape), case.named)
        comparison.add(case, layer(x), twin(theirs), [(x, theirs)], layer, twin)
    comparison.check(training)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_uneven_padding_on_any_number_of_axes(rank, rng):
    comparison = Comparison(rng)
    for groups, named in [(1, (0,)), (2, (0, 2)), (4, ())]:
        padding, kernel = [ints(rng, 0, 1, 2) for _ in range(rank)], ints(rng, 2, 3, rank)
        widths = [width for pair in reversed(padding) for width in pair]
        options = {"stride": ints(rng, 1, 2, rank), "dilation": ints(rng, 1, 2, rank)}
        x, tx = comparison.feed(normal(rng, (2, 4, *ints(rng, 5, 7, rank))), named)
        w, tw = comparison.feed(normal(rng, (4, 4 // groups, *kernel)))
        expected = getattr(F, f"conv{rank}d")(F.pad(tx, widths), tw, groups=groups, **options)
        y = lift(convolution.conv)(x, w, padding=padding, groups=groups, **options)
        comparison.add(("conv", padding, options), y, expected, [(x, tx), (w, tw)])
        x, tx = comparison.feed(normal(rng, (2, 3, *ints(rng, 5, 7, rank))), named)
        expected = getattr(F, f"max_pool{rank}d")(F.pad(tx, widths, value=-np.inf), kernel, **options)
        y = lift(pooling.max_pool)(x, kernel, padding=padding, **options)
        comparison.add(("pool", padding, options), y, expected, [(x, tx)])
    comparison.check(True)


def test_separable_convolution_embedding_and_activations(rng):
    comparison = Comparison(rng)
    layer = randomised(nn.DepthwiseSeparableConv2d(5, 7, 3, stride=2, padding=1), rng)
    parts = {"depthwise": torch.nn.Conv2d(5, 5, 3, 2, 1, groups=5, bias=False), "pointwise": torch.nn.Conv2d(5, 7, 1)}
    twin = twinned(layer, torch.nn.ModuleDict(parts))
    x, tx = comparison.feed(normal(rng, (3, 5, 9, 8)), (0,))
    comparison.add("separable", layer(x), twin.pointwise(twin.depthwise(tx)), [(x, tx)], layer, twin)
    for padding in (None, 2, -1):
        layer = randomised(nn.Embedding(5, 11, padding), rng)
        twin = twinned(layer, torch.nn.Embedding(5, 11, padding))
        x, tx = comparison.feed(rng.integers(5, size=(4, 7)), (0, 1))
        comparison.add(("embedding", padding), layer(x), twin(tx), [], layer, twin)
    for kind in ("ReLU", "GELU", "SiLU", "Sigmoid", "Tanh"):
        x, tx = comparison.feed(3 * normal(rng, (3, 13)))
        comparison.add(kind, getattr(nn, kind)()(x), getattr(torch.nn, kind)()(tx), [(x, tx)])
    comparison.check(True)


@pytest.mark.parametrize("form", ["causal", "cross", "mask by sample", "added mask"])
def test_attention(form, rng):
    comparison, heads = Comparison(rng), 3  # as many as samples, so that a mask could be taken for the wrong axis
    options = {"kdim": 5, "vdim": 7} if form == "cross" else {"bias": form != "added mask", "dropout": 0.3}
    layer = randomised(nn.MultiheadAttention(12, heads, batch_first=True, **options), rng)
    twin = twinned(layer, torch.nn.MultiheadAttention(12, heads, batch_first=True, **options)).eval()
    pairs, ours, mask = [comparison.feed(normal(rng, (3, 6, 12)), (0, 1))], {}, None
    if form == "cross":
        pairs += [comparison.feed(normal(rng, (3, 9, width))) for width in (5, 7)]
    elif form == "causal":
        ours, mask = {"causal": True}, torch.ones(6, 6, dtype=torch.bool).triu(1)
    elif form == "mask by sample":
        ours = {"mask": (rng.random((3, 6, 6)) < 0.5) | np.eye(6, dtype=bool)}
        mask = torch.from_numpy(~ours["mask"].repeat(heads, axis=0))
    else:
        ours = {"mask": normal(rng, (6, 6))}
        mask = torch.from_numpy(ours["mask"])
    expected, _ = twin(*([x for _, x in pairs] * 3)[:3], attn_mask=mask)
    comparison.add(form, layer(*(x for x, _ in pairs), **ours), expected, pairs, layer, twin)
    comparison.check(False)


@pytest.mark.parametrize(
    ("rule", "options", "clip", "loss"),
    [
        ("SGD", {"lr": 0.1}, None, "MSELoss"),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}, 0.1, "L1Loss"),
        ("Adam", {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.1}, None, "SmoothL1Loss"),
        ("AdamW", {"lr": 0.02}, None, "CrossEntropyLoss"),
        ("AdamW", {"lr": 0.02, "weight_decay": 0.5, "eps": 1e-3}, 0.05, "BCEWithLogitsLoss"),
    ],
)
def test_ten_steps_give_the_same_losses(rule, options, clip, loss, rng):
    net, twin = (
        n.Sequential(n.Conv1d(2, 4, 3, bias=False), n.BatchNorm1d(4), n.Tanh(), n.Flatten(), n.Linear(16, 3))
        for n in (nn, torch.nn)
    )
    torch.manual_seed(0)
    twin.apply(lambda layer: getattr(layer, "reset_parameters", tuple)())
    net.load_state_dict(twin.state_dict(), layout="torch")
    targets = rng.integers(3, size=(10, 8)) if loss == "CrossEntropyLoss" else rng.random((10, 8, 3), np.float32)
    x, y = bc.input("x", ("batch", 2, 6)), placeholder("y", targets[0])
    ours = getattr(optim, rule)(net.parameters(), **options, max_grad_norm=clip)
    theirs = getattr(torch.optim, rule)(twin.parameters(), **options)
    schedulers = [
        kind.CosineAnnealingLR(o, 10, 1e-3) for kind, o in ((optim, ours), (torch.optim.lr_scheduler, theirs))
    ]
    step = bc.compile([x, y], getattr(nn, loss)()(net(x), y), optimizer=ours)
    for features, target in zip(normal(rng, (10, 8, 2, 6)), targets, strict=True):
        expected = getattr(torch.nn, loss)()(twin(torch.from_numpy(features)), torch.from_numpy(target))
        theirs.zero_grad()
        expected.backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(twin.parameters(), clip) > clip
        theirs.step()
        close(step(features, target), expected)
        for scheduler in schedulers:
            scheduler.step()
    for name, value in net.state_dict("torch").items():
        close(value, twin.state_dict()[name], name)
