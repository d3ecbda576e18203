"""Threads and forks: the same bits however the work is shared, and nothing left changed or hanging."""

import contextlib
import ctypes
import ctypes.util
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile.native.context import resolve_threads
from tests.support import run_python

MODEL = """
import os, signal, sys, threading, time
import numpy as np
import basalt_compile as bc
x = bc.input("x", ("n", 256))
w = bc.parameter(np.random.default_rng(0).standard_normal((256, 256)) / 16)
y = bc.softmax(bc.tanh(x @ w) @ w)
array = np.ones((200, 256), "f")
"""
linux_only = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux's affinity and /proc")


def test_the_same_bits_on_any_number_of_threads(rng):
    images, labels = rng.standard_normal((67, 3, 20, 20), "f"), rng.integers(0, 10, 67)

    def train(threads):
        bc.seed(1)
        x, y, draws = bc.input("x", ("n", 3, 20, 20)), bc.input("y", ("n",), "int64"), np.random.default_rng(1)
        weights = [bc.parameter(draws.standard_normal(s) / 30) for s in ((24, 3, 3, 3), (2400, 70), (70,), (70, 10))]
        hidden = bc.max_pool2d(bc.relu(bc.conv2d(x, weights[0], padding=1)), 2).reshape("n", -1) @ weights[1]
        loss = bc.cross_entropy(bc.dropout(bc.layer_norm(hidden, weights[2], None), 0.1) @ weights[3], y)
        step = bc.compile([x, y], loss, optimizer=bc.optim.AdamW(weights, 0.01, max_grad_norm=0.1), threads=threads)
        return [step(images, labels).tobytes() for _ in range(4)] + [weight.numpy().tobytes() for weight in weights]

    assert train(1) == train(2) == train(3)


@pytest.mark.parametrize("batches", [(1, 7, 64, 100), (1, 1, 1, 1)])
def test_four_threads_call_one_function(batches, rng):
    x, w = bc.input("x", ("n", 128)), bc.parameter(rng.standard_normal((128, 128)))
    f = bc.compile([x], bc.softmax(bc.tanh(x @ w) @ w), threads=2)
    arrays = [rng.standard_normal((rows, 128), "f") for rows in batches]
    serial = [f(array).tobytes() for array in arrays]
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda array: {f(array).tobytes() for _ in range(1000)}, arrays))
    assert seen == [{result} for result in serial]


def test_readers_never_see_half_an_update():
    count = bc.state(np.zeros((200, 200)))
    advance, read = bc.compile([], [], updates={count: count + 1}), bc.compile([], [count.min(), count.max()])

    def work(index):
        for _ in range(300):
            low, high = read()
            assert low == high
            if index:
                advance()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert read() == (900, 900)


def test_closing_waits_for_running_calls():
    results, started = [], threading.Event()
    with bc.Basalt(2):
        x = bc.input("x", (300, 300))
        f = bc.compile([x], (x @ bc.parameter(np.ones((300, 300)))).max())

        def call_until_closed():
            with contextlib.suppress(bc.ClosedError):
                while True:
                    results.append(float(f(np.ones((300, 300), "f"))))
                    started.set()

        thread = threading.Thread(target=call_until_closed)
        thread.start()
        started.wait(60)
    thread.join()
    assert set(results) == {300}


@linux_only
def test_eight_threads_on_one_cpu():
    """Waiting by spinning would burn whole time slices, so this counts CPU time and allows a wide margin."""
    script = """
cpu = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, cpu)
def measure(threads):
    f = bc.compile([x], y, threads=threads)
    start = time.process_time()
    return {f(array).tobytes() for _ in range(300)}, time.process_time() - start
(serial, alone), (shared, crowded) = measure(1), measure(8)
assert len(os.listdir("/proc/self/task")) >= 8 and os.sched_getaffinity(0) == cpu
assert serial == shared and crowded < 5 * alone + 0.5, (alone, crowded)
"""
    run_python("-c", MODEL + script)


def test_the_callers_rounding_mode_neither_matters_nor_changes(rng):
    libm, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800 if platform.machine() == "x86_64" else 0x400000
    x, array = bc.input("x", (500, 500)), rng.standard_normal((500, 500), "f")
    f, one = bc.compile([x], bc.exp(x) / 3, threads=2), np.float32(1)
    usual = f(array)
    assert libm.fesetround(upward) == 0
    try:
        result, rounded_up = f(array), one + np.float32(1e-20)
    finally:
        libm.fesetround(0)
    assert rounded_up > 1
    np.testing.assert_array_equal(result, usual)


def test_fork():
    script = """
f = bc.compile([x], y, threads=3)
count = bc.state(np.zeros(100_000))
advance = bc.compile([], count.max() - count.min(), updates={count: count + 1}, threads=3)
wanted, stop = f(array), threading.Event()
def keep_calling():
    while not stop.is_set():
        f(array), advance()
busy = threading.Thread(target=keep_calling)
for turn in range(8):
    if turn == 2:
        busy.start()
    time.sleep(0.002)
    if (child := os.fork()) == 0:
        signal.alarm(120)
        if turn % 2:
            w.assign(w.numpy())
            assert np.array_equal(f(array), wanted) and advance() == 0
        sys.exit(0)
    status = os.waitpid(child, 0)[1]
    if status:
        break
stop.set()
assert status == 0 and np.array_equal(f(array), wanted)
"""
    run_python("-W", "ignore", "-c", MODEL + script)


def test_the_number_of_threads_from_the_environment(monkeypatch):
    monkeypatch.setenv("BASALT_NUM_THREADS", "5")
    assert (resolve_threads(0), resolve_threads(2)) == (5, 2)
    for text in ("many", "-1", "257"):
        monkeypatch.setenv("BASALT_NUM_THREADS", text)
        with pytest.raises(bc.ParameterError, match="BASALT_NUM_THREADS"):
            resolve_threads(0)
