"""Convolution layers, on [batch, channels, sides...]."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import functions
from basalt_compile.frontend.leaves import parameter
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph.node import Node
from basalt_compile.nn.arguments import positive
from basalt_compile.nn.linear import uniform_weight
from basalt_compile.nn.module import Module
from basalt_compile.ops import convolution, slicing, windows


@lift
def _padded(layer: str, x: Node, kernel: Any, stride: Any, dilation: Any, padding: Any, mode: str) -> Node:
    window = windows.as_window(layer, len(kernel), kernel, stride, dilation)
    widths = windows.as_padding(layer, padding, window, convolution.check_sides(layer, x, len(kernel)).shape[2:])
    return slicing.pad(x, [(0, 0), (0, 0), *widths], slicing.TORCH_MODES[mode])


class _Convolution(Module):
    _rank = 2
    _transposed = False
    padding_mode = "zeros"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        layer = type(self).__name__
        if padding_mode not in slicing.TORCH_MODES:
            raise ParameterError(f"{layer}: padding_mode is {', '.join(slicing.TORCH_MODES)}, not {padding_mode!r}")
        self.in_channels = positive(in_channels, f"{layer}: in_channels")
        self.out_channels = positive(out_channels, f"{layer}: out_channels")
        self.groups = positive(groups, f"{layer}: groups")
        for name, channels in (("in_channels", self.in_channels), ("out_channels", self.out_channels)):
            if channels % self.groups:
                raise ParameterError(f"{layer}: {groups} groups do not divide the {channels} {name}")
        window = windows.as_window(layer, self._rank, kernel_size, stride, dilation)
        windows.as_padding(layer, padding, window, window.spans)
        self.kernel_size, self.stride, self.dilation = window.kernel, window.stride, window.dilation
        self.padding, self.padding_mode = padding, padding_mode
        whole, grouped = (self.out_channels, self.in_channels)[:: -1 if self._transposed else 1]
        taps, share = math.prod(window.kernel), grouped // self.groups
        self.weight = uniform_weight((whole, share, *window.kernel), share * taps, whole * taps)
        self.bias = parameter(np.zeros(self.out_channels)) if bias else None

    @property
    def _options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}

    def _convolved(self, function: Any, x: Tensor) -> Any:
        if self.padding_mode == "zeros":
            return function(x, self.weight, self.bias, **self._options)
        x = _padded(
            type(self).__name__, x, self.kernel_size, self.stride, self.dilation, self.padding, self.padding_mode
        )
        return function(x, self.weight, self.bias, **self._options | {"padding": 0})


class Conv1d(_Convolution):
    """A convolution of [batch, in_channels, length], with a weight of [out_channels, in_channels / groups, taps]."""

    _rank = 1

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return self._convolved(functions.conv1d, x)


class Conv2d(_Convolution):
    """A convolution of images, with a weight of [out_channels, in_channels / groups, kh, kw].

    `padding` is "same", "valid", a number, or for each axis a number or a pair (before, after).
    """

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return self._convolved(functions.conv2d, x)


class Conv3d(_Convolution):
    """A convolution of volumes, with a weight of [out_channels, in_channels / groups, kd, kh, kw]."""

    _rank = 3

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return self._convolved(functions.conv3d, x)


class ConvTranspose2d(_Convolution):
    """The adjoint of `Conv2d`, with a weight of [in_channels, out_channels / groups, kh, kw]."""

    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
    ) -> None:
        if isinstance(padding, str) or isinstance(output_padding, str):
            raise ParameterError("ConvTranspose2d: give padding and output_padding as numbers")
        window = windows.as_window("ConvTranspose2d", self._rank, kernel_size, stride, dilation)
        windows.as_padding("ConvTranspose2d: output_padding", output_padding, window, ())
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = output_padding

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return functions.conv_transpose2d(
            x, self.weight, self.bias, output_padding=self.output_padding, **self._options
        )


class DepthwiseSeparableConv2d(Module):
    """A depthwise convolution with no bias, which takes the stride and padding, then a 1×1 convolution with one."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any, stride: Any = 1, padding: Any = 0
    ) -> None:
        positive(in_channels, "DepthwiseSeparableConv2d: in_channels")
        positive(out_channels, "DepthwiseSeparableConv2d: out_channels")
        self.depthwise = Conv2d(in_channels, in_channels, kernel_size, stride, padding, groups=in_channels, bias=False)
        self.pointwise = Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return self.pointwise(self.depthwise(x))
