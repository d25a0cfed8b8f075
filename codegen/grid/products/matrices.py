"""A product as matrices: how the schedules of products on a grid read its operands and store its sums."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from codegen.grid.access import Accesses, spread
from codegen.grid.fragments import Block, Pair, as_word, longest_run, weigh_bits
from codegen.grid.scope import GridScope
from codegen.ir import Value
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Buffer, Expression, Position
from codegen.tensor.index import ZERO, Axis, Index, Place, flatten, locate, volume
from codegen.tensor.problems import Product

DEEPEST_PART = 1 << 14
"""The most terms that one accumulator takes, which bounds its rounding error."""


class Span(NamedTuple):
    """A range whose ends are only known as a kernel runs."""

    start: Value
    stop: Value

    def holds(self, position: Value) -> Value:
        return (position >= self.start) & (position < self.stop)


class Factor:
    """An operand as a matrix of lines by terms. Its lines are the product's rows, or its columns."""

    def __init__(
        self, value: Expression, lines: Sequence[Axis], reduced: Sequence[Axis], at: Place, grid: Grid
    ) -> None:
        self.type = value.type
        self.body = Body(values=[value])
        self.lines = lines
        self.reduced = reduced
        self.extent = volume(lines)
        self.terms = volume(reduced)
        self.accesses = Accesses(self.body, at, grid)
        line_run, term_run = map(self.accesses.widest_run, (lines, reduced))
        self.along_terms = self.accesses.prefers(reduced, lines) if line_run == term_run else term_run > 1
        """Whether its terms are neighbours in memory, rather than its lines."""
        self.run = term_run if self.along_terms else line_run
        """How many such neighbours one access can take."""


class Matrices:
    """A product with the fewest axes."""

    def __init__(self, problem: Product, grid: Grid, bounds: Sequence[Index] = ()) -> None:
        """`bounds` are those of a ragged product's groups. Without them the terms may change their order."""
        self.problem = problem
        self.grid = grid
        self.type = problem.total.type
        body = Body(problem.stores, [problem.lhs, problem.rhs, *map(Position, bounds)])
        indices = [*body.indices({}), flatten(problem.axes)]
        groups = [problem.batch, problem.rows, problem.columns, problem.reduced]
        (self.batch, rows, columns, self.reduced), self.at = simplify_axes(groups, indices)
        self.terms = volume(self.reduced)
        operands = [problem.lhs, problem.rhs]
        runs = [Accesses(Body(values=[x]), self.at, grid).widest_run(self.reduced) for x in operands]
        if not bounds and max(runs) == 1:
            self.reduced = Accesses(Body(values=operands), self.at, grid).ordered(self.reduced)
        self.lhs = Factor(problem.lhs, rows, self.reduced, self.at, grid)
        self.rhs = Factor(problem.rhs, columns, self.reduced, self.at, grid)

    @property
    def stores_along_columns(self) -> bool:
        """Whether the columns of the result are neighbours in memory, rather than its rows."""
        return Accesses(Body(self.problem.stores), self.at, self.grid).prefers(self.rhs.lines, self.lhs.lines)

    @property
    def lhs_bytes(self) -> int:
        """About how much memory the left operand takes."""
        return volume(self.batch) * self.lhs.extent * self.terms * self.lhs.accesses.element_bytes

    @property
    def is_read_by_matrices(self) -> bool:
        """Whether neighbours in the left operand's memory belong to one matrix of the batch."""
        return self.lhs.run > 1 or any(
            self.lhs.accesses.prefers(axes, self.batch) for axes in (self.lhs.lines, self.reduced)
        )

    def store(
        self,
        scope: GridScope,
        body: Body,
        at: Place,
        row: Index,
        column: Index,
        lane: Axis,
        sums: Sequence[Value],
    ) -> None:
        """Do the stores for a run of columns, a lane for each, unless it lies outside the result."""
        with scope.within(row, self.lhs.extent) as row:
            with scope.within(column // lane.extent, self.rhs.extent // lane.extent) as run:
                place = locate(locate(at, self.lhs.lines, row), self.rhs.lines, spread(run, lane))
                scope.run_lanes(body, place, lane, [{self.problem.total: x} for x in sums])

    def store_all(
        self,
        scope: GridScope,
        body: Body,
        at: Place,
        origin: Sequence[Index],
        positions: Sequence[Sequence[int]],
        sums: Sequence[Value],
        rows: Span | None,
    ) -> None:
        """Do the stores for an item's sums, which are row-major over its `positions` in both dimensions.

        They pass through an array, so that this is a loop and not dozens of copies.
        """
        array = Buffer(self.type, len(sums), is_stable=False)
        scope.pointers[array] = scope.builder.local(self.type, len(sums))
        scope.write_run(array, ZERO, sums)
        lane = Accesses(body, self.at, self.grid).lane(self.rhs.lines, longest_run(positions[1]))
        with scope.loop(len(sums) // lane.extent) as number:
            first = number * lane.extent
            row, column = position_among(first, origin, positions)
            with scope.builder.if_(rows.holds(scope.value(row))) if rows else nullcontext():
                self.store(scope, body, at, row, column, lane, scope.read_run(array, first, lane.extent))


def position_among(number: Index, origin: Sequence[Index], positions: Sequence[Sequence[int]]) -> list[Index]:
    """The row and column of one of an item's sums, by its number in row-major order."""
    parts = zip(origin, divmod(number, len(positions[1])), positions, strict=True)
    return [
        start + weigh_bits(part, [offsets[1 << bit] for bit in range(len(offsets).bit_length() - 1)])
        for start, part, offsets in parts
    ]


class FragmentReader:
    """Makes an item's fragments of a block of an operand.

    Its loads start when it is made, and `words` evaluates the operand on them, so other work can go between.
    Terms past the end are zero, and lines past it repeat the last.
    """

    def __init__(
        self,
        scope: GridScope,
        factor: Factor,
        block: Block,
        at: Place,
        line: Index,
        term: Index,
        span: Span | None = None,
    ) -> None:
        """`line` and `term` are those of the item's origin. Terms outside a `span` are zero too."""
        self._span = span
        self._scope = scope
        self._factor = factor
        self._block = block
        self._term = term
        self._term_run = longest_run(block.positions(1))
        walked = int(factor.along_terms)
        self._lane = Axis(min(factor.run, longest_run(block.positions(walked))))
        self._lanes = (Axis(1), self._lane) if factor.along_terms else (self._lane, Axis(1))
        lines = self._runs(0, line, factor.extent)
        terms = self._runs(1, term, factor.terms)
        self._places = {
            (i, k): locate(locate(at, factor.reduced, terms[k]), factor.lines, lines[i])
            for k in terms
            for i in lines
        }
        self._values: dict[Pair, list[list[Value]]] = {}
        for place in self._places.values():
            scope.start_reads(factor.body, place, self._lane)

    def _runs(self, dimension: int, origin: Index, extent: int) -> dict[int, Index]:
        """The positions that the item reads along a dimension, by the offset of each run."""
        lane = self._lanes[dimension]
        return {
            offset: spread(self._scope.clamp((origin + offset) // lane.extent, extent // lane.extent), lane)
            for offset in self._block.positions(dimension)[:: lane.extent]
        }

    def _element(self, line: int, term: int) -> Value:
        start = line - line % self._lanes[0].extent, term - term % self._lanes[1].extent
        if start not in self._values:
            self._values[start] = self._scope.run_lanes(self._factor.body, self._places[start], self._lane)
        return self._values[start][line + term - sum(start)][0]

    def _counts(self, offset: int) -> Value:
        """Whether a term is part of the sum."""
        term, terms = self._term + offset, self._factor.terms
        if self._span:
            return self._span.holds(self._scope.value(term))
        together = math.gcd(terms, self._term_run)
        return self._scope.is_below(term // together, terms // together)

    def _word(self, offsets: Sequence[Pair]) -> Value:
        builder = self._scope.builder
        word = as_word([self._element(*offset) for offset in offsets])
        counted = [self._counts(term) for _, term in offsets]
        if len(set(counted)) == 1:
            return builder.select(counted[0], word, 0)
        bits = self._factor.type.bits
        ones = [builder.constant((1 << bits) - 1 << bits * n, word.type) for n in range(len(offsets))]
        return word & functools.reduce(
            operator.or_, [builder.select(*x, 0) for x in zip(counted, ones, strict=True)]
        )

    def words(self, fragment: Pair) -> list[Value]:
        offsets = self._block.offsets(fragment)
        count = max(4 // self._factor.type.element_bytes, 1)
        return [self._word(offsets[first : first + count]) for first in range(0, len(offsets), count)]
