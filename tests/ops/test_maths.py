"""The error bounds of the vector maths, which docs/numerics.md states. BASALT_FLOAT_STEP=1 tries every float."""

import os

import numpy as np
import pytest
from scipy import special, stats

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.frontend.tensor import lift
from basalt_compile.ops import activations, arithmetic
from basalt_compile.targets import TARGETS

STEP = int(os.environ.get("BASALT_FLOAT_STEP", 4099))  # between the bit patterns that are tried
# The function, its meaning in float64, and its bound in ULP.
RELATIVE = {
    "exp": (bc.exp, np.exp, 1.5),
    "log": (bc.log, np.log, 1.5),
    "log1p": (bc.log1p, np.log1p, 2),
    "tanh": (bc.tanh, np.tanh, 1.5),
    "sin": (bc.sin, np.sin, 3),
    "cos": (bc.cos, np.cos, 3),
    "sigmoid": (bc.sigmoid, special.expit, 3),
    "erf": (bc.erf, special.erf, 1.5),
    "softplus": (bc.softplus, lambda x: np.logaddexp(0, x), 3),
    "sqrt": (bc.sqrt, np.sqrt, 0.5),
    "floor": (bc.floor, np.floor, 0),
    "ceil": (bc.ceil, np.ceil, 0),
    "round": (bc.round, np.rint, 0),
    "trunc": (lift(arithmetic.trunc), np.trunc, 0),
}
# The bound is on the error over max(1, |result|).
ABSOLUTE = {
    "normal_cdf": (lift(activations.normal_cdf), special.ndtr, 1.5e-7),
    "gelu_slope": (
        lift(activations.gelu_slope),
        lambda x: special.ndtr(x) + np.clip(x, -40, 40) * stats.norm.pdf(x),
        2.5e-7,
    ),
    "gelu": (bc.gelu, lambda x: np.maximum(x, -40) * special.ndtr(x), 1.5e-7),
}
FUNCTIONS = RELATIVE | ABSOLUTE


@pytest.fixture(params=[*(name for name, target in TARGETS.items() if target.lanes > 1), "plain"])
def compute(request, monkeypatch):
    if request.param == "plain":  # which has no fused multiply-add
        monkeypatch.setenv("CFLAGS", "-DBASALT_PLAIN_C")
    x = bc.input("x", ("n",))
    with program.using(target=TARGETS.get(request.param, TARGETS["portable"])):
        return bc.compile([x], {name: function(x) for name, (function, _, _) in FUNCTIONS.items()})


@np.errstate(all="ignore")
def errors(name, x, got):
    exact = FUNCTIONS[name][1](x.astype(np.float64))
    rounded = exact.astype(np.float32)
    assert np.array_equal(np.isnan(got), np.isnan(exact)), name
    below = np.minimum(np.abs(exact), np.finfo(np.float32).max)
    ulp = np.maximum(np.ldexp(1.0, np.frexp(below)[1] - 24) * (below > 0), 2.0**-149)
    error = np.abs(got - exact) / (ulp if name in RELATIVE else np.maximum(below, 1))
    return np.where(np.isnan(exact) | (np.isinf(rounded) & (got == rounded)), 0, error)


def test_error_bounds(compute):
    worst = dict.fromkeys(FUNCTIONS, 0.0)
    for start in range(0, 2**32, STEP << 18):
        x = np.arange(start, min(start + (STEP << 18), 2**32), STEP).astype(np.uint32).view(np.float32)
        worst = {name: np.maximum(worst[name], errors(name, x, got).max()) for name, got in compute(x).items()}
    print({name: f"{error:.3g}" for name, error in worst.items()})
    assert {name: error for name, error in worst.items() if not error <= FUNCTIONS[name][2]} == {}


def test_special_values(compute):
    x = np.float32([np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-45, -1e-45, 1e-39, -1e-39])
    for name, got in compute(x).items():
        with np.errstate(all="ignore"):
            exact = FUNCTIONS[name][1](x.astype(np.float64)).astype(np.float32)
        np.testing.assert_array_equal(got[:5], exact[:5], name)
        assert errors(name, x, got).max() <= FUNCTIONS[name][2], name
        if name in RELATIVE:
            np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]), name)
