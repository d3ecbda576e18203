"""Layers, and the modules that models are made of."""

from basalt_compile.nn.activations import GELU, ReLU, Sigmoid, SiLU, Tanh
from basalt_compile.nn.attention import MultiheadAttention
from basalt_compile.nn.builder import GraphBuilder
from basalt_compile.nn.containers import Sequential
from basalt_compile.nn.convolution import Conv1d, Conv2d, ConvTranspose2d, DepthwiseSeparableConv2d
from basalt_compile.nn.dropout import Dropout
from basalt_compile.nn.embedding import Embedding
from basalt_compile.nn.linear import Linear
from basalt_compile.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss, SmoothL1Loss
from basalt_compile.nn.module import Module
from basalt_compile.nn.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm
from basalt_compile.nn.pooling import AvgPool2d, Flatten, MaxPool2d
from basalt_compile.nn.recurrent import GRU, LSTM, RNN

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "DepthwiseSeparableConv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GraphBuilder",
    "GroupNorm",
    "L1Loss",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "MultiheadAttention",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Tanh",
]
