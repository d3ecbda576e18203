"""Memory and threads stay steady. Each soak has a process of its own, so that other tests do not disturb its counts."""

import platform

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")

SOAK = """
import gc, os
import numpy as np
import basalt_compile as bc
from basalt_compile.native import context

def usage():
    gc.collect()
    resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    libraries = open("/proc/self/maps").read().count("library.so")
    counts = len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), libraries
    return resident, counts, context.current().usage()[:2]

def soak(turn, warm_up, turns):
    for index in range(warm_up):
        turn(index)
    resident, *exact = usage()
    for index in range(turns):
        turn(index)
    after = usage()
    assert list(after[1:]) == exact and after[0] - resident < 2 << 20, (resident, exact, after)
"""


def test_a_million_calls():
    script = """
x, w = bc.input("x", ("n", 8)), bc.parameter(np.ones((8, 4)))
step = bc.compile([x], bc.tanh(x @ w).mean(), optimizer=bc.optim.Adam([w], 1e-3), threads=2)
arrays = [np.ones((rows, 8), "f") for rows in range(1, 8)]
soak(lambda index: step(arrays[index % 7]), 1000, 1_000_000)
"""
    run_python("-c", SOAK + script)


def test_a_thousand_functions_and_contexts():
    script = """
array = np.ones((2000, 256), "f")
def make_and_call():
    x, w = bc.input("x", ("n", 256)), bc.parameter(np.ones(256))
    assert bc.compile([x], (x * (w + 1)).sum(1), threads=2)(array)[0] == 512
def turn(index):
    if index % 2:
        with bc.Basalt():
            make_and_call()
    else:
        make_and_call()
soak(turn, 200, 1000)
"""
    run_python("-c", SOAK + script)
