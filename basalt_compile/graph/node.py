"""The two things that a graph is made of: primitives, and the immutable nodes that apply them."""

from __future__ import annotations

import enum
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from basalt_compile.errors import UnsupportedError
from basalt_compile.graph import sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.shapes import Requirement, Shape
from basalt_compile.graph.sizes import Size

MAX_RANK = 32
MAX_TENSOR_BYTES = 2**47  # the address space of a 64-bit process; it keeps every offset far inside int64


def is_too_large(shape: Shape, dtype: DType) -> bool:
    """Whether the sizes that are known pass the limit. An empty axis excuses nothing: the others still make strides."""
    return math.prod(size for size in shape if isinstance(size, int) and size) * dtype.itemsize > MAX_TENSOR_BYTES


class Family(enum.Enum):
    """How a primitive becomes code."""

    LEAF = enum.auto()  # memory that exists before the call
    VIRTUAL = enum.auto()  # computed from the loop indices or the dimensions, and never stored
    VIEW = enum.auto()  # other strides over the same memory
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    CONTRACTION = enum.auto()
    ASSEMBLY = enum.auto()  # pieces that their producers write into one buffer
    STANDALONE = enum.auto()  # a kernel of its own over dense operands, such as gather
    COMPOSITE = enum.auto()  # has its own gradient, and is expanded into other primitives afterwards
    EFFECT = enum.auto()  # the value of its first operand, with a note for the compiler


OPS: dict[str, Op] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A primitive: all of its rules in one record.

    `infer(*inputs, **attrs)` gives the shape and dtype. `reference(*arrays, **attrs)` is the NumPy meaning, with every
    size evaluated. `gradient(g, y, *inputs)` gives a node, or None, for each input; it need not undo broadcasting.
    `requires(node)` lists what must hold of the sizes at run time. `valid(*inputs, **attrs)` checks a node of a saved
    file, as `graph.rules` describes; a primitive without it, such as one that only the compiler makes, cannot be saved.
    """

    name: str
    family: Family
    infer: Callable[..., tuple[Shape, DType]]
    reference: Callable[..., Any] | None = None
    gradient: Callable[..., Any] | None = None
    requires: Callable[[Node], Iterable[Requirement]] | None = None
    unique: bool = False  # equal nodes are not shared
    valid: Callable[..., None] | None = None

    def __post_init__(self) -> None:
        assert self.name not in OPS, f"two primitives are named {self.name}"
        OPS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def make(self, *inputs: Node, **attrs: Any) -> Node:
        """The node that applies this primitive. Attributes are hashable; operands are taken as they are."""
        if self.unique:
            return Node(self, inputs, attrs)
        key = (self, tuple(node.serial for node in inputs), tuple(sorted(attrs.items())))
        node = _SHARED.get(key)
        if node is None:
            node = _SHARED[key] = Node(self, inputs, attrs)
        return node


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Node]:
    """A Python operator that builds the elementwise primitive `name`, which the layer above declares."""

    def method(*operands: Any) -> Node:
        build: Any = OPS[name]
        node: Node = build(*(operands[::-1] if reflected else operands))
        return node

    return method


def _counts(values: Iterable[Any]) -> tuple[Node, ...]:
    counts: tuple[Node, ...] = ()
    for value in values:
        if isinstance(value, tuple):
            counts += _counts(value)
        elif isinstance(value, sizes.Symbolic) and (names := sizes.found_in(value)):
            counts += tuple(sorted((name.source for name in names), key=lambda node: node.serial))
    return counts


class Node:
    """One value in a graph. `==` is identity, which is equality, since equal nodes are shared.

    Beside its operands, it needs `counts`: the nodes that give the sizes in its attributes which depend on data.
    """

    __slots__ = ("__weakref__", "attrs", "count", "counts", "dtype", "inputs", "op", "serial", "shape")
    __array_ufunc__ = None  # a NumPy scalar on the left defers to the operators below

    def __init__(self, op: Op, inputs: tuple[Node, ...], attrs: Mapping[str, Any]) -> None:
        self.op, self.inputs, self.attrs = op, inputs, attrs
        self.counts: tuple[Node, ...] = _counts(attrs.values())
        self.shape, self.dtype = op.infer(*inputs, **attrs)
        self.count: Size = sizes.product(self.shape)
        self.serial = next(_SERIALS)
        if len(self.shape) > MAX_RANK:
            raise UnsupportedError(f"{op.name}: a tensor has at most {MAX_RANK} axes, not {len(self.shape)}")
        if is_too_large(self.shape, self.dtype):
            raise UnsupportedError(f"{op.name}: a tensor of shape {self.shape} is over the limit of 2**47 bytes")

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def name(self) -> str | None:
        """What the user calls this input, parameter, state or constant."""
        name: str | None = self.attrs["variable"].name if "variable" in self.attrs else self.attrs.get("name")
        return name

    def describe(self, role: str = "an operand") -> str:
        """Words for an error message, such as 'fc1.weight is (768, 256)'."""
        return f"{self.name or role} is {self.shape}"

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        """The same primitive and attributes, applied to other operands."""
        return self if tuple(inputs) == self.inputs else self.op.make(*inputs, **self.attrs)

    def __repr__(self) -> str:
        return f"<{self.name or self.op.name} {self.dtype}{list(self.shape)}>"

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __neg__, __invert__ = _operator("negative"), _operator("invert")


_SERIALS = itertools.count()
_SHARED: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
