"""A module or an exported program as a graph: its two modes, its state, and the checks that a call makes."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import _config as shape_settings

from basalt_compile.errors import ErrorCode, ParameterError, UnsupportedError
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.leaves import random_key, state
from basalt_compile.frontend.tensor import derived
from basalt_compile.graph import shapes, walk
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch import tracing
from basalt_compile.importers.torch.dimensions import Dimensions
from basalt_compile.importers.torch.examples import Example
from basalt_compile.importers.torch.interpreter import Interpreter, complete
from basalt_compile.importers.torch.memory import Missing, Value
from basalt_compile.importers.torch.symbols import SYMBOLIC
from basalt_compile.importers.torch.tracing import Trace
from basalt_compile.importers.torch.translation import Translation, first_line
from basalt_compile.importers.torch.weights import STORED, Weights, stored_in
from basalt_compile.ops import effects, leaves, views
from basalt_compile.ops.custom_gradients import no_gradient
from basalt_compile.ops.resetting import starts_at
from basalt_compile.passes.computation import Check, Computation
from basalt_compile.passes.effects import choose_mode

_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class _Conversion:
    """One trace on its way to a `Computation`, whose updates are of the constants that stand for buffers."""

    def __init__(self, trace: Trace, weights: Weights) -> None:
        self._trace, self._weights = trace, weights
        program = trace.program
        placeholders = program.graph.find_nodes(op="placeholder")
        self._specs = list(zip(program.graph_signature.input_specs, placeholders, strict=True))
        given = {node.name: node.meta.get("val") for spec, node in self._specs if spec.kind is InputKind.USER_INPUT}
        if free := [name for name, value in given.items() if isinstance(value, SYMBOLIC)]:
            raise UnsupportedError(f"the input {free[0]!r} is a number that may change: pass it as a tensor")
        self._dimensions = Dimensions(trace, {k: v for k, v in given.items() if isinstance(v, torch.Tensor)})
        fake_mode, symbols = self._dimensions.fake_mode, self._dimensions.symbols
        self._translation = Translation(fake_mode, symbols, lambda: random_key(None)._node)
        self._held: dict[Value, torch.Tensor] = {}  # the fake tensor for each weight
        self._by_name: dict[str, Value] = {}

    def _weight(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        leaf = self._by_name[name] = self._weights.leaf(name, tensor)
        if isinstance(leaf, Missing) or leaf not in self._held:
            self._held[leaf] = self._dimensions.fake(tensor)
            self._translation.memory.allocate(self._held[leaf], leaf)
        if not self._weights.is_detached(tensor):
            return self._held[leaf]
        with self._translation.running():
            return self._held[leaf].detach()

    def _arguments(self, inputs: Sequence[Node]) -> list[Any]:
        stored, remaining, arguments = stored_in(self._trace.program), iter(inputs), []
        for spec, node in self._specs:
            value = node.meta.get("val")
            if spec.kind in STORED:
                value = self._weight(str(spec.target), stored[str(spec.target)])
            elif spec.kind is not InputKind.USER_INPUT:
                value = Missing((f"{node.name} is a {spec.kind.name.lower()}, which is not supported",))
            elif isinstance(value, torch.Tensor):
                value, given = self._dimensions.fake(value), next(remaining)
                shape, reason = self._translation.symbols.shape(value), f"the model, for its input {given.name!r}"
                self._translation.memory.allocate(value, views.assume_shape(given, shape, reason))
            else:
                value = getattr(spec.arg, "value", None)
            arguments.append(value)
        return arguments

    def _written(self, assigned: Mapping[Value, Any]) -> dict[Node, Value]:
        """The last value of each weight that has changed."""
        memory = self._translation.memory
        values = {leaf: memory.read(fake) for leaf, fake in self._held.items()}
        values |= {leaf: self._translation.result(value) for leaf, value in assigned.items()}
        return {leaf: value for leaf, value in values.items() if value is not leaf and isinstance(leaf, Node)}

    def computation(self, inputs: Sequence[Node] | None) -> Computation:
        """The trace in terms of these inputs, or of new ones. Dropout and batch norm are in both their modes."""
        program, translation = self._trace.program, self._translation
        inputs = self._dimensions.placeholders() if inputs is None else inputs
        arguments = self._arguments(inputs)
        users = [x for x, (spec, _) in zip(arguments, self._specs, strict=True) if spec.kind is InputKind.USER_INPUT]
        saved = self._dimensions.saved_checks(users)
        interpreter = Interpreter(program.graph_module, translation)
        with torch.enable_grad(), shape_settings.patch(backed_size_oblivious=True), translation.running():
            results = interpreter.run(*arguments, enable_io_processing=False)
        returned = list(zip(program.graph_signature.output_specs, results, strict=True))
        given = [translation.result(y) for spec, y in returned if spec.kind is OutputKind.USER_OUTPUT and y is not None]
        leaf_of = {id(fake): leaf for leaf, fake in self._held.items()}
        assigned = {leaf_of[id(target)]: value for target, value in interpreter.assignments if id(target) in leaf_of}
        assigned |= {self._by_name[str(spec.target)]: y for spec, y in returned if spec.kind in _WRITES}
        written = self._written(assigned)
        outputs, values, asserted = complete(given, list(written.values()), translation.checks)
        if self._trace.hooked:
            reason = "the model has a backward hook, which is not imported: remove it, or use a torch.autograd.Function"
            outputs = [no_gradient(y, reason=reason) for y in outputs]
        updates = [(leaf, _next_value(leaf, value)) for leaf, value in zip(written, values, strict=True)]
        checks = dict.fromkeys([*saved, *self._dimensions.checks(), *asserted])
        return Computation(tuple(inputs), tuple(outputs), tuple(updates), tuple(checks))


def _next_value(buffer: Node, value: Node) -> Node:
    fits = value.rank == buffer.rank and None not in map(shapes.unify, zip(value.shape, buffer.shape, strict=True))
    if value.dtype != buffer.dtype or not fits:
        raise UnsupportedError(
            f"forward turns {buffer} into {value.dtype}{list(value.shape)}, but a state keeps its shape and dtype: "
            "register the buffer as it will be"
        )
    return views.assume_shape(value, buffer.shape, f"the next value of {buffer.name}")


def _in_mode(computation: Computation, training: bool) -> Computation:
    chosen = computation.with_roots(choose_mode(computation.roots, training))
    return replace(chosen, updates=tuple((leaf, value) for leaf, value in chosen.updates if value is not leaf))


def _refusing(inference: Computation, reason: str) -> Computation:
    """A training mode that fails, for a model that can still be used for inference."""
    advice = "To train it without dropout and the like, import it after eval()"
    message = f"the model cannot run in training mode: {reason}. {advice}"
    return replace(inference, checks=(Check(views.full((), False), ErrorCode.UNSUPPORTED_OPERATION, message),))


def _training_mode(module: torch.nn.Module, example: Example, weights: Weights, inference: Computation) -> Computation:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # where PyTorch prints the graph of a trace that fails
            trace = tracing.trace(module, example, training=True)
        training = _Conversion(trace, weights).computation(inference.inputs)
    except UnsupportedError as error:
        return _refusing(inference, " ".join(str(error).split()))
    if [(y.rank, y.dtype) for y in training.outputs] == [(y.rank, y.dtype) for y in inference.outputs]:
        with contextlib.suppress(ValueError):
            pairs = zip(training.outputs, inference.outputs, strict=True)
            return replace(training, outputs=tuple(views.assume_shape(a, b.shape, "an output") for a, b in pairs))
    return _refusing(inference, f"its outputs are then {training.outputs}, but in inference {inference.outputs}")


def _with_effects(y: Node, mode: Computation, states: Mapping[Node, Node]) -> Node:
    for check in mode.checks:
        y = effects.guard(y, check.holds, check.message, ErrorCode(check.code))
    for leaf, value in mode.updates:
        y = effects.with_update(y, states.get(leaf, leaf), value)
    return y


def _graph(training: Computation, inference: Computation, weights: Weights) -> Graph:
    """`training` has dropout and batch norm in both their modes. Wherever that is the only difference, it is enough."""
    if not inference.outputs:
        raise UnsupportedError("the model returns no tensor")
    idle, active = _in_mode(training, False), _in_mode(training, True)
    written = dict.fromkeys(leaf for leaf, _ in (*inference.updates, *active.updates))
    weights.check_apart(written)
    arrays = {leaf: array for leaf in written if (array := leaves.constant_value(leaf)) is not None}
    states = {leaf: state(array, leaf.name, array.dtype)._node for leaf, array in arrays.items()}
    outputs = []
    for both, off, on, wanted in zip(training.outputs, idle.outputs, active.outputs, inference.outputs, strict=True):
        first, second = (both, both) if off is wanted else (on, wanted)
        first, second = _with_effects(first, active, states), _with_effects(second, inference, states)
        outputs.append(first if first is second else effects.by_mode(first, second))
    outputs = walk.substitute(outputs, states)
    # What only training writes, such as batch norm's statistics, has been learned, and is not reset.
    for leaf in (leaf for leaf, _ in inference.updates if leaf in states):
        outputs = [starts_at(y, states[leaf], arrays[leaf]) for y in outputs]
    graph = Graph([derived(node) for node in inference.inputs], [derived(node) for node in outputs])
    graph._named_variables  # noqa: B018 - these names are PyTorch's, and a Basalt module that adopts the graph changes them
    return graph


def _from_module(model: torch.nn.Module, example: Example, trainable: bool | Sequence[str]) -> Graph:
    trace = tracing.trace(model, example, training=False)
    weights = Weights(trace.program, trainable)
    # What drops values even after eval() does so in every mode.
    inference = _in_mode(_Conversion(trace, weights).computation(None), True)
    trains = any(part.training for part in model.modules())
    return _graph(_training_mode(model, example, weights, inference) if trains else inference, inference, weights)


def _from_program(program: ExportedProgram, trainable: bool | Sequence[str]) -> Graph:
    weights = Weights(program, trainable)
    both = _Conversion(Trace(program), weights).computation(None)
    inference = _in_mode(both, False)
    updates = [pair for pair in inference.updates if not str(pair[0].name).endswith("num_batches_tracked")]
    return _graph(both, replace(inference, updates=tuple(updates)), weights)


def _load(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise ParameterError(f"{path} is not a program that torch.export.save wrote: {first_line(error)}") from error


def convert(model: Any, example_inputs: Any, dynamic_shapes: Any, trainable: bool | Sequence[str]) -> Graph:
    """The graph of a module, a program or a program's file; see `from_torch`."""
    if isinstance(model, ExportedProgram | str | os.PathLike):
        if dynamic_shapes is not None:
            raise ParameterError("an exported program's sizes are settled: give dynamic_shapes to torch.export.export")
        return _from_program(model if isinstance(model, ExportedProgram) else _load(model), trainable)
    if not isinstance(model, torch.nn.Module):
        raise ParameterError(f"from_torch takes a torch.nn.Module or an ExportedProgram, not {type(model).__name__}")
    if example_inputs is None:
        raise ParameterError("from_torch needs example inputs, to trace the module on")
    if isinstance(model, torch.jit.ScriptModule):
        raise UnsupportedError("PyTorch cannot export a TorchScript module: give the module that it was made from")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ParameterError(f"{type(model).__name__} has lazy layers that have no weights yet: call it once first")
    model = getattr(model, "_orig_mod", model)  # inside what torch.compile returns
    with torch.inference_mode(False):
        return _from_module(model, Example.of(model, example_inputs, dynamic_shapes), trainable)
