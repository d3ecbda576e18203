"""Layers, and the modules that models are made of."""

from basalt_compile.nn.activations import GELU, ReLU, Sigmoid, SiLU, Tanh
from basalt_compile.nn.containers import Sequential
from basalt_compile.nn.linear import Linear
from basalt_compile.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss, SmoothL1Loss
from basalt_compile.nn.module import Module

__all__ = [
    "GELU",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "L1Loss",
    "Linear",
    "MSELoss",
    "Module",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Tanh",
]
