"""A program's free sizes as named dimensions, and the conditions on them under which it was traced."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from basalt_compile.errors import ErrorCode, UnsupportedError
from basalt_compile.graph import sizes
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.importers.torch.interpreter import place_of
from basalt_compile.importers.torch.probes import squeezed_axes
from basalt_compile.importers.torch.symbols import Symbols, dtype_of
from basalt_compile.importers.torch.tracing import Trace
from basalt_compile.ops import leaves
from basalt_compile.passes.computation import Check


def _free_axes(tensor: torch.Tensor) -> dict[int, Any]:
    found = {axis: size.node for axis, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt)}
    return {axis: size for axis, size in found.items() if size.expr.free_symbols}


class Dimensions:
    """The inputs of a trace, by name: as nodes, and as fake tensors.

    Those have symbols of their own, so that what decompositions assume of them leaves the user's program as it was.
    """

    def __init__(self, trace: Trace, examples: Mapping[str, torch.Tensor]) -> None:
        self._trace, self._examples = trace, examples
        self.fake_mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)
        self.symbols = Symbols()
        self._theirs = Symbols()  # the size for each of the program's symbols
        self._twins: dict[sympy.Symbol, torch.SymInt] = {}  # and our symbol for each
        self._by_size: dict[Size, torch.SymInt] = {}
        self._labels: dict[tuple[int, int], Size] = {}
        inputs = list(examples.items())
        axes = [(index, *pair) for index, (_, x) in enumerate(inputs) for pair in _free_axes(x).items()]
        given = {(index, axis): name for index, names in enumerate(trace.names) for axis, name in names.items()}
        # A plain symbol is named first, so that a size such as 2 * n is told in terms of it.
        for index, axis, size in sorted(axes, key=lambda item: (not item[2].expr.is_Symbol, item[:2] not in given)):
            unbound = size.expr.free_symbols - self._theirs.keys()
            name = given.get((index, axis)) or (unbound and f"{inputs[index][0]}_{axis}")
            self._labels[index, axis] = sizes.named(name) if name else self._theirs[size.expr]
            if unbound:
                self._solve(size, unbound, self._labels[index, axis])

    def _solve(self, size: Any, unbound: set[sympy.Symbol], label: Size) -> None:
        symbol = min(unbound, key=str)
        factor, rest = size.expr.coeff(symbol), size.expr.subs(symbol, 0)
        if len(unbound) > 1 or not factor.is_Integer or sympy.expand(factor * symbol + rest - size.expr) != 0:
            raise UnsupportedError(f"the size of {label} is tied to others in a way that cannot be undone: {size.expr}")
        value = self._theirs[symbol] = (label - self._theirs[rest]) // int(factor)
        if value not in self._by_size:
            environment, hint = self.fake_mode.shape_env, int(size.shape_env.backed_var_to_val[symbol])
            assert environment is not None
            own = environment.create_symbol(max(hint, 2), ConstantSource(str(symbol)), DimDynamic.DYNAMIC)
            self.symbols[own], self._by_size[value] = value, environment.create_symintnode(own, hint=max(hint, 2))
        self._twins[symbol] = self._by_size[value]
        limits = self._trace.program.range_constraints.get(symbol)
        if limits and limits.upper.is_Integer and limits.upper > 2:
            torch._check(self._twins[symbol] <= int(limits.upper))  # so that table[:n] has the length n

    def placeholders(self) -> list[Node]:
        """The graph's inputs."""
        return [
            leaves.placeholder(
                name,
                [self._labels.get((index, axis)) or int(size) for axis, size in enumerate(x.shape)],
                dtype_of(x.dtype),
            )
            for index, (name, x) in enumerate(self._examples.items())
        ]

    def fake(self, like: torch.Tensor) -> torch.Tensor:
        """A fake tensor in the shape of an input or a weight; with its strides too, if they are fixed."""
        free = {
            axis: sympy_interp(PythonReferenceAnalysis, self._twins, x.expr) for axis, x in _free_axes(like).items()
        }
        with self.fake_mode:
            shape = [free[axis] if axis in free else int(size) for axis, size in enumerate(like.shape)]
            if free or like.layout != torch.strided:
                return torch.empty(shape, dtype=like.dtype)
            strides, offset = [int(stride) for stride in like.stride()], int(like.storage_offset())
            span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
            return torch.empty(span, dtype=like.dtype).as_strided(shape, strides, offset)

    def _recorded(self) -> Iterator[tuple[Any, str]]:
        """What the program assumes of its symbols, each with its place in the model if that is known."""
        for symbol, limits in self._trace.program.range_constraints.items():
            if symbol.free_symbols <= self._twins.keys():
                # A lower limit of 2 is only PyTorch's habit, and its own modules ignore it.
                yield from [(sympy.Ge(symbol, limits.lower, evaluate=False), "")] if limits.lower > 2 else []
                yield from [(sympy.Le(symbol, limits.upper, evaluate=False), "")] if limits.upper.is_Integer else []
        for guard in self._guards():
            if guard.expr.free_symbols <= self._twins.keys():
                yield guard.expr, f" in {guard.sloc}"

        for part in self._trace.program.graph_module.modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                kept = [size.node.expr for size in squeezed_axes(node).values() if isinstance(size, torch.SymInt)]
                free = [size for size in kept if size.free_symbols and size.free_symbols <= self._twins.keys()]
                yield from ((sympy.Ne(size, 1, evaluate=False), f" by a squeeze{place_of(node)}") for size in free)

    def _guards(self) -> Sequence[Any]:
        free = [size for x in self._examples.values() for size in _free_axes(x).values()]
        return free[0].shape_env.guards if free else []

    def saved_checks(self, arguments: Sequence[Any]) -> list[Check]:
        """The conditions of a program from a file, which has them only as code. `arguments` are its fake inputs."""
        program, environment = self._trace.program, self.fake_mode.shape_env
        if self._guards() or not self._twins or not program._guards_code:
            return []
        if (run := getattr(program.module(), "_guards_fn", None)) is None:
            raise UnsupportedError("the program has conditions on its sizes, but not the example inputs that they name")
        assert environment is not None
        count = len(environment.guards)
        with torch.fx.experimental._config.patch(backed_size_oblivious=True):
            run(*arguments)
        return [self._check(self.symbols, guard.expr, "") for guard in environment.guards[count:]]

    def _check(self, symbols: Symbols, condition: Any, place: str, holds: Node | None = None) -> Check:
        spelled = condition.xreplace({s: sympy.Symbol(str(symbols[s])) for s in condition.free_symbols})
        text = f"{spelled.lhs} {spelled.rel_op} {spelled.rhs}" if spelled.is_Relational else spelled
        message = f"the model was traced for {text}{place}: import it again with examples of the sizes that you need"
        return Check(holds or symbols.truth(condition), ErrorCode.SHAPE_MISMATCH, message)

    def _same_at_one(self, conditions: Sequence[Any]) -> set[str]:
        """The names that fail a condition at 1, although the model then does what its trace does."""

        def fails(ones: set[str]) -> bool:
            dims = {s: 1 if str(self._theirs[s]) in ones else twin.node.hint for s, twin in self._twins.items()}
            return any(condition.xreplace(dims) == sympy.false for condition in conditions)

        @functools.cache
        def agrees(ones: frozenset[str]) -> bool:
            return self._trace.holds_at_one({place for place, label in self._labels.items() if str(label) in ones})

        names = {size.name for size in self._by_size if isinstance(size, sizes.Symbolic) and size.name}
        passed = {name for name in names if fails({name}) and agrees(frozenset([name]))}
        return passed if passed and agrees(frozenset(passed)) else set()

    def checks(self) -> list[Check]:
        """The conditions of the trace, and those that its operators' decompositions have added."""
        recorded = dict(self._recorded())
        lenient = self._same_at_one(list(recorded)) if recorded else set()
        raised = {name: sizes.maximum(sizes.named(name), 2) for name in lenient}
        as_two = Symbols({symbol: sizes.substitute(self._theirs[symbol], raised) for symbol in self._twins})
        checks = [self._check(self._theirs, each, place, as_two.truth(each)) for each, place in recorded.items()]
        assert self.fake_mode.shape_env is not None
        # An operator tests for equal sizes only to take a short cut, so the way that it took is right for them too.
        added = [guard.expr for guard in self.fake_mode.shape_env.guards if not isinstance(guard.expr, sympy.Ne)]
        return checks + [self._check(self.symbols, condition, "") for condition in added]
