"""Scripts that once failed, as they were shrunk."""

import pytest

import basalt_compile as bc
from basalt_compile import passes
from basalt_compile.ops import transcendental
from tests.differential.checking import faults, shrunk
from tests.differential.oracle import disagreement
from tests.differential.scripts import Build

SCRIPTS = [
    # gcc 12 vectorises a sum wrongly if it goes from signed to unsigned and back at each step.
    """
t1 = feed(1, (9, 25), "int64")
t2 = feed(2, (25,), "int64")
output(t1 @ t2)""",
    # Equal terms all round the same way, so a long run of them in float32 drifts.
    """
t1 = feed(1, (1024, 8), "bool")
output(bc.var(t1, (0, 1)))
output(bc.maximum(feed(2, (15, 64), "float32") * 0, 1.9459101).mean())""",
    # The gradient of a reversed slice that turns out empty.
    """
n = dimension("n", 5, 1)
t1 = feed(1, (n, 3), "float32")
gradients(t1[-2::-3])
gradients(t1[:4:-2])""",
    # ceil_mode drops some of the trailing padding, at a size that is known only in the call.
    """
n = dimension("n", 1, 70)
t1 = feed(1, (3, 34, n + 2, 3), "float32")
output(bc.avg_pool2d(t1, (2, 2), padding=1, ceil_mode=True))
output(bc.avg_pool2d(t1, (2, 3), stride=(3, 1), padding=1, ceil_mode=True))""",
    # The gradient of a product with a subnormal factor, whose reciprocal is infinite.
    """
m = dimension("m", 32, 2)
t2 = feed(2, (130, m), "float32", special=True)
gradients(bc.prod(bc.softmax(t2, 1), 1))""",
]


@pytest.mark.parametrize(("target", "skipped"), [("avx512", ()), ("neon", passes.OPTIONAL)])
def test_they_stay_fixed(target, skipped):
    assert faults(SCRIPTS, target, skipped) == {}


@pytest.mark.parametrize(("expression", "error"), [("x + 1", 2e-7), ("bc.exp(x)", 1e-5), ("x @ x.T", 1e-4)])
def test_the_oracle_notices_a_small_error(expression, error):
    build = Build(f'x = feed(0, (4, 9), "float32")\noutput({expression})')
    ((_, leaf, data),), outputs = build.leaves, [build.outputs[0]._node]
    result = bc.compile([leaf], build.outputs[0])(data(0))
    assert disagreement([result], outputs, {leaf._node: data(0)}) is None
    result[2, 2] *= 1 + error
    assert "wrong at 1 of" in disagreement([result], outputs, {leaf._node: data(0)})


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setitem(transcendental.tanh.vector, "float32", "vec_erf({0})")
    script = 't0 = feed(0, (9,), "float32")\nt1 = t0 * 2\nt2 = bc.tanh(t1)\nt3 = t2.sum()\noutput(t3)'
    ((found, fault),) = faults([script, SCRIPTS[0]], "avx2").items()
    assert shrunk(found, fault, target="avx2")[0] == 't1 = feed(1, (9,), "float32")\nt2 = bc.tanh(t1)\noutput(t2)'
