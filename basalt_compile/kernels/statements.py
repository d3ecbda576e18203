"""The straight-line code for one step of a kernel: loads, elementwise ops and stores, on vectors or single elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node
from basalt_compile.graph.sizes import Size
from basalt_compile.kernels import spelling
from basalt_compile.kernels.site import SCALAR_WORK, Site
from basalt_compile.ops import leaves
from basalt_compile.ops.elementwise import Elementwise
from basalt_compile.ops.lowered import LOOK_UP, NARROW
from basalt_compile.passes.access import Access, is_literal
from basalt_compile.schedule.groups import Group, Member

# The prefix of the functions that move each kind of vector; see runtime_c/basalt_simd.h.
_VECTORS = {"float32": "vec", "int32": "ivec", "uint32": "ivec", "bool": "mask", "float16": "half", "bfloat16": "half"}
_NARROW = ("int8", "uint8", "int16")  # see runtime_c/basalt_narrow.h
_VECTORS |= {name: name for name in _NARROW}
_VECTOR_CASTS = {
    ("bool", "float32"): "vec_select({0}, vec_splat(1), vec_splat(0))",
    ("bool", "int32"): "ivec_and({0}, ivec_splat(1))",
    ("float32", "bool"): "vec_not_equal({0}, vec_splat(0))",
    ("float16", "float32"): "vec_from_half({0})",
    ("bfloat16", "float32"): "vec_from_bits(ivec_shift_left({0}, 16))",
    **{(name, "float32"): "vec_from_int({0})" for name in ("int32", *_NARROW)},
    **{(name, "int32"): "{0}" for name in _NARROW},
}

Place = Callable[[Layout], tuple[str, Size]]  # a walk's index at this step, and its stride from one lane to the next


class NoVectorFormError(Exception):
    """Something in a kernel works only on single elements, so all of the kernel must."""


@dataclass(frozen=True)
class Value:
    """A variable or a literal: a vector if it `varies` between lanes, and otherwise one element."""

    text: str
    dtype: DType
    varies: bool = False

    @property
    def vector(self) -> str:
        """The value as a vector."""
        if self.varies:
            return self.text
        if self.dtype.name not in _VECTORS:
            raise NoVectorFormError
        if self.dtype == dtypes.FLOAT32:
            return f"vec_splat({self.text})"
        return f"ivec_splat({'-' if self.dtype == dtypes.BOOL else ''}(int32_t){self.text})"


Definitions = dict[tuple[str, DType], Value]  # the variables of a scope, by their expressions


@dataclass(frozen=True)
class Statement:
    """`declared target = expression;`, where the first part, or the first two, may be missing."""

    expression: str
    target: str = ""
    declared: str = ""


@dataclass(frozen=True)
class Sweep:
    """Part of a loop: steps of `step` elements while they fit, or one `partial` step over the `live` ones left."""

    step: int
    partial: bool = False

    @property
    def live(self) -> str:
        """The number of lanes in use."""
        return "live" if self.partial else "LANES"


def sweeps(length: Size, lanes: int, copies: int = 1) -> list[Sweep]:
    """The parts of a loop over `length` elements that can be reached, taking `copies` vectors at a time if it can."""
    parts = []
    for step in dict.fromkeys((lanes * copies, lanes)):
        if not isinstance(length, int) or length >= step:
            parts.append(Sweep(step))
        length = length % step if isinstance(length, int) else length
    return parts + [Sweep(lanes, partial=True)] * (length % lanes != 0)


def step_work(group: Group, lanes: int) -> int:
    """The work at each element of a group."""
    full = [member for member in group.members if member.count == group.count]
    work = sum(member.cost + len(member.reads) for member in full) + 2 * len(group.stored)
    return work * (SCALAR_WORK // 2 if lanes == 1 else 1)


def _element_at(pointer: str, index: str) -> str:
    return pointer if index == "0" else f"{pointer} + {index}"


@dataclass(eq=False)
class Block:
    """Statements in one scope. A member is computed when its value is first asked for."""

    site: Site
    members: Mapping[Node, Member]  # those to compute here
    place: Place
    live: str = "LANES"
    numbers: Iterator[int] = field(default_factory=itertools.count)  # of variables, shared with enclosing scopes
    outer: Block | None = None  # the scope of the members of the reduced level
    in_memory: Mapping[Node, Node] = field(default_factory=dict)  # values kept by earlier loops, and in whose buffers
    defined: Definitions = field(default_factory=dict)
    values: dict[Node, Value] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)

    def take(self) -> tuple[Statement, ...]:
        """The statements since the last call."""
        taken, self.statements = self.statements, []
        return tuple(taken)

    def define(self, expression: str, dtype: DType, varies: bool) -> Value:
        """A new variable."""
        if varies and dtype.name not in _VECTORS:
            raise NoVectorFormError
        if (expression, dtype) in self.defined:
            return self.defined[expression, dtype]
        value = self.defined[expression, dtype] = Value(f"v{next(self.numbers)}", dtype, varies)
        kind = spelling.c_type(dtype) if not varies else "vec" if dtype == dtypes.FLOAT32 else "ivec"
        self.statements.append(Statement(expression, value.text, f"const {kind}"))
        return value

    def load(self, pointer: str, index: str, step: Size, dtype: DType) -> Value:
        """Elements from memory."""
        if step == 0:
            return self.define(f"{pointer}[{index}]", dtype, False)
        address = _element_at(pointer, index)
        if dtype == dtypes.FLOAT32 and step == 1:
            whole = self.live == "LANES"
            return self.define(f"vec_load({address})" if whole else f"vec_load_first({address}, live)", dtype, True)
        return self.define(
            f"{_VECTORS.get(dtype.name)}_gather({address}, {self.site.size(step)}, {self.live})", dtype, True
        )

    def read(self, access: Access) -> Value:
        """An operand's value at this step."""
        source, dtype = access.source, access.source.dtype
        if source in self.members:
            return self.value(source)
        if self.outer and source in self.outer.members:
            return self.outer.value(source)
        if is_literal(source):
            # A variable, since C would do arithmetic between two literals in int, and warn of a division by a 0.
            text = spelling.literal(source.attrs["data"].array, dtype)
            return Value(text, dtype) if dtype == dtypes.FLOAT32 else self.define(text, dtype, False)
        if source.op is leaves.SIZE:
            return self.define(
                spelling.conversion(self.site.size(source.attrs["size"]), dtypes.INT64, dtype), dtype, False
            )
        if source.op is not leaves.IOTA:
            return self.load(
                self.site.pointer(source), *self.place(self.site.from_pointer(source, access.layout)), dtype
            )
        index, step = self.place(access.layout)
        if step == 0:
            return self.define(spelling.conversion(f"({index})", dtypes.INT64, dtype), dtype, False)
        if dtype.itemsize < 4:
            raise NoVectorFormError
        ramp = f"ivec_ramp({index}, {self.site.size(step)})"
        return self.define(f"vec_from_int({ramp})" if dtype == dtypes.FLOAT32 else ramp, dtype, True)

    def value(self, node: Node) -> Value:
        """A member's value at this step."""
        if node not in self.values and node in self.in_memory:
            index, step = self.place(Layout.dense(node.shape))
            self.values[node] = self.load(self.site.pointer(self.in_memory[node]), index, step, node.dtype)
        if node not in self.values:
            self.values[node] = self._apply(node, [self.read(access) for access in self.members[node].reads])
        return self.values[node]

    def _apply(self, node: Node, operands: list[Value]) -> Value:
        op, dtype = node.op, operands[-1].dtype
        if not any(operand.varies for operand in operands):
            texts = [operand.text for operand in operands]
            if op is LOOK_UP:
                return self._look_up(node, *texts)
            if isinstance(op, Elementwise):
                return self.define(spelling.element(op, dtype, texts), node.dtype, False)
            return self.define(spelling.conversion(texts[0], dtype, node.dtype), node.dtype, False)
        if isinstance(op, Elementwise):
            form = next((form for names, form in op.vector.items() if dtype.name in names.split()), None)
        else:
            form = "{0}" if op is NARROW else _VECTOR_CASTS.get((dtype.name, node.dtype.name))
        if form is None:
            raise NoVectorFormError
        return self.define(form.format(*(operand.vector for operand in operands)), node.dtype, True)

    def _look_up(self, node: Node, index: str) -> Value:
        name, entries = f"table{next(self.numbers)}", ", ".join(map(str, node.attrs["table"]))
        self.statements.append(Statement(f"{{{entries}}}", f"{name}[]", f"static const {spelling.c_type(node.dtype)}"))
        return self.define(f"{name}[{self.site.size.index([(index, 1)], -node.attrs['first'])}]", node.dtype, False)

    def result(self, member: Member) -> Value:
        """What a member stores."""
        return self.read(member.reads[0]) if member.region else self.value(member.node)

    def store(self, member: Member, value: Value) -> None:
        """Write a value where the member's goes."""
        pointer = self.site.pointer(member.node, written=True)
        index, step = self.place(self.site.from_pointer(member.node, member.region or Layout.dense(member.node.shape)))
        if step == 0:
            self.statements.append(Statement(value.text, f"{pointer}[{index}]"))
            return
        address, vector = _element_at(pointer, index), value.vector
        if value.dtype != dtypes.FLOAT32 or step != 1:
            call = f"{_VECTORS[value.dtype.name]}_scatter({address}, {self.site.size(step)}, {self.live}, {vector})"
        else:
            call = (
                f"vec_store({address}, {vector})"
                if self.live == "LANES"
                else f"vec_store_first({address}, live, {vector})"
            )
        self.statements.append(Statement(call))

    def store_all(self, members: list[Member]) -> None:
        """Compute members and store them. Every load comes before the first store, which may be to the same buffer."""
        for member, value in [(member, self.result(member)) for member in members]:
            self.store(member, value)
