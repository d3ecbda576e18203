"""What has no twin in PyTorch: a user's rule in a file, refused steps, and bad settings."""

import copy
import io

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim


class Lion(optim.Optimizer):
    def __init__(self, params, lr=0.1, betas=(0.9, 0.99), **shared):
        super().__init__(params, {"lr": lr, "betas": betas}, **shared)

    def update(self, parameter, gradient, group):
        (first, second), mean = group["betas"], self.state_for(parameter, "mean")
        direction = bc.sign(first * mean + (1 - first) * gradient)
        return {parameter: parameter - group["lr"] * direction, mean: second * mean + (1 - second) * gradient}


def reloaded(step):
    bc.save(file := io.BytesIO(), step)
    return bc.load(io.BytesIO(file.getvalue()))


def values(step):
    return [node.attrs["variable"].read() for node in step._specification.variables]


def test_a_rule_of_ones_own_trains_saves_and_resumes(tmp_path):
    def make():
        x, w = bc.input("x", (1, 2)), bc.parameter([1.0, -1.0])
        return w, bc.compile([x], (w * x).sum(), optimizer=Lion([w], 0.25))

    w, step = make()
    bc.fit(step, [[[[100, -1]]], [[[-1, 100]]]], epochs=1, checkpoint=tmp_path / "run")
    assert w.numpy().tolist() == [0.5, -1]  # the first one's mean outweighs its second gradient
    twins = [reloaded(step), copy.deepcopy(step), make()[1]]
    bc.fit(twins[-1], [[[[0, 0]]]], epochs=1, checkpoint=tmp_path / "run", resume=True)
    for each in (step, *twins):
        each.optimizer.lr = 0.125
        each([[-1, -1]])
        np.testing.assert_equal(values(each), values(step))


def test_a_refused_call_leaves_sums_and_averages_alone_and_a_file_keeps_them():
    x, net = bc.input("x", (2, 3)), nn.Linear(3, 2)
    members = [optim.Muon([net.weight], accumulation_steps=2), optim.RMSprop([net.bias], accumulation_steps=2)]
    step = bc.compile([x], net(x).tanh().sum(), optimizer=[*members, optim.AveragedModel(net)])
    for _ in range(3):
        step(np.ones((2, 3)))
        before = values(step)
        with pytest.raises(bc.GraphError, match="nothing was updated"):
            step([[np.inf, 0, 0], [0, 0, 0]])  # the loss is finite
        np.testing.assert_equal(values(step), before)
    twin = reloaded(step)
    assert step(np.eye(2, 3)) == twin(np.eye(2, 3))
    np.testing.assert_equal(values(twin), values(step))
    net.load_state_dict(twin.optimizer[2].module.state_dict(), "basalt")
    np.testing.assert_equal(net.state_dict(), step.optimizer[2].module.state_dict())


def test_groups_accumulation_and_averages_work_without_compile():
    net = nn.Linear(1, 1)
    nn.init.zeros_(net.weight)
    optimizer = optim.SGD([{"params": net.weight}, {"params": net.bias, "lr": 2}], 1, accumulation_steps=2)
    average = optim.AveragedModel(net)
    for value in (1, 3, 5, 7):
        optimizer.zero_grad()
        net(bc.constant([[float(value)]])).sum().backward()
        optimizer.step()
        if not optimizer.accumulated:
            average.update_parameters(net)
    assert [x.item() for x in (*net.parameters(), *average.parameters())] == [-8, -4, -5, -3]


def test_loaded_settings_reach_a_step_that_is_compiled():
    w = bc.parameter(1.0)
    step = bc.compile([], w * 1, optimizer=optim.SGD([w], 0.5))
    step.optimizer.load_state_dict(optim.SGD([bc.parameter(1.0)], 0.25, weight_decay=1).state_dict())
    step()
    assert w.item() == 0.5


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda w: optim.SGD([{"params": w}, {"params": w}]), "more than one group"),
        (lambda w: optim.SGD([{"params": w, "learning_rate": 1}]), "write 'lr'"),
        (lambda w: optim.AdamW([{"params": w, "weight_decay": -1}]), "weight_decay"),
        (lambda w: optim.AdamW([{"params": w, "max_grad_norm": 1}]), "for all groups"),
        (lambda w: optim.AdamW(w, fused=True), "leave it out"),
        (lambda w: optim.SGD(w, nesterov=True), "needs a momentum"),
        (lambda w: optim.SGD(w, accumulation_steps=0), "accumulation_steps"),
        (lambda w: optim.Muon(w), r"optimizer=\[muon, adamw\]"),
        (lambda w: optim.Adam(w).param_groups[0].update(eps=1), "is fixed"),
        (lambda w: optim.Adam(w).load_state_dict(optim.Adam([w, bc.parameter(1.0)]).state_dict()), "groups have"),
        (lambda w: optim.OneCycleLR(optim.SGD(w), 1), "total_steps"),
        (lambda w: optim.LinearLR(optim.SGD(w), 0), "start_factor"),
        (lambda w: optim.ReduceLROnPlateau(optim.SGD(w)).step(), "validation_loss"),
        (lambda w: bc.compile([], w.sum(), optimizer=[optim.SGD(w), optim.Adam(w)]), "more than one optimizer"),
        (lambda w: bc.compile([], w.sum(), optimizer=optim.AveragedModel(nn.Linear(1, 1))), "beside one"),
        (lambda w: optim.AveragedModel(bc.Graph([], bc.parameter(1.0, dtype="bfloat16"))), "round to nothing"),
    ],
)
def test_a_bad_setting_is_refused_when_it_is_given(make, cause):
    with pytest.raises(bc.ParameterError, match=cause):
        make(bc.parameter([1.0]))
