"""Multilayer perceptrons, trained by a compiled Adam step."""

# ruff: noqa: N803  (callers pass X by that name, as in scikit-learn)
from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from basalt_compile import optim
from basalt_compile.frontend import functions as fn
from basalt_compile.frontend import leaves
from basalt_compile.frontend.function import Function, compile
from basalt_compile.frontend.tensor import StoredTensor, Tensor
from basalt_compile.graph.dtypes import Array
from basalt_compile.ml import numerics, predictions, validation
from basalt_compile.ml.base import Estimator, ProbabilisticClassifier, Regressor
from basalt_compile.ml.predictions import Methods

Layers = list[tuple[StoredTensor, StoredTensor]]
Loss = Callable[[Tensor, Tensor], Tensor]
AUTOMATIC_BATCH = 200
# Features in one unit, such as pixels, say something by their spread, so scaling keeps differences up to this factor.
LEEWAY = 3
PRIOR_PRECISION = 0.5


def _standardized(x: Array, leeway: float = 1) -> tuple[Array, Array, Array]:
    """The columns as float32 with mean 0 and a deviation within a factor `leeway` of 1; their means and divisors."""
    mean, variance = numerics.moments(x, np.ones(len(x)))
    deviation = np.sqrt(np.where(variance > 0, variance, 1))
    typical = np.median(deviation[variance > 0]) if variance.any() else 1
    deviation = np.clip(typical, deviation / leeway, deviation * leeway)
    return ((x - mean) / deviation).astype(np.float32), mean, deviation


@dataclass(eq=False, repr=False)
class _Perceptron(Estimator):
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _: KW_ONLY
    alpha: float | str = "auto"
    batch_size: int | str = "auto"
    learning_rate_init: float = 3e-3
    max_iter: int = 1000
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    n_iter_no_change: int = 10

    def _layers(self, features: int, outputs: int, random: np.random.Generator) -> Layers:
        given = self.hidden_layer_sizes
        hidden = [
            validation.count(size, "a hidden layer's size") for size in (given if np.iterable(given) else [given])
        ]
        return [
            (
                leaves.parameter(random.uniform(-1, 1, shape) * math.sqrt(6 / sum(shape)), f"layer{index}.weight"),
                leaves.parameter(np.zeros(shape[1]), f"layer{index}.bias"),
            )
            for index, shape in enumerate(itertools.pairwise([features, *hidden, outputs]))
        ]

    def _step(self, layers: Layers, loss: Loss) -> Function:
        activate = predictions.ACTIVATIONS[validation.one_of(self.activation, "activation", predictions.ACTIVATIONS)]
        x = leaves.input("features", ("batch", layers[0][0].shape[0]))
        targets, penalty = leaves.input("targets", ("batch", *layers[-1][1].shape)), leaves.input("penalty", ())
        scores = x
        for index, (weight, bias) in enumerate(layers):
            scores = (activate(scores) if index else scores) @ weight + bias
        total = loss(scores, targets) + penalty / 2 * sum(fn.square(weight).sum() for weight, _ in layers)
        rate = validation.at_least(self.learning_rate_init, "learning_rate_init", 0, strictly=True)
        return compile([x, targets, penalty], total, optimizer=optim.Adam(itertools.chain(*layers), rate))

    def _penalty(self, rows: int, batch_size: int) -> float:
        """The weight decay. By default a fixed prior, which holds a small fit back and fades as rows are added."""
        if self.alpha == "auto":
            return PRIOR_PRECISION / rows
        return validation.at_least(self.alpha, "alpha", 0) / min(batch_size, rows)

    def _train(self, features: Array, targets: Array, loss: Loss) -> None:
        """Train on standardised features, and then fold the standardisation into the first layer."""
        size = AUTOMATIC_BATCH if self.batch_size == "auto" else validation.count(self.batch_size, "batch_size")
        tolerance = validation.at_least(self.tol, "tol", 0)
        patience = validation.count(self.n_iter_no_change, "n_iter_no_change")
        random, shuffle = validation.generator(self.random_state), validation.flag(self.shuffle, "shuffle")
        x, mean, deviation = _standardized(features, LEEWAY)
        layers = self._layers(x.shape[1], targets.shape[1], random)
        step, targets = self._step(layers, loss), targets.astype(np.float32)
        penalty = np.array(self._penalty(len(x), size), np.float32)
        self.loss_curve_: list[float] = []
        best, stalled = math.inf, 0
        for _ in range(validation.count(self.max_iter, "max_iter")):
            order = random.permutation(len(x)) if shuffle else np.arange(len(x))
            batches = (order[start : start + size] for start in range(0, len(x), size))
            self.loss_ = sum(float(step(x[rows], targets[rows], penalty)) * len(rows) for rows in batches) / len(x)
            self.loss_curve_.append(self.loss_)
            best, stalled = min(best, self.loss_), 0 if self.loss_ < best - tolerance else stalled + 1
            if stalled > patience:
                break
        else:
            validation.warn_unconverged(f"the loss of {type(self).__name__} is still falling: raise max_iter")
        self.n_iter_ = len(self.loss_curve_)
        self.coefs_ = [weight.numpy().astype(np.float64) for weight, _ in layers]
        self.intercepts_ = [bias.numpy().astype(np.float64) for _, bias in layers]
        # A constant feature taught its weights nothing, so they must not act on another value later.
        self.coefs_[0] *= (x.any(0) / deviation)[:, None]
        self.intercepts_[0] -= mean @ self.coefs_[0]


class MLPClassifier(_Perceptron, ProbabilisticClassifier):
    """A network that minimises cross-entropy. `max_iter` counts epochs. Features need no scaling."""

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to a label for each row."""
        with self._fitting(X) as x:
            codes = self._encode(y, len(x), fewest=2)
            if len(self.classes_) == 2:
                self._train(x, codes[:, None], fn.bce_with_logits)
            else:
                self._train(x, np.eye(len(self.classes_))[codes], fn.cross_entropy)
        return self

    def _methods(self, x: Tensor) -> Methods:
        return predictions.network_classifier(self, x)


class MLPRegressor(_Perceptron, Regressor):
    """A network that minimises the squared error. `max_iter` counts epochs. Features and targets need no scaling."""

    _several_targets = True

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to one target for each row, or several."""
        with self._fitting(X) as x:
            targets, mean, deviation = _standardized(self._targets(y, len(x)).reshape(len(x), -1))
            self._train(x, targets, lambda scores, wanted: fn.mse(scores, wanted) / 2)
            scale = deviation * targets.any(0)
            self.coefs_[-1], self.intercepts_[-1] = self.coefs_[-1] * scale, self.intercepts_[-1] * scale + mean
        return self

    def _methods(self, x: Tensor) -> Methods:
        return {"predict": predictions.single(predictions.network(self, x))}
