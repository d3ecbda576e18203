"""Optimizers. Their updates are graph ops, so they fuse with the gradients and run in the same C call."""

from basalt_compile.optim import lr_scheduler, swa_utils
from basalt_compile.optim.lr_scheduler import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    LRScheduler,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)
from basalt_compile.optim.optimizer import Optimizer
from basalt_compile.optim.rules import SGD, Adam, AdamW, Muon, RMSprop
from basalt_compile.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "AveragedModel",
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "Muon",
    "OneCycleLR",
    "Optimizer",
    "RMSprop",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
    "get_ema_multi_avg_fn",
    "lr_scheduler",
    "swa_utils",
]
