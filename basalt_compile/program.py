"""The pipeline: a computation in, C out, and from that something callable."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_compile import autodiff, passes
from basalt_compile.codegen.module import Module, Routine
from basalt_compile.errors import BasaltError, ErrorCode, GraphError, OutOfMemoryError, ShapeError
from basalt_compile.graph import sizes, validation, walk
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import MAX_TENSOR_BYTES, Node
from basalt_compile.native import cache
from basalt_compile.native.context import Context, common_context, current, resolve_threads
from basalt_compile.native.cpus import usable_cpus
from basalt_compile.native.library import PREPARE, RUN, Library, ffi, runtime
from basalt_compile.native.toolchain import toolchain
from basalt_compile.native.variable import Variable
from basalt_compile.ops import leaves
from basalt_compile.ops.lowered import PREPARED
from basalt_compile.passes.computation import Computation, Options
from basalt_compile.schedule import Schedule, schedule
from basalt_compile.schedule.memory import aligned

_overrides: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar("overrides", default=None)


@contextlib.contextmanager
def using(**overrides: Any) -> Iterator[None]:
    """Compile with other `Options` for a block: another target, passes skipped, or the verifier on."""
    token = _overrides.set({**(_overrides.get() or {}), **overrides})
    try:
        yield
    finally:
        _overrides.reset(token)


def current_options() -> Options:
    """The options for this machine."""
    return dataclasses.replace(Options(toolchain().native_target), **(_overrides.get() or {}))


def variables_of(computation: Computation) -> list[Node]:
    """The parameters and states that a computation reads or writes."""
    nodes = walk.ordered([*computation.roots, *(variable for variable, _ in computation.updates)])
    return list(filter(leaves.is_variable, nodes))


@dataclass(frozen=True)
class Program:
    """A computation as C. `prepare`, if there is one, must run first, and again when a frozen variable has changed."""

    module: Module
    run: Routine
    prepare: Routine | None
    source: str


def _scheduled(computation: Computation, options: Options) -> tuple[Schedule | None, Schedule]:
    """What depends only on frozen values, if anything does, and the call."""
    validation.validate(computation.inputs, computation.roots)
    preparation, call = passes.lower(computation, options)
    return schedule(preparation, options) if preparation.updates else None, schedule(call, options)


def _program(run: Schedule, prepare: Schedule | None, options: Options, flush: bool) -> Program:
    module = Module(options.target)
    routines = module.add(RUN, run, flush=flush), module.add(PREPARE, prepare) if prepare else None
    return Program(module, *routines, module.source())


def generate(computation: Computation, options: Options, *, flush: bool = False) -> Program:
    """Validate, lower, schedule and spell out a computation. With `flush`, it takes subnormals as zero."""
    preparation, call = _scheduled(computation, options)
    return _program(call, preparation, options, flush)


def generate_together(
    computations: Sequence[tuple[Computation, bool]], options: Options
) -> tuple[Module, list[Routine], list[Program]]:
    """For an export: computations, each with its `flush`, as private routines that share kernels and stored values.

    The module has no `prepare`. The programs that come last compute, once, what it would.
    """
    module, routines, preparations = Module(options.target, exported=False), [], []
    for index, (computation, flush) in enumerate(computations):
        preparation, call = _scheduled(computation, options)
        routines.append(module.add(f"routine{index}", call, flush=flush))
        if preparation:
            preparations.append(_program(preparation, None, options, flush=False))
    return module, routines, preparations


@dataclass(frozen=True)
class Extent:
    """What the shapes of a call's inputs decide."""

    dims: Mapping[str, int]
    outputs: Sequence[tuple[tuple[int, ...], DType]]
    workspace_bytes: int
    handle: Any

    def new_outputs(self) -> list[Array]:
        """Arrays for a call to fill."""
        try:
            return [np.empty(shape, dtype) for shape, dtype in self.outputs]
        except MemoryError as error:
            raise OutOfMemoryError(f"the machine has no memory for the outputs ({error}): use smaller inputs") from None


class Executable:
    """A program, built and bound to the memory of its variables. Any number of threads may call it."""

    def __init__(self, program: Program, context: Context | None = None, threads: int | None = None) -> None:
        self.program, self.computation = program, program.run.schedule.computation
        stored = list(program.module.stored)
        owners = (node.attrs["variable"].context for node in stored if leaves.is_variable(node))
        self.context = common_context([context, *owners]) or current()
        self.threads = resolve_threads(self.context.threads if threads is None else threads)
        self.context.check_open()
        self.entry = cache.build(program.source, lambda: program.module.units(usable_cpus()))
        self._library = Library(self.entry)
        self._places = self._place(stored)
        self._binding = self._bind(stored)
        self._varying = validation.varying_tensors(self.computation.roots)
        self.invoke = runtime().basalt_call

    def _place(self, stored: Sequence[Node]) -> dict[Node, tuple[Variable, int]]:
        """Each buffer and offset. What is prepared lies together, in the order of its use, and so on huge pages."""
        places = {node: (node.attrs["variable"], 0) for node in stored if leaves.is_variable(node)}
        if prepared := [node for node in stored if node.op is PREPARED]:
            lengths = [aligned(sizes.evaluate(node.count, {}) * node.dtype.itemsize) for node in prepared]
            *offsets, total = itertools.accumulate(lengths, initial=0)
            together = Variable(self.context, (total,), np.dtype(np.uint8), "the function's prepared weights")
            places |= {node: (together, offset) for node, offset in zip(prepared, offsets, strict=True)}
        return places

    def _bind(self, stored: Sequence[Node]) -> Any:
        prepare = self.program.prepare
        written = {variable for variable, _ in self.computation.updates}
        sources = set(variables_of(prepare.schedule.computation)) if prepare else set()
        slots = [
            (place[0].handle, place[1], ffi.NULL, node in written, node in sources)
            if (place := self._places.get(node))
            else (ffi.NULL, 0, ffi.from_buffer(node.attrs["data"].array), False, False)
            for node in stored
        ]
        routines = self._library.routine(RUN), self._library.routine(PREPARE) if prepare else ffi.NULL
        scratch = prepare.schedule.memory.workspace_bytes({}) if prepare else 0
        binding = runtime().basalt_binding_new(self.context.handle, *routines, scratch, slots, len(slots), self.threads)
        if not binding:
            raise self.context.error(ErrorCode.OUT_OF_MEMORY, "a function")
        return ffi.gc(binding, runtime().basalt_binding_release)

    def extent(self, dims: Mapping[str, int]) -> Extent:
        """Check named dimensions against what the graph requires, and size the outputs and the workspace."""
        given = ", ".join(f"{name} = {size}" for name, size in dims.items())
        for requirement in self.computation.requirements:
            excess = sizes.evaluate(requirement.left - requirement.right, dims)
            if excess < 0 or (excess and requirement.relation == "=="):
                needed = f"{requirement.left} {requirement.relation} {requirement.right}"
                raise ShapeError(f"{requirement.reason}: that needs {needed}, but {given}")
        validation.check_bytes(self._varying, dims)
        outputs = [
            (tuple(sizes.evaluate(size, dims) for size in node.shape), node.dtype) for node in self.computation.outputs
        ]
        workspace = self.program.run.schedule.memory.workspace_bytes(dims)
        if workspace > MAX_TENSOR_BYTES:
            raise OutOfMemoryError(
                f"with {given}, the function needs {workspace} bytes of workspace: use smaller inputs"
            )
        handle = ffi.new(
            "struct extent *", [self._binding, workspace, [dims[name] for name in self.program.run.dimensions]]
        )
        return Extent(dims, outputs, workspace, handle)

    def error(self, status: int, extent: Extent) -> BasaltError:
        """The error for the status of a call."""
        if status < 0:
            return self.context.error(status, f"the function's workspace ({extent.workspace_bytes} bytes)")
        check = self.computation.checks[status - 1]
        return BasaltError.from_status(check.code, check.message)

    def call(self, extent: Extent, inputs: Sequence[Array]) -> list[Array]:
        """The outputs for inputs that are contiguous, aligned, and of exactly the right shapes and dtypes."""
        outputs = extent.new_outputs()
        if status := self.invoke(extent.handle, [ffi.from_buffer(array) for array in (*inputs, *outputs)]):
            raise self.error(status, extent)
        return outputs


def trainable_gradients(loss: Node, parameters: Sequence[Node]) -> dict[Node, Node]:
    """The loss's gradient for each of these parameters that it depends on and that is not frozen."""
    return loss_gradients(loss, [node for node in parameters if not node.attrs["variable"].frozen])


def loss_gradients(loss: Node, trained: Sequence[Node]) -> dict[Node, Node]:
    """The loss's gradient for each of these parameters that it depends on."""
    found = {node: g for node, g in zip(trained, autodiff.gradients(loss, trained), strict=True) if g is not None}
    if not found:
        raise GraphError("the loss depends on none of the optimizer's parameters that are not frozen")
    return found
