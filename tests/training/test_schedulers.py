import math

import pytest

import basalt_compile as bc
from basalt_compile import optim
from basalt_compile.native import cache


@pytest.mark.parametrize(
    ("kind", "arguments", "rates"),
    [
        (optim.StepLR, (2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
        (optim.CosineAnnealingLR, (3, 0.2), [1, 0.8, 0.4]),
        (lambda optimizer: optim.CosineAnnealingLR(optimizer, t_max=3, eta_min=0.2), (), [1, 0.8, 0.4, 0.2, 0.2]),
    ],
)
def test_each_step_takes_the_scheduled_rate_and_compiles_nothing(kind, arguments, rates, monkeypatch):
    w = bc.parameter(0.0)
    step = bc.compile([], w * 1, optimizer=optim.SGD([w], 1))
    scheduler = kind(step.optimizer, *arguments)
    monkeypatch.setattr(cache, "build", lambda *arguments: pytest.fail("it compiled"))
    for rate in rates:
        assert step() - w.numpy() == pytest.approx(rate, rel=1e-5)
        scheduler.step()


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        (optim.CosineAnnealingLR, (0,), "t_max"),
        (optim.CosineAnnealingLR, (math.inf,), "t_max"),
        (optim.CosineAnnealingLR, (5, -1), "eta_min"),
        (optim.StepLR, (0, 0.5), "step_size"),
        (optim.StepLR, (1, 0), "gamma"),
        (optim.StepLR, (1, math.nan), "gamma"),
    ],
)
def test_a_bad_schedule_names_its_cause(kind, arguments, cause):
    optimizer = optim.SGD([bc.parameter(0.0)], 0.5)
    with pytest.raises(bc.ParameterError, match=cause):
        kind(optimizer, *arguments)
    assert optimizer.lr == 0.5
