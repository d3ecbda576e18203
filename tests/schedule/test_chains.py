"""Which kernels form chains, what that saves, and that it changes no answer."""

import re

import numpy as np
import pytest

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
