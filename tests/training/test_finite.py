"""A step writes only finite values, and one that is refused changes nothing."""

import contextlib
import runpy
import subprocess

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim, program
from basalt_compile.ops.contraction import CONTRACT
from basalt_compile.optim import bounds

WIDE = 96  # a weight of this side is large enough to be bounded by its gradient's operands


def everything(step):
    return [node.attrs["variable"].read() for node in step._specification.variables]


@contextlib.contextmanager
def refused(read, match="nothing was updated", error=bc.GraphError):
    before = read()
    with pytest.raises(error, match=match):
        yield
    for old, new in zip(before, read(), strict=True):
        np.testing.assert_array_equal(old, new)


def steered(weight, make, forward=lambda x, weight: x @ weight, dtype="float32", rows=(WIDE,)):
    """A step whose loss is always 0, and in which the result's gradient is the second input."""
    x, slope = bc.input("x", ("n", *rows), dtype), bc.input("slope", ("n", WIDE))
    y = forward(x, weight)
    return bc.compile([x, slope], ((y - bc.stop_gradient(y)) * slope).sum(), optimizer=make([weight]))


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "momentum": lambda p: optim.SGD(p, 0.1, momentum=0.99, weight_decay=0.1),
    "adam": lambda p: optim.Adam(p, weight_decay=0.1),
    "adamw": optim.AdamW,
    "clipped": lambda p: optim.AdamW(p, max_grad_norm=1),
    "no eps": lambda p: optim.Adam(p, eps=0),
    "short memory": lambda p: optim.Adam(p, betas=(0.9, 0)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_of_any_size_is_finite_or_changes_nothing(name, rng):
    weight = bc.parameter(rng.normal(size=(WIDE, WIDE)))
    step = steered(weight, OPTIMIZERS[name])
    x, slope = rng.normal(size=(2, 8, WIDE))
    for size in (1, 1e-30, 1e7):
        step(x * size, slope * size)
    step(x[:0], slope[:0])
    weight.assign(rng.normal(size=(WIDE, WIDE)))  # or else the loss may overflow too
    with refused(lambda: everything(step), "gradient is not finite"):
        step(x * 1e20, slope * 1e20)
    outcomes = set()
    for size, lr in 10 ** rng.uniform([-25, -5], [19.5, 39], (300, 2)):
        weight.assign(rng.normal(size=(WIDE, WIDE)) * rng.choice([1, 1e25]))
        step.optimizer._state["lr"].assign(min(lr, 3e38) if rng.random() < 0.5 else 1e-3)
        before = everything(step)
        try:
            step(x * size, slope * size)
            outcomes.add("taken")
            assert all(np.isfinite(value).all() for value in everything(step))
        except bc.GraphError:
            outcomes.add("refused")
            assert all(map(np.array_equal, before, everything(step)))
    assert len(outcomes) == 2


def test_adam_without_eps_refuses_only_zero_over_zero(rng):
    step = steered(bc.parameter(np.ones((WIDE, WIDE)), "w"), OPTIMIZERS["no eps"])
    x, slope = rng.normal(size=(2, 8, WIDE))
    with refused(lambda: everything(step), "next value of w"):
        step(x * (np.arange(WIDE) != 5), slope)
    step(x, slope)


def test_float16_weights_are_not_stepped_past_their_range():
    weight = bc.parameter([65000.0, 1], "w", "float16")
    step = bc.compile([], -weight.astype("float32").sum(), optimizer=optim.SGD([weight], 300))
    step()
    with refused(lambda: everything(step), "next value of w"):
        step()


def test_scattered_gradients_that_overflow_only_together_are_refused():
    table = bc.parameter(np.zeros((1000, WIDE)))
    step = steered(table, lambda p: optim.SGD(p, 1e-30), lambda x, table: table[x], "int64", ())
    step([3, 3], np.full((2, WIDE), 1e30))
    with refused(lambda: everything(step), "gradient is not finite"):
        step([3] * 8, np.full((8, WIDE), 5e37))


def test_a_large_weight_is_still_updated_in_the_product_that_gives_its_gradient():
    step = steered(bc.parameter(np.ones((WIDE, WIDE))), optim.AdamW)
    schedule = program.generate(step._specification.computation, program.current_options()).run.schedule
    whole = [
        group
        for phase in schedule.phases
        for group in phase
        if any(member.node.count == WIDE * WIDE and member.node.op.name == "subtract" for member in group.members)
    ]
    assert [(group.contraction is not None, len(group.stored)) for group in whole] == [(True, 3)]


def test_bounds_are_above_the_gradients_and_near_them(rng):
    def draw(*shape):
        return bc.constant(rng.normal(size=shape))

    weight, table, taps = (bc.parameter(rng.normal(size=s)) for s in [(WIDE, WIDE), (500, WIDE), (64, 16, 3, 3)])
    losses = {
        "tied": (weight, (draw(4, WIDE) @ weight @ weight.T * draw(4, WIDE)).sum() + (weight**2).sum()),
        "rows": (table, (table[rng.integers(0, 9, (3, 5))] * draw(3, 5, WIDE)).sum()),
        "filter": (taps, (bc.conv2d(draw(1, 16, 5, 5), taps, padding=1) * draw(1, 64, 5, 5)).sum()),
    }
    outputs = []
    for wrt, loss in losses.values():
        gradient = bc.grad(loss, wrt)
        bound = bounds.largest([gradient._node], gradient.dtype)
        assert not any(node.op is CONTRACT and node.count == wrt.size for node in bc.graph.walk.ordered([bound]))
        outputs += [bc.Tensor(bound), abs(gradient).max()]
    bound, actual = np.reshape(bc.compile([], outputs)(), (-1, 2)).T
    assert ((actual <= bound) & (bound < 30 * actual)).all()


def test_a_running_variance_that_overflows_refuses_the_step(rng):
    norm, x = nn.BatchNorm1d(3), bc.input("x", ("n", 3))
    data = rng.normal(size=(8, 3))
    for options in ({"optimizer": optim.SGD(norm.parameters(), 0.1)}, {"training": True}):
        step = bc.compile([x], nn.Dropout()(norm(x)).mean(), **options)
        step(data)
        with refused(lambda step=step: everything(step), "running_var"):
            step((data - data.mean(0)) * 1e20)


def test_reading_a_layer_never_spoils_its_statistics(rng):
    net, data = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)), rng.normal(size=(8, 3))
    before = net.state_dict()
    with refused(lambda: net.state_dict().values(), "running_var"):
        net(bc.constant((data - data.mean(0)) * 1e20)).numpy()
    assert np.isnan(net(bc.constant(data * np.nan)).numpy()).all()
    assert all(np.array_equal(value, before[name]) for name, value in net.state_dict().items())


def test_a_step_from_stored_gradients_is_checked_alike():
    weight = bc.parameter([1.0, 2.0])
    optimizer = optim.Adam([weight])
    weight.grad = [1e15, 1]
    optimizer.step()
    for gradient in (np.nan, np.inf, 1e25):
        weight.grad = [1, gradient]
        with refused(lambda: [weight.numpy(), *(slot.numpy() for slot in optimizer._state.values())]):
            optimizer.step()


def test_a_step_written_as_updates_is_checked_too():
    weight, least, x = bc.parameter([1.0], "w"), bc.state([np.inf, np.inf]), bc.input("x", (1,))
    loss = bc.sqrt(abs(weight - x)).sum()
    updates = {weight: weight - bc.grad(loss, weight), least: bc.minimum(least, bc.stack([loss, np.inf]))}
    step = bc.compile([x], loss, updates=updates)
    with refused(lambda: everything(step), "next value of w"):
        step([1])
    step([2])


def test_fit_keeps_the_last_sound_checkpoint(rng, tmp_path):
    net, a, b = nn.Linear(4, 4), bc.input("a", ("n", 4)), bc.input("b", ("n", 4))
    distance = bc.sqrt(((net(a) - net(b)) ** 2).sum(-1)).mean()
    step, path = bc.compile([a, b], distance, optimizer=optim.AdamW(net.parameters())), tmp_path / "step.basalt"
    left, right = rng.normal(size=(2, 8, 4))
    bc.fit(step, (left, right), epochs=1, batch_size=8, checkpoint=path)
    with refused(lambda: [*everything(step), path.read_bytes()], "gradient is not finite"):
        bc.fit(step, (left, left), epochs=1, batch_size=8, checkpoint=path)
    with refused(lambda: [path.read_bytes()], "bias is not finite"):
        bc.fit(
            step, (left, right), epochs=1, batch_size=8, checkpoint=path, validate=lambda: net.bias.assign([np.nan] * 4)
        )


def test_an_exported_step_refuses_alike(rng, tmp_path):
    step = steered(bc.parameter(np.ones((WIDE, WIDE))), optim.AdamW)
    step.export(tmp_path, name="net", max_dims={"n": 8})
    subprocess.run(["cc", "-shared", "-fPIC", "net.c", "-lm", "-o", "libnet.so"], cwd=tmp_path, check=True)
    model, (x, slope) = runpy.run_path(str(tmp_path / "net.py"))["Model"](), rng.normal(size=(2, 8, WIDE))

    def state():
        model.save_state(tmp_path / "state.bin")
        return [np.fromfile(tmp_path / "state.bin", np.uint8)]

    model.run(x, slope)
    with refused(state, "not finite", Exception):
        model.run(x * 1e12, slope * 1e12)


def test_a_value_that_its_state_cannot_hold_is_refused():
    count, half = bc.state(0, "count", "int32"), bc.state(0, "half", "float16")
    n, x = bc.input("n", (), "int64"), bc.input("x", ())
    step = bc.compile([n, x], [], updates={count: count + n, half: x})
    step(2**31 - 1, np.inf)
    for name, feeds in {"count": (1, 0), "half": (0, 1e5)}.items():
        with refused(lambda: everything(step), f"{name} is .* cannot hold", bc.ParameterError):
            step(*feeds)
    for write in (half.assign, lambda value: bc.compile([], [], updates={half: value})):
        with pytest.raises(bc.ParameterError, match="cannot hold 100000"):
            write(1e5)
