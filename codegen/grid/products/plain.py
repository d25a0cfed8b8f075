"""Products by plain multiply-adds: tiles of both operands in shared memory, and a tile of sums in each item.

Operands are expressions, so a convolution gathers its windows as it fills a tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from codegen.grid.access import spread
from codegen.grid.fragments import Pair
from codegen.grid.products.matrices import DEEPEST_PART, Factor
from codegen.grid.products.tiling import Tile, Tiling
from codegen.grid.reduce import bounded_parts
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSweep
from codegen.ir import Value
from codegen.ir.nodes import Variable
from codegen.targets.costs.grid import GridCosts
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer
from codegen.tensor.index import Axis, Index, locate, volume
from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.problems import Store


class _Side:
    """One operand, and how its lines are divided among groups and items."""

    def __init__(self, factor: Factor, usual_lines: int, items: int, costs: GridCosts) -> None:
        self.factor = factor
        self.items = items
        self.longest_run = costs.product_run
        most = ceil_divide(costs.item_sides[0] * 4, max(factor.type.element_bytes, 4))
        self.per_item = min(most, power_above(ceil_divide(usual_lines, items)))

    @property
    def tile(self) -> int:
        return self.items * self.per_item

    @property
    def pitch(self) -> int:
        """The length of a tile's row in shared memory, which is padded by one run."""
        return self.tile + self.longest_run

    @property
    def run(self) -> int:
        return min(self.per_item, self.longest_run)

    @property
    def positions(self) -> list[int]:
        """Where in the tile an item's lines are, from its first."""
        return [start + x for start in range(0, self.tile, self.items * self.run) for x in range(self.run)]

    def read(self, scope: GridScope, tile: Buffer, depth: Index, item: Index) -> list[Value]:
        """An item's factors for one term."""
        first = depth * self.pitch + item * self.run
        return [
            x for start in self.positions[:: self.run] for x in scope.read_run(tile, first + start, self.run)
        ]


class _TileLoader:
    """Moves one operand's tiles to shared memory, by way of registers, a tile ahead of their use."""

    def __init__(self, scope: GridScope, side: _Side, depth: int, tile: Tile, first_line: Index) -> None:
        factor = side.factor
        self.scope = scope
        self.side = side
        self.depth = depth
        self.work = tile
        self.first_line = first_line
        self.tile = scope.shared(factor.type, depth * side.pitch)
        self.along_depth = factor.along_terms
        per_item = depth * side.tile // scope.grid.group_size
        walked = factor.reduced if self.along_depth else factor.lines
        self.lane = factor.accesses.lane(walked, min(per_item, side.longest_run))
        width = self.lane.extent
        self.cells = []
        """For each run that this item loads, its depth and its free position, one of them in runs."""
        for number in range(per_item // width):
            cell = scope.item + number * scope.grid.group_size
            if self.along_depth:
                self.cells.append(divmod(cell, depth // width)[::-1])
            else:
                self.cells.append(divmod(cell, side.tile // width))
        self.pending = [scope.builder.variable(0, factor.type) for _ in range(per_item)]

    def fetch(self, step: Index) -> None:
        """Load a tile into registers. Terms past the end are zero, and rows past it repeat the last."""
        scope, factor, lane = self.scope, self.side.factor, self.lane
        depth_lane, free_lane = (lane, Axis(1)) if self.along_depth else (Axis(1), lane)
        terms = factor.terms // depth_lane.extent
        pending = iter(self.pending)
        for depth, free in self.cells:
            term = step * (self.depth // depth_lane.extent) + depth
            row = self.first_line // free_lane.extent + free
            row = spread(scope.clamp(row, factor.extent // free_lane.extent), free_lane)
            at = locate(self.work.at, factor.reduced, spread(scope.clamp(term, terms), depth_lane))
            for number, (value,) in enumerate(
                scope.run_lanes(factor.body, locate(at, factor.lines, row), lane)
            ):
                if span := self.work.terms:
                    counts = span.holds(scope.value(term * depth_lane.extent + number % depth_lane.extent))
                else:
                    counts = scope.is_below(term, terms)
                next(pending).set(scope.builder.select(counts, value, 0))

    def publish(self) -> None:
        """Write the fetched tile to shared memory."""
        width = self.lane.extent
        pitch = self.side.pitch
        for number, (depth, free) in enumerate(self.cells):
            values = [x.value for x in self.pending[number * width : (number + 1) * width]]
            if not self.along_depth:
                self.scope.write_run(self.tile, depth * pitch + free * width, values)
                continue
            for lane, value in enumerate(values):
                self.scope.write(self.tile, (depth * width + lane) * pitch + free, value)


class PlainScheduler:
    """Each group makes one tile of the result, over one of the `parts` of the terms."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.matrices = matrices = tiling.matrices
        self.grid = grid = matrices.grid
        across = 1 << grid.group_size.bit_length() // 2
        self.rows = _Side(matrices.lhs, tiling.usual_rows, grid.group_size // across, grid.costs.grid)
        self.columns = _Side(matrices.rhs, matrices.rhs.extent, across, grid.costs.grid)
        self._fill_machine()

    @property
    def tile_sides(self) -> Pair:
        return self.rows.tile, self.columns.tile

    @property
    def tile_count(self) -> int:
        return self.tiling.count(self.tile_sides)

    def _shrink(self, wanted: int, smallest: int) -> None:
        """Halve the longer side of the tiles until there are enough of them."""
        while self.tile_count < wanted:
            side = max(self.rows, self.columns, key=lambda side: side.per_item)
            if side.per_item <= smallest:
                return
            side.per_item //= 2

    def _fill_machine(self) -> None:
        """Too few tiles become smaller ones, and then share out their terms."""
        costs = self.grid.costs.grid
        largest, smallest_whole, smallest_split = costs.item_sides
        wanted = self.grid.parallel_items // (costs.product_item_weight * self.grid.group_size)
        self._shrink(wanted, smallest_whole)
        parts = costs.split_product_fills * wanted // self.tile_count
        parts = min(parts, self.tiling.usual_terms // costs.shallowest_product_part)
        parts = max(
            parts if parts >= costs.fewest_parts else 1, ceil_divide(self.tiling.usual_terms, DEEPEST_PART)
        )
        self.parts = bounded_parts(parts, volume(self.matrices.problem.axes))
        self._shrink(wanted // self.parts, smallest_split)
        is_largest = min(self.rows.per_item, self.columns.per_item) == largest
        self.depth = costs.largest_tile_depth if is_largest else costs.tile_depth
        """The terms in one tile."""

    @property
    def fits(self) -> bool:
        """Whether shared memory holds both tiles, and each has an element for every item to load."""
        byte_count = self.depth * (self.rows.pitch + self.columns.pitch) * self.matrices.type.element_bytes
        smaller = self.depth * min(self.rows.tile, self.columns.tile)
        return byte_count <= self.grid.shared_bytes and smaller >= self.grid.group_size

    def _multiply(self, scope: GridScope, sums: Sequence[Variable], tile: Tile, part: Index) -> None:
        """Add a part's terms."""
        builder, rows, columns = scope.builder, self.rows, self.columns
        y, x = divmod(scope.item, columns.items)
        sides = zip((rows, columns), tile.corner, strict=True)
        left, right = loaders = [_TileLoader(scope, side, self.depth, tile, line) for side, line in sides]
        first, count = self.tiling.steps(scope, tile, self.depth, part, self.parts)
        all_steps = ceil_divide(self.matrices.terms, self.depth)
        for loader in loaders:
            loader.fetch(scope.bind(first, all_steps + 1))
        with builder.loop(0, count) as trip:
            for loader in loaders:
                loader.publish()
            builder.barrier()
            for loader in loaders if all_steps > self.parts else ():
                loader.fetch(scope.bind(first + trip + 1, all_steps + 1))
            with scope.loop(self.depth) as depth:
                factors = rows.read(scope, left.tile, depth, y), columns.read(scope, right.tile, depth, x)
                for total, pair in zip(sums, itertools.product(*factors), strict=True):
                    total.set(builder.multiply_add(*pair, total.value))
            builder.barrier()

    def sweep(self, stores: Sequence[Store], part_axis: Axis) -> GridSweep:
        rows, columns = self.rows, self.columns

        def emit(scope: GridScope) -> None:
            part, number = divmod(scope.group, self.tile_count)
            with self.tiling.tile(scope, number, self.tile_sides) as tile:
                sums = [
                    scope.builder.variable(0, self.matrices.type)
                    for _ in range(rows.per_item * columns.per_item)
                ]
                with self.tiling.products(scope, tile) as at:
                    self._multiply(scope, sums, tile._replace(at=at), part)
                y, x = divmod(scope.item, columns.items)
                origin = tile.corner[0] + y * rows.run, tile.corner[1] + x * columns.run
                positions = rows.positions, columns.positions
                at = {**tile.at, part_axis: part}
                self.matrices.store_all(
                    scope, Body(stores), at, origin, positions, [x.value for x in sums], tile.rows
                )

        return GridSweep(self.tile_count * self.parts, emit)
