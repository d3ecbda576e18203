"""Words for a kernel: the layer it belongs to, its name, and its formula."""

from __future__ import annotations

from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import assembly, leaves
from basalt_compile.ops.lowered import PACK, PREPARED, producer
from basalt_compile.passes.access import Access, is_literal
from basalt_compile.schedule.groups import Group, Member

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "tiled_matmul": "@",
    "less": "<",
    "less_equal": "<=",
}
LONGEST_FORMULA = 100


def _origin(node: Node) -> Node:
    while node.op.family is Family.VIEW or node.op in (PACK, assembly.COPY, assembly.PAD):
        node = node.inputs[0]
    return node


def _op_name(node: Node) -> str:
    return producer(node).op.name.removeprefix("tiled_")


def short_name(node: Node) -> str:
    """What to call a value within its layer."""
    origin = _origin(node)
    return (origin.name or _op_name(origin)).rpartition(".")[2]


def layer(group: Group) -> str:
    """The name of the first layer whose weights the group reads, if there is one."""
    origins = (_origin(access.source) for access in sorted(group.loads(), key=lambda access: -access.source.rank))
    names = (node.name for node in origins if node.name and node.op in (leaves.PARAMETER, leaves.CONSTANT, PREPARED))
    return next((name.rpartition(".")[0] or name for name in names), "")


def operations(group: Group) -> list[str]:
    """The group's primitives, each once. A long list keeps its most telling ones."""
    names = list(dict.fromkeys(_op_name(member.node) for member in group.members))
    telling = [name for name in names if name not in ("add", "subtract", "multiply", "where", "negative", "copy")]
    return (telling or names)[:4]


def formula(group: Group) -> str:
    """What the group computes, as an expression if that is short, and otherwise as a list of primitives."""
    texts: dict[Node, str] = {}

    def operand(access: Access) -> str:
        if is_literal(access.source):
            return f"{access.source.attrs['data'].array.item():g}"
        shape = _origin(access.source).shape if access.source.op is PACK else access.source.shape
        return texts.get(access.source) or f"{short_name(access.source)}{list(shape) if shape else ''}"

    def expression(member: Member) -> str:
        operands, infix = (
            [operand(access) for access in (*member.operands, *member.reads)],
            _INFIX.get(member.node.op.name),
        )
        text = f"({operands[0]} {infix} {operands[1]})" if infix else f"{_op_name(member.node)}({', '.join(operands)})"
        return text[: LONGEST_FORMULA + 1]

    for member in group.members:
        texts[member.node] = expression(member)
    last = texts[group.members[-1].node]
    if len(last) <= LONGEST_FORMULA and len({member.node for member in group.stored}) == 1:
        return last[1:-1] if last.startswith("(") else last
    names = ", ".join(dict.fromkeys(_op_name(member.node) for member in group.members))
    return f"{names}, into {', '.join(str(list(member.node.shape)) for member in group.stored)}"
