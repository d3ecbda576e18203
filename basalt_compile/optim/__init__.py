"""Optimizers. Their updates are graph ops, so they fuse with the gradients and run in the same C call."""

from basalt_compile.optim.optimizer import Optimizer
from basalt_compile.optim.rules import SGD, Adam, AdamW
from basalt_compile.optim.schedulers import CosineAnnealingLR, StepLR

__all__ = ["SGD", "Adam", "AdamW", "CosineAnnealingLR", "Optimizer", "StepLR"]
