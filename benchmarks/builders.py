"""The layers of the workloads in each framework, each as that framework's users would write it."""

import math

import numpy as np


class Builder:
    """Hands out weights in order: the same numbers in every framework, and the same objects on every pass."""

    def __init__(self):
        self.weights, self.used = [], 0

    def restart(self):
        self.used = 0

    def weight(self, shape, spread, centre=0.0):
        if self.used == len(self.weights):
            draws = np.random.default_rng(self.used).standard_normal(shape, np.float32)
            self.weights.append(self.parameter(draws * np.float32(spread) + np.float32(centre)))
        self.used += 1
        return self.weights[self.used - 1]

    def affine(self, shape, fan_in, width):
        return self.weight(shape, 1 / math.sqrt(fan_in)), self.weight((width,), 0.1)

    def filter(self, channels, width, kernel, groups):
        return self.affine((width, channels // groups, kernel, kernel), channels // groups * kernel**2, width)

    def scale_and_shift(self, width):
        return self.weight((width,), 0.1, 1), self.weight((width,), 0.1)

    def linear(self, x, width):
        weight, bias = self.affine((x.shape[-1], width), x.shape[-1], width)
        return x @ weight + bias

    def embedding(self, tokens, vocabulary, width):
        return self.weight((vocabulary, width), 0.02)[tokens]

    def image(self, x):
        return x

    def spatial_mean(self, x):
        return x.mean((2, 3))

    def flatten(self, x):
        return x.reshape(x.shape[0], -1)


class BasaltBuilder(Builder):
    def __init__(self):
        import basalt_compile as bc

        super().__init__()
        self.bc = bc
        self.parameter, self.relu, self.tanh, self.gelu = bc.parameter, bc.relu, bc.tanh, bc.gelu
        self.mse, self.cross_entropy, self.bce_with_logits = bc.mse, bc.cross_entropy, bc.bce_with_logits

    def conv(self, x, width, kernel, stride=1, groups=1):
        weights = self.filter(x.shape[1], width, kernel, groups)
        return self.bc.conv2d(x, *weights, stride=stride, padding=kernel // 2, groups=groups)

    def max_pool(self, x, kernel, stride, padding):
        return self.bc.max_pool2d(x, kernel, stride=stride, padding=padding)

    def group_norm(self, x, groups):
        return self.bc.group_norm(x, groups, *self.scale_and_shift(x.shape[1]))

    def layer_norm(self, x):
        return self.bc.layer_norm(x, *self.scale_and_shift(x.shape[-1]))

    def causal_attention(self, *qkv):
        return self.bc.attention(*(x.swapaxes(1, 2) for x in qkv), causal=True).swapaxes(1, 2)


class TorchBuilder(Builder):
    def __init__(self):
        import torch

        super().__init__()
        self.torch, self.f = torch, torch.nn.functional
        self.relu, self.tanh, self.gelu = torch.relu, torch.tanh, self.f.gelu
        self.mse, self.bce_with_logits = self.f.mse_loss, self.f.binary_cross_entropy_with_logits

    def parameter(self, array):
        return self.torch.nn.Parameter(self.torch.from_numpy(array))

    def linear(self, x, width):
        weight, bias = self.affine((x.shape[-1], width), x.shape[-1], width)
        return self.f.linear(x, weight.T, bias)

    def embedding(self, tokens, vocabulary, width):
        return self.f.embedding(tokens, self.weight((vocabulary, width), 0.02))

    def conv(self, x, width, kernel, stride=1, groups=1):
        return self.f.conv2d(x, *self.filter(x.shape[1], width, kernel, groups), stride, kernel // 2, 1, groups)

    def max_pool(self, x, kernel, stride, padding):
        return self.f.max_pool2d(x, kernel, stride, padding)

    def group_norm(self, x, groups):
        return self.f.group_norm(x, groups, *self.scale_and_shift(x.shape[1]))

    def layer_norm(self, x):
        return self.f.layer_norm(x, x.shape[-1:], *self.scale_and_shift(x.shape[-1]))

    def causal_attention(self, *qkv):
        return self.f.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2)

    def cross_entropy(self, logits, labels):
        return self.f.cross_entropy(logits.flatten(0, -2), labels.flatten())


class JaxBuilder(Builder):
    """Images are channels-last here, which is what XLA runs fastest on a CPU."""

    def __init__(self):
        import jax

        super().__init__()
        self.jax, self.relu, self.tanh = jax, jax.nn.relu, jax.numpy.tanh

    def parameter(self, array):
        return array

    def embedding(self, tokens, vocabulary, width):
        return self.jax.numpy.take(self.weight((vocabulary, width), 0.02), tokens, 0)

    def gelu(self, x):
        return self.jax.nn.gelu(x, approximate=False)

    def image(self, x):
        return x.transpose(0, 2, 3, 1)

    def spatial_mean(self, x):
        return x.mean((1, 2))

    def flatten(self, x):
        return super().flatten(x.transpose(0, 3, 1, 2))

    def conv(self, x, width, kernel, stride=1, groups=1):
        weight, bias = self.filter(x.shape[-1], width, kernel, groups)
        options = {"dimension_numbers": ("NHWC", "OIHW", "NHWC"), "feature_group_count": groups}
        return self.jax.lax.conv_general_dilated(x, weight, (stride,) * 2, [(kernel // 2,) * 2] * 2, **options) + bias

    def max_pool(self, x, kernel, stride, padding):
        widths = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
        return self.jax.lax.reduce_window(
            x, -np.inf, self.jax.lax.max, (1, kernel, kernel, 1), (1, stride, stride, 1), widths
        )

    def _normalized(self, x, axes, shape):
        gamma, beta = self.scale_and_shift(shape[-1])
        return self.jax.nn.standardize(x, axes, epsilon=1e-5).reshape(shape) * gamma + beta

    def group_norm(self, x, groups):
        return self._normalized(x.reshape(*x.shape[:3], groups, -1), (1, 2, 4), x.shape)

    def layer_norm(self, x):
        return self._normalized(x, -1, x.shape)

    def causal_attention(self, *qkv):
        return self.jax.nn.dot_product_attention(*qkv, is_causal=True)

    def mse(self, pred, target):
        return ((pred - target) ** 2).mean()

    def cross_entropy(self, logits, labels):
        return -self.jax.numpy.take_along_axis(self.jax.nn.log_softmax(logits), labels[..., None], -1).mean()

    def bce_with_logits(self, logits, target):
        return (self.jax.nn.softplus(logits) - target * logits).mean()
