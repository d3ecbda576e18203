"""A training step cut in two, with one sum over the ranks between the gradients and the update.

What is summed is one vector: each gradient and each next running statistic, then the loss, all times the rank's
number of rows; then rank 0's learning rate; then the rows; then 1 if the rank failed. Dividing by the total rows gives
the whole batch's means.
A loss that divides by a count, as of the labels that are not ignored, needs an earlier sum, of those counts.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_compile import program
from basalt_compile.distributed.means import Summary
from basalt_compile.distributed.ranks import Ranks
from basalt_compile.errors import GraphError, ParameterError
from basalt_compile.frontend import feeds, finite
from basalt_compile.frontend.function import MAX_REMEMBERED_SHAPES
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.step import Optimizing, check_optimizer
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.native.variable import read_all, write_all
from basalt_compile.ops import assembly, effects, leaves, slicing, views
from basalt_compile.ops.elementwise import cast
from basalt_compile.passes.computation import Computation
from basalt_compile.passes.effects import choose_mode
from basalt_compile.passes.recognition import recognise_attention

RATE, ROWS, FAILED = -3, -2, -1  # places in the vector


def _rows(inputs: Sequence[Node]) -> Size:
    """The first axis of the first input where that has a name, or else of the first input that has an axis."""
    leading = [node.shape[0] for node in inputs if node.rank]
    if not leading:
        raise ParameterError("data_parallel needs an input whose first axis is the rows of the batch")
    return next((size for size in leading if not isinstance(size, int)), leading[0])


def _without_statistics(inputs: tuple[Node, ...], loss: Node) -> tuple[Node, dict[Node, Node]]:
    """The loss with its running statistics left unchanged, and their next values."""
    statistics = finite.running_statistics(inputs, [loss])

    def rule(node: Node) -> Node:
        return node.inputs[0] if node.op is effects.WITH_UPDATE and node.inputs[1] in statistics else node

    return walk.rewrite([loss], rule)[0], statistics


def _build(computation: Computation) -> program.Executable:
    # Both halves run between updates, so packing the weights ahead of a call would gain nothing.
    options = dataclasses.replace(program.current_options(), volatile=frozenset(program.variables_of(computation)))
    return program.Executable(computation, options, flush=True)


class DataParallel:
    """A training step that every rank calls on its own rows. It returns the loss of all the ranks' rows."""

    def __init__(self, graph: Graph, optimizer: Optimizing, comm: Any) -> None:
        self.graph, self.optimizer, self.training = graph, optimizer, True
        self._inputs = inputs = graph._input_nodes
        loss, statistics = _without_statistics(inputs, recognise_attention(choose_mode(graph._output_nodes, True))[0])
        summary, self._counts = Summary(loss, _rows(inputs)), None
        if summary.counts:
            counts = [*summary.counts, leaves.scalar(_rows(inputs), dtypes.FLOAT64)]
            own = assembly.concatenate([views.reshape(cast(count, dtypes.FLOAT64), (1,)) for count in counts], 0)
            # Only the gradients' program may move dropout's keys, so that both see the same masks.
            (own,) = walk.rewrite([own], lambda node: node.inputs[0] if node.op is effects.WITH_UPDATE else node)
            self._counts = _build(Computation(inputs, (own,)))
            totals = leaves.placeholder("counts of all ranks", own.shape, own.dtype)
            inputs, loss = (*inputs, totals), summary.with_totals(totals)
        gradients = program.trainable_gradients(loss, [parameter._node for parameter in optimizer.parameters])
        means = [*gradients.values(), *statistics.values(), loss]
        dtype = dtypes.computing(dtypes.promote(*(mean.dtype for mean in means)))

        rows = views.reshape(leaves.scalar(_rows(self._inputs), dtype), (1,))
        pieces = [views.reshape(cast(mean, dtype), (-1,)) * rows for mean in means]
        vector = assembly.concatenate([*pieces, leaves.constant([0], dtype), rows, leaves.constant([0], dtype)], 0)
        self._gradients = _build(Computation(inputs, (vector,)))
        self._counters = [node.attrs["variable"] for node, _ in self._gradients.computation.updates]
        self._extent = functools.lru_cache(MAX_REMEMBERED_SHAPES)(self._new_extent)

        self._sums = sums = leaves.placeholder("sums", vector.shape, dtype)
        start: Size = 0
        mean_of = {}
        for like in (*gradients, *statistics, loss):
            piece = slicing.getitem(sums, slice(start, start := start + like.count)) / slicing.getitem(sums, ROWS)
            mean_of[like] = views.reshape(piece, like.shape)
        updates, bounded = optimizer._step({x: cast(mean_of[x], dtypes.computing(x.dtype)) for x in gradients})
        averaged = {state: cast(mean_of[state], state.dtype) for state in statistics}
        whole_loss = cast(mean_of[loss], loss.dtype)
        checks = (finite.finite_loss(whole_loss), *bounded, *finite.stay_finite(averaged.items()))
        update = Computation((sums,), (whole_loss,), tuple((updates | averaged).items()), checks)
        self._update = _build(update)
        self._update_extent = self._update.extent({})

        self._ranks = Ranks(comm, 2 if self._counts else 1)
        self._start_alike([*program.variables_of(Computation(inputs, (loss,))), *program.variables_of(update)])

    def _start_alike(self, nodes: Sequence[Node]) -> None:
        """Give every rank the first one's weights and optimizer state, but dropout masks of its own."""
        comm, variables = self._ranks.comm, [node.attrs["variable"] for node in dict.fromkeys(nodes)]
        models = comm.allgather((self._sums.shape, [(each.shape, each.dtype.name) for each in variables]))
        if other := next((rank for rank, model in enumerate(models) if model != models[0]), 0):
            raise GraphError(f"ranks 0 and {other} have different parameters or optimizers: build one model on all")
        keys = {node.attrs["variable"] for node, _ in self._gradients.computation.updates if node.dtype == np.uint64}
        values = dict(zip(variables, read_all(variables), strict=True))
        for variable, value in values.items():
            comm.Bcast(value.reshape(-1).view(np.uint8))
            if variable in keys and comm.rank:
                value[...] = np.random.SeedSequence([value.item(), comm.rank]).generate_state(1, np.uint64)[0]
        write_all(values)

    def _new_extent(self, half: program.Executable, *shapes: tuple[int, ...]) -> program.Extent | None:
        """None for a rank without rows, whose means are 0 / 0."""
        dims = feeds.read_dimensions(self._inputs, shapes)
        return half.extent(dims) if walk.resized((_rows(self._inputs),), dims) != (0,) else None

    def __call__(self, /, *arrays: Any, **named: Any) -> Array:
        """Take one step. If any rank fails in it, every rank raises an error, and nothing changes."""
        before = read_all(self._counters) if self._counters else []  # the first half moves dropout's keys
        try:
            return self._step(arrays, named)
        except Exception:
            if before:
                write_all(dict(zip(self._counters, before, strict=True)))
            raise

    def _step(self, arrays: Sequence[Any], named: dict[str, Any]) -> Array:
        failure: Exception | None = None

        def result(half: program.Executable, *totals: Array) -> Array:
            nonlocal failure
            try:
                inputs = feeds.as_arrays(self._inputs, self.graph._in_order(arrays, named))
                if not failure and (extent := self._extent(half, *(array.shape for array in inputs))):
                    return half.call(extent, [*inputs, *totals])[0]
            except Exception as error:  # the other ranks are waiting, so this one must still join the sum
                failure = error
            (output,) = half.computation.outputs
            return np.zeros(sizes.evaluate(output.count, {}), output.dtype)

        totals = [result(self._counts)] if self._counts else []
        for counts in totals:
            self._ranks.sum(counts)
        vector, rate = result(self._gradients, *totals), self.optimizer.lr
        vector[FAILED], vector[RATE] = failure is not None, 0 if self._ranks.comm.rank else rate
        self._ranks.sum(vector)
        if vector[FAILED]:
            causes = self._ranks.comm.allgather(failure and f"{type(failure).__name__}: {failure}")
            rank = next(rank for rank, cause in enumerate(causes) if cause)
            raise failure or GraphError(f"rank {rank} failed, so nothing was updated: {causes[rank]}")
        if not vector[ROWS]:
            raise GraphError("no rank was given any rows, so nothing was updated")
        if vector.dtype.type(rate) != vector[RATE]:
            self.optimizer.lr = float(vector[RATE])
        return self._update.call(self._update_extent, [vector])[0]


def data_parallel(
    inputs: Tensor | Sequence[Tensor], loss: Tensor, *, optimizer: Optimizing, comm: Any = None
) -> DataParallel:
    """Compile a training step for the ranks of an mpi4py communicator, by default the world. Each must call this.

    `loss` must be a mean over the rows, as Basalt's losses are by default; ranks count by their numbers of rows.
    All ranks start from the weights of rank 0, and follow its learning rate.
    """
    if not isinstance(loss, Tensor):
        raise ParameterError(f"loss must be one tensor, not {type(loss).__name__}")
    return DataParallel(Graph(inputs, loss), check_optimizer(optimizer), comm)
