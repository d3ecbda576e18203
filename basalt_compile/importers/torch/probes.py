"""Questions about a module that its trace cannot answer, settled by calling it in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from basalt_compile.importers.torch import snapshots
from basalt_compile.importers.torch.examples import Example
from basalt_compile.importers.torch.translation import tensors_in

TOLERANCE = 1e-4  # of the largest value; the two sides may take different kernels


def squeezed_axes(node: torch.fx.Node) -> dict[int, Any]:
    """If a node is a squeeze, the axes that it would drop at a size of 1, with their sizes in the trace."""
    if getattr(node.target, "overloadpacket", None) not in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
        return {}
    shape = node.args[0].meta["val"].shape
    axes = range(len(shape)) if len(node.args) == 1 else pytree.tree_leaves(node.args[1])
    return {axis: shape[axis] for axis in axes if shape}


class _AsImported(torch.fx.Interpreter):
    """In a graph, a squeeze keeps each axis that it kept in the trace."""

    def run_node(self, node: torch.fx.Node) -> Any:
        if not (axes := squeezed_axes(node)):
            return super().run_node(node)
        dropped = [axis for axis, size in axes.items() if statically_known_true(size == 1)]
        return node.target.overloadpacket.dims(self.env[node.args[0]], dropped)


def _varied(example: Example, seed: int) -> Example:
    """Examples are often zeros, which would hide a difference. Integers stay, since they may be indices."""
    generator = torch.Generator().manual_seed(seed)

    def vary(_: int, x: torch.Tensor) -> torch.Tensor:
        return x * 0.5 + 0.5 * torch.rand(x.shape, generator=generator).to(x) if x.is_floating_point() else x.clone()

    return example.mapped(vary)


def _results(run: Callable[..., Any], example: Example) -> list[torch.Tensor]:
    with torch.random.fork_rng(devices=()), torch.no_grad():
        torch.manual_seed(0)
        return [result.squeeze().clone() for result in tensors_in(run(*example.args, **example.kwargs))]


def _alike(found: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> bool:
    def close(a: torch.Tensor, b: torch.Tensor) -> bool:
        if not b.is_floating_point() or not b.numel():
            return torch.equal(a, b)
        return torch.allclose(a, b, 0, TOLERANCE * float(b.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)

    return [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted] and all(
        map(close, found, wanted)
    )


def remembers(module: torch.nn.Module, example: Example) -> bool:
    """Whether a call changes the next one's results, other than through parameters and buffers."""
    with snapshots.preserved(module, weights=True) as snapshot:
        try:
            first = _results(module, _varied(example, 0))
            snapshot.restore()
            _results(module, _varied(example, 1))
            snapshot.restore_tensors()
            return not _alike(_results(module, _varied(example, 0)), first)
        except Exception:  # the examples need only have the right shapes, but then nothing is proved
            return True


def agree(module: torch.nn.Module, program: ExportedProgram, example: Example) -> bool:
    """Whether a module's program gives its outputs and buffers, at sizes for which it was not traced."""
    stored = {**program.state_dict, **program.constants}

    def by_program(*args: Any, **kwargs: Any) -> Any:
        given = iter(pytree.tree_leaves((args, kwargs)))
        specs = program.graph_signature.input_specs
        values = [next(given) if spec.kind is InputKind.USER_INPUT else stored[str(spec.target)] for spec in specs]
        return _AsImported(program.graph_module).run(*values, enable_io_processing=False), [*module.buffers()]

    def by_module(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs), [*module.buffers()]

    with snapshots.preserved(module, weights=True) as snapshot:
        try:
            wanted = _results(by_module, _varied(example, 0))
            snapshot.restore()
            return _alike(_results(by_program, _varied(example, 0)), wanted)
        except Exception:  # such as batch norm's, which cannot train on one row
            return False
