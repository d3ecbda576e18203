"""Every primitive against its NumPy reference and against finite differences."""

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import passes, program
from basalt_compile.graph import walk
from basalt_compile.graph.node import OPS
from basalt_compile.native.toolchain import toolchain
from basalt_compile.ops import reference
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.targets import TARGETS
from tests.differential.checking import faults
from tests.differential.scripts import Build
from tests.ops.cases import CASES, SCALAR_CASES, VECTOR_CASES
from tests.support import needs_program

# Loops, forests, neighbours and what a graph asks about a table have suites of their own.
TESTED_ELSEWHERE = {"loop", "closed_loop", "scan", "step_variable", "step_input", "final", "stacked", "forest"}
TESTED_ELSEWHERE |= {"named_columns", "explained", "given_kind", "nearest"}
TESTED_ELSEWHERE |= {"incoming_gradient", "with_gradient", "no_gradient", "starts_at"}  # with PyTorch's models
TESTED_ELSEWHERE |= {"with_scale"}  # with TensorFlow Lite's
# So have quantised layers, in tests/kernels and tests/differential.
TESTED_ELSEWHERE |= {"quantize", "dequantize", "centred", "nibbles", "round_rows", "round_between", "multiply_add"}
TESTED_ELSEWHERE |= {"narrow", "integer_matmul", "narrow_matmul", "grouped_matmul"}
TESTED_ELSEWHERE |= {"look_up", "multiply_high", "saturate", "widening_multiply"}  # with the fixed-point pass
TESTED_ELSEWHERE |= {"update"}  # with updates in place
SMOOTH = [case for case in CASES if case.dtype == "float32" and not case.special]


def assert_right(scripts, target):
    found = faults(scripts, target)
    assert not found, "\n\n".join(f"{script}\n{fault}" for script, fault in found.items())


def with_gradients(case):
    differentiable = case in SMOOTH and Build(case.script()).outputs[0].dtype.kind == "f"
    return case.script() + "\ngradients(y)" * differentiable


def test_the_cases_cover_every_primitive():
    seen = set()
    for case in CASES:
        build = Build(with_gradients(case))
        inputs = tuple(leaf._node for kind, leaf, _ in build.leaves if kind == "feed")
        computation = Computation(inputs, tuple(output._node for output in build.outputs))
        for stage in (computation, *passes.lower(computation, Options(TARGETS["avx2"]))):
            seen |= {node.op.name for node in walk.ordered(stage.roots)}
    assert sorted(set(OPS) - seen - TESTED_ELSEWHERE) == []


@pytest.mark.parametrize("compiler", ["cc", "clang"])
@pytest.mark.parametrize("target", [*TARGETS, "plain"])
def test_vector_cases(target, compiler, monkeypatch):
    monkeypatch.setenv("CC", needs_program(compiler))
    cases = VECTOR_CASES
    if target == "plain":
        monkeypatch.setenv("CFLAGS", "-DBASALT_PLAIN_C")
        cases = cases[:: 2 if compiler == "clang" else 5]  # gcc takes ten times as long over this form
    assert_right([case.script() for case in cases], "portable" if target == "plain" else target)


@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_scalar_cases(compiler, monkeypatch):
    monkeypatch.setenv("CC", needs_program(compiler))
    assert_right([case.script() for case in SCALAR_CASES], "portable")


@pytest.mark.parametrize("compiler", ["cc", "clang"])
@pytest.mark.parametrize("target", TARGETS)
def test_products_fuse_their_multiply_adds_at_any_vector_width(target, compiler, monkeypatch):
    """A square less itself leaves the rounding error of one term if the other is fused with the sum, and 0 if not."""
    monkeypatch.setenv("CC", needs_program(compiler))
    if not any(toolchain().runs(TARGETS[name]) for name in ("avx2", "neon")):
        pytest.skip("this CPU has no fused multiply-add")
    if toolchain().runs(TARGETS["avx512"]):
        monkeypatch.setenv("CFLAGS", "-mno-avx512f")  # so that one target is wider than the CPU
    v = 1 + 2**-12
    a, b = bc.input("a", (24, 2)), bc.input("b", (2, 76))
    with program.using(target=TARGETS[target]):
        product = bc.compile([a, b], a @ b)
    got = product(np.float32([[v, -v]] * 24), np.full((2, 76), v, np.float32))
    np.testing.assert_array_equal(np.abs(got), 2**-24)


def test_float32_gradients_match_their_references():
    assert_right([with_gradients(case).replace("output(y)\n", "") for case in SMOOTH], "avx2")


def test_gradients_match_finite_differences(rng):
    """In float64, along a random direction and with a random incoming gradient; the forward pass is NumPy's."""
    builds = {
        case: Build(with_gradients(case).replace('"float32"', '"float64"'), prefix=f"g{number}")
        for number, case in enumerate(SMOOTH)
    }
    builds = {case: build for case, build in builds.items() if len(build.outputs) > 1}
    arrays = {leaf: data(0) for build in builds.values() for _, leaf, data in build.leaves}
    inputs = [leaf for build in builds.values() for kind, leaf, _ in build.leaves if kind == "feed"]
    function = bc.compile(inputs, [gradient for build in builds.values() for gradient in build.outputs[1:]])
    gradients, step = iter(function(*map(arrays.get, inputs))), 1e-7
    for case, build in builds.items():
        *operands, incoming = [leaf for kind, leaf, _ in build.leaves if kind != "constant" and leaf.dtype.kind == "f"]
        feeds = {leaf._node: arrays[leaf] for _, leaf, _ in build.leaves}
        for leaf in operands:
            direction, gradient = rng.standard_normal(arrays[leaf].shape), next(gradients)
            above, below = (
                reference.evaluate([build.outputs[0]._node], feeds | {leaf._node: arrays[leaf] + move * direction})[0]
                for move in (step, -step)
            )
            slope = np.sum((above - below) * arrays[incoming]) / (2 * step)
            scale = np.linalg.norm(gradient * direction) + 0.01 * np.linalg.norm(above)
            assert abs(np.sum(gradient * direction) - slope) <= 1e-5 * scale, case


def test_second_derivatives(rng):
    x, direction = bc.input("x", (3, 5), "float64"), rng.standard_normal((3, 5))
    w = bc.constant(rng.standard_normal((5, 4)), "float64")
    losses = [bc.logsumexp(bc.tanh(x @ w)), bc.prod(x), (bc.gelu(x) * bc.softmax(x)).sum(), (x[[0, 0, 2]] ** 3).sum()]
    first = [bc.grad(loss, x) for loss in losses]
    f = bc.compile([x], [bc.stack(first), bc.stack([bc.grad((g * direction).sum(), x) for g in first])])
    at = rng.standard_normal((3, 5))
    at[1, 2] = 0  # where the gradient of a product has a branch of its own
    slopes = (f(at + 1e-6 * direction)[0] - f(at - 1e-6 * direction)[0]) / 2e-6
    np.testing.assert_allclose(f(at)[1], slopes, rtol=1e-5, atol=1e-7)
