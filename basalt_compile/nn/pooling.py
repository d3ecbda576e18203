"""Layers with no weights that shrink or reshape their input."""

from __future__ import annotations

from typing import Any

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend import functions
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import shapes, sizes
from basalt_compile.nn.module import Module
from basalt_compile.ops import windows


class _Pool(Module):
    def __init__(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> None:
        layer = type(self).__name__
        window = windows.as_window(layer, 2, kernel_size, kernel_size if stride is None else stride, dilation)
        for pair, span in zip(windows.as_padding(layer, padding, window, window.spans), window.spans, strict=True):
            if any(isinstance(width, int) and width >= span for width in pair):
                raise ParameterError(f"{layer}: with a padding of {padding}, a window would hold nothing but padding")
        self.kernel_size, self.stride, self.dilation = window.kernel, window.stride, window.dilation
        self.padding, self.ceil_mode = padding, bool(ceil_mode)

    @property
    def _options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "ceil_mode": self.ceil_mode}


class MaxPool2d(_Pool):
    """The largest value in each window of [batch, channels, height, width]. The stride defaults to the kernel size."""

    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *, ceil_mode: bool = False
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return functions.max_pool2d(x, self.kernel_size, dilation=self.dilation, **self._options)


class AvgPool2d(_Pool):
    """The average of each window of [batch, channels, height, width]. The stride defaults to the kernel size."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = bool(count_include_pad)

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return functions.avg_pool2d(x, self.kernel_size, count_include_pad=self.count_include_pad, **self._options)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, inclusive: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = shapes.as_integer(start_dim, "Flatten: start_dim")
        self.end_dim = shapes.as_integer(end_dim, "Flatten: end_dim")

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        first, last = (shapes.as_axis(axis, x.ndim, "Flatten") for axis in (self.start_dim, self.end_dim))
        if first > last:
            raise ShapeError(f"Flatten: start_dim {self.start_dim} comes after end_dim {self.end_dim} in {x.shape}")
        return x.reshape((*x.shape[:first], sizes.product(x.shape[first : last + 1]), *x.shape[last + 1 :]))
