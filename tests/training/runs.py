"""A run with all that a checkpoint must hold. `python -m tests.training.runs PATH` is killed in its second epoch."""

import signal
import sys

import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim

X = np.random.default_rng(0).standard_normal((23, 3))
Y = np.sin(X[:, :1])
FIRST_IS_BEST = {"keep_best": True, "monitor": "loss", "mode": "max"}


class Signalling(optim.LRScheduler):
    """It sends the process a signal just after a step, before `fit` has done with that."""

    _unsaved = ("optimizer", "plan")

    def __init__(self, optimizer, plan):
        self.plan = plan
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch in self.plan:
            signal.raise_signal(self.plan[self.last_epoch])
        return [group["lr"] for group in self.optimizer.param_groups]


def run(signals=(), data=(X, Y), seed=0, **options):
    """The history, and the bytes of all that was trained."""
    bc.seed(seed)
    x, y = bc.input("x", ("batch", 3)), bc.input("y", ("batch", 1))
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    optimizer = optim.AdamW([{"params": net[:2].parameters()}, {"params": net[3].parameters()}], accumulation_steps=2)
    schedulers = [optim.OneCycleLR(optimizer, [0.5, 0.3], 15), Signalling(optimizer, dict(signals))]
    average, error = optim.AveragedModel(net, multi_avg_fn=optim.get_ema_multi_avg_fn(0.5)), net(x) - y
    step = bc.compile([x, y], [(error**2).mean(), abs(error).mean()], optimizer=[optimizer, average])
    settings = {"epochs": 4, "batch_size": 5, "validate": (X, Y), "scheduler_interval": "batch"}
    history = bc.fit(step, data, **{"scheduler": schedulers, **settings, **options})
    trained = [node.attrs["variable"].read().tobytes() for node in step._specification.variables]
    return history, trained


if __name__ == "__main__":
    run({5: signal.SIGKILL}, checkpoint=sys.argv[1], checkpoint_every=3, resume=True, **FIRST_IS_BEST)
