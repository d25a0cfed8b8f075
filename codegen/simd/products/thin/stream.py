"""Finds the order in which a thin product can read its large operand, in whole vectors and once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from codegen.tensor.analysis import Body, reads, simplify_axes
from codegen.tensor.expression import Buffer, Choose, Expression, Step
from codegen.tensor.index import ZERO, Axis, Index, Place, by_stride, compose, flatten, locate, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Product

_MOST_PHASES = 8
"""A word holds so many 4-bit weights."""


@dataclass(frozen=True)
class Side:
    """The columns or the terms of the operand, as the axes that loops walk and those that are unrolled."""

    axes: Sequence[Axis]
    """Outermost in memory first."""
    phases: Sequence[Axis]
    """Short axes that choose among the fields of one stored element, such as the halves of a byte."""
    original: Place
    """All those in terms of the problem's own axes."""

    @property
    def size(self) -> int:
        return volume([*self.phases, *self.axes])

    @property
    def position(self) -> Index:
        """Where a point is in scratch. Each phase has a run of its own."""
        return flatten([*self.phases, *self.axes])

    @property
    def phase_places(self) -> list[Place]:
        return _every_place(self.phases)


@dataclass(frozen=True)
class Stream:
    """The right operand of a product, to be evaluated `at` simpler axes."""

    at: Place
    columns: Side
    terms: Side
    is_along_terms: bool
    """Whether neighbours in memory are terms of one column, rather than columns of one term."""
    buffer: Buffer
    offset: Index
    """The largest array behind the operand, and where the first phase reads it."""
    half: Axis | None = None
    """The phase that picks one of two neighbouring columns, if they are loaded as a pair."""

    @property
    def along(self) -> Side:
        """The side along which memory, and so vectors, run."""
        return self.terms if self.is_along_terms else self.columns

    @property
    def across(self) -> Side:
        """The other side, each point of which is a row of memory."""
        return self.columns if self.is_along_terms else self.terms

    @property
    def step_bytes(self) -> int:
        """How far one step of the innermost axis goes."""
        return self.buffer.type.element_bytes * (2 if self.half else 1)

    @property
    def bytes_per_element(self) -> float:
        return self.step_bytes / volume([*self.columns.phases, *self.terms.phases])

    def _split(self, side: Side, first: Axis, second: Axis) -> tuple[Stream, Place]:
        """The stream with a side's innermost axis as two, and that side's new `original`."""
        last = side.axes[-1]
        split = {last: flatten([first, second])}
        stream = replace(self, at=compose(self.at, split), offset=self.offset.substitute(split))
        return stream, {**side.original, **locate({}, [first, second], side.original[last])}

    def in_pairs(self) -> Stream:
        """The same stream in steps of two columns. Their innermost axis must have an even extent."""
        *outer, last = self.columns.axes
        pair, half = Axis(last.extent // 2), Axis(2)
        stream, original = self._split(self.columns, pair, half)
        return replace(
            stream, columns=Side([*outer, pair], [*self.columns.phases, half], original), half=half
        )

    def in_runs(self, count: int) -> Stream:
        """The same stream with the side `across` it in so many equal runs, which take turns.

        If they do not divide that side, they go on beyond its end, where the operand's values mean nothing.
        """
        *outer, last = self.across.axes
        run, step = Axis(count), Axis(ceil_divide(last.extent, count))
        stream, original = self._split(self.across, run, step)
        side = Side([*outer, step, run], self.across.phases, original)
        return replace(stream, columns=side) if self.is_along_terms else replace(stream, terms=side)


def _every_place(axes: Sequence[Axis]) -> list[Place]:
    return [locate({}, axes, ZERO + number) for number in range(volume(axes))]


def _conditions(steps: Sequence[Step]) -> list[Index]:
    return [condition for node, indices, _ in steps if isinstance(node, Choose) for condition in indices]


def _large_reads(steps: Sequence[Step]) -> list[tuple[Buffer, Index]]:
    """The reads that reach about as many bytes as any, as weights do beside their scales. Largest first."""

    def reach(read: tuple[Buffer, Index]) -> int:
        buffer, offset = read
        return min(volume(set(offset.axes())), buffer.size) * buffer.type.element_bytes

    found = sorted(((read.buffer, offset) for read, offset in reads(steps)), key=reach, reverse=True)
    return [read for read in found if 2 * reach(read) >= reach(found[0])]


def _simplified(operand: Expression, groups: Sequence[Sequence[Axis]]) -> tuple[list[list[Axis]], Place]:
    """Simple axes, which are also split where a concatenation has equal pieces."""
    body = Body(values=[operand])
    pieces = [(condition - condition.low) // -condition.low for condition in _conditions(body.steps({}))]
    return simplify_axes(groups, [*body.indices({}), *pieces])


def stream_of(problem: Product) -> Stream | None:
    """How to walk the right operand; None unless its columns or its terms are neighbours in memory."""
    groups = [problem.columns, problem.reduced]
    simple_groups, at = _simplified(problem.rhs, groups)
    body = Body(values=[problem.rhs])
    steps = body.steps(at)
    if not (large := _large_reads(steps)):
        return None
    _, offset = large[0]
    choosing = {by_stride(condition.axes(), condition)[0] for condition in _conditions(steps)}
    short = (axis for axis in itertools.chain(*simple_groups) if axis.extent <= _MOST_PHASES)
    phases = [axis for axis in short if axis in choosing or offset.stride(axis) == 0]
    if volume(phases) > _MOST_PHASES:
        return None
    columns, terms = (
        Side(
            by_stride([axis for axis in simple if axis not in phases], offset),
            [axis for axis in simple if axis in phases],
            locate({}, simple, flatten(group)),
        )
        for group, simple in zip(groups, simple_groups, strict=True)
    )
    unrolled = [body.steps(compose(at, place)) for place in _every_place(phases)]
    large = [read for steps in unrolled for read in _large_reads(steps)]
    if not (columns.axes and terms.axes and large) or any(map(_conditions, unrolled)):
        return None
    for side in (columns, terms):
        if all(offset.stride(side.axes[-1]) == 1 and buffer.holds(offset) for buffer, offset in large):
            return Stream(at, columns, terms, side is terms, *large[0])
    return None
