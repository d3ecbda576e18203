"""Rules for loops."""

from __future__ import annotations

from basalt_compile.graph import walk
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.graph.shapes import Shape
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import scan
from basalt_compile.storage.checks import check_shape, expect, rule
from basalt_compile.storage.rules.movement import check_alike


@rule(scan.STEP_VARIABLE)
def _step_variable(*, shape: Shape, dtype: DType) -> None:
    pass


@rule(scan.LOOP)
def _loop(*operands: Node, carries: int, sequences: int, length: Size, reverse: bool) -> None:
    check_shape((length,))
    expect(min(carries, sequences) >= 0 and 0 < 3 * carries + 2 * sequences <= len(operands), "operands are missing")
    loop = scan.Loop.of(scan.LOOP.make(*operands, carries=carries, sequences=sequences, length=length, reverse=reverse))
    expect(all(x.op is scan.STEP_VARIABLE for x in (*loop.carries, *loop.items)), "a step variable is something else")
    expect(len(loop.variables) == carries + sequences, "a step variable is there twice")
    for x in (*loop.initial, *loop.sequences):
        expect(loop.variables.isdisjoint(scan.free_variables(x)), "a loop starts from its own step variable")
    for initial, carry, following in zip(loop.initial, loop.carries, loop.following, strict=True):
        check_alike(carry, initial)
        check_alike(carry, following)
    for sequence, item in zip(loop.sequences, loop.items, strict=True):
        expect((sequence.shape, sequence.dtype) == ((length, *item.shape), item.dtype), f"{item} is not of {sequence}")


@rule(scan.FINAL)
def _final(loop: Node, *, index: int) -> None:
    expect(loop.op is scan.LOOP and 0 <= index < loop.attrs["carries"], f"{loop} has no carry {index}")


@rule(scan.STACKED)
def _stacked(loop: Node, value: Node) -> None:
    expect(loop.op is scan.LOOP, f"{loop} is not a loop")
    expect(value in walk.ordered(loop.inputs, scan.Invariants(loop)), f"{value} is not of the loop's body")
    scope = scan.free_variables(loop) | scan.Loop.of(loop).variables
    expect(scan.free_variables(value) <= scope, f"{value} is of another loop")
