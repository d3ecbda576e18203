"""`Basalt`: a context as users see it, and a thin facade over tensors, layers and optimizers."""

from __future__ import annotations

import contextlib
import enum
import importlib
import inspect
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from basalt_compile import nn, optim
from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend import leaves
from basalt_compile.frontend.eager import evaluation, values
from basalt_compile.frontend.tensor import StoredTensor, Tensor
from basalt_compile.graph import dtypes, shapes
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import MAX_RANK, MAX_TENSOR_BYTES
from basalt_compile.native.context import Context, common_context
from basalt_compile.native.variable import Variable
from basalt_compile.ops.random import GOLDEN_GAMMA
from basalt_compile.optim.clipping import clip_grad_norm

if TYPE_CHECKING:
    from basalt_compile.metrics import Snapshot

__all__ = ["Activation", "Basalt", "OptimizerKind"]

Made = TypeVar("Made")


class Activation(enum.StrEnum):
    """The kinds of activation. `Basalt.activation` refuses the last two, which are not elementwise layers."""

    RELU = enum.auto()
    GELU = enum.auto()
    SILU = enum.auto()
    SIGMOID = enum.auto()
    TANH = enum.auto()
    SOFTMAX = enum.auto()
    NONE = enum.auto()


class OptimizerKind(enum.StrEnum):
    """The kinds of optimizer."""

    SGD = enum.auto()
    ADAM = enum.auto()
    ADAMW = enum.auto()


_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
_OPTIMIZERS = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW}


def _chosen(kind: Any, choices: dict[str, Any], what: str, advice: str = "") -> Any:
    if not isinstance(kind, str) or kind.lower() not in choices:
        raise ParameterError(f"{what} must be one of {', '.join(choices)}, not {str(kind)!r}{advice}")
    return choices[kind.lower()]


def _fixed_shape(given: Any) -> Any:
    """A shape of numbers, from one size or several, or from a tuple that holds just those."""
    nested = isinstance(given, tuple) and len(given) == 1 and isinstance(given[0], Iterable)
    shape: Any = shapes.as_shape(given[0] if nested else given)
    if not shapes.is_static(shape):
        raise ShapeError(f"a tensor with data needs a shape of numbers, not {shape}: only an input has named sizes")
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_TENSOR_BYTES:
        raise ShapeError(f"the shape {shape} is over the limit of {MAX_RANK} axes and 2**47 bytes")
    return shape


def _shaped(data: Any, shape: Any, dtype: Any) -> Array:
    array = dtypes.to_array(data, dtype)
    if shape is None:
        return array
    if math.prod(wanted := _fixed_shape(shape)) != array.size:
        raise ShapeError(f"the data has {array.size} elements, which do not fill the shape {wanted}")
    return array.reshape(wanted)


class Stats(NamedTuple):
    """What a context holds."""

    live_tensors: int
    live_bytes: int
    graph_nodes: int


class RecordedGraph:
    """The operations that a context has recorded for `backward`. Each is dropped with the last tensor that needs it."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def size(self) -> int:
        """The number of operations."""
        self._context.check_open()
        return len(values.tape_of(self._context).values)

    def clear(self) -> None:
        """Forget them. Their tensors can still be read, but gradients no longer flow through them."""
        self._context.check_open()
        values.tape_of(self._context).values = weakref.WeakSet()

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, for a loss of this context."""
        self._context.check_open()
        if not isinstance(loss, Tensor):
            raise ParameterError(f"backward takes a tensor, not {type(loss).__name__}")
        common_context([self._context, loss._context])
        loss.backward()


def _in_context(make: Callable[..., Made]) -> Callable[..., Made]:
    """A method that calls `make` in its object's context, which every argument must belong to."""

    def method(self: Basalt, /, *args: Any, **kwargs: Any) -> Made:
        with self._context.as_current():
            made = make(*args, **kwargs)
        self._check_owned(made)
        return made

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(method)["__signature__"] = inspect.Signature([own, *inspect.signature(make).parameters.values()])
    method.__doc__ = make.__doc__
    return method


def _sgd(
    params: Iterable[StoredTensor],
    lr: float,
    momentum: float = 0,
    weight_decay: float = 0,
    *,
    max_grad_norm: float | None = None,
) -> optim.SGD:
    """Stochastic gradient descent, with momentum. Weight decay is added to the gradient."""
    return optim.SGD(params, lr, momentum, weight_decay=weight_decay, max_grad_norm=max_grad_norm)


def _cosine_annealing_lr(optimizer: optim.Optimizer, t_max: float, eta_min: float = 0) -> optim.CosineAnnealingLR:
    """Half a cosine from the base rate down to `eta_min` over `t_max` steps, and `eta_min` from then on."""
    return optim.CosineAnnealingLR(optimizer, t_max=t_max, eta_min=eta_min)


class Basalt:
    """Owns native memory, a thread pool and a stream of seeds. Inside its `with` block it is the current context."""

    def __init__(self, threads: int = 0, *, seed: int = GOLDEN_GAMMA, memory_limit: int | None = None) -> None:
        self._context = Context(threads, seed, memory_limit)
        self._blocks: dict[int, list[contextlib.ExitStack]] = {}  # by thread
        self._forget_programs = weakref.finalize(self, evaluation.PROGRAMS.forget, self._context)

    @property
    def threads(self) -> int:
        """The number of threads, as it was given; 0 means the CPUs that the process may use."""
        return self._context.threads

    def close(self) -> None:
        """Wait for running calls, and free everything. Closing twice is harmless."""
        self._context.close()
        self._forget_programs()

    def __enter__(self) -> Self:
        block = contextlib.ExitStack()
        block.enter_context(self._context.as_current())
        self._blocks.setdefault(threading.get_ident(), []).append(block)
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks[threading.get_ident()].pop().close()
        if not any(self._blocks.copy().values()):
            self.close()

    def __repr__(self) -> str:
        return f"Basalt(threads={self.threads}{', closed' if self._context.closed else ''})"

    def context(self) -> Context:
        """The native context: `.threads`, `.memory_limit`, `.closed`, `.next_seed()` and `.close()`."""
        self._context.check_open()
        return self._context

    def graph(self) -> RecordedGraph:
        """What has been recorded for `backward`."""
        return RecordedGraph(self.context())

    def clear_graph(self) -> None:
        """`graph().clear()`."""
        self.graph().clear()

    def stats(self) -> Stats:
        """The live tensors, their bytes with those of workspaces, and the size of `graph()`."""
        usage = self.context().usage()
        return Stats(usage.live_tensors, usage.live_bytes, self.graph().size())

    def metrics(self) -> Snapshot:
        """The process's operator timings, with this context's memory."""
        from basalt_compile import metrics

        return metrics.snapshot(self)

    def _data(self, shape: Any, dtype: DType, fill: Callable[[], Array]) -> Tensor:
        # The elements stay in NumPy's memory, where C reads them in place. A buffer that is never touched, and so takes
        # no pages, holds their share of the context's limit.
        holder = Variable(self._context, shape, dtype)
        value = values.data(fill())
        value.holder = holder
        return Tensor(None, self._context, value)

    def tensor(self, data: Any, shape: Any = None, *, dtype: Any = None) -> Tensor:
        """A copy of some data, in its own shape or another. Without a dtype, floating-point data becomes float32."""
        array = _shaped(data, shape, dtype)
        return self._data(array.shape, array.dtype, array.copy)

    def zeros(self, *shape: Any) -> Tensor:
        """A float32 tensor of zeros."""
        wanted = _fixed_shape(shape)
        return self._data(wanted, dtypes.FLOAT32, lambda: np.zeros(wanted, np.float32))

    def randn(self, *shape: Any) -> Tensor:
        """A float32 tensor of standard normal draws, from the context's next seed."""
        wanted = _fixed_shape(shape)
        return self._data(wanted, dtypes.FLOAT32, lambda: self._context.generator().standard_normal(wanted, np.float32))

    def parameter(self, data: Any = None, shape: Any = None, *, dtype: Any = None) -> StoredTensor:
        """A value to train: a copy of some data, or zeros of a shape. It is float32 unless a dtype is given."""
        if data is None and shape is None:
            raise ParameterError("a parameter needs data or a shape")
        array = _shaped(self.zeros(shape) if data is None else data, shape, dtype or dtypes.FLOAT32)
        with self._context.as_current():
            return leaves.parameter(array, dtype=array.dtype)

    def _check_owned(self, made: Any) -> None:
        owners = [tensor._context for tensor in made.parameters()] if isinstance(made, nn.Module) else []
        holder = getattr(made, "optimizer", made)
        common_context([self._context, *owners, holder._context if isinstance(holder, optim.Optimizer) else None])

    linear = _in_context(nn.Linear)
    conv2d = _in_context(nn.Conv2d)
    depthwise_separable_conv2d = _in_context(nn.DepthwiseSeparableConv2d)
    group_norm = _in_context(nn.GroupNorm)
    sequential = _in_context(nn.Sequential)
    computation_graph = _in_context(nn.GraphBuilder)

    cross_entropy = _in_context(nn.CrossEntropyLoss)
    mse = _in_context(nn.MSELoss)
    l1_loss = _in_context(nn.L1Loss)
    smooth_l1_loss = _in_context(nn.SmoothL1Loss)
    bce_with_logits_loss = _in_context(nn.BCEWithLogitsLoss)

    sgd = _in_context(_sgd)
    adamw = _in_context(optim.AdamW)
    cosine_annealing_lr = _in_context(_cosine_annealing_lr)
    step_lr = _in_context(optim.StepLR)

    def activation(self, kind: Activation | str) -> nn.Module:
        """The layer for relu, gelu, silu, sigmoid or tanh."""
        self._context.check_open()
        advice = ". For softmax, which needs an axis, use softmax(x, axis); for none, leave the layer out"
        layer: nn.Module = _chosen(kind, _ACTIVATIONS, "an activation", advice)()
        return layer

    def optimizer(self, kind: OptimizerKind | str, params: Iterable[StoredTensor], lr: float) -> optim.Optimizer:
        """An optimizer of the kind sgd, adam or adamw, with its default settings."""
        return _in_context(_chosen(kind, _OPTIMIZERS, "an optimizer"))(self, params, lr)

    def clip_grad_norm(self, params: Iterable[StoredTensor], max_norm: float) -> float:
        """Scale the parameters' `.grad` down together, to a norm of at most `max_norm`. It returns the norm before."""
        return clip_grad_norm(params, max_norm, self.context())

    @staticmethod
    def fit(algorithm: Any, features: Any, targets: Any = None, **options: Any) -> Any:
        """`ml.fit`."""
        return _ml().fit(algorithm, features, targets, **options)

    @staticmethod
    def predict(model: Any, features: Any) -> Any:
        """`ml.predict`."""
        return _ml().predict(model, features)

    @staticmethod
    def cross_validate(algorithm: Any, features: Any, targets: Any, folds: int, metric: Any, **options: Any) -> float:
        """`ml.cross_validate`."""
        return _ml().cross_validate(algorithm, features, targets, folds, metric, **options)


def _ml() -> Any:
    """It is imported on first use, so that a program that only compiles graphs starts quickly."""
    return importlib.import_module("basalt_compile.ml")
