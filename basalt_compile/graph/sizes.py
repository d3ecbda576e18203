"""Sizes: integers, or integer expressions over named dimensions.

A symbolic size is a polynomial in canonical form, so that equal sizes compare equal. Its variables are names, floor
quotients, and max(size, 0), in which every min and max is written.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

TYPICAL_DIMENSION = 128  # what a name is taken to be where a choice needs a number; it never affects a result's value


@dataclass(frozen=True)
class Quotient:
    """floor(dividend / divisor), and 0 where the divisor is 0."""

    dividend: Size
    divisor: Size


@dataclass(frozen=True)
class Clamped:
    """max(size, 0)."""

    size: Size


Atom: TypeAlias = str | Quotient | Clamped
Monomial: TypeAlias = tuple[Atom, ...]


class Symbolic:
    """A size that is known only at run time. A plain name equals its string."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms  # highest degree first
        self._hash = hash(self.name or terms)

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
        return spell(self)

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


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=repr))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [repr(atom) for atom in term[0]]))
    return Symbolic(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


def _of_atom(atom: Atom) -> Symbolic:
    return Symbolic((((atom,), 1),))


def named(name: str) -> Symbolic:
    """The named dimension `name`."""
    return _of_atom(name)


def product(sizes: Iterable[Size]) -> Size:
    """The product of sizes; 1 for none."""
    number, rest = 1, None
    for size in sizes:
        if isinstance(size, Symbolic):
            rest = size if rest is None else rest * size
        else:
            number *= size
    return number if rest is None else rest * number


@functools.lru_cache(maxsize=4096)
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
    return whole if isinstance(rest, int) else whole + _of_atom(Quotient(rest, divisor))


def ceil_divide(dividend: Size, divisor: int) -> Size:
    """ceil(dividend / divisor), for a positive divisor."""
    return (dividend + divisor - 1) // divisor


def never_negative(size: Size) -> bool:
    """Whether size ≥ 0 is proved for every value of the names."""
    return all(
        factor >= 0
        and all(
            never_negative(atom.dividend) and never_negative(atom.divisor)
            for atom in monomial
            if isinstance(atom, Quotient)
        )
        for monomial, factor in _terms(size)
    )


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


def _replace(size: Size, value_of: Callable[[str], Size]) -> Size:
    def value(atom: Atom) -> Size:
        if isinstance(atom, Quotient):
            return floor_divide(_replace(atom.dividend, value_of), _replace(atom.divisor, value_of))
        if isinstance(atom, Clamped):
            return maximum(_replace(atom.size, value_of), 0)
        return value_of(atom)

    if isinstance(size, int):
        return size
    return sum(product(map(value, monomial)) * factor for monomial, factor in size.terms)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with some names replaced."""
    return _replace(size, lambda name: values[name] if name in values else named(name))


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`, given every name in it."""
    result = _replace(size, values.__getitem__)
    assert isinstance(result, int)
    return result


def with_names_at(size: Size, value: int) -> int:
    """The value of `size` when every name in it has this one."""
    return evaluate(size, dict.fromkeys(names_in(size), value))


@functools.lru_cache(maxsize=4096)
def estimate(size: Size) -> int:
    """A typical value of `size`, for choices that affect only speed and memory."""
    if isinstance(size, int):
        return size
    return max(abs(with_names_at(size, TYPICAL_DIMENSION)), 1)


def smallest(size: Size) -> int:
    """A size when every named dimension is 1, but at least 1: for choices that must also suit a batch of one."""
    return max(with_names_at(size, 1), 1)


@functools.lru_cache(maxsize=4096)
def is_single(size: Size) -> bool:
    """Whether a size that is not a number is 1 once the names are large, as that of x[:1] is. It may also be 0."""
    if isinstance(size, int):
        return False
    names = sorted(names_in(size))
    trials = ({name: (index + 1) * large for index, name in enumerate(names)} for large in (2**40, 3**30, 5**20))
    return all(evaluate(size, values) == 1 for values in trials)


def reaches(size: Size, least: int) -> Size:
    """1 where size ≥ least, and otherwise 0. It is simply 1 if a batch of one is enough: use it only for speed."""
    # The size appears once, so that an export's interval arithmetic can tell that this is at most 1.
    return 1 if smallest(size) >= least else 1 - 1 // (1 + size // least)


def names_in(size: Size) -> set[str]:
    """The named dimensions on which `size` depends."""
    names: set[str] = set()
    for monomial, _ in _terms(size):
        for atom in monomial:
            if isinstance(atom, Quotient):
                names |= names_in(atom.dividend) | names_in(atom.divisor)
            else:
                names |= names_in(atom.size) if isinstance(atom, Clamped) else {atom}
    return names


def complexity(size: Size) -> float:
    """A rank by which the simpler of two sizes that must be equal is chosen; a name beats a number."""
    if isinstance(size, int):
        return 0.5
    return 0 if size.name else math.log(len(repr(size)) + 3)


def spell(
    size: Size, name: Callable[[str], str] = str, quotient: str = "(({}) // ({}))", clamped: str = "max({}, 0)"
) -> str:
    """`size` as text, in Python's notation unless told otherwise."""

    def word(atom: Atom) -> str:
        if isinstance(atom, Quotient):
            return quotient.format(*(spell(part, name, quotient, clamped) for part in (atom.dividend, atom.divisor)))
        return clamped.format(spell(atom.size, name, quotient, clamped)) if isinstance(atom, Clamped) else name(atom)

    text = ""
    for monomial, factor in _terms(size):
        factors = [word(atom) for atom in monomial] + ([str(abs(factor))] if abs(factor) != 1 or not monomial else [])
        sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
        text += sign + " * ".join(factors)
    return text
