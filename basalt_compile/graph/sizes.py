"""Sizes: integers, or integer expressions over named dimensions.

A symbolic size is a polynomial in canonical form, so that equal sizes compare equal. Its variables are names, floor
quotients, and max(size, 0), in which every min and max is written. A name is that of an input's axis, or is `Found`.
"""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias, TypeVar, cast

TYPICAL_DIMENSION = 128  # what a name is taken to be where a choice needs a number; it never affects a result's value
LARGEST_DIVISOR = 1 << 12  # that two quotients are merged into; it keeps their dividend far inside 32 bits
LONGEST_TEXT = 100  # of a quotient or a maximum in a message


class Found(str):
    """The name of a size that depends on data: the value of `source`, a rank-0 int64 node.

    Equal nodes are shared, so two tensors that one mask selects from have the same size.
    """

    source: Any
    label: str  # what users see
    most: Size | None  # a bound on it, if there is one

    def __new__(cls, source: Any, label: str, most: Size | None) -> Found:
        """The name for this node."""
        name = super().__new__(cls, f"{label}#{source.serial}")
        name.source, name.label, name.most = source, label, most
        return name

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.source, self.label, self.most


def _label(name: str) -> str:
    return name.label if isinstance(name, Found) else name


class _Derived:
    """A function of other sizes. They nest as deep as a model does, so what needs a walk is worked out once."""

    def __init__(self, form: str, *parts: Size) -> None:
        self.parts, self.names = parts, frozenset[str]().union(*map(names_in, parts))
        text = form.format(*parts)
        self.text = text if len(text) <= LONGEST_TEXT else f"f({', '.join(sorted(map(_label, self.names)))})"
        terms = [[([*map(_key, monomial)], factor) for monomial, factor in _terms(part)] for part in parts]
        self.key = type(self).__name__ + hashlib.blake2b(repr(terms).encode(), digest_size=16).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Derived) and self.key == other.key


class Quotient(_Derived):
    """floor(dividend / divisor), and 0 where the divisor is 0."""

    __match_args__ = ("dividend", "divisor")

    def __init__(self, dividend: Size, divisor: Size) -> None:
        super().__init__("(({}) // ({}))", dividend, divisor)
        self.dividend, self.divisor = dividend, divisor
        self.never_negative = never_negative(dividend) and never_negative(divisor)


class Clamped(_Derived):
    """max(size, 0)."""

    __match_args__ = ("size",)
    never_negative = True

    def __init__(self, size: Size) -> None:
        super().__init__("max({}, 0)", size)
        self.size = size


Atom: TypeAlias = str | Quotient | Clamped
Monomial: TypeAlias = tuple[Atom, ...]


class Symbolic:
    """A size that is known only at run time. A plain name equals its string."""

    __slots__ = ("_hash", "_names", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms  # highest degree first
        self._hash = hash(self.name or terms)
        self._names: frozenset[str] | None = None

    @property
    def name(self) -> str | None:
        """The dimension's name, if this size is nothing more than that."""
        monomial, factor = self.terms[0]
        is_atom = factor == 1 and len(monomial) == 1 and len(self.terms) == 1
        return monomial[0] if is_atom and isinstance(monomial[0], str) else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Symbolic):
            return self.terms == other.terms
        return isinstance(other, str) and other == self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbolic, (self.terms,)  # the hash of a string differs between processes

    def __repr__(self) -> str:
        return polynomial(self, lambda atom: _label(atom) if isinstance(atom, str) else atom.text)

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *_terms(other)]) if _is_size(other) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if type(other) is int and other:  # the commonest case, which leaves the terms in order
            return Symbolic(tuple([(monomial, factor * other) for monomial, factor in self.terms]))
        if not _is_size(other):
            return NotImplemented
        return _collect((_sorted(a + b), i * j) for a, i in self.terms for b, j in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other if _is_size(other) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other) if _is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self) if _is_size(other) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if _is_size(other) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self if _is_size(other) else NotImplemented


Size: TypeAlias = int | Symbolic
_Function = TypeVar("_Function", bound=Callable[..., Any])


def plain(value: Any) -> Any:
    """A value in which sizes compare as expressions, also within tuples, lists and slices. Those of users do not."""
    if isinstance(value, Symbolic):
        return value if type(value) is Symbolic else Symbolic(value.terms)
    if isinstance(value, slice):
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    return type(value)(map(plain, value)) if type(value) in (tuple, list) else value


def _is_size(value: object) -> bool:
    return isinstance(value, (int, Symbolic, numbers.Integral))


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), int(size)),)


def _key(atom: Atom) -> str:
    """Short text that no unequal atom has, and by which atoms are ordered."""
    return repr(atom) if isinstance(atom, str) else atom.key


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=_key))


def _remembering(function: _Function) -> _Function:
    """A cache for a function of sizes. It leaves out those that hold nodes, or it would keep their weights alive."""
    cached = functools.lru_cache(maxsize=4096)(function)

    @functools.wraps(function)
    def choose(*given: Size) -> Any:
        return (function if any(map(found_in, given)) else cached)(*given)

    return cast(_Function, choose)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [*map(_key, term[0])]))
    return Symbolic(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


def _of_atom(atom: Atom) -> Symbolic:
    return Symbolic((((atom,), 1),))


def named(name: str) -> Symbolic:
    """The named dimension `name`."""
    return _of_atom(name)


def product(sizes: Iterable[Size]) -> Size:
    """The product of sizes; 1 for none."""
    number = 1
    rest: Size | None = None
    for size in sizes:
        if isinstance(size, Symbolic):
            rest = size if rest is None else rest * size
        else:
            number *= size
    return number if rest is None else rest * number


@_remembering
def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Dividend / divisor if that is provably whole, by long division."""
    if divisor == 0:
        return None
    leading, leading_factor = _terms(divisor)[0]
    quotient: Size = 0
    while dividend != 0:
        monomial, factor = _terms(dividend)[0]
        if factor % leading_factor or Counter(leading) - Counter(monomial):
            return None
        term = _collect([(_sorted((Counter(monomial) - Counter(leading)).elements()), factor // leading_factor)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def floor_divide(dividend: Size, divisor: Size) -> Size:
    """floor(dividend / divisor), and 0 where the divisor is 0; but a factor cancels, so 6n // n is 6 for every n."""
    if divisor == 0:
        return 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if isinstance(divisor, Symbolic):
        return _of_atom(Quotient(dividend, divisor))
    if divisor < 0:
        return floor_divide(-dividend, -divisor)
    divisor = int(divisor)
    whole = _collect((monomial, factor // divisor) for monomial, factor in _terms(dividend))
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    if (common := math.gcd(divisor, *(factor for monomial, factor in rest.terms if monomial))) > 1:
        reduced = _collect((monomial, factor // common) for monomial, factor in rest.terms)
        return whole + floor_divide(reduced, divisor // common)
    for term in rest.terms:
        match term:  # (a // m + b) // n is (a + m * b) // (m * n), so strided layers do not nest
            case ((Quotient(inner, int(step)) as atom,), 1) if step * divisor <= LARGEST_DIVISOR:
                return whole + floor_divide(inner + (rest - _of_atom(atom)) * step, step * divisor)
    return whole + _of_atom(Quotient(rest, divisor))


def ceil_divide(dividend: Size, divisor: int) -> Size:
    """ceil(dividend / divisor), for a positive divisor."""
    return (dividend + divisor - 1) // divisor


def _has_no_negative_term(terms: Iterable[tuple[Monomial, int | Fraction]]) -> bool:
    return all(
        factor >= 0 and all(isinstance(atom, str) or atom.never_negative for atom in monomial)
        for monomial, factor in terms
    )


def never_negative(size: Size) -> bool:
    """Whether size ≥ 0 is proved for every value of the names."""
    if isinstance(size, int):
        return size >= 0
    if _has_no_negative_term(_terms(size)):
        return True
    # A lower bound: a // n lies between (a - n + 1) / n and a / n. The size is whole, so above -1 is enough.
    bound: dict[Monomial, int | Fraction] = defaultdict(int)
    for monomial, factor in _terms(size):
        match monomial:
            case (Quotient(dividend, int(divisor)),):
                for part, share in _terms(dividend - (divisor - 1) * (factor > 0)):
                    bound[part] += Fraction(factor * share, divisor)
            case _:
                bound[monomial] += factor
    return bound.pop((), 0) > -1 and _has_no_negative_term(term for term in bound.items() if term[1])


def _clamped(size: Size) -> Size:
    match _terms(size):
        case (((Clamped(inner),), 1), ((), less)) if less < 0:  # so that x[1:][1:]... does not nest without end
            return maximum(inner + less, 0)
    return _of_atom(Clamped(size))


def maximum(a: Size, b: Size) -> Size:
    """The larger of two sizes."""
    excess = a - b
    if never_negative(excess):
        return a
    if never_negative(-excess):
        return b
    return b + _clamped(excess) if _terms(excess)[0][1] > 0 else a + _clamped(-excess)


def minimum(a: Size, b: Size) -> Size:
    """The smaller of two sizes."""
    return a + b - maximum(a, b)


class _Values(dict[Atom, Size]):
    """What each atom becomes, given that for each name."""

    def __init__(self, value_of: Callable[[str], Size]) -> None:
        self._value_of = value_of

    def __missing__(self, atom: Atom) -> Size:
        if isinstance(atom, Quotient):
            value = floor_divide(self(atom.dividend), self(atom.divisor))
        else:
            value = maximum(self(atom.size), 0) if isinstance(atom, Clamped) else self._value_of(atom)
        self[atom] = value
        return value

    def __call__(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        total: Size = 0
        for monomial, factor in size.terms:
            term: Size = factor
            for atom in monomial:
                term = term * self[atom]
            total = total + term
        return total


def replacer(value_of: Callable[[str], Size]) -> Callable[[Size], Size]:
    """A function that replaces every name in a size. What several sizes share is worked out once."""
    return _Values(value_of)


def evaluator(values: Mapping[str, int]) -> Callable[[Size], int]:
    """A function that gives the value of a size, given every name in it."""
    return _Values(values.__getitem__)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with some names replaced."""
    return replacer(lambda name: values[name] if name in values else named(name))(size)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`, given every name in it."""
    return evaluator(values)(size)


def with_names_at(size: Size, value: int) -> int:
    """The value of `size` when every name in it has this one."""
    return evaluate(size, dict.fromkeys(names_in(size), value))


@_remembering
def estimate(size: Size) -> int:
    """A typical value of `size`, for choices that affect only speed and memory."""
    if isinstance(size, int):
        return size
    return max(abs(with_names_at(size, TYPICAL_DIMENSION)), 1)


def smallest(size: Size) -> int:
    """A size when every named dimension is 1, but at least 1: for choices that must also suit a batch of one."""
    return max(with_names_at(size, 1), 1)


@_remembering
def is_single(size: Size) -> bool:
    """Whether a size that is not a number is 1 once the names are large, as that of x[:1] is. It may also be 0."""
    if isinstance(size, int):
        return False
    names = sorted(names_in(size))
    trials = ({name: (index + 1) * large for index, name in enumerate(names)} for large in (2**40, 3**30, 5**20))
    return all(evaluate(size, values) == 1 for values in trials)


def atoms_in(size: Size) -> list[Atom]:
    """The variables of the polynomial, but not those within them."""
    return list(dict.fromkeys(atom for monomial, _ in _terms(size) for atom in monomial))


def names_in(size: Size) -> frozenset[str]:
    """The named dimensions on which `size` depends."""
    if not isinstance(size, Symbolic):
        return frozenset()
    if size._names is None:
        size._names = frozenset().union(*([atom] if isinstance(atom, str) else atom.names for atom in atoms_in(size)))
    return size._names


def found_in(size: Size) -> list[Found]:
    """Those of its names that depend on data."""
    return [name for name in names_in(size) if type(name) is Found] if isinstance(size, Symbolic) else []


def complexity(size: Size) -> float:
    """A rank by which the simpler of two sizes that must be equal is chosen; a name beats a number."""
    if isinstance(size, int):
        return 0.5
    return 0 if size.name else math.log(len(repr(size)) + 3)


def polynomial(size: Size, word: Callable[[Atom], str]) -> str:
    """`size` as text, given that of its atoms."""
    text = ""
    for monomial, factor in _terms(size):
        factors = [word(atom) for atom in monomial] + ([str(abs(factor))] if abs(factor) != 1 or not monomial else [])
        sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
        text += sign + " * ".join(factors)
    return text


def spell(
    size: Size, name: Callable[[str], str] = str, quotient: str = "(({}) // ({}))", clamped: str = "max({}, 0)"
) -> str:
    """`size` as one expression, in Python's notation unless told otherwise."""

    def word(atom: Atom) -> str:
        if isinstance(atom, str):
            return name(atom)
        return (clamped if isinstance(atom, Clamped) else quotient).format(*(polynomial(x, word) for x in atom.parts))

    return polynomial(size, word)
