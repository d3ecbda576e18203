"""How many kernels fusion leaves, and that the memory plan never lets live buffers overlap."""

import itertools

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import passes
from basalt_compile.graph import sizes
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.schedule import schedule
from basalt_compile.schedule.memory import ALIGNMENT, Temporary
from basalt_compile.targets import TARGETS
from tests.differential.drawing import draw_scripts
from tests.differential.scripts import Build


def scheduled(inputs, outputs, updates=()):
    options = Options(TARGETS["avx2"])
    nodes = [tuple(tensor._node for tensor in tensors) for tensors in (inputs, outputs, *updates)]
    return schedule(passes.lower(Computation(nodes[0], nodes[1], tuple(nodes[2:])), options)[1], options)


@pytest.mark.parametrize(
    ("expression", "kernels"),
    [
        ("bc.tanh(x * 2 + b) * bc.exp(-x)", 1),
        ("(x[:, ::2].T + 1).sum(0)", 1),
        ("bc.relu(x @ w + b)", 1),
        ("x + bc.gelu(x @ w + b)", 1),
        ("bc.relu(bc.relu(x @ w + b) @ w.T + b)", 2),
        ("bc.softmax(x)", 1),
        ("bc.log_softmax(x * 2)", 1),
        ("bc.layer_norm(x, b, b)", 1),
        ("x.argmax(1)", 1),
        ("bc.grad((bc.softmax(x) * b).sum(), x)", 1),
        ("bc.grad((bc.layer_norm(x, b, b) * x).sum(), x)", 1),
        ("bc.concatenate([bc.exp(x), x + 1], 1)", 2),
        (
            "bc.relu(bc.conv2d(x.reshape(-1, 4, 4, 4), w[:4].reshape(16, 4, 2, 2), b[:16])).transpose(0, 2, 3, 1)",
            1,
        ),
    ],
)
def test_kernel_counts(expression, kernels):
    x, w, b = bc.input("x", ("batch", 64)), bc.parameter(np.ones((64, 64))), bc.parameter(np.ones(64))
    plan = scheduled([x], [eval(expression, {"bc": bc, "x": x, "w": w, "b": b})])
    assert sum(map(len, plan.phases)) == kernels


def test_an_update_is_fused_into_the_product_that_gives_its_gradient():
    x, w = bc.input("x", ("batch", 64)), bc.parameter(np.ones((64, 64)))
    plan = scheduled([x], [], [(w, w - 0.1 * bc.grad(bc.tanh(x @ w).sum(), w))])
    assert [group.contraction is not None for phase in plan.phases for group in phase] == [True, True]


def test_a_chain_of_layers_needs_two_buffers():
    y = x = bc.input("x", ("batch", 64))
    for _ in range(10):
        y = bc.relu(y @ bc.parameter(np.ones((64, 64))))
    assert scheduled([x], [y]).memory.workspace_bytes({"batch": 100}) == 2 * 100 * 64 * 4


def test_live_buffers_never_overlap():
    """Lifetimes are worked out here from what each kernel reads and writes, not taken from the plan."""
    builds = [Build(script, prefix=f"g{number}") for number, script in enumerate(draw_scripts(0, 60))]
    inputs = [leaf for build in builds for kind, leaf, _ in build.leaves if kind == "feed"]
    updates = [pair for build in builds for pair in build.updates.items()]
    plan = scheduled(inputs, [y for build in builds for y in build.outputs], updates)
    uses = {}
    for index, phase in enumerate(plan.phases):
        for group in phase:
            for node in [access.source for access in group.loads()] + [member.node for member in group.stored]:
                if isinstance(plan.home_of(node), Temporary):
                    uses.setdefault(node, []).append((index, group))
    assert len(uses) > 50
    first, second = ({name: size for build in builds for name, size in build.dims(call).items()} for call in (0, 1))
    for given in (first, second, dict.fromkeys(first, 1001)):
        dims = given | dict.fromkeys((finding.name for finding in plan.computation.found), max(given.values()))
        starts = plan.memory.offsets(lambda size, dims=dims: sizes.evaluate(size, dims))
        start = {node: starts[plan.home_of(node)] for node in uses}
        end = {node: start[node] + sizes.evaluate(node.count, dims) * node.dtype.itemsize for node in uses}
        assert max(end.values()) <= plan.memory.workspace_bytes(dims)
        assert all(offset % ALIGNMENT == 0 for offset in start.values())
        for old, new in itertools.combinations(uses, 2):
            if max(start[old], start[new]) < min(end[old], end[new]):
                born, writer = uses[new][0]
                in_place = (start[old], end[old]) == (start[new], end[new])
                assert all(at < born or (in_place and by is writer) for at, by in uses[old]), (old, new)
