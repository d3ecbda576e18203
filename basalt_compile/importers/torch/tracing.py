"""`torch.export`, with what it would silently lose either kept or refused."""

from __future__ import annotations

import contextlib
import inspect
import random
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import FunctionCtx, _is_setup_context_defined, _SingleLevelFunction
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn.modules._functions import BackwardHookFunction
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

from basalt_compile.errors import UnsupportedError
from basalt_compile.importers.torch import markers, probes, snapshots
from basalt_compile.importers.torch.examples import Example
from basalt_compile.importers.torch.interpreter import LIBRARIES
from basalt_compile.importers.torch.translation import first_line

_RECURRENT = {getattr(torch, kind): kind for kind in markers.RECURRENT}
_IN_PLACE = re.compile(r"[a-z]\w*[^_]_|__(setitem|iadd|isub|imul|itruediv)__")
_EXPORTING = threading.RLock()  # PyTorch's tracing changes settings of the whole process


@dataclass(frozen=True)
class Trace:
    """A program, and what is known of it besides."""

    program: ExportedProgram
    names: Sequence[Mapping[int, str]] = ()  # of each input's axes
    hooked: bool = False  # a hook may change a gradient
    # Given axes as (input, axis), whether the program is still the model when their size is 1.
    holds_at_one: Callable[[set[tuple[int, int]]], bool] = lambda axes: False


def _selected(x: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """For `x[:, position] = ...`, where a tensor holds the position: the view there, and the rest of the key."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(item is Ellipsis or isinstance(item, slice) or _is_position(item) for item in items):
        return x, key
    for index in reversed([index for index, item in enumerate(items) if _is_position(item)]):
        axis = index - len(items) if any(item is Ellipsis for item in items[:index]) else index
        item = items.pop(index)
        x = x.select(axis, item.item() if isinstance(item, torch.Tensor) else item)
    return x, tuple(items)


def _placed(x: torch.Tensor, key: Any, value: Any) -> Any:
    """For `x[:, start:stop] = value`, with bounds that depend on data: the key with a position for each value."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not isinstance(value, torch.Tensor) or not all(item is Ellipsis or isinstance(item, slice) for item in items):
        return key
    found = [index for index, item in enumerate(items) if item is not Ellipsis and _is_data(item.start)]
    if len(found) != 1 or (item := items[index := found[0]]).stop is None or item.step is not None:
        return key
    axis = index - (len(items) if any(each is Ellipsis for each in items[:index]) else x.ndim)
    if value.ndim < -axis:
        return key
    start, stop = (
        torch.scalar_tensor(end, dtype=torch.int64) if not torch.is_tensor(end) else end
        for end in (item.start, item.stop)
    )
    fits = (stop - start == value.shape[axis]) & ((start >= 0) | (stop < 0))
    torch._assert_async(fits, "a slice that is assigned to must be as long as the value")
    items[index] = start + torch.arange(value.shape[axis])
    return tuple(items)


def _is_data(bound: Any) -> bool:
    return _is_position(bound) and (isinstance(bound, torch.Tensor) or has_free_unbacked_symbols(bound))


def _is_position(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.ndim == 0 and item.dtype in (torch.int32, torch.int64)
    return type(item) in (int, torch.SymInt)


class _Watching(TorchFunctionMode):
    """Steps in where `torch.export` would drop a call, fix a size, or give up."""

    def __init__(self, snapshot: snapshots.Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot
        self.hooked = False
        self._draws: dict[int, torch.Tensor] = {}
        self._false: dict[int, torch.Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the branches of torch.cond, for which Dynamo traces this method too
            return function(*args, **(kwargs or {}))
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            if args[0].shape != args[1].shape or args[0].dtype != args[1].dtype:
                raise UnsupportedError("an assignment to .data changes a tensor's shape or dtype")
            return args[0].detach().copy_(args[1].detach())
        if function is torch.Tensor.register_hook:
            self.hooked = True
        if function in _RECURRENT and isinstance(args[3], bool):  # otherwise the sequence is packed
            return markers.whole_recurrent(_RECURRENT[function], *args)
        # A layer that is skipped `if torch.rand([]) < p` is never skipped when p is 0.
        if function is torch.Tensor.__bool__ and id(args[0]) in self._false:
            return False
        if args and type(args[0]) is torch.Tensor and _IN_PLACE.fullmatch(getattr(function, "__name__", "")):
            with _disable_current_modes():  # the write is real, to a tensor that the module may not even hold
                self._snapshot.keep(args[0])
        if function is torch.Tensor.__setitem__:
            x, key = _selected(args[0], args[1])
            args = (x, _placed(x, key, args[2]), args[2])
        result = function(*args, **(kwargs or {}))
        if torch.is_inference_mode_enabled() and not (args and result is args[0]):  # which leaves no mark in a trace
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result)
        if function is torch.rand:
            self._draws[id(result)] = result
        elif function in (torch.Tensor.lt, torch.Tensor.__lt__) and id(args[0]) in self._draws:
            self._false |= {id(result): result} if isinstance(args[1], int | float) and args[1] <= 0 else {}
        return result


class _Context(FunctionCtx):
    """The `ctx` of a `torch.autograd.Function` whose two halves are traced one after the other."""

    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(markers.is_float, args))

    @property
    def saved_tensors(self) -> Any:
        return self.to_save


def _apply_with_backward(function: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.export` records only the `forward` of a `torch.autograd.Function`; this adds its `backward`."""
    if function is CheckpointFunction:
        return args[0](*args[2:])
    context = _Context(args)
    with torch.no_grad():
        if _is_setup_context_defined(function.setup_context):
            function.setup_context(context, args, returned := function.forward(*args, **kwargs))
        else:
            returned = function.forward(context, *args, **kwargs)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    excluded = [index for index, y in enumerate(outputs) if any(y is other for other in context.non_differentiable)]
    try:
        results = markers.with_backward(outputs, args, lambda *given: function.backward(context, *given), excluded)
    except Exception as error:  # anything may go wrong in a backward that inference never needed
        reason = f"the backward of {function.__name__} cannot be imported: {first_line(error)}"
        sources = list(filter(markers.is_float, args))
        results = [markers.no_gradient(y, sources, reason) if markers.is_float(y) else y for y in outputs]
    for index, y in enumerate(outputs):
        if any(y is dirty for dirty in context.dirty_tensors):
            results[index] = y.copy_(results[index])
    return tuple(results) if isinstance(returned, tuple) else results[0]


@contextlib.contextmanager
def _keeping_backward() -> Iterator[None]:
    """The base class is patched, since `reverse = Reverse.apply` may have bound the method long ago."""
    thread, base = threading.get_ident(), _SingleLevelFunction

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        ours = threading.get_ident() == thread and function is not BackwardHookFunction
        if ours and not function.__module__.startswith(("torch._higher_order_ops", "torch._functorch")):
            return _apply_with_backward(function, *args, **kwargs)
        return super(base, function).apply(*args, **kwargs)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        del base.apply


def _name_keywords(module: torch.nn.Module, names: Iterable[str]) -> None:
    """PyTorch cannot match free sizes with what `**kwargs` takes, so `forward` is given a signature that names it."""
    original, signature = module.forward, inspect.signature(module.forward)
    named = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    if extra := [name for name in names if name not in [each.name for each in named]]:
        module.forward = lambda *args, **kwargs: original(*args, **kwargs)
        added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra]
        module.forward.__signature__ = signature.replace(parameters=[*named, *added])


def _generators() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _failure(module: torch.nn.Module, error: Exception) -> UnsupportedError:
    lines = [line.strip() for line in str(error).splitlines()]
    cause = next((line[2:] for line in lines if line.startswith("- ") and "Constraints" in lines[0]), first_line(error))
    cause = cause.partition(" If you're using mark_dynamic")[0]
    if "data-dependent" in cause:
        cause = "a branch or a size depends on data"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*LIBRARIES, "<string>"))
    ]
    place = f" at {frames[-1].filename}:{frames[-1].lineno} `{frames[-1].line}`" if frames else ""
    return UnsupportedError(f"PyTorch could not export {type(module).__name__}{place}: {cause}")


def _exported(module: torch.nn.Module, example: Example) -> tuple[ExportedProgram, list[str], bool]:
    """The program; the plain attributes that `forward` set; and whether it hooked a tensor's gradient."""
    starts: list[snapshots.Snapshot] = []
    assigned: list[str] = []
    parts = set(map(id, module.modules()))

    generators: list[Any] = []

    def before(*_: Any) -> None:
        starts.append(snapshots.Snapshot(module, values=False))
        generators.append(_generators())

    def after(*_: Any) -> None:
        assigned.extend(starts[-1].assigned())
        generators.append(_generators())

    # Without this setting PyTorch assumes that no size is 1, and keeps no record of a branch on that.
    any_size = shape_settings.patch(backed_size_oblivious=True)
    with _EXPORTING, snapshots.preserved(module) as snapshot, warnings.catch_warnings(), any_size, _keeping_backward():
        warnings.filterwarnings("ignore", "The tensor attribute")
        module.register_forward_pre_hook(before)
        module.register_forward_hook(after)
        _name_keywords(module, example.kwargs)
        # PyTorch fails on `self.last = x` if x is an input, but not if it is a view of one.
        viewing = register_module_buffer_registration_hook(
            lambda part, name, value: (
                value.view_as(value) if isinstance(value, FakeTensor) and id(part) in parts else value
            )
        )
        try:
            with torch.enable_grad(), viewing, _Watching(snapshot) as watching:
                program = torch.export.export(
                    module, example.args, example.kwargs, dynamic_shapes=example.dynamic_shapes(module), strict=False
                )
        except Exception as error:
            raise _failure(module, error) from error
    if generators[:1] != generators[-1:]:
        raise UnsupportedError(
            f"{type(module).__name__} draws from Python's or NumPy's random generator, so every call would repeat "
            "one draw: use torch.rand, or turn that part off"
        )
    return program, assigned, watching.hooked


@contextlib.contextmanager
def _in_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    """`eval()` is not called, since some layers change their weights in it."""
    active = [] if training else [part for part in module.modules() if part.training]
    for part in active:
        part.training = False
    try:
        yield
    finally:
        for part in active:
            part.training = True


def trace(module: torch.nn.Module, example: Example, training: bool) -> Trace:
    """Export a module in inference, or else with each of its parts in the mode that it has."""
    with _in_mode(module, training):
        program, assigned, hooked = _exported(module, example)
        if assigned and probes.remembers(module, example):
            raise UnsupportedError(
                f"{type(module).__name__} keeps {', '.join(assigned)} from one call to the next, which PyTorch does "
                "not trace: make it a tensor, with register_buffer"
            )
    hooked |= any(part._backward_hooks or part._backward_pre_hooks for part in module.modules())
    hooked |= any(weight._backward_hooks for weight in module.parameters())

    def holds_at_one(axes: set[tuple[int, int]]) -> bool:
        with _in_mode(module, training):
            small = example.resized(lambda index, axis, size: 1 if (index, axis) in axes else size)
            return probes.agree(module, program, small)

    return Trace(program, example.names, hooked, holds_at_one)
