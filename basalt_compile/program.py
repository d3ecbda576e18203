"""The pipeline: a computation in, C out, and from that something callable.

The stages that only generating needs are imported then, with networkx and jinja2: a warm start does without them.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from basalt_compile import autodiff, passes, progress
from basalt_compile.errors import BasaltError, ErrorCode, GraphError, OutOfMemoryError, ShapeError
from basalt_compile.folders import cache_folder
from basalt_compile.graph import shapes, sizes, validation, walk
from basalt_compile.graph.dtypes import Array, DType
from basalt_compile.graph.node import MAX_TENSOR_BYTES, Node
from basalt_compile.native import cache, paging
from basalt_compile.native.context import Context, common_context, current, resolve_threads
from basalt_compile.native.cpus import usable_cpus
from basalt_compile.native.library import PREPARE, RUN, Library, ffi, loading_runtime, runtime
from basalt_compile.native.manifests import Key, Manifest, Slot, Workspace
from basalt_compile.native.rooms import FIRST_GUESS, HEADROOM, Room
from basalt_compile.native.toolchain import toolchain
from basalt_compile.native.variable import Variable
from basalt_compile.ops import leaves
from basalt_compile.ops.lowered import PREPARED
from basalt_compile.passes.computation import Computation, Options

if TYPE_CHECKING:
    from basalt_compile.codegen.module import Module, Routine
    from basalt_compile.schedule import Schedule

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
    from basalt_compile.schedule import schedule

    progress.report("rewriting the graph")
    validation.validate(computation.inputs, computation.roots)
    preparation, call = passes.lower(computation, options)
    progress.report("scheduling kernels")
    return schedule(preparation, options) if preparation.updates else None, schedule(call, options)


def _program(run: Schedule, prepare: Schedule | None, options: Options, flush: bool) -> Program:
    from basalt_compile.codegen.module import Module

    progress.report("writing C")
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
    from basalt_compile.codegen.module import Module

    module, routines, preparations = Module(options.target, exported=False), [], []
    for index, (computation, flush) in enumerate(computations):
        preparation, call = _scheduled(computation, options)
        routines.append(module.add(f"routine{index}", call, flush=flush))
        if preparation:
            preparations.append(_program(preparation, None, options, flush=False))
    return module, routines, preparations


def _built(program: Program) -> Manifest:
    """Compile a program's C, and describe it."""
    from basalt_compile.schedule.memory import ALIGNMENT, aligned

    call, preparation = program.run.schedule, program.prepare.schedule if program.prepare else None
    computation, numbers = call.computation, {temporary: index for index, temporary in enumerate(call.memory.below)}
    written = {variable for variable, _ in computation.updates}
    sources = set(walk.ordered(preparation.computation.roots) if preparation else ())

    def content(node: Node) -> Variable | leaves.Data | int:
        if node.op is PREPARED:
            return aligned(sizes.evaluate(node.count, {}) * node.dtype.itemsize)
        return node.attrs["variable" if leaves.is_variable(node) else "data"]

    temporaries = [(each.bytes, [numbers[other] for other in lower]) for each, lower in call.memory.below.items()]
    return Manifest(
        entry=cache.build(program.source, lambda: program.module.units(usable_cpus())).name,
        dimensions=program.run.dimensions,
        found=[(finding.name, finding.most) for finding in computation.found],
        requirements=computation.requirements,
        checks=[(check.code, check.message) for check in computation.checks],
        outputs=[(node.shape, node.dtype) for node in computation.outputs],
        varying=validation.varying_tensors(computation.roots),
        slots=[Slot(content(node), node in written, node in sources) for node in program.module.stored],
        workspace=Workspace(temporaries, ALIGNMENT),
        prepare_bytes=preparation.memory.workspace_bytes({}) if preparation else None,
    )


@dataclass(frozen=True)
class Extent:
    """What the shapes of a call's inputs decide. If sizes depend on data too, the outputs are vectors with `room`."""

    dims: Mapping[str, int]
    outputs: Sequence[tuple[tuple[int, ...], DType]]
    workspace_bytes: int
    handle: Any
    room: Room | None = None

    def new_outputs(self) -> list[Array]:
        """Arrays for a call to fill."""
        try:
            return [np.empty(shape, dtype) for shape, dtype in self.outputs]
        except MemoryError as error:
            raise OutOfMemoryError(f"the machine has no memory for the outputs ({error}): use smaller inputs") from None


Invoker = Callable[[Extent], Callable[[Any, Sequence[Any]], int]]  # gives a stand-in for `basalt_call`


class Executable:
    """A computation, built and bound to the memory of its variables. Any number of threads may call it."""

    def __init__(
        self,
        computation: Computation,
        options: Options,
        context: Context | None = None,
        threads: int | None = None,
        *,
        flush: bool = False,
    ) -> None:
        self.computation, self._options, self._flush = computation, options, flush
        self._program: Program | None = None
        with progress.shown("compiling"), loading_runtime():
            self.manifest = self._manifest()
        owners = (slot.content.context for slot in self.manifest.slots if isinstance(slot.content, Variable))
        self.context = common_context([context, *owners]) or current()
        self.threads = resolve_threads(self.context.threads if threads is None else threads)
        self.context.check_open()
        self.entry = cache_folder() / self.manifest.entry
        self._library = Library(self.entry)
        self._binding = self._bind(self.manifest.slots, self.manifest.prepare_bytes)
        self.invoke = runtime().basalt_call
        self._expected = {name: FIRST_GUESS for name, _ in self.manifest.found}

    @property
    def program(self) -> Program:
        """Its C and its schedules. After a warm start they are generated only if somebody asks."""
        self._program = self._program or generate(self.computation, self._options, flush=self._flush)
        return self._program

    def _manifest(self) -> Manifest:
        key = Key.of(self.computation, self._options, self._flush)
        if key and (manifest := key.recall()):
            return manifest
        manifest = _built(self.program)
        if key:
            key.remember(manifest)
        return manifest

    def _bind(self, slots: Sequence[Slot], scratch: int | None) -> Any:
        """What is prepared lies together, in the order of its use, and so on huge pages."""
        paging.page_out(slot.content for slot in slots if slot.source and isinstance(slot.content, leaves.Data))
        lengths = (slot.content if isinstance(slot.content, int) else 0 for slot in slots)
        *offsets, total = itertools.accumulate(lengths, initial=0)
        if scratch is not None:
            self._prepared = Variable(self.context, (total,), np.dtype(np.uint8), "the function's prepared weights")
        self._constants = []  # another function may page them out, so these very arrays are kept
        table: list[dict[str, Any]] = []
        mappings: list[Any] = []
        for (content, written, source), offset in zip(slots, offsets, strict=True):
            if isinstance(content, Variable):
                table.append({"buffer": content.handle, "written": written, "source": source})
            elif isinstance(content, int):
                table.append({"buffer": self._prepared.handle, "offset": offset})
            else:
                self._constants.append(array := content.array)
                table.append({"constant": ffi.from_buffer(array)})
                if source and paging.is_paged(array) and array.base not in mappings:
                    mappings.append(array.base)
                    table[-1] |= {"pages": ffi.from_buffer(array.base), "paged_bytes": len(mappings[-1])}
        routines = self._library.routine(RUN), ffi.NULL if scratch is None else self._library.routine(PREPARE)
        binding = runtime().basalt_binding_new(
            self.context.handle, *routines, scratch or 0, table, len(table), self.threads
        )
        if not binding:
            raise self.context.error(ErrorCode.OUT_OF_MEMORY, "a function")
        return ffi.gc(binding, runtime().basalt_binding_release)

    def extent(self, dims: Mapping[str, int]) -> Extent:
        """Check named dimensions against what the graph requires, and size the outputs and the workspace."""
        shapes.check_met(self.manifest.requirements, dims)
        if self.manifest.found:
            try:
                return self._roomy(dims, Room.of(self.manifest, dims, self._expected))
            except OutOfMemoryError:
                return self._roomy(dims, self._least_room(dims))
        validation.check_bytes(self.manifest.varying, dims)
        outputs = [(walk.resized(shape, dims), dtype) for shape, dtype in self.manifest.outputs]
        return self._extent(dims, outputs, self.manifest.workspace.bytes(dims))

    def _extent(self, dims: Mapping[str, int], outputs: Any, workspace: int, room: Room | None = None) -> Extent:
        if workspace > MAX_TENSOR_BYTES:
            given = ", ".join(f"{name} = {size}" for name, size in {**dims, **(room.maxima if room else {})}.items())
            raise OutOfMemoryError(
                f"with {given}, the function needs {workspace} bytes of workspace: use smaller inputs"
            )
        handle = ffi.new(
            "struct extent *", [self._binding, workspace, [dims[name] for name in self.manifest.dimensions]]
        )
        return Extent(dims, outputs, workspace, handle, room)

    def _roomy(self, dims: Mapping[str, int], room: Room) -> Extent:
        outputs = [((count,), dtype) for count, (_, dtype) in zip(room.outputs, self.manifest.outputs, strict=True)]
        return self._extent(dims, outputs, room.workspace, room)

    def _least_room(self, dims: Mapping[str, int]) -> Room:
        return Room.exactly(self.manifest, {**dict.fromkeys(self._expected, 0), **dims})

    def find(
        self, extent: Extent, inputs: Sequence[Array], invoker: Invoker | None = None
    ) -> tuple[list[Array], Extent]:
        """The outputs of a computation whose sizes depend on data, and an extent that had room for them."""
        try:
            return self._find(extent, inputs, invoker, HEADROOM)
        except OutOfMemoryError:  # perhaps only for what was to spare
            self._expected = dict.fromkeys(self._expected, 0)
            return self._find(self._roomy(extent.dims, self._least_room(extent.dims)), inputs, invoker, 1)

    def _find(
        self, extent: Extent, inputs: Sequence[Array], invoker: Invoker | None, headroom: float
    ) -> tuple[list[Array], Extent]:
        manifest, given = self.manifest, extent.dims
        while room := extent.room:
            outputs = extent.new_outputs()
            limits = ffi.new("int64_t[]", [*room.maxima.values(), room.workspace, *(array.nbytes for array in outputs)])
            invoke = invoker(extent) if invoker else self.invoke
            status = invoke(extent.handle, [*map(ffi.from_buffer, (*inputs, *outputs)), limits])
            if status and status <= len(manifest.checks):
                raise self.error(status, extent)
            count = status - len(manifest.checks) if status else len(room.maxima)
            found = dict(zip(room.maxima, limits[0:count], strict=False))
            if not status:
                break
            name, size = list(found.items())[-1]
            if size < 0:
                raise ShapeError(f"the size {name!r}, which depends on data, is negative: {size}")
            shapes.check_met(manifest.requirements, {**given, **found})
            needed = self._least_room({**given, **found})
            if headroom > 1:
                self._expected = self._expected | {name: max(self._expected[name], math.ceil(size * headroom))}
                needed |= Room.of(manifest, given, self._expected)
            assert room | needed != room, f"the call stopped at {name}, though it had room"
            extent = self._roomy(given, room | needed)
        value_of = sizes.evaluator({**given, **found})
        for array, (shape, _) in zip(outputs, manifest.outputs, strict=True):
            array.resize(tuple(map(value_of, shape)), refcheck=False)
        return outputs, extent

    def error(self, status: int, extent: Extent) -> BasaltError:
        """The error for the status of a call."""
        if status < 0:
            return self.context.error(status, f"the function's workspace ({extent.workspace_bytes} bytes)")
        return BasaltError.from_status(*self.manifest.checks[status - 1])

    def call(self, extent: Extent, inputs: Sequence[Array]) -> list[Array]:
        """The outputs for inputs that are contiguous, aligned, and of exactly the right shapes and dtypes."""
        if extent.room:
            return self.find(extent, inputs)[0]
        outputs = extent.new_outputs()
        if status := self.invoke(extent.handle, [ffi.from_buffer(array) for array in (*inputs, *outputs)]):
            raise self.error(status, extent)
        return outputs


def loss_gradients(loss: Node, trained: Sequence[Node]) -> dict[Node, Node]:
    """The loss's gradient for each of these parameters that it depends on."""
    found = {node: g for node, g in zip(trained, autodiff.gradients(loss, trained), strict=True) if g is not None}
    if not found:
        raise GraphError("the loss depends on none of the optimizer's parameters that are not frozen")
    return found
