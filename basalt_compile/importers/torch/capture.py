"""A graph that `torch.compile` has captured, as nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from basalt_compile.errors import ErrorCode, UnsupportedError
from basalt_compile.graph import dtypes, shapes, sizes, walk
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.torch.interpreter import Interpreter, complete
from basalt_compile.importers.torch.symbols import SYMBOLIC, Symbols, dtype_of
from basalt_compile.importers.torch.translation import Translation
from basalt_compile.ops import effects, leaves, views
from basalt_compile.passes.effects import choose_mode
from basalt_compile.passes.recognition import recognise_attention

KEY_SPACING = 0xD1B54A32D192ED03  # odd and irregular, so that both halves of each key differ from the last one's


def _memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from outermost to innermost if the tensor is dense, and otherwise as they are."""
    shape, strides = (
        [getattr(getattr(n, "node", n), "hint", n) for n in each] for each in (tensor.shape, tensor.stride())
    )
    if None in (*shape, *strides):  # a size depends on data
        return tuple(range(tensor.ndim))
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))
    for candidate in (tuple(range(tensor.ndim)), order):
        dense = shapes.dense_strides(tuple(shape[axis] for axis in candidate))
        if all(shape[axis] == 1 or strides[axis] == step for axis, step in zip(candidate, dense, strict=True)):
            return candidate
    return tuple(range(tensor.ndim))


@dataclass(frozen=True)
class Passed:
    """A tensor that is passed in or out, with its axes in the order in which they lie in memory."""

    node: Node
    order: tuple[int, ...]


class Capture:
    """One of PyTorch's graphs, as nodes. Its arguments are tensors, and the sizes that may change."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        fake_mode = FakeTensorMode(shape_env=TracingContext.get().fake_mode.shape_env, allow_non_fake_inputs=True)
        self.key = leaves.placeholder("key", (), dtypes.UINT64)
        self._keys = 0
        self._translation = Translation(fake_mode, Symbols(), self._new_key, retraces=True)
        self.numbers: dict[int, Node] = {}  # by position among the arguments
        self.tensors: dict[int, Passed] = {}
        self.fakes: dict[int, torch.Tensor] = {}
        for position, value in enumerate(self._examples):
            if isinstance(value, SYMBOLIC):
                self._declare_number(position, value)
        for position, value in enumerate(self._examples):
            if isinstance(value, torch.Tensor):
                self._declare_tensor(position, value)
        memory = self._translation.memory
        before = {position: memory.read(fake) for position, fake in self.fakes.items()}
        with torch.set_grad_enabled(torch.is_grad_enabled()), self._translation.running():
            arguments = [self.fakes.get(position, value) for position, value in enumerate(self._examples)]
            self.results = list(Interpreter(module, self._translation).run(*arguments))
            self.grad_mode = torch.is_grad_enabled()
        self.written = [position for position, fake in self.fakes.items() if memory.read(fake) is not before[position]]

    def _new_key(self) -> Node:
        self._keys += 1
        return self.key + self._keys * KEY_SPACING % 2**64

    def _declare_number(self, position: int, value: Any) -> None:
        """A size is passed as the length of an array with no elements."""
        symbol, symbols = value.node.expr, self._translation.symbols
        if symbol.is_Symbol and symbol not in symbols:
            if isinstance(value, torch.SymInt) and value.node.has_hint() and value >= 0:
                symbols[symbol] = sizes.named(str(symbol))
                self.numbers[position] = leaves.placeholder(f"size_{symbol}", (symbols[symbol], 0))
            else:
                dtype = dtypes.FLOAT64 if isinstance(value, torch.SymFloat) else dtypes.INT64
                symbols[symbol] = self.numbers[position] = leaves.placeholder(str(symbol), (), dtype)

    def _declare_tensor(self, position: int, value: torch.Tensor) -> None:
        if value.device.type != "cpu" or value.layout != torch.strided or type(value) is not FakeTensor:
            raise UnsupportedError(
                f"Basalt takes plain, dense tensors on the CPU, not a {value.layout} one on {value.device}"
            )
        order, shape = _memory_order(value), self._translation.symbols.shape(value)
        node = leaves.placeholder(f"input_{position}", [shape[axis] for axis in order], dtype_of(value.dtype))
        with self._translation.fake_mode:
            self.fakes[position] = fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
        self.tensors[position] = Passed(node, order)
        self._translation.memory.allocate(fake, views.transpose(node, shapes.inverse(order)))

    def needs_gradient(self, position: int) -> bool:
        """Whether an argument requires one."""
        return bool(self._examples[position].requires_grad)

    def outputs(self, values: Sequence[Any]) -> list[Passed]:
        """The last values of some tensors and numbers, with all that the graph asserts."""
        found, checks = complete([self._translation.result(value) for value in values], self._translation.checks)
        orders = [_memory_order(x) if isinstance(x, torch.Tensor) else () for x in values]
        nodes = [views.transpose(x, order) for x, order in zip(found, orders, strict=True)]
        for check in checks if nodes else ():
            nodes[0] = effects.guard(nodes[0], check.holds, check.message, ErrorCode(check.code))

        def unchanging(node: Node) -> Node:  # each call brings a key of its own
            return node.inputs[0] if node.op is effects.WITH_UPDATE else node

        return list(map(Passed, recognise_attention(walk.rewrite(choose_mode(nodes, True), unchanging)), orders))

    def size(self, number: Any) -> Size:
        """A size or a stride, in terms of the names of `numbers`."""
        return self._translation.symbols.number(number)

    def owner(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor whose storage this one is a view of."""
        return self._translation.memory.storage(tensor).owner

    def is_detached(self, tensor: torch.Tensor) -> bool:
        """Whether a view passes no gradient to its storage."""
        return self._translation.memory.is_detached(tensor)
