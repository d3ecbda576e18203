"""Which operands are likely to hold many zeros. Kernels find them at run time, so a wrong guess costs only time."""

from __future__ import annotations

from basalt_compile.graph.node import Family, Node
from basalt_compile.ops.activations import relu
from basalt_compile.ops.arithmetic import add, less, less_equal, maximum, minimum, multiply, where
from basalt_compile.ops.assembly import COPY
from basalt_compile.ops.lowered import PACK
from basalt_compile.ops.transcendental import exp
from basalt_compile.passes.access import is_literal, literal_value

LOOK_BACK = 4  # operations between a relu and a product, as in a clip and a dropout


def follows_exp(node: Node) -> bool:
    """Whether each element is computed from an exponential of its own, as in a softmax and in its gradient."""
    waiting, seen = [node], set()
    while waiting and (last := waiting.pop()).op is not exp:
        if last.op.family in (Family.ELEMENTWISE, Family.VIEW) and last not in seen:
            seen.add(last)
            waiting += [operand for operand in last.inputs if operand.count == node.count]
    return last.op is exp


def is_rectified(node: Node, steps: int = LOOK_BACK) -> bool:
    """Whether elements are zero where some value has the wrong sign, as in a relu's result and in its gradient."""
    node = _unmoved(node)
    if steps == 0:
        return False
    if node.op is relu or (node.op is maximum and any(map(_is_zero, node.inputs))):
        # A sum with an earlier relu's result, as in a residual block, is seldom negative.
        sums = [each for each in map(_unmoved, node.inputs) if each.op is add]
        return not any(is_rectified(term, steps - 1) for each in sums for term in each.inputs)
    if node.op is where:
        test, branches = _unmoved(node.inputs[0]), node.inputs[1:]
        signed = test.op in (less, less_equal) and test.count == node.count and any(map(_is_zero, test.inputs))
        kept = [each for each in branches if not is_literal(_unmoved(each))]
        return (signed and any(map(_is_zero, branches))) or (len(kept) == 1 and is_rectified(kept[0], steps - 1))
    return node.op in (multiply, minimum) and any(is_rectified(each, steps - 1) for each in node.inputs)


def _unmoved(node: Node) -> Node:
    while node.op.family is Family.VIEW or node.op in (COPY, PACK):
        node = node.inputs[0]
    return node


def _is_zero(node: Node) -> bool:
    return bool(literal_value(_unmoved(node)) == 0)
