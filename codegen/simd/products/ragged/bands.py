"""Shares out the work of a ragged product, whose groups are known only at run time.

The work is a list of bands of the result's rows, each cut into the same number of pieces. Every task goes
through the list, which is cheap, and does the pieces that begin within its share of the total cost.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from codegen.ir import BOOL, Value
from codegen.simd.loops import share
from codegen.tensor.expression import Position
from codegen.tensor.index import Place, locate, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import RaggedProduct
from codegen.tensor.scope import Scope


class Band(NamedTuple):
    """Rows of the result that the same groups add to."""

    top: Value
    bottom: Value
    groups: tuple[Value, Value]
    """A range that holds those groups. It is empty if there are none."""
    cost: Value
    """That of each piece, in proportion to other bands'."""


class Bands:
    """Covers a result exactly once, in bands of at most `height` rows.

    `overhead` is the rows or terms that reading a group's matrix, or writing it, is worth.
    """

    def __init__(self, problem: RaggedProduct, height: int, overhead: int) -> None:
        self._problem = problem
        self._group = problem.groups.axis
        self._rows = volume(problem.product.rows)
        self._height = height
        self._overhead = overhead

    def pieces(
        self, scope: Scope, task: Value, tasks: int, count: int
    ) -> Iterator[tuple[Place, Band, Value]]:
        """Yield, inside loops, the batch position, band and number of each of a task's pieces."""
        builder, batch = scope.builder, self._problem.batch
        parts = ceil_divide(tasks, volume(batch))
        shares = volume(batch) * parts
        bands = self._of_rows if self._problem.has_ragged_rows else self._of_terms
        with builder.loop(*share(scope, task, tasks, shares), runs=True) as number:
            position, part = divmod(scope.bind(number, shares), parts)
            at = locate({}, batch, position)
            if parts == 1:
                for band in bands(scope, at):
                    with builder.loop(0, count) as piece:
                        yield at, band, piece
                return
            spent = builder.variable(0)
            for band in bands(scope, at):
                spent.set(spent.value + band.cost * count)
            each = (spent.value + (parts - 1)) // parts
            spent.set(-each * scope.value(part))  # From here on, costs count from where this part begins.
            for band in bands(scope, at):
                with builder.loop(0, count) as piece:
                    begins = spent.value
                    spent.set(begins + band.cost)
                    with builder.if_((begins >= 0) & (begins < each)):
                        yield at, band, piece

    def in_group(self, scope: Scope, at: Place, group: Value) -> Place:
        """The place with a group, or with the last if that is past the end."""
        return {
            **at,
            self._group: scope.bind(scope.builder.minimum(group, self._group.high), self._group.extent),
        }

    def bounds(self, scope: Scope, at: Place) -> tuple[Value, Value]:
        """Where the group at a place starts and stops."""
        groups = self._problem.groups
        start, stop = scope.evaluate([Position(groups.start), Position(groups.stop)], at)
        return scope.builder.index(start), scope.builder.index(stop)

    def holders(self, scope: Scope, at: Place, band: Band) -> Iterator[Place]:
        """Yield, inside a loop, the place of each group that holds a band of ragged rows."""
        with scope.builder.loop(*band.groups) as group:
            at = self.in_group(scope, at, group)
            start, stop = self.bounds(scope, at)
            with scope.builder.if_((start <= band.top) & (band.top < stop)):
                yield at

    def _of_rows(self, scope: Scope, at: Place) -> Iterator[Band]:
        """Each group's rows, and then those that are left. If groups may overlap, a band is one row."""
        builder, count = scope.builder, self._group.extent
        ascends = builder.variable(True, BOOL)
        with builder.loop(1, count) as group:
            start, stop = self.bounds(scope, self.in_group(scope, at, group))
            ascends.set(ascends.value & (start <= stop))
        is_ordered = ascends.value
        height = builder.select(is_ordered, builder.index(self._height), 1)
        covered = builder.variable(0)
        with builder.loop(builder.select(is_ordered, builder.index(0), count), count + 1) as group:
            _, stop = self.bounds(scope, self.in_group(scope, at, group))
            stop = builder.select(group < count, stop, self._rows)
            groups = builder.select(is_ordered, group, 0), builder.minimum(group + 1, count)
            with builder.forever():
                top = covered.value
                builder.break_if(top >= stop)
                bottom = builder.minimum(top + height, stop)
                covered.set(bottom)
                cost = builder.select(groups[0] < count, bottom - top + self._overhead, 1)
                yield Band(top, bottom, groups, cost)

    def _of_terms(self, scope: Scope, at: Place) -> Iterator[Band]:
        builder = scope.builder
        with builder.loop(0, self._group.extent) as group:
            start, stop = self.bounds(scope, self.in_group(scope, at, group))
            cost = builder.maximum(stop - start, 0) + self._overhead
            with builder.loop(0, self._rows, self._height) as top:
                yield Band(top, builder.minimum(top + self._height, self._rows), (group, group + 1), cost)
