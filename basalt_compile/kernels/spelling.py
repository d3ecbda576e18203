"""How types, numbers, names, sizes and single elements are written in C."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.sizes import Atom, Clamped, Quotient, Size
from basalt_compile.ops.elementwise import Elementwise

_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t", "bool": "uint8_t"}
_NARROW = {dtypes.FLOAT16: "half", dtypes.BFLOAT16: "bfloat"}  # as basalt_scalar.h calls them


def c_type(dtype: DType) -> str:
    """The C type that holds an element."""
    return _TYPES.get(dtype.name, f"{dtype.name}_t")


def literal(value: Any, dtype: DType) -> str:
    """A number, bit for bit."""
    number: Any = np.asarray(value, dtype).reshape(())[()]
    if dtype.kind == "b" or dtype in dtypes.NARROW_FLOATS:
        return str(number.view(f"u{dtype.itemsize}"))
    if dtype.kind == "u":
        return f"{number}u"
    if dtype.kind == "i":
        # The lowest integer has no literal: C would negate one that is too large.
        return f"({number + 1} - 1)" if number == np.iinfo(dtype).min else f"({number})" if number < 0 else str(number)
    if math.isnan(number):
        return f"{c_type(dtype)}_from_bits({int(number.view(f'u{dtype.itemsize}')):#x}u)"
    if math.isinf(number):
        text = "INFINITY" if dtype == dtypes.FLOAT32 else "HUGE_VAL"
    else:
        plain = number == 0 or 1e-4 <= abs(number) < 1e7
        digits = (np.format_float_positional if plain else np.format_float_scientific)(abs(number), trim="0")
        text = digits + ("f" if dtype == dtypes.FLOAT32 else "")
    return f"(-{text})" if np.signbit(number) else text


def word(text: str, default: str) -> str:
    """Part of an identifier, from a user's text. In lower case it is no macro; callers add what keeps it unique."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower())).lstrip("0123456789_")[:40].rstrip("_") or default


def comment(text: str) -> str:
    """A user's text, with nothing left in it that could end a comment or continue a line."""
    return re.sub(r"[^A-Za-z0-9 _.,:;=<>()\[\]+*/@'-]|(?<=\*)/|(?<=/)\*", "_", text)


def shown(value: object) -> str:
    """A name or a category for people to read. It cannot end a C comment, a line, or code in a Markdown table."""
    if not isinstance(value, str):
        return str(value)
    quoted = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in json.dumps(value, ensure_ascii=False))
    return re.sub(r"[`|]|(?<=\*)/|(?<=/)\*|(?<=\?)\?", lambda found: f"\\x{ord(found[0]):02x}", quoted)


def element(op: Elementwise, dtype: DType, operands: Sequence[str]) -> str:
    """An elementwise op on single elements of `dtype`."""
    form = next(form for kinds, form in op.c.items() if dtype.kind in kinds)
    wrapping, suffix = "uint64_t" if dtype.itemsize == 8 else "uint32_t", "f" if dtype == dtypes.FLOAT32 else ""
    return form.format(*operands, t=c_type(dtype), u=wrapping, bits=8 * dtype.itemsize, f=suffix)


def accumulating(dtype: DType, doubles: bool) -> DType:
    """The dtype of a running sum or product of single elements.

    Integers stay unsigned throughout: gcc 12 miscompiles a loop that converts its sum to and fro at each step.
    """
    if dtype.kind in "iu":
        return dtypes.UINT64 if dtype.itemsize == 8 else dtypes.as_dtype("uint32")
    return dtypes.FLOAT64 if dtypes.is_float(dtype) and doubles else dtype


def conversion(x: str, source: DType, dtype: DType) -> str:
    """An element in another dtype."""
    if source in _NARROW:
        x, source = f"float_from_{_NARROW[source]}({x})", dtypes.FLOAT32
    if source == dtypes.FLOAT32 and dtype in _NARROW:
        return f"{_NARROW[dtype]}_from_float({x})"
    if dtype in _NARROW:
        return f"{_NARROW[dtype]}_from_double((double){x})"
    if dtype == dtypes.BOOL:
        return f"{x} != 0"
    if dtypes.is_float(source) and not dtypes.is_float(dtype):
        lowest, highest = dtypes.extremes(dtype)
        low, high = (
            f"{x} {relation} {literal(bound, source)}" for relation, bound in (("<=", lowest), (">=", highest))
        )
        ends = f"{low} ? {literal(lowest, dtype)} : {high} ? {literal(highest, dtype)}"
        return f"{x} != {x} ? 0 : {ends} : ({c_type(dtype)}){x}"
    if (source, dtype) == (dtypes.FLOAT64, dtypes.FLOAT32):  # gcc 12 vectorises (double)(float)x into plain x
        return f"(volatile float[]){{(float){x}}}[0]"
    return f"({c_type(dtype)}){x}"


class Sizes:
    """Spells sizes and indices. It gives each named dimension an identifier, the same throughout a program.

    One that is part of a `program` has a variable for each quotient and maximum too, so its text never nests.
    """

    def __init__(self, program: Sizes | None = None, holder: str = "") -> None:
        self.identifiers: dict[Atom, str] = program.identifiers if program else {}
        self.used: dict[Atom, str] = {}  # the variables that this one has spelled
        self._nests, self._holder = program is None, holder

    def identifier(self, atom: Atom) -> str:
        """The variable that holds a named dimension, or a function of some."""
        if atom not in self.identifiers:
            name = f"{word(atom, 'axis')}_size" if isinstance(atom, str) else f"size{len(self.identifiers)}"
            self.identifiers[atom] = f"d{len(self.identifiers)}_{name}" if name in self.identifiers.values() else name
        return self.used.setdefault(atom, self.identifiers[atom])

    def formula(self, atom: Clamped | Quotient) -> str:
        """What the variable of a quotient or a maximum is set to."""
        parts = (sizes.polynomial(part, self.variable) for part in atom.parts)
        return ("size_max({}, 0)" if isinstance(atom, Clamped) else "size_divide({}, {})").format(*parts)

    def variable(self, atom: Atom) -> str:
        """An atom's value."""
        return self.formula(atom) if self._nests and not isinstance(atom, str) else self._holder + self.identifier(atom)

    def __call__(self, size: Size) -> str:
        """A size, in brackets unless it is a name, a number or a call."""
        text = sizes.polynomial(size, self.variable)
        return text if re.fullmatch(r"(\w+->)?\w+(\([^()]*\))?", text) else f"({text})"

    def index(self, terms: Iterable[tuple[str, Size]], offset: Size = 0) -> str:
        """The sum of an offset and of indices times their strides."""
        counted = [(index, stride) for index, stride in terms if stride != 0 and index != "0"]
        parts = [index if stride == 1 else f"{index} * {self(stride)}" for index, stride in counted]
        return " + ".join(parts + [self(offset)] * (offset != 0 or not parts))

    def digits(self, flat: str, shape: Sequence[Size]) -> list[str]:
        """The index along each axis of the element numbered `flat`."""
        digits: list[str] = []
        for size, step in zip(shape, shapes.dense_strides(tuple(shape)), strict=True):
            quotient = flat if step == 1 else f"{flat} / {self(step)}"
            leading = set(digits) <= {"0"}
            digits.append("0" if size == 1 else quotient if leading else f"{quotient} % {self(size)}")
        return digits

    def terms(self, flat: str, layout: Layout) -> list[tuple[str, Size]]:
        """The indices and strides that lead to step number `flat` of a walk."""
        walk = layout.coalesced()
        return list(zip(self.digits(flat, walk.shape), walk.strides, strict=True))
