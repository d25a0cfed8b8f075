"""Which tile of a product's result each group makes, and over which terms."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from codegen.grid.fragments import Pair
from codegen.grid.products.matrices import Matrices, Span
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule
from codegen.ir import Value
from codegen.tensor.index import Index, Place, delinearize, locate, volume
from codegen.tensor.integers import ceil_divide


class Tile(NamedTuple):
    """The work of one group."""

    at: Place
    corner: tuple[Index, Index]
    """Its first row and column."""
    rows: Span | None = None
    terms: Span | None = None
    """The rows that it stores and the terms that it sums, unless all."""
    groups: Span | None = None
    """The groups of a ragged product that may hold those rows."""


class Tiling:
    """That of a dense product. `sides` are always the rows and the columns of a tile."""

    def __init__(self, matrices: Matrices) -> None:
        self.matrices = matrices
        self.usual_rows = matrices.lhs.extent
        self.usual_terms = matrices.terms
        """About how many rows meet the same right operand, and how many terms a sum has."""

    def _counts(self, sides: Pair) -> list[int]:
        matrices = self.matrices
        rows, columns = ceil_divide(matrices.lhs.extent, sides[0]), ceil_divide(matrices.rhs.extent, sides[1])
        return [volume(matrices.batch), rows, columns]

    def count(self, sides: Pair) -> int:
        batch, rows, columns = self._counts(sides)
        return batch * rows * columns

    def preparation(self, sides: Pair) -> GridSchedule:
        """What must run before any tile is made."""
        return GridSchedule([])

    @contextmanager
    def tile(self, scope: GridScope, number: Index, sides: Pair) -> Iterator[Tile]:
        """Run for the tile of that number, unless it turns out to be empty."""
        batch, row, column = delinearize(number, self._counts(sides))
        yield Tile(locate(self.matrices.at, self.matrices.batch, batch), (row * sides[0], column * sides[1]))

    @contextmanager
    def products(self, scope: GridScope, tile: Tile) -> Iterator[Place]:
        """Run for each of the products that the tile is the sum of, with the place of its operands."""
        yield tile.at

    def steps(self, scope: GridScope, tile: Tile, depth: int, part: Index, parts: int) -> tuple[Value, Value]:
        """The first of a part's steps of `depth` terms, and their number, which may be zero."""
        builder = scope.builder
        steps = ceil_divide(self.matrices.terms, depth)
        each = ceil_divide(steps, parts)
        if steps % parts == 0:
            return scope.value(part * each), builder.index(each)
        first = builder.minimum(scope.value(part * each), steps)
        return first, builder.minimum(steps - first, each)
