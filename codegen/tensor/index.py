"""Symbolic integers with known ranges, simplified so that reshapes and transposes need no division."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codegen.tensor.expression import Expression


class Axis:
    """An unknown in `range(extent)`: a loop's counter, a lane, or with a `source` a computed value."""

    __slots__ = ("extent", "has_source", "high", "index", "is_lane", "low", "source")

    def __init__(self, extent: int, source: Expression | None = None, is_lane: bool = False) -> None:
        self.extent = extent
        self.low = 0
        self.high = extent - 1
        self.source = source
        self.has_source = source is not None
        self.is_lane = is_lane
        self.index = Index({self: 1} if extent > 1 else {})


class Division:
    """The quotient or the remainder of an index that is never negative."""

    __slots__ = ("_hash", "_key", "dividend", "divisor", "has_source", "high", "is_remainder", "low")

    def __init__(self, dividend: Index, divisor: int, is_remainder: bool) -> None:
        self.dividend = dividend
        self.divisor = divisor
        self.is_remainder = is_remainder
        self.low = 0 if is_remainder else dividend.low // divisor
        self.high = divisor - 1 if is_remainder else dividend.high // divisor
        self._key = dividend, divisor, is_remainder
        self._hash = hash(self._key)
        self.has_source: bool = dividend.has_source

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Division) and self._key == other._key

    def apply(self, dividend: Any) -> Any:
        return dividend % self.divisor if self.is_remainder else dividend // self.divisor


Atom = Axis | Division


class Index:
    """An integer: a constant plus multiples of atoms. It lies in `low..high`. Division rounds down."""

    __slots__ = ("_hash", "constant", "has_division", "has_source", "high", "low", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = low = high = constant
        self.has_division = self.has_source = False
        for atom, factor in terms.items():
            if atom.__class__ is Division:
                self.has_division = True
            if atom.has_source:
                self.has_source = True
            if factor > 0:
                low += factor * atom.low
                high += factor * atom.high
            else:
                low += factor * atom.high
                high += factor * atom.low
        self.low: int = low
        self.high: int = high
        self._hash = 0

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        if not other.terms or not self.terms:
            return self + other.constant if self.terms else other + self.constant
        return weighted_sum([(self, 1), (other, 1)])

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else weighted_sum([(self, factor)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """Write this as `whole * divisor + rest`, with `0 <= rest.low < divisor`, and return both."""
        rest = Index({atom: factor for atom, factor in self.terms.items() if factor % divisor}, self.constant)
        shift = rest.low // divisor
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        return Index(whole, shift), rest - shift * divisor

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        if divisor == 1:
            return self, ZERO
        if self.low >= 0 and self.high < divisor and not self.has_division:
            return ZERO, self
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole, rest
        common_factors = {math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}
        for common in sorted(common_factors, reverse=True):
            coarse, fine = rest._split(common)
            if fine.high < common:
                quotient, remainder = divmod(coarse, divisor // common)
                return whole + quotient, remainder * common + fine
        quotient, remainder = (Index({Division(rest, divisor, kind): 1}) for kind in (False, True))
        (atom, factor), *others = rest.terms.items()
        if isinstance(atom, Division) and factor == 1 and not others and not rest.constant:
            if not atom.is_remainder:
                quotient = atom.dividend // (atom.divisor * divisor)
            elif atom.divisor % divisor == 0:
                quotient, remainder = divmod(atom.dividend, divisor)
                quotient %= atom.divisor // divisor
        return whole + quotient, remainder

    def divisions(self) -> list[Division]:
        """Every division in this index, nested ones included."""
        found = []
        for atom in self.terms if self.has_division else ():
            if isinstance(atom, Division):
                found += [atom, *atom.dividend.divisions()]
        return found

    def axes(self) -> Iterable[Axis]:
        if not self.has_division:
            return self.terms  # type: ignore[return-value]
        return [axis for x in self.terms for axis in ((x,) if isinstance(x, Axis) else x.dividend.axes())]

    def sources(self) -> dict[Axis, Expression]:
        """The axes that stand for computed values, such as a gather's indices, with their expressions."""
        return {axis: axis.source for axis in self.axes() if axis.source} if self.has_source else {}

    def stride(self, axis: Axis) -> int | None:
        """How much a step along the axis adds, or None if that varies."""
        if self.has_division and any(axis in division.dividend.terms for division in self.divisions()):
            return None
        return self.terms.get(axis, 0)

    def substitute(self, mapping: Place) -> Index:
        if not self.has_division and mapping.keys().isdisjoint(self.terms):
            return self
        parts = []
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                parts.append((mapping.get(atom, atom.index), factor))
            else:
                parts.append((atom.apply(atom.dividend.substitute(mapping)), factor))
        if len(parts) == 1 and parts[0][1] == 1:
            return _recombine(parts[0][0] + self.constant)
        return _recombine(weighted_sum(parts, self.constant))

    def evaluate(self, numbers: Mapping[Axis, Any]) -> Any:
        """The value for given numbers, or NumPy arrays of them."""
        total = self.constant
        for atom, factor in self.terms.items():
            value = numbers[atom] if isinstance(atom, Axis) else atom.apply(atom.dividend.evaluate(numbers))
            total = total + factor * value
        return total


ZERO = Index({})

Place = Mapping[Axis, Index]
"""Where in a loop nest code is emitted: a problem's axes, in terms of axes that have values there."""


@functools.cache
def lane_axis(lanes: int) -> Axis:
    """The axis that counts the lanes of a vector. There is one for each length."""
    return Axis(lanes, is_lane=True)


def weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, weight in parts:
        constant += index.constant * weight
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * weight
    if 0 in terms.values():
        terms = {atom: factor for atom, factor in terms.items() if factor}
    return Index(terms, constant)


def _recombine(index: Index) -> Index:
    """Turn `x // n * n + x % n` back into `x`."""
    if not index.has_division:
        return index
    for atom, factor in index.terms.items():
        if isinstance(atom, Division) and atom.is_remainder:
            quotient = atom.dividend // atom.divisor
            parts = [(Index({atom: 1}), -factor), (atom.dividend, factor), (quotient, -factor * atom.divisor)]
            candidate = weighted_sum([(index, 1), *parts])
            is_simpler = len(candidate.divisions()) < len(index.divisions()) - 1
            if is_simpler and index.low <= candidate.low and candidate.high <= index.high:
                return _recombine(candidate)
    return index


def row_major_strides(extents: Sequence[int]) -> list[int]:
    strides = [1] * len(extents)
    for axis in range(len(extents) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * extents[axis]
    return strides


def linearize(indices: Sequence[Index], extents: Sequence[int]) -> Index:
    """The row-major position of an element."""
    return _recombine(weighted_sum(zip(indices, row_major_strides(extents), strict=True)))


def delinearize(position: Index, extents: Sequence[int]) -> tuple[Index, ...]:
    """The element at a row-major position."""
    indices = []
    for extent in reversed(extents[1:]):
        position, remainder = divmod(position, extent)
        indices.append(remainder)
    return (position, *reversed(indices)) if extents else ()


def flatten(axes: Sequence[Axis]) -> Index:
    """The row-major position of a point in the space of the axes."""
    return linearize([axis.index for axis in axes], [axis.extent for axis in axes])


def compose(at: Place, then: Place) -> dict[Axis, Index]:
    """The place reached by substituting `at` and then `then`."""
    place = {**then}
    for axis, index in at.items():
        place[axis] = index.substitute(then)
    return place


def locate(at: Place, axes: Sequence[Axis], position: Index) -> dict[Axis, Index]:
    """`at`, with the axes at a row-major position."""
    if not axes and not at:
        return {}
    point = delinearize(position, [axis.extent for axis in axes])
    return compose(at, dict(zip(axes, point, strict=True)))


def volume(axes: Iterable[Axis]) -> int:
    return math.prod([axis.extent for axis in axes])


def by_stride(axes: Iterable[Axis], offset: Index) -> list[Axis]:
    """The axes in the order in which memory holds them, outermost first."""
    return sorted(axes, key=lambda axis: -abs(offset.stride(axis) or 0))
