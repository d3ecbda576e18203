"""Layers with no weights that resize or reshape their input. A pool's stride defaults to its kernel size."""

from __future__ import annotations

from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import functions
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.graph import shapes
from basalt_compile.graph.node import Node
from basalt_compile.nn.module import Module
from basalt_compile.ops import convolution, pooling, resizing, windows


@lift
def _pooled(layer: str, x: Node, pool: Any, kernel: tuple[int, ...], **options: Any) -> Any:
    return pool(convolution.check_sides(layer, x, len(kernel)), kernel, **options)


class _Pool(Module):
    _rank: int

    def __init__(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> None:
        layer = type(self).__name__
        window = windows.as_window(layer, self._rank, kernel_size, kernel_size if stride is None else stride, dilation)
        for pair, span in zip(windows.as_padding(layer, padding, window, window.spans), window.spans, strict=True):
            if any(isinstance(width, int) and width >= span for width in pair):
                raise ParameterError(f"{layer}: with a padding of {padding}, a window would hold nothing but padding")
        self.kernel_size, self.stride, self.dilation = window.kernel, window.stride, window.dilation
        self.padding, self.ceil_mode = padding, bool(ceil_mode)

    def _apply(self, x: Tensor, pool: Any, **own: Any) -> Any:
        options = {"stride": self.stride, "padding": self.padding, "ceil_mode": self.ceil_mode}
        return _pooled(type(self).__name__, x, pool, self.kernel_size, **options, **own)


class _MaxPool(_Pool):
    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *, ceil_mode: bool = False
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return self._apply(x, pooling.max_pool, dilation=self.dilation)


class _AvgPool(_Pool):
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
        return self._apply(x, pooling.avg_pool, count_include_pad=self.count_include_pad)


class MaxPool1d(_MaxPool):
    """The largest value in each window of [batch, channels, length]."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The largest value in each window of [batch, channels, height, width]."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The largest value in each window of [batch, channels, depth, height, width]."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """The average of each window of [batch, channels, length]."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The average of each window of [batch, channels, height, width]."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """The average of each window of [batch, channels, depth, height, width]."""

    _rank = 3


@lift
def _adaptive_pool(layer: str, x: Node, output_size: Any, rank: int, largest: bool) -> Any:
    sides = pooling.adaptive_sides(layer, x, output_size, rank)
    return pooling.adaptive_max_pool(x, sides) if largest else pooling.adaptive_avg_pool(x, sides)


class _AdaptiveAvgPool(Module):
    _rank: int

    def __init__(self, output_size: Any) -> None:
        pooling.output_sides(type(self).__name__, output_size, self._rank)
        self.output_size = output_size

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return _adaptive_pool(type(self).__name__, x, self.output_size, self._rank, False)


class _AdaptiveMaxPool(Module):
    _rank: int

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        pooling.output_sides(type(self).__name__, output_size, self._rank)
        self.output_size, self.return_indices = output_size, bool(return_indices)

    def forward(self, x: Tensor) -> Any:
        """The maxima, and with `return_indices` their places too."""
        values, places = _adaptive_pool(type(self).__name__, x, self.output_size, self._rank, True)
        return (values, places) if self.return_indices else values


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """The average of each of `output_size` bins of [batch, channels, length]."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """The average of each of `output_size` bins of [batch, channels, height, width]."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """The average of each of `output_size` bins of [batch, channels, depth, height, width]."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """The largest value of each of `output_size` bins of [batch, channels, length]."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """The largest value of each of `output_size` bins of [batch, channels, height, width]."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """The largest value of each of `output_size` bins of [batch, channels, depth, height, width]."""

    _rank = 3


class Upsample(Module):
    """`interpolate`, as a layer."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        resizing.check_options(size, scale_factor, mode, align_corners, False)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Tensor) -> Any:
        """Apply the layer."""
        return functions.interpolate(
            x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, inclusive: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = shapes.as_integer(start_dim, "Flatten: start_dim")
        self.end_dim = shapes.as_integer(end_dim, "Flatten: end_dim")

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        return x.flatten(self.start_dim, self.end_dim)
