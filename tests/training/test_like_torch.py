"""One table of layers, functions, losses, optimizers and schedules. Each row is evaluated in both libraries."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim
from tests.nn.cases import normal, randomised
from tests.nn.comparison import Comparison, close, torch, twinned

F, RNG = torch.nn.functional, np.random.default_rng(0)
CLASS_WEIGHTS = np.float32([0.5, 2, 1, 0, 3])
LABELS, PIXELS = np.array([1, -100, 4, 3, 0, 1]), RNG.integers(5, size=(2, 3, 4))
SHARES = np.float32([[0, 0.25, 0.5, 0, 0.25], [1, 0, 0, 0, 0], [0.2] * 5])
FUTURE, PADDING = ~np.tri(5, dtype=bool), np.arange(5) >= np.array([[5], [3]])
FAR, MEMORY_PADDING = normal(RNG, (5, 4)), np.arange(4) >= np.array([[2], [4]])
SMALL = {"dim_feedforward": 7, "dropout": 0}
ONE = ((1, 3, 7),)
TWO = ((2, 2, 5, 7),)
THREE = ((2, 2, 4, 5, 3),)


def layer(kind, *arguments, **options):
    return lambda lib: getattr(lib.nn, kind)(
        *map(lib.array, arguments), **{k: lib.array(x) for k, x in options.items()}
    )


def function(name, **options):
    return lambda lib: lambda *inputs: getattr(lib.F, name)(*inputs, **{k: lib.array(x) for k, x in options.items()})


def rule(kind, *groups, **options):
    """An optimizer of two matrices. With `groups`, each is in one of its own."""

    def make(lib, weights):
        given = [{"params": [x], **group} for x, group in zip(weights, groups, strict=True)] if groups else weights
        return getattr(lib.optim, kind)(given, **options)

    return make


def schedule(kind, *arguments, **options):
    return lambda lib, optimizer: getattr(lib.schedules, kind)(optimizer, *arguments, **options)


def in_turn(milestones, *phases):
    return lambda lib, o: lib.schedules.SequentialLR(o, [phase(lib, o) for phase in phases], milestones)


def encoder(lib):
    first = lib.nn.TransformerEncoderLayer(6, 2, **SMALL, batch_first=True, norm_first=True)
    return lib.nn.TransformerEncoder(first, 2, lib.nn.RMSNorm(6), enable_nested_tensor=False)


# Of a layer, a function or a loss: what makes it, then its inputs, then perhaps a dict of its keywords. A shape stands
# for random numbers, whose gradient is compared too.
CASES = {
    "layers": [
        (layer("RMSNorm", 7), *TWO),
        (layer("RMSNorm", (5, 7), 1e-2, False), *TWO),
        (layer("Conv3d", 2, 4, (2, 3, 1), stride=(1, 2, 1), padding=1, groups=2), *THREE),
        (layer("BatchNorm3d", 2), *THREE),
        (layer("Conv1d", 3, 2, 4, padding="same", padding_mode="circular"), *ONE),
        (layer("Conv2d", 2, 3, 3, stride=2, padding=(1, 2), padding_mode="reflect"), *TWO),
        (layer("Conv3d", 2, 1, 2, padding=1, padding_mode="replicate"), *THREE),
        (layer("AdaptiveAvgPool1d", 3), *ONE),
        (layer("AdaptiveAvgPool2d", (None, 4)), *TWO),
        (layer("AdaptiveAvgPool3d", (2, 1, 4)), *THREE),
        (layer("AdaptiveMaxPool1d", 4), *ONE),
        (layer("AdaptiveMaxPool2d", (2, 3)), *TWO),
        (layer("AdaptiveMaxPool3d", 2), *THREE),
        (layer("Upsample", scale_factor=2), *TWO),
        (layer("Upsample", (3, 11), mode="bilinear", align_corners=True), *TWO),
        (layer("Identity", 3), *ONE),
        (layer("MaxPool1d", 3, 2, 1, ceil_mode=True), *ONE),
        (layer("AvgPool1d", 2, padding=1, count_include_pad=False), *ONE),
        (layer("MaxPool3d", 2), *THREE),
        (layer("AvgPool3d", (2, 3, 1), 1), *THREE),
        (layer("LeakyReLU", 0.2, inplace=False), *ONE),
        (layer("Softmax", dim=1), *ONE),
        (layer("LogSoftmax", -1), *ONE),
    ],
    "transformers": [
        (layer("TransformerEncoderLayer", 6, 3, **SMALL, activation="gelu", batch_first=False, bias=False), (5, 2, 6)),
        (encoder, (2, 5, 6), {"mask": FUTURE, "src_key_padding_mask": PADDING, "is_causal": True}),
        (
            layer("Transformer", 6, 2, 1, 1, **SMALL, batch_first=True),
            *((2, 4, 6), (2, 5, 6)),
            {"tgt_mask": FUTURE, "memory_mask": FAR, "src_key_padding_mask": MEMORY_PADDING},
        ),
        (
            layer("TransformerDecoderLayer", 6, 1, **SMALL, batch_first=True, norm_first=True),
            *((2, 5, 6), (2, 4, 6)),
            {"tgt_key_padding_mask": PADDING, "memory_key_padding_mask": MEMORY_PADDING},
        ),
    ],
    "functions": [
        (function("interpolate", scale_factor=1.7), *TWO),
        (function("interpolate", size=4, mode="nearest-exact"), *THREE),
        (function("interpolate", scale_factor=2.5, mode="linear"), *ONE),
        (function("interpolate", scale_factor=(1.5, 0.6), mode="bicubic", recompute_scale_factor=True), *TWO),
        (function("interpolate", size=(2, 3), mode="bilinear", antialias=True), *TWO),
        (function("interpolate", scale_factor=2, mode="trilinear"), *THREE),
        (function("interpolate", size=(3, 2), mode="area"), *TWO),
        (function("adaptive_avg_pool2d", output_size=1), *TWO),
        (function("adaptive_max_pool2d", output_size=(5, 2)), *TWO),
        (function("conv3d", dilation=(2, 1, 1)), *THREE, (3, 2, 2, 2, 2), (3,)),
        (function("rms_norm", normalized_shape=(7,)), *ONE),
        (lambda lib: lambda x, labels: x * lib.F.one_hot(labels, 5), (2, 3, 4, 5), PIXELS),
        (lambda lib: lambda x: x.flatten(1, 2).unsqueeze(-2), *TWO),
        (lambda lib: lambda x: lib.top.unsqueeze(lib.top.flatten(x), 0) + lib.top.zeros(2, 1) * lib.top.ones(21), *ONE),
    ],
    "losses": [
        (layer("CrossEntropyLoss", label_smoothing=0.1), (6, 5), LABELS),
        (layer("CrossEntropyLoss", CLASS_WEIGHTS, label_smoothing=0.3), (6, 5), LABELS),
        (layer("CrossEntropyLoss", CLASS_WEIGHTS, ignore_index=2, reduction="none"), (2, 5, 3, 4), PIXELS),
        (layer("CrossEntropyLoss", CLASS_WEIGHTS, label_smoothing=0.2), (3, 5), SHARES),
        (function("cross_entropy", weight=CLASS_WEIGHTS, ignore_index=-100, reduction="sum"), (6, 5), LABELS),
        (layer("NLLLoss", CLASS_WEIGHTS), (6, 5), LABELS),
        (function("nll_loss", ignore_index=0), (2, 5, 3, 4), PIXELS),
        (layer("BCEWithLogitsLoss", CLASS_WEIGHTS[:3, None], pos_weight=CLASS_WEIGHTS), (3, 5), SHARES),
        (layer("KLDivLoss", reduction="batchmean"), (3, 5), SHARES),
        (function("kl_div", reduction="sum", log_target=True), (3, 5), (3, 5)),
    ],
    "optimizers": [
        rule("SGD", {}, {"lr": 0.02, "momentum": 0.5, "weight_decay": 0.1}, lr=0.1),
        rule("SGD", lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
        rule("SGD", lr=0.01, momentum=0.8, dampening=0.3, maximize=True),
        rule("Adam", {"betas": (0.5, 0.6), "amsgrad": True}, {"maximize": True}, lr=0.1),
        rule("AdamW", {"weight_decay": 0}, {"lr": 0.01, "eps": 1e-2}, lr=0.05, weight_decay=0.3),
        rule("RMSprop", {}, {"centered": True, "momentum": 0.7, "weight_decay": 0.1}, alpha=0.9),
        rule("Muon", lr=0.05),
        rule("Muon", lr=0.05, nesterov=False, adjust_lr_fn="match_rms_adamw", ns_steps=2),
    ],
    "schedules": [
        schedule("LinearLR", 0.01, total_iters=6),
        schedule("LinearLR", 1, 0, 12),
        schedule("ConstantLR", 0.25, 4),
        schedule("ExponentialLR", 0.8),
        schedule("MultiStepLR", [3, 3, 9], 0.5),
        schedule("LambdaLR", [lambda t: min(t / 4, 1), lambda t: 1 / math.sqrt(t + 1)]),
        schedule("OneCycleLR", [0.3, 0.1], 20),
        schedule("OneCycleLR", 0.3, epochs=4, steps_per_epoch=5, anneal_strategy="linear", three_phase=True),
        schedule("ReduceLROnPlateau", patience=1, factor=0.5, cooldown=2, min_lr=[0.03, 0]),
        schedule("ReduceLROnPlateau", "max", patience=2, threshold=0.3, threshold_mode="abs"),
        in_turn([4], schedule("LinearLR", 0.1, total_iters=4), schedule("CosineAnnealingLR", T_max=10, eta_min=0.01)),
        in_turn([2, 9], schedule("ConstantLR", 0.1, 2), schedule("StepLR", 3), schedule("LambdaLR", lambda t: 0.9**t)),
    ],
}

OURS = SimpleNamespace(top=bc, nn=nn, F=bc, optim=optim, schedules=optim.lr_scheduler, array=lambda x: x)
THEIRS = SimpleNamespace(top=torch, nn=torch.nn, F=F, optim=torch.optim, schedules=torch.optim.lr_scheduler)
THEIRS.array = lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x


@pytest.mark.filterwarnings("ignore:.*mask.*:UserWarning")
@pytest.mark.parametrize("section", ["layers", "transformers", "functions", "losses"])
def test_values_and_gradients(section, rng):
    comparison = Comparison(rng)
    for row, (make, *inputs) in enumerate(CASES[section]):
        keywords = inputs.pop() if isinstance(inputs[-1], dict) else {}
        ours, theirs = make(OURS), make(THEIRS)
        modules = (ours, twinned(randomised(ours, rng), theirs)) if getattr(ours, "parameters", list)() else ()
        pairs = [comparison.feed(normal(rng, x) if isinstance(x, tuple) else x) for x in inputs]
        y = ours(*(x for x, _ in pairs), **keywords)
        expected = theirs(*(x for _, x in pairs), **{name: THEIRS.array(x) for name, x in keywords.items()})
        drawn = [pair for pair, x in zip(pairs, inputs, strict=True) if isinstance(x, tuple)]
        comparison.add((section, row), y, expected, drawn, *modules)
    comparison.check(True)


def test_rotary_embeddings_and_grouped_heads(rng):
    """PyTorch has no layer for these, so it multiplies complex numbers."""

    def turned(x, positions, interleaved, dim):
        angles = positions[..., None] * 100.0 ** (-torch.arange(0, dim, 2) / dim)
        a, b = (x[..., 0:dim:2], x[..., 1:dim:2]) if interleaved else x[..., :dim].chunk(2, -1)
        pairs = torch.view_as_real(torch.complex(a, b) * torch.exp(1j * angles))
        return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., dim:]], -1)

    comparison, positions = Comparison(rng), rng.integers(20, size=(2, 5))
    x, tx = comparison.feed(normal(rng, (2, 3, 5, 8)), (0,))
    y = nn.RotaryEmbedding(6, 100, interleaved=True)(x, positions)
    comparison.add("interleaved", y, turned(tx, torch.tensor(positions)[:, None], True, 6), [(x, tx)])
    ours = randomised(nn.MultiheadAttention(16, 4, num_kv_heads=2, rotary=nn.RotaryEmbedding(base=100)), rng)
    widths = {"q_proj": 16, "k_proj": 8, "v_proj": 8, "out_proj": 16}
    twin = twinned(ours, torch.nn.ModuleDict({name: torch.nn.Linear(16, width) for name, width in widths.items()}))
    x, tx = comparison.feed(normal(rng, (2, 5, 16)) / 3, (0, 1))
    q, k, v = (twin[f"{role}_proj"](tx).unflatten(-1, (-1, 4)).transpose(1, 2) for role in "qkv")
    q, k = (turned(each, torch.arange(5), False, 4) for each in (q, k))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    comparison.add(
        "grouped", ours(x, causal=True), twin.out_proj(mixed.transpose(1, 2).flatten(2)), [(x, tx)], ours, twin
    )
    comparison.check(True)


def networks(rng):
    ours, theirs = (n.Sequential(n.Linear(3, 5, False), n.Tanh(), n.Linear(5, 2, False)) for n in (nn, torch.nn))
    return randomised(ours, rng), twinned(ours, theirs)


def assert_alike(ours, theirs, what=""):
    for name, value in ours.state_dict("torch").items():
        close(value, theirs.state_dict()[name], (what, name))


@pytest.fixture
def _muon_in_float32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


@pytest.mark.usefixtures("_muon_in_float32")
def test_optimizers_in_one_step_and_their_states_both_ways(rng):
    x, (nets, twins) = bc.input("x", (4, 3)), zip(*(networks(rng) for _ in CASES["optimizers"]), strict=True)
    ours = [make(OURS, net.parameters()) for make, net in zip(CASES["optimizers"], nets, strict=True)]
    theirs = [make(THEIRS, [*twin.parameters()]) for make, twin in zip(CASES["optimizers"], twins, strict=True)]
    step = bc.compile([x], sum(((net(x) - 1) ** 2).mean() for net in nets), optimizer=ours)
    for number, batch in enumerate(normal(rng, (12, 4, 3))):
        step(batch)
        for row, (net, twin, own, other) in enumerate(zip(nets, twins, ours, theirs, strict=True)):
            other.zero_grad()
            ((twin(torch.tensor(batch)) - 1) ** 2).mean().backward()
            other.step()
            assert_alike(net, twin, (row, number))
            if number == 3:
                own.load_state_dict(other.state_dict())
            elif number == 7:
                other.load_state_dict(torch.utils._pytree.tree_map(THEIRS.array, own.state_dict("torch")))


@pytest.mark.parametrize("decay", [0.8, None])
def test_accumulation_clipping_a_cycle_and_an_average(decay, rng):
    x, (net, twin) = bc.input("x", ("batch", 3)), networks(rng)
    kind = "AdamW" if decay else "SGD"
    ours = getattr(optim, kind)(net.parameters(), max_grad_norm=0.5, accumulation_steps=3)
    theirs = getattr(torch.optim, kind)(twin.parameters())
    averages = [
        lib.optim.swa_utils.AveragedModel(model, multi_avg_fn=decay and lib.optim.swa_utils.get_ema_multi_avg_fn(decay))
        for lib, model in ((OURS, net), (THEIRS, twin))
    ]
    step = bc.compile([x], ((net(x) - 1) ** 2).mean(), optimizer=[ours, averages[0]])
    schedulers = [lib.schedules.OneCycleLR(each, 0.2, 8) for lib, each in ((OURS, ours), (THEIRS, theirs))]
    for batches in normal(rng, (8, 3, 4, 3)):
        theirs.zero_grad()
        for batch in batches:
            loss = ((twin(torch.tensor(batch)) - 1) ** 2).mean()
            close(step(batch), loss)
            (loss / 3).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        theirs.step()
        averages[1].update_parameters(twin)
        for scheduler in schedulers:
            scheduler.step()
    assert_alike(*averages)


@pytest.mark.filterwarnings("ignore:.*optimizer.step.*:UserWarning")
@pytest.mark.parametrize("row", range(len(CASES["schedules"])))
def test_schedules_and_their_states(row):
    def made(lib, weight):
        optimizer = lib.optim.SGD([{"params": [weight()]}, {"params": [weight()], "lr": 0.5}], 0.1, 0.9)
        return CASES["schedules"][row](lib, optimizer)

    ours, theirs = made(OURS, lambda: bc.parameter(0.0)), made(THEIRS, lambda: torch.zeros(1))
    for t in range(19):
        if t == 7:
            states = copy.deepcopy((ours.optimizer.state_dict(), ours.state_dict()))
            ours = made(OURS, lambda: bc.parameter(0.0))
            ours.optimizer.load_state_dict(states[0])
            ours.load_state_dict(states[1])
        for scheduler in (ours, theirs):
            scheduler.step(*[math.cos(t / 2)] * isinstance(ours, optim.ReduceLROnPlateau))
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr(), rel=1e-9), t
        for own, other in zip(ours.optimizer.param_groups, theirs.optimizer.param_groups, strict=True):
            assert (own["lr"], own["momentum"]) == pytest.approx((other["lr"], other["momentum"]), rel=1e-9), t
