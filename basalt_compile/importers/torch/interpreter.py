"""Stepping through one of PyTorch's graphs under a `Translation`, and through the graphs that it holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import dtypes, walk
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch import markers
from basalt_compile.importers.torch.memory import Missing
from basalt_compile.importers.torch.translation import Translation, combined, first_line, has_a_way, tensors_in
from basalt_compile.ops import effects, views
from basalt_compile.ops.arithmetic import where
from basalt_compile.ops.elementwise import cast
from basalt_compile.passes.computation import Check

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?: {4}(\S.*))?')
LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "torch/")


def place_of(node: torch.fx.Node) -> str:
    """Where in the user's model a node comes from: its innermost line outside PyTorch, or else its layer."""
    frames = _FRAME.findall(f"{node.meta.get('stack_trace') or ''}\n")
    if own := [frame for frame in frames if not frame[0].startswith(LIBRARIES)]:
        file, line, code = own[-1]
        return f" at {file}:{line}" + (f" `{code.strip()}`" if code else "")
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f" in the layer {layers[-1]}" if layers else ""


def complete(*groups: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    """Groups of values, if none is missing; otherwise, one error tells of all that they lack."""
    if missing := combined(value for group in groups for value in group):
        raise UnsupportedError("the model cannot be imported:" + "".join(f"\n  {line}" for line in missing.problems))
    return groups


def _is_assignment(node: torch.fx.Node) -> bool:
    """`torch.export` turns `self.buffer = value` into a last copy, and only the name tells it from the model's own."""
    return node.target is torch.ops.aten.copy_.default and node.name.startswith("copy__default")


class Interpreter(torch.fx.Interpreter):
    """What fails gives a `Missing` value, and the rest goes on, so that one error can tell of everything."""

    def __init__(self, module: torch.fx.GraphModule, translation: Translation) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.translation, self.extra_traceback = translation, False
        # Names are bound to new tensors all at once, and whatever still refers to the old ones is unchanged.
        self.assignments: list[tuple[Any, Any]] = []

    def run_node(self, node: torch.fx.Node) -> Any:
        """A node's value, or what is missing for it."""
        if node.op in ("placeholder", "get_attr", "output"):
            return super().run_node(node)
        translation = self.translation
        translation.place = lambda: place_of(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if _is_assignment(node):
            self.assignments.append((args[0], args[1]))
            return args[1]
        given: list[Any] = []
        map_aggregate((args, kwargs), given.append)
        own = None
        if not any(isinstance(value, Missing) for value in given):
            try:
                if isinstance(node.target, HigherOrderOperator):
                    return self._higher_order(node.target.name(), *args, **kwargs)
                if node.target == "item" and isinstance(number := node.meta.get("example_value"), torch.SymFloat):
                    # torch.compile passes a float that has changed as a tensor, and knows its present value.
                    translation.symbols[number.node.expr] = translation.symbols.number(args[0].item())
                    return number
                return getattr(self, node.op)(node.target, args, kwargs)
            except (RuntimeError, AssertionError) as error:
                own = translation.missing(_name(node.target), first_line(error))
        elif isinstance(node.target, OpOverload) and not has_a_way(node.target):
            own = translation.missing(node.target, "it is not supported")
        held = [translation.memory.storage(value).value for value in given if isinstance(value, torch.Tensor)]
        missing = combined([*given, *held, own])
        assert missing is not None
        if not isinstance(node.target, OpOverload) or node.target._schema.is_mutable:
            translation.checks.append(missing)  # it may have changed something
        return missing

    def _subgraph(self, module: torch.fx.GraphModule, *operands: Any) -> Any:
        return Interpreter(module, self.translation).run(*operands, enable_io_processing=False)

    def _higher_order(self, name: str, *args: Any, **kwargs: Any) -> Any:
        match name:
            case "wrap_with_set_grad_enabled":
                with torch.set_grad_enabled(args[0]):
                    return self._subgraph(*args[1:])
            case "wrap_with_autocast":
                with torch.autocast(*args[:4]):
                    return self._subgraph(*args[4:])
            case "wrap" | "tag_activation_checkpoint":
                return self._subgraph(*args)
            case "cond":
                return self._cond(*args)
            case "autograd_function_apply":
                return self._function(*args, **kwargs)
        raise UnsupportedError("it is not supported")

    def _node(self, tensor: Any) -> Node:
        value = tensor if isinstance(tensor, Missing) else self.translation.memory.read(tensor)
        if isinstance(value, Missing):
            raise UnsupportedError("; ".join(value.problems))
        return value

    def _holding(self, like: torch.Tensor, node: Node) -> torch.Tensor:
        tensor = torch.empty_like(like)
        self.translation.memory.allocate(tensor, node)
        return tensor

    def _branch(self, module: torch.fx.GraphModule, operands: Sequence[Any], taken: Node) -> list[tuple[Any, Node]]:
        """A branch's results. Where it is not taken, its checks pass, and it gives no gradient, not even NaN."""
        checks, count = self.translation.checks, len(self.translation.checks)
        outer = {id(tensor): self._node(tensor) for tensor in tensors_in(operands)}

        def gated(tensor: torch.Tensor) -> torch.Tensor:
            node = outer[id(tensor)]
            return self._holding(tensor, where(taken, node, effects.stop_gradient(node)))

        def rule(node: Node) -> Node:
            return node.with_inputs([node.inputs[0], node.inputs[1] | ~taken]) if node.op is effects.GUARD else node

        results = self._subgraph(module, *pytree.tree_map_only(torch.Tensor, gated, operands))
        checks[count:] = [replace(c, holds=c.holds | ~taken) if isinstance(c, Check) else c for c in checks[count:]]
        if not all(isinstance(result, torch.Tensor | Missing) for result in results):
            raise UnsupportedError("its branches must return tensors")
        nodes = walk.rewrite([self._node(result) for result in results], rule, stop_at={taken, *outer.values()})
        return list(zip(results, nodes, strict=True))

    def _cond(self, condition: Any, yes: Any, no: Any, operands: Sequence[Any]) -> Any:
        """Both branches are computed, and one is kept."""
        if isinstance(condition, bool):
            return self._subgraph(yes if condition else no, *operands)
        if isinstance(condition, torch.Tensor):
            taken = cast(views.reshape(self._node(condition), ()), dtypes.BOOL)
        else:
            taken = self.translation.symbols.truth(condition.node.expr)
        pairs = list(zip(self._branch(yes, operands, taken), self._branch(no, operands, ~taken), strict=True))
        if any(a.shape != b.shape for (_, a), (_, b) in pairs):
            raise UnsupportedError("its branches give different shapes")
        return tuple(self._holding(like, where(taken, a, b)) for (like, a), (_, b) in pairs)

    def _function(self, forward: Any, backward: Any, *args: Any, non_differentiable_idx: Any, **options: Any) -> Any:
        """A `torch.autograd.Function`, as `torch.compile` records it."""
        if options.get("dirty_idx"):
            raise UnsupportedError("a torch.autograd.Function that writes its inputs is not supported")
        with torch.no_grad():
            outputs, saved = self._subgraph(forward, *args)
        listed = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        pull_back: Callable[..., Any] = lambda *gradients: self._subgraph(backward, *gradients, *saved)  # noqa: E731
        results = markers.with_backward(listed, args, pull_back, non_differentiable_idx)
        return tuple(results) if isinstance(outputs, tuple | list) else results[0]


def _name(target: Any) -> Any:
    return target if isinstance(target, OpOverload | str) else getattr(target, "__name__", target)
