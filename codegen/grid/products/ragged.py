"""The tilings of ragged products, which multiply each row or term only within the groups that hold it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from codegen.grid.fragments import Pair
from codegen.grid.products.matrices import Matrices, Span
from codegen.grid.products.tiling import Tile, Tiling
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, for_each
from codegen.ir import BOOL, I32, Value
from codegen.tensor.expression import Position, scratch_for
from codegen.tensor.index import Index, Place, delinearize, locate, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Groups

_FIELDS = 4
"""Those of a segment: its first row, the row after it, its first group, and the group after its last."""


def _span(scope: GridScope, groups: Groups, at: Place) -> Span:
    return Span(
        *map(scope.builder.index, scope.evaluate([Position(groups.start), Position(groups.stop)], at))
    )


class RaggedTerms(Tiling):
    """Each group has a matrix of the batch, whose tiles take only the steps that hold its terms."""

    def __init__(self, matrices: Matrices, groups: Groups) -> None:
        super().__init__(matrices)
        self.groups = groups
        self.usual_terms = ceil_divide(matrices.terms, groups.axis.extent)

    @contextmanager
    def tile(self, scope: GridScope, number: Index, sides: Pair) -> Iterator[Tile]:
        with super().tile(scope, number, sides) as tile:
            yield tile._replace(terms=_span(scope, self.groups, tile.at))

    def steps(self, scope: GridScope, tile: Tile, depth: int, part: Index, parts: int) -> tuple[Value, Value]:
        assert tile.terms
        builder = scope.builder
        start, stop = tile.terms
        low = start // depth
        high = builder.select(start < stop, (stop + (depth - 1)) // depth, low)
        each = (high - low + (parts - 1)) // parts
        first = builder.minimum(low + each * scope.value(part), high)
        return first, builder.minimum(high - first, each)


class RaggedRows(Tiling):
    """Cuts the rows into segments, where a tile starts or a group stops. A first sweep lists them.

    All rows of a segment lie in the same groups, usually in one. Its tile is multiplied whole, and only its
    own rows are stored, so nothing needs a mask and no other group's NaN can reach it.
    """

    def __init__(self, matrices: Matrices, groups: Groups) -> None:
        super().__init__(matrices)
        self.groups = groups
        self.usual_rows = ceil_divide(matrices.lhs.extent, groups.axis.extent)
        most = volume(matrices.batch) * self._counts((1, 1))[1]
        self._segments = scratch_for(I32, most * _FIELDS)

    def _counts(self, sides: Pair) -> list[int]:
        batch, rows, columns = super()._counts(sides)
        return [batch, rows + self.groups.axis.extent, columns]

    def _group(self, scope: GridScope, at: Place, number: Index) -> Span:
        return _span(scope, self.groups, locate(at, [self.groups.axis], number))

    def _segment(self, scope: GridScope, at: Place, number: Index, side: int) -> list[Value]:
        """The fields of a segment. Those that start with a tile come first, and then one for each group.

        Where several would start at the same row, all but the first are empty.
        """
        builder, extent, count = scope.builder, self.matrices.lhs.extent, self.groups.axis.extent
        own = scope.value(number) - ceil_divide(extent, side)
        own_stop = self._group(scope, at, scope.bind(builder.maximum(own, 0), count)).stop
        start = builder.select(own < 0, scope.value(number) * side, own_stop)
        is_repeated = builder.variable((own >= 0) & (start % side).eq(0), BOOL)
        stop = builder.variable(builder.minimum((start // side + 1) * side, extent))
        first, after = builder.variable(count), builder.variable(0)
        with scope.loop(count) as index:
            span, group = self._group(scope, at, index), scope.value(index)
            is_repeated.set(is_repeated.value | ((group < own) & span.stop.eq(start)))
            stop.set(builder.select(span.stop > start, builder.minimum(stop.value, span.stop), stop.value))
            first.set(builder.select(span.holds(start), builder.minimum(first.value, group), first.value))
            after.set(builder.select(span.holds(start), group + 1, after.value))
        return [start, builder.select(is_repeated.value, start, stop.value), first.value, after.value]

    def preparation(self, sides: Pair) -> GridSchedule:
        matrices = self.matrices
        batches, segments, _ = self._counts(sides)

        def list_segment(scope: GridScope, position: Index) -> None:
            batch, number = divmod(position, segments)
            fields = self._segment(scope, locate(matrices.at, matrices.batch, batch), number, sides[0])
            scope.write_run(self._segments, position * _FIELDS, fields)

        return GridSchedule([for_each(batches * segments, list_segment, matrices.grid)], [self._segments])

    @contextmanager
    def tile(self, scope: GridScope, number: Index, sides: Pair) -> Iterator[Tile]:
        matrices, counts = self.matrices, self._counts(sides)
        batch, segment, column = delinearize(number, counts)
        fields = scope.read_run(self._segments, (batch * counts[1] + segment) * _FIELDS, _FIELDS)
        start, stop, first, after = map(scope.builder.index, fields)
        with scope.builder.if_(start < stop):
            row = scope.bind(start // sides[0], ceil_divide(matrices.lhs.extent, sides[0]))
            at = locate(matrices.at, matrices.batch, batch)
            yield Tile(at, (row * sides[0], column * sides[1]), Span(start, stop), groups=Span(first, after))

    @contextmanager
    def products(self, scope: GridScope, tile: Tile) -> Iterator[Place]:
        assert tile.rows
        assert tile.groups
        with scope.builder.loop(*tile.groups) as counter:
            group = scope.bind(counter, self.groups.axis.extent)
            with scope.builder.if_(self._group(scope, tile.at, group).holds(tile.rows.start)):
                yield locate(tile.at, [self.groups.axis], group)
