"""`torch.compile(model, backend="basalt")`: each graph that PyTorch captures, as a forward and a backward function.

The gradients come from Basalt's own autodiff, so attention, norms, convolutions and pooling stay whole in both.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.frontend.function import compile
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import dtypes, shapes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch.capture import Capture, Passed
from basalt_compile.importers.torch.halves import Halves
from basalt_compile.importers.torch.memory import Missing
from basalt_compile.importers.torch.symbols import SYMBOLIC, shared_array, shared_tensor
from basalt_compile.ops import effects, leaves

Feeds = dict[Node, Array]
OPENMP_SOFT_PAUSE = 1
RESTART_SECONDS = 2.5e-4  # a few times what it costs to stop one of OpenMP's threads and start it again


@functools.cache
def _pause_openmp() -> Callable[[int], int]:
    """PyTorch's threads spin for milliseconds after each of its operators, on the cores that Basalt's need."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", lambda kind: 0)


class _Routine:
    """A compiled function, which takes what it needs from the values of more inputs than that."""

    def __init__(self, outputs: Sequence[Node], numbers: Sequence[Node], threads: int) -> None:
        self._threads, self._seconds = threads, 0.0  # what the last call took
        used = [node for node in walk.ordered(outputs) if node.op is leaves.INPUT]
        self.inputs = list(dict.fromkeys([*numbers, *used]))
        named = {str(index): derived(y) for index, y in enumerate(outputs)}
        self.function = compile([derived(x) for x in self.inputs], named, threads=threads) if outputs else None

    def __call__(self, feeds: Feeds) -> list[Array]:
        if self.function is None:
            return []
        if self._threads > 1 and self._seconds > RESTART_SECONDS * self._threads:
            _pause_openmp()(OPENMP_SOFT_PAUSE)
        start = time.perf_counter()
        results = self.function(*[feeds[x] for x in self.inputs])
        self._seconds = time.perf_counter() - start
        return list(results.values())


def _array(tensor: torch.Tensor, order: Sequence[int]) -> Array:
    """The tensor's own memory, as a row-major array if it is dense."""
    return shared_array(tensor).transpose(order)


def _tensor(array: Array, order: Sequence[int]) -> torch.Tensor:
    return shared_tensor(array.transpose(shapes.inverse(order)) if array.ndim > 1 else array)


def _reaching(roots: Sequence[Node], sources: Sequence[Node]) -> set[Node]:
    """The nodes from which a gradient can flow to one of the sources."""
    found = set(sources)
    for node in walk.ordered(roots):
        if dtypes.is_float(node.dtype) and node.op is not effects.STOP_GRADIENT and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


class _Step(torch.autograd.Function):
    """One call of a compiled graph, as autograd sees it."""

    @staticmethod
    def forward(context: Any, graph: _Compiled, feeds: Feeds, read: Sequence[torch.Tensor], *sources: Any) -> Any:
        outputs, saved = graph.forward(feeds)
        context.graph, context.numbers = graph, {node: feeds[node] for node in graph.numbers}
        context.save_for_backward(*read, *map(shared_tensor, saved))
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(y for index, y in enumerate(outputs) if index not in graph.differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError("the basalt backend has no second derivatives, so it cannot take create_graph=True")
        return None, None, None, *context.graph.backward(dict(context.numbers), context.saved_tensors, seeds)


class _Compiled:
    """What PyTorch calls in the place of its graph."""

    def __init__(self, capture: Capture, threads: int) -> None:
        self._threads, self._grad_mode = threads, capture.grad_mode
        self._numbers, self._tensors, self._written = capture.numbers, capture.tensors, capture.written
        self._key = capture.key
        computed: list[Any] = [capture.fakes[position] for position in capture.written]
        self._results = [self._recipe(capture, result, computed) for result in capture.results]
        self._outputs = capture.outputs(computed)
        nodes = [output.node for output in self._outputs]
        self._draws = capture.key in walk.ordered(nodes)
        self.numbers = [*capture.numbers.values(), *[capture.key] * self._draws]
        self._sources = [position for position in capture.tensors if capture.needs_gradient(position)]
        sources = [capture.tensors[position].node for position in self._sources]
        reaching = _reaching(nodes, sources)
        self.differentiable = [index for index, node in enumerate(nodes) if node in reaching]
        self._halves = Halves([nodes[index] for index in self.differentiable], sources)
        self._read = [position for position, passed in capture.tensors.items() if passed.node in self._halves.reads]
        self._forward = _Routine([*nodes, *self._halves.saved], self.numbers, threads)
        self._backward = functools.cache(self._compile_backward)

    def _recipe(self, capture: Capture, result: Any, computed: list[Any]) -> Callable[..., Any]:
        """How to make a result from a call's arguments and outputs. What shares memory in PyTorch does so here."""

        def place(value: Any) -> int:
            if not any(value is other for other in computed):
                computed.append(value)
            return next(index for index, other in enumerate(computed) if other is value)

        if not isinstance(result, torch.Tensor):
            if not isinstance(result, (*SYMBOLIC, Missing)):
                return lambda arguments, outputs: result
            index = place(result)
            return lambda arguments, outputs: outputs[index].item()
        owner = capture.owner(result)
        position = next((position for position, fake in capture.fakes.items() if fake is owner), None)
        others = [x for x in capture.results if isinstance(x, torch.Tensor) and x is not result]
        if position is None and not any(capture.owner(other) is owner for other in others):
            owner = result
        index = place(owner) if position is None else position
        if result is owner:
            return lambda arguments, outputs: (outputs if position is None else arguments)[index]
        layout = tuple(
            tuple(map(capture.size, each)) for each in (result.shape, result.stride(), [result.storage_offset()])
        )
        detached, dtype = capture.is_detached(result), result.dtype

        def view(arguments: Sequence[Any], outputs: Sequence[torch.Tensor]) -> torch.Tensor:
            base = (outputs if position is None else arguments)[index]
            dims = {str(node.shape[0]): arguments[at] for at, node in self._numbers.items() if node.rank}
            shape, strides, (offset,) = walk.resized(layout, dims)
            base = base.detach() if detached else base
            base = base if base.dtype == dtype else base.view(dtype)
            return base.as_strided(shape, strides, base.storage_offset() + offset)

        return view

    def _feeds(self, arguments: Sequence[Any]) -> Feeds:
        feeds = {x.node: _array(arguments[position], x.order) for position, x in self._tensors.items()}
        for position, node in self._numbers.items():
            feeds[node] = (
                np.empty((arguments[position], 0), node.dtype)
                if node.rank
                else np.array(arguments[position], node.dtype)
            )
        if self._draws:  # from PyTorch's generator, so that torch.manual_seed governs dropout
            feeds[self._key] = torch.empty((), dtype=torch.int64).random_(-(2**63), None).numpy().view(np.uint64)
        return feeds

    def forward(self, feeds: Feeds) -> tuple[list[torch.Tensor], list[Array]]:
        """The outputs, and what is saved for the backward pass."""
        arrays = self._forward(feeds)
        return [_tensor(a, y.order) for a, y in zip(arrays, self._outputs, strict=False)], arrays[len(self._outputs) :]

    def _compile_backward(self, live: tuple[int, ...]) -> tuple[list[int], _Routine]:
        """An output that the loss does not use costs nothing, and a source that only it needs gets no gradient."""
        gradients = self._halves.gradients(live)
        return list(gradients), _Routine(
            list(gradients.values()), [*self.numbers, *self._halves.lengths], self._threads
        )

    def backward(self, feeds: Feeds, saved: Sequence[torch.Tensor], seeds: Sequence[Any]) -> list[torch.Tensor | None]:
        """The gradient of each argument that requires one."""
        kept = [
            *(self._tensors[position] for position in self._read),
            *(Passed(x, tuple(range(x.rank))) for x in self._halves.stand_ins),
        ]
        feeds |= {x.node: _array(tensor, x.order) for x, tensor in zip(kept, saved, strict=True)}
        live = {at: index for at, index in enumerate(self.differentiable) if seeds[index] is not None}
        feeds |= {
            self._halves.seeds[at]: _array(seeds[index], self._outputs[index].order) for at, index in live.items()
        }
        places, routine = self._backward(tuple(live))
        found = dict(zip(places, routine(feeds), strict=True))
        orders = [self._tensors[position].order for position in self._sources]
        return [_tensor(found[at], order) if at in found else None for at, order in enumerate(orders)]

    def _check_apart(self, arguments: Sequence[Any]) -> None:
        memory = {at: arguments[at].untyped_storage().data_ptr() for at in self._tensors if arguments[at].numel()}
        counts = Counter(memory.values())
        if any(counts[memory[position]] > 1 for position in self._written if position in memory):
            raise UnsupportedError("the graph writes a tensor that shares memory with another of its arguments")

    def __call__(self, *arguments: Any) -> list[Any]:
        if self._written:
            self._check_apart(arguments)
        feeds = self._feeds(arguments)
        with torch.enable_grad():  # whatever ran under no_grad has had its gradient stopped
            if self.differentiable:
                read = [arguments[at].detach().clone() if at in self._written else arguments[at] for at in self._read]
                outputs = _Step.apply(self, feeds, read, *[arguments[at] for at in self._sources])
            else:
                outputs = self.forward(feeds)[0]
            for position, value in zip(self._written, outputs, strict=False):
                target = arguments[position]
                base = target if target._base is None else target._base
                # Only under no_grad can a parameter have been written, and then autograd must not see it.
                with torch.set_grad_enabled(not (base.is_leaf and base.requires_grad)):
                    target.copy_(value)
            results = [recipe(arguments, outputs) for recipe in self._results]
        torch.set_grad_enabled(self._grad_mode)  # the graph may end inside a block of no_grad
        return results


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend that the entry point names. Its one option is `threads`, which is PyTorch's number by default."""
    settings = dict(options or {})
    threads = settings.pop("threads", torch.get_num_threads())
    if settings or mode:
        raise ParameterError(
            f"the basalt backend has no modes, and no option but 'threads': it was given {mode or [*settings]}"
        )
    return _Compiled(Capture(module), threads)
