"""How much memory to give a call whose sizes depend on data.

A call is given a largest value for each such size, and room for its workspace and its outputs. It stops, before it
writes any state, if a size that it finds does not fit; it is then given more, and runs again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from basalt_compile.graph import sizes, validation
from basalt_compile.native.manifests import Manifest

FIRST_GUESS = 512
HEADROOM = 1.5  # beyond a size that did not fit, so that a slightly larger one will


@dataclass(frozen=True)
class Room:
    """The largest value of each size, the workspace's bytes, and each output's elements."""

    maxima: Mapping[str, int]
    workspace: int
    outputs: Sequence[int]

    @staticmethod
    def of(manifest: Manifest, given: Mapping[str, int], wanted: Mapping[str, int]) -> Room:
        """Room for the `wanted` sizes, or for their bounds if those are less."""
        dims = dict(given)
        for name, most in manifest.found:
            dims[name] = wanted[name] if most is None else max(min(wanted[name], sizes.evaluate(most, dims)), 0)
        return Room.exactly(manifest, dims)

    @staticmethod
    def exactly(manifest: Manifest, dims: Mapping[str, int]) -> Room:
        """Room for these very sizes."""
        validation.check_bytes(manifest.varying, dims)
        value_of = sizes.evaluator(dims)
        counts = [max(value_of(sizes.product(shape)), 0) for shape, _ in manifest.outputs]
        return Room({name: dims[name] for name, _ in manifest.found}, manifest.workspace.bytes(dims), counts)

    def __or__(self, other: Room) -> Room:
        """Room for both. A smaller size may need more, as when it is taken from another."""
        maxima = {name: max(most, other.maxima[name]) for name, most in self.maxima.items()}
        return Room(maxima, max(self.workspace, other.workspace), [*map(max, self.outputs, other.outputs)])
