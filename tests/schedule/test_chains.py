"""Which kernels form chains, what that saves, and that it changes no answer."""

import re

import numpy as np
import pytest
from scipy import special

import basalt_compile as bc
from basalt_compile import nn, program
from basalt_compile.ops.scan import scan
from basalt_compile.schedule.chains import SLOTS
from basalt_compile.targets import TARGETS
from tests.support import ROOT


def bottleneck(x):
    """A wide tensor between two narrow ones, as in MobileNet."""
    depthwise = nn.Conv2d(96, 96, 3, padding=1, groups=96)
    return nn.Sequential(nn.Conv2d(16, 96, 1), nn.ReLU(), depthwise, nn.ReLU(), nn.Conv2d(96, 16, 1))(x)


def compiled(inputs, outputs, skipped=(), **options):
    with program.using(target=TARGETS["avx2"], skipped=frozenset(skipped)):
        return bc.compile(inputs, outputs, **options)


def schedule_of(function):
    return function._executable.program.run.schedule


def test_a_depthwise_convolution_runs_with_its_neighbours(rng):
    x = bc.input("x", ("n", 16, 61, 56))
    y = bottleneck(x)
    chained, apart = compiled([x], y), compiled([x], y, ["chain"])
    (links,) = {tuple(link.group for link in chain.links) for chain in schedule_of(chained).chains.values()}
    assert sum(group.contraction is not None for group in links) == 2
    small, large = (schedule_of(f).memory.workspace_bytes({"n": 8}) for f in (chained, apart))
    assert small < large / 4
    for batch in (0, 1, 3):
        images = rng.standard_normal((batch, 16, 61, 56), "f")
        np.testing.assert_allclose(chained(images), apart(images), rtol=0, atol=1e-6)


@pytest.mark.parametrize("length", [128, "length"])
def test_attention_keeps_the_scores_of_only_a_few_heads(length, rng):
    q = bc.input("q", ("n", 8, length, 16))
    y = bc.attention(q, q, q, causal=True)
    chained, apart = compiled([q], y), compiled([q], y, ["chain"])
    scores = 32 * 8 * 128 * 128 * 4
    assert schedule_of(chained).memory.workspace_bytes({"n": 32, "length": 128}) < scores / 4
    queries = rng.standard_normal((3, 8, 128, 16), "f")
    np.testing.assert_allclose(chained(queries), apart(queries), rtol=0, atol=1e-6)


@pytest.mark.parametrize("length", [2000, "length"])
def test_long_attention_keeps_the_scores_of_only_a_few_rows(length):
    x = bc.input("x", ("n", length, 4, 16))
    q = x.transpose(0, 2, 1, 3)
    y = bc.softmax(q @ q.transpose(0, 1, 3, 2) / 4) @ q
    one_head = 2000 * 2000 * 4
    assert schedule_of(compiled([x], y)).memory.workspace_bytes({"n": 1, "length": 2000}) < one_head / 2


@pytest.mark.parametrize("derive", [lambda x: x[:, :, 1:], lambda x: bc.concatenate([x[:, :, :1] * 2, x], 2)])
def test_a_length_that_follows_from_a_name_is_sliced_by_rows_too(derive, rng):
    x = bc.input("x", (2, 4, "length", 16))
    y = bc.attention(*[derive(x)] * 3)
    chained, apart = compiled([x], y), compiled([x], y, ["chain"])
    assert schedule_of(chained).memory.workspace_bytes({"length": 2000}) < 2000 * 2000 * 4
    for length in (1, 2, 48, 49, 150):
        queries = rng.standard_normal((2, 4, length, 16), "f")
        np.testing.assert_allclose(chained(queries), apart(queries), rtol=0, atol=1e-6)


def test_gradients_that_need_whole_heads_keep_the_scores_of_only_a_few():
    q, k = (bc.input(name, ("n", 4, "length", 16)) for name in "qk")
    function = compiled([q, k], bc.grad(bc.attention(q, k, k).sum(), [q, k]))
    scores = 32 * 4 * 1024 * 1024 * 4
    assert schedule_of(function).memory.workspace_bytes({"n": 32, "length": 1024}) < scores / 3


def test_the_layer_after_long_attention_does_not_break_its_chain():
    x = bc.input("x", ("n", 1000, 64))
    y = nn.MultiheadAttention(64, 4)(x, causal=True)
    assert schedule_of(compiled([x], y)).memory.workspace_bytes({"n": 2}) < 2 * 1000 * 1000 * 4


def test_a_single_query_has_room_for_a_single_row():
    q, k = bc.input("q", (8, "queries", 16)), bc.input("k", (8, "keys", 16))
    schedule = schedule_of(compiled([q, k], bc.attention(q, k, k)))
    assert schedule.chains
    assert schedule.memory.workspace_bytes({"queries": 1, "keys": 4000}) < 2.5 * 8 * 4000 * 16 * 4


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("lengths", [(531, 603), ("queries", "keys")], ids=str)
def test_bands_of_rows_give_attention_and_its_gradients(target, lengths, rng):
    q, k, v = (bc.input(name, (3, lengths[name != "q"], 20)) for name in "qkv")
    y = bc.attention(q, k, v, causal=True)
    with program.using(target=target):
        functions = [bc.compile([q, k, v], [y, bc.grad(y.sum(), q)], threads=n) for n in (1, 2, SLOTS + 1)]
    assert any(chain.is_thin for chain in schedule_of(functions[0]).chains.values())
    for queries, keys in [(0, 5), (1, 1), (47, 300), (48, 48), (49, 7), (531, 603)][-1 if 531 in lengths else 0 :]:
        arrays = [rng.standard_normal((3, count, 20), "f") for count in (queries, keys, keys)]
        a, b, c = (array.astype(float) for array in arrays)
        weights = special.softmax(np.where(np.tri(queries, keys), a @ b.swapaxes(1, 2) / 20**0.5, -np.inf), -1)
        pull = c.sum(-1)[:, None]
        slope = weights * (pull - (weights * pull).sum(-1, keepdims=True)) @ b / 20**0.5
        first, *others = (function(*arrays) for function in functions)
        np.testing.assert_allclose(first, [weights @ c, slope], rtol=0, atol=2e-5)
        np.testing.assert_array_equal(others, [first] * 2)


def test_tensors_that_fit_in_cache_form_no_chain():
    x = bc.input("x", (1, 16, 8, 24))
    assert not schedule_of(compiled([x], bottleneck(x))).chains


@pytest.mark.parametrize("batch", [1, 5])
def test_the_same_bits_whether_threads_take_slices_or_share_them(batch, rng):
    images = rng.standard_normal((batch, 16, 61, 56), "f")

    def train(threads):
        bc.seed(1)
        x = bc.input("x", ("n", 16, 61, 56))
        y = bottleneck(x)
        optimizer = bc.optim.AdamW(bc.Graph([x], y).parameters(), 0.01)
        step = compiled([x], bc.mse(y, x), optimizer=optimizer, threads=threads)
        predict = compiled([x], y, threads=threads)
        assert schedule_of(step).chains
        assert schedule_of(predict).chains
        return [function(images).tobytes() for function in (step, step, predict)]

    assert len({tuple(train(threads)) for threads in (1, 2, 3, SLOTS, SLOTS + 1)}) == 1


def test_a_chain_in_the_step_of_a_loop(rng):
    def step(carries, items):
        return [bc.tanh(bottleneck(bc.Tensor(carries[0] + items[0])))._node], []

    frames = bc.input("frames", ("time", 1, 16, 61, 56))
    last = bc.Tensor(scan(step, [frames.sum(0)._node], [frames._node])[0][0])
    chained, apart = compiled([frames], last, threads=2), compiled([frames], last, ["chain"])
    (loop,) = schedule_of(chained).loops.values()
    assert loop.step.chains
    video = rng.standard_normal((3, 1, 16, 61, 56), "f")
    np.testing.assert_allclose(chained(video), apart(video), rtol=0, atol=1e-6)


def test_the_runtime_has_as_many_slots_as_the_schedule():
    assert re.search(rf"CHAIN_SLOTS = {SLOTS}\b", (ROOT / "runtime_c/basalt_base.h").read_text())
