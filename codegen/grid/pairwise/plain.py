"""A pairwise fold's products and mixes by plain multiply-adds, on tiles in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from codegen.grid.access import spread
from codegen.grid.fragments import Pair
from codegen.grid.pairwise.tile import PairLayout, PairTile, Rows, as_rows
from codegen.grid.pairwise.totals import accumulate
from codegen.grid.products.matrices import Factor
from codegen.grid.scope import aligned
from codegen.ir import Value
from codegen.targets.costs.grid import GridCosts
from codegen.tensor.expression import Expression
from codegen.tensor.factors import widened
from codegen.tensor.index import ZERO, Axis, Index
from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.pairwise import Mix, PairProduct, PairwiseFold
from codegen.tensor.totals import Variables


def _pitch(lines: int, costs: GridCosts) -> int:
    """The length of a tile's row, which is padded by one run."""
    return lines + min(lines, costs.product_run)


def _product_shapes(product: PairProduct, layout: PairLayout, costs: GridCosts) -> list[Pair]:
    """The lines and terms in the tiles of both factors. Each takes a piece of the depth."""
    depth = min(power_above(product.depth.extent), costs.tile_depth, max(layout.lines, layout.columns))
    return [(layout.lines, depth), (layout.columns, depth)]


def _mix_shapes(mix: Mix, layout: PairLayout, costs: GridCosts) -> list[Pair]:
    """Those in the tiles of the terms and of the matrix, which takes a piece of the width."""
    run = min(power_above(ceil_divide(mix.width.extent, layout.members)), costs.product_run)
    return [(layout.lines, layout.columns), (layout.members * run, layout.columns)]


def borrowed_bytes(problem: PairwiseFold, of: PairProduct | Mix, layout: PairLayout, costs: GridCosts) -> int:
    """The shared memory that a product or a mix takes while it runs."""
    shapes = _mix_shapes(of, layout, costs) if isinstance(of, Mix) else _product_shapes(of, layout, costs)
    return sum(aligned(_pitch(lines, costs) * terms * problem.type.element_bytes) for lines, terms in shapes)


class _SharedMatrix:
    """A tile in shared memory, with a row for each term."""

    def __init__(self, tile: PairTile, shape: Pair) -> None:
        self._tile = tile
        self._scope = tile.scope
        self._shape = shape
        self._costs = tile.scope.grid.costs.grid
        self._pitch = _pitch(shape[0], self._costs)
        self._buffer = tile.scope.shared(tile.problem.type, self._pitch * shape[1])

    def read(self, line: Index, term: Index, count: int) -> list[Value]:
        return self._scope.read_run(self._buffer, term * self._pitch + line, count)

    def write(self, line: Index, term: Index, values: Sequence[Value]) -> None:
        self._scope.write_run(self._buffer, term * self._pitch + line, values)

    def _load(self, factor: Factor, corner: Sequence[Index], lanes: Sequence[Axis]) -> list[Value]:
        """A run of the factor. Terms past the end are zero, and lines past it repeat the last."""
        scope, axes = self._scope, (*factor.lines, *factor.reduced)
        runs = [
            (x // lane.extent, axis.extent // lane.extent)
            for x, axis, lane in zip(corner, axes, lanes, strict=True)
        ]
        at = {
            axis: spread(scope.clamp(*run), lane) for axis, run, lane in zip(axes, runs, lanes, strict=True)
        }
        values = scope.run_lanes(factor.body, {**self._tile.at, **at}, lanes[factor.along_terms])
        return [scope.builder.select(scope.is_below(*runs[1]), value, 0) for (value,) in values]

    def fill(self, value: Expression, lines: Axis, terms: Axis, corner: tuple[Index, Index]) -> None:
        """Copy in a matrix, from a corner on. Neighbouring items read neighbouring memory."""
        scope = self._scope
        factor = Factor(value, [lines], [terms], {}, scope.grid)
        walked = self._shape[factor.along_terms]
        lane = factor.accesses.lane([terms if factor.along_terms else lines], walked)
        lanes = (Axis(1), lane) if factor.along_terms else (lane, Axis(1))
        runs = self._shape[0] * self._shape[1] // lane.extent
        size = scope.grid.group_size
        together = min(ceil_divide(runs, size), self._costs.pair_tile_loads)
        with scope.loop(ceil_divide(runs // together, size)) as trip:
            # Spare items repeat the work of others. PoCL miscompiles branches that would hold them back.
            first = (trip * size + scope.item) % (runs // together)
            loaded = []
            for start in range(0, runs, runs // together):
                outer, inner = divmod((first + start) * lane.extent, walked)
                line, term = (outer, inner) if factor.along_terms else (inner, outer)
                loaded.append((line, term, self._load(factor, (corner[0] + line, corner[1] + term), lanes)))
            for line, term, values in loaded:
                for number in range(lanes[1].extent):
                    self.write(line, term + number, values[number :: lanes[1].extent])


def _zeros(tile: PairTile, count: int) -> Variables:
    return Variables([tile.scope.builder.constant(0, tile.problem.type)] * count)


def _add_products(sums: Variables, left: Sequence[Value], right: Sequence[Value]) -> None:
    pairs = zip(itertools.product(left, right), sums.values, strict=True)
    sums.set([x.builder.multiply_add(x, y, total) for (x, y), total in pairs])


class PlainProduct:
    """Sums its terms in their order, whatever the layout."""

    def __init__(self, tile: PairTile, product: PairProduct) -> None:
        self._tile = tile
        self._product = product

    def values(self, first: Index) -> Rows:
        tile, product = self._tile, self._product
        scope, problem, layout = tile.scope, tile.problem, tile.layout
        shapes = _product_shapes(product, layout, scope.grid.costs.grid)
        depth = shapes[0][1]
        sums = _zeros(tile, layout.item_lines * layout.item_columns)
        with scope.loop(ceil_divide(product.depth.extent, depth)) as piece, scope.borrowing_shared():
            kept, folded = (_SharedMatrix(tile, shape) for shape in shapes)
            left, right = (widened(x, product.format, problem.type) for x in (product.kept, product.folded))
            kept.fill(left, problem.kept, product.depth, (tile.first_line, piece * depth))
            folded.fill(right, problem.folded, product.depth, (first, piece * depth))
            scope.builder.barrier()
            with scope.loop(depth) as term:
                lines = kept.read(tile.team * layout.item_lines, term, layout.item_lines)
                starts = [tile.member * layout.run + x for x in layout.column_offsets[:: layout.run]]
                _add_products(sums, lines, [x for at in starts for x in folded.read(at, term, layout.run)])
        return as_rows(sums.values, layout.item_columns)


class PlainMix:
    """A team's members show each other their terms, and divide each piece of the width among them.

    Each step is summed apart, so that no sum runs over the whole folded side.
    """

    def __init__(self, tile: PairTile, mix: Mix) -> None:
        self._tile = tile
        self._mix = mix
        self._shapes = _mix_shapes(mix, tile.layout, tile.scope.grid.costs.grid)
        piece = self._shapes[1][0]
        self._run = piece // tile.layout.members
        count = tile.layout.item_lines * self._run
        self._sums = {start: _zeros(tile, count) for start in range(0, mix.width.extent, piece)}

    def add(self, first: Index, terms: Rows, factors: Sequence[Value]) -> None:
        tile, mix, run = self._tile, self._mix, self._run
        scope, problem, layout = tile.scope, tile.problem, tile.layout
        line = tile.team * layout.item_lines
        value = widened(mix.matrix, mix.format, problem.type)
        with scope.borrowing_shared():
            shown, matrix = (_SharedMatrix(tile, shape) for shape in self._shapes)
            for number, offset in enumerate(layout.column_offsets):
                shown.write(line, tile.member * layout.run + offset, [row[number] for row in terms])
            for start, sums in self._sums.items():
                if start:
                    scope.builder.barrier()
                matrix.fill(value, mix.width, problem.folded, (ZERO + start, first))
                scope.builder.barrier()
                added = _zeros(tile, layout.item_lines * run)
                with scope.loop(layout.columns) as column:
                    own = shown.read(line, column, layout.item_lines)
                    _add_products(added, own, matrix.read(tile.member * run, column, run))
                accumulate(sums, "add", added.values, [x for x in factors for _ in range(run)])

    def store(self) -> None:
        tile, run = self._tile, self._run
        offsets = [start + x for start in self._sums for x in range(run)]
        pieces = [as_rows(sums.values, run) for sums in self._sums.values()]
        totals = [list(itertools.chain(*rows)) for rows in zip(*pieces, strict=True)]
        tile.store_mix(self._mix, tile.member * run, offsets, run, totals)
