"""What has PyTorch's name has its meaning, or is refused with the way to choose."""

import copy
import itertools

import numpy as np
import pytest
from safetensors.numpy import save_file

import basalt_compile as bc
from basalt_compile import nn, optim
from tests.nn.cases import normal
from tests.support import needs_module

torch = needs_module("torch")


def assert_all_match(pairs):
    ours, theirs = zip(*pairs, strict=True)
    for index, (got, wanted) in enumerate(zip(bc.compile([], ours)(), theirs, strict=True)):
        np.testing.assert_allclose(got, wanted.detach().numpy(), 1e-4, 1e-5, err_msg=str(index), strict=True)


def twins(kind, *arguments, **options):
    ours, theirs = (getattr(library, kind)(*arguments, **options) for library in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict(), layout="torch")
    return ours, theirs


def test_cross_entropy_takes_classes_from_axis_1_and_ignores_minus_100(rng):
    pairs = []
    for shape, reduction in itertools.product([(3,), (4, 3), (2, 3, 3), (2, 3, 4, 5)], ["mean", "none"]):
        logits, axis = normal(rng, shape), min(len(shape) - 1, 1)
        labels = np.asarray(rng.integers(3, size=shape[:axis] + shape[axis + 1 :]))
        labels.reshape(-1)[1::3] = -100
        for target in (labels, rng.random(shape, np.float32)):
            ours, theirs = twins("CrossEntropyLoss", reduction=reduction)
            pairs.append((ours(bc.constant(logits), target), theirs(torch.tensor(logits), torch.tensor(target))))
    assert_all_match(pairs)


def test_cross_entropy_asks_for_an_axis_that_it_cannot_tell():
    logits, labels = bc.input("logits", ("batch", "seq", 9)), bc.input("labels", ("batch", "seq"), "int64")
    with pytest.raises(bc.ShapeError, match="pass axis=2"):
        nn.CrossEntropyLoss()(logits, labels)
    with pytest.raises(bc.ShapeError, match="pass axis=1"):
        bc.cross_entropy(logits.swapaxes(1, 2), labels)
    with pytest.raises(bc.ParameterError, match="pass axis=1"):
        bc.cross_entropy(logits, logits)
    assert nn.CrossEntropyLoss(axis=-1, reduction="none")(logits, labels).shape == labels.shape


@pytest.mark.parametrize("kind", ["Linear", "RNN"])
def test_square_weights_need_a_layout_unless_they_are_marked(kind, tmp_path):
    ours, theirs = twins(kind, 3, 3)
    own, foreign = ours.state_dict(), {name: value.numpy() for name, value in theirs.state_dict().items()}
    save_file(foreign, tmp_path / "foreign")
    for weights in (foreign, tmp_path / "foreign", theirs.state_dict(), own | theirs.state_dict()):
        with pytest.raises(bc.ParameterError, match='pass layout="torch"'):
            ours.load_state_dict(weights)
    save_file(own, tmp_path / "own")
    for weights, layout in [(own, None), (tmp_path / "own", None), ({name: own[name] for name in foreign}, "basalt")]:
        other = getattr(nn, kind)(3, 3)
        other.load_state_dict(weights, layout)
        np.testing.assert_equal(other.state_dict("torch"), foreign)


def test_a_tied_head_is_copied_and_has_pytorchs_entries():
    ours, theirs = (m.Sequential(m.Embedding(5, 3), m.Linear(3, 5, bias=False)) for m in (nn, torch.nn))
    ours[1].weight, theirs[1].weight = ours[0].weight.T, theirs[0].weight
    twin = copy.deepcopy(ours)
    twin.load_state_dict(theirs.state_dict(), layout="torch")
    assert list(twin.state_dict("torch")) == list(theirs.state_dict())
    np.testing.assert_array_equal(twin[1].weight.numpy().T, theirs[1].weight.detach())
    assert (ours[1].weight.numpy() != twin[1].weight.numpy()).all()


def test_a_file_that_numpy_cannot_hold_is_refused_with_basalts_error(tmp_path):
    needs_module("safetensors.torch").save_file({"weight": torch.ones(1, 2).to(torch.float8_e4m3fn)}, tmp_path / "w")
    for weights in (tmp_path / "w", {"weight": torch.ones(1, 2, requires_grad=True)}):
        with pytest.raises(bc.ParameterError):
            nn.Linear(2, 1, bias=False).load_state_dict(weights, layout="torch")


def test_sequences_are_in_the_order_that_was_chosen_or_named(rng):
    data, pairs = normal(rng, (5, 2, 4)), []
    for kind, batch_first in itertools.product(["GRU", "LSTM"], [False, True]):
        ours, theirs = twins(kind, 4, 3, batch_first=batch_first)
        (y, state), (wanted, last) = ours(bc.constant(data)), theirs(torch.tensor(data))
        pairs += [(y, wanted), (state[0], last[0])]
    assert_all_match(pairs)
    for shape in (("batch", "time", 4), ("time", "batch", 4)):
        assert nn.RNN(4, 3)(bc.input("x", shape))[1].shape == (1, "batch", 3)
    x = bc.constant(data)
    for call in (lambda: nn.RNN(4, 3)(x), lambda: nn.MultiheadAttention(4, 2)(x, x, x)):
        with pytest.raises(bc.ParameterError, match="batch_first=True or batch_first=False"):
            call()


def test_attention_takes_pytorchs_call(rng):
    data, pairs = normal(rng, (3, 3, 4)), []
    hidden = (rng.random((6, 3, 3)) < 0.4) & (np.arange(3) > 0)
    calls = [
        {"need_weights": True, "attn_mask": hidden, "key_padding_mask": hidden[:3, 0]},
        {"need_weights": True, "average_attn_weights": False, "attn_mask": normal(rng, (3, 3))},
        {"need_weights": False, "attn_mask": np.triu(np.ones((3, 3), bool), 1), "is_causal": True},
    ]
    x = bc.constant(data)
    for options, batch_first in itertools.product(calls, [False, True]):
        ours, theirs = twins("MultiheadAttention", 4, 2, batch_first=batch_first)
        converted = {name: torch.tensor(value) if np.ndim(value) else value for name, value in options.items()}
        both = zip(ours(x, x, x, **options), theirs(*[torch.tensor(data)] * 3, **converted), strict=True)
        pairs += [(got, wanted) for got, wanted in both if got is not None or wanted is not None]
    assert_all_match(pairs)
    for as_pair in (tuple, lambda result: result[0]):
        with pytest.raises(bc.ParameterError, match="need_weights"):
            as_pair(ours(x, x, x))


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_schedules_chain_and_go_on_from_a_rate_that_was_set():
    def rates(optimizer, library, read, write):
        schedulers = [library.StepLR(optimizer, 3, 0.5), library.CosineAnnealingLR(optimizer, T_max=6, eta_min=0.01)]
        for epoch in range(16):
            if epoch == 2:
                write(0.7)
            for scheduler in schedulers[: 2 if epoch < 5 else 1]:
                scheduler.step()
            yield read()
        alone = library.CosineAnnealingLR(optimizer, T_max=3)
        for _ in range(8):
            alone.step()
            yield read()

    ours, theirs = optim.SGD([bc.parameter(0.0)], 1), torch.optim.SGD([torch.zeros(1)], 1)
    (group,) = theirs.param_groups
    got = list(rates(ours, optim, lambda: ours.lr, lambda rate: setattr(ours, "lr", rate)))
    wanted = list(rates(theirs, torch.optim.lr_scheduler, lambda: group["lr"], lambda rate: group.update(lr=rate)))
    assert got[:19] == pytest.approx(wanted[:19])
    assert got[18:22] == pytest.approx(got[18:14:-1])


def test_arguments_that_pytorch_reads_otherwise_are_refused():
    weight = bc.parameter(np.ones((2, 2)))
    scheduler = optim.CosineAnnealingLR(optim.SGD([weight], 1), 1)
    scheduler.step()
    calls = {
        "T_max=": scheduler.step,
        "weight_decay=": lambda: optim.SGD([weight], 0.1, 0.9, 0.01),
        "swapaxes": lambda: weight.transpose(0, 1),
        "beta": lambda: nn.SmoothL1Loss(False),
    }
    for advice, call in calls.items():
        with pytest.raises(bc.ParameterError, match=advice):
            call()
