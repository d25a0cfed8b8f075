"""The schedule of products: tiles of both operands in shared memory, and a tile of sums in each item.

Operands are expressions, so a convolution gathers its windows as it fills a tile.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from codegen.grid.access import Accesses, spread
from codegen.grid.map import schedule_map
from codegen.grid.reduce import bounded_parts, schedule_parts, schedule_reduce
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.ir import Value
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.convolution import Convolution, ResultPart, parts
from codegen.tensor.expression import Buffer, Expression, zero
from codegen.tensor.index import ZERO, Axis, Index, Place, delinearize, flatten, locate, volume
from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.problems import Map, Product, Store

_DEEPEST_PART = 1 << 14
"""The most terms that one accumulator takes, which bounds its rounding error."""


class _Side:
    """One operand, and how its free axes are divided among groups and items."""

    def __init__(self, operand: Expression, axes: Sequence[Axis], at: Place, items: int, grid: Grid) -> None:
        self.body = Body(values=[operand])
        self.axes = axes
        self.items = items
        self.accesses = Accesses(self.body, at, grid)
        self.extent = volume(axes)
        self.longest_run = grid.costs.grid.product_run
        most = ceil_divide(grid.costs.grid.item_sides[0] * 4, max(operand.type.element_bytes, 4))
        self.per_item = min(most, power_above(ceil_divide(self.extent, items)))

    @property
    def tile(self) -> int:
        return self.items * self.per_item

    @property
    def tile_count(self) -> int:
        return ceil_divide(self.extent, self.tile)

    @property
    def pitch(self) -> int:
        """The length of a tile's row in shared memory, which is padded by one run."""
        return self.tile + self.longest_run

    @property
    def run(self) -> int:
        return min(self.per_item, self.longest_run)

    def run_start(self, item: Index, number: Index) -> Index:
        """Where in the tile one of an item's runs starts."""
        return (number * self.items + item) * self.run

    def read(self, scope: GridScope, tile: Buffer, depth: Index, item: Index) -> list[Value]:
        """An item's factors for one term."""
        starts = [self.run_start(item, ZERO + number) for number in range(self.per_item // self.run)]
        return [x for start in starts for x in scope.read_run(tile, depth * self.pitch + start, self.run)]


class _TileLoader:
    """Moves one operand's tiles to shared memory, by way of registers, a tile ahead of their use."""

    def __init__(
        self, scope: GridScope, product: _ProductScheduler, side: _Side, at: Place, block: Index
    ) -> None:
        self.scope = scope
        self.product = product
        self.side = side
        self.at = at
        self.block = block
        self.tile = scope.shared(product.type, product.depth * side.pitch)
        self.along_depth = side.accesses.prefers(product.reduced, side.axes)
        per_item = product.depth * side.tile // scope.grid.group_size
        walked = product.reduced if self.along_depth else side.axes
        self.lane = side.accesses.lane(walked, min(per_item, side.longest_run))
        width = self.lane.extent
        self.cells = []
        """For each run that this item loads, its depth and its free position, one of them in runs."""
        for number in range(per_item // width):
            cell = scope.item + number * scope.grid.group_size
            if self.along_depth:
                self.cells.append(divmod(cell, product.depth // width)[::-1])
            else:
                self.cells.append(divmod(cell, side.tile // width))
        self.pending = [scope.builder.variable(0, product.type) for _ in range(per_item)]

    def fetch(self, step: Index) -> None:
        """Load a tile into registers. Terms past the end are zero, and rows past it repeat the last."""
        scope, product, side, lane = self.scope, self.product, self.side, self.lane
        depth_lane, free_lane = (lane, Axis(1)) if self.along_depth else (Axis(1), lane)
        terms = product.terms // depth_lane.extent
        pending = iter(self.pending)
        for depth, free in self.cells:
            term = step * (product.depth // depth_lane.extent) + depth
            row = self.block * (side.tile // free_lane.extent) + free
            row = spread(scope.clamp(row, side.extent // free_lane.extent), free_lane)
            at = locate(self.at, product.reduced, spread(scope.clamp(term, terms), depth_lane))
            for (value,) in scope.run_lanes(side.body, locate(at, side.axes, row), lane):
                next(pending).set(scope.builder.select(scope.is_below(term, terms), value, 0))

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


class _ProductScheduler:
    """Each group makes one tile of the result, over one of the `parts` of the terms."""

    def __init__(self, problem: Product, grid: Grid) -> None:
        self.problem = problem
        self.grid = grid
        self.type = problem.total.type
        indices = [*Body(problem.stores, [problem.lhs, problem.rhs]).indices({}), flatten(problem.axes)]
        groups = [problem.batch, problem.rows, problem.columns, problem.reduced]
        (self.batch, rows, columns, self.reduced), self.at = simplify_axes(groups, indices)
        self.terms = volume(self.reduced)
        operands = [(problem.lhs, rows), (problem.rhs, columns)]
        if not Accesses(Body(problem.stores), self.at, grid).prefers(columns, rows):
            operands.reverse()
        across = 1 << grid.group_size.bit_length() // 2
        self.rows = _Side(*operands[0], self.at, grid.group_size // across, grid)
        self.columns = _Side(*operands[1], self.at, across, grid)
        self._fill_machine()

    @property
    def tile_count(self) -> int:
        return volume(self.batch) * self.rows.tile_count * self.columns.tile_count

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
        parts = min(parts, self.terms // costs.shallowest_product_part)
        parts = max(parts if parts >= costs.fewest_parts else 1, ceil_divide(self.terms, _DEEPEST_PART))
        self.parts = bounded_parts(parts, volume(self.problem.axes))
        self._shrink(wanted // self.parts, smallest_split)
        is_largest = min(self.rows.per_item, self.columns.per_item) == largest
        self.depth = costs.largest_tile_depth if is_largest else costs.tile_depth
        """The terms in one tile."""

    def fits(self) -> bool:
        """Whether shared memory holds both tiles, and each has an element for every item to load."""
        byte_count = self.depth * (self.rows.pitch + self.columns.pitch) * self.type.element_bytes
        smaller = self.depth * min(self.rows.tile, self.columns.tile)
        return byte_count <= self.grid.shared_bytes and smaller >= self.grid.group_size

    def sweep(self, stores: Sequence[Store], part_axis: Axis) -> GridSweep:
        rows, columns = self.rows, self.columns
        steps = ceil_divide(self.terms, self.depth * self.parts)

        def emit(scope: GridScope) -> None:
            builder = scope.builder
            counts = [volume(self.batch), self.parts, rows.tile_count, columns.tile_count]
            batch, part, row_block, column_block = delinearize(scope.group, counts)
            at = locate(self.at, self.batch, batch)
            y, x = divmod(scope.item, columns.items)
            left, right = loaders = [
                _TileLoader(scope, self, rows, at, row_block),
                _TileLoader(scope, self, columns, at, column_block),
            ]
            sums = [builder.variable(0, self.type) for _ in range(rows.per_item * columns.per_item)]
            for loader in loaders:
                loader.fetch(part * steps)
            with scope.loop(steps) as step:
                for loader in loaders:
                    loader.publish()
                builder.barrier()
                for loader in loaders if steps > 1 else ():
                    loader.fetch(part * steps + step + 1)
                with scope.loop(self.depth) as depth:
                    factors = rows.read(scope, left.tile, depth, y), columns.read(scope, right.tile, depth, x)
                    for total, pair in zip(sums, itertools.product(*factors), strict=True):
                        total.set(builder.multiply_add(*pair, total.value))
                builder.barrier()
            corner = row_block * rows.tile, column_block * columns.tile
            self._finish(scope, Body(stores), at | {part_axis: part}, corner, [x.value for x in sums])

        return GridSweep(self.tile_count * self.parts, emit)

    def _finish(
        self, scope: GridScope, body: Body, at: Place, corner: tuple[Index, Index], sums: Sequence[Value]
    ) -> None:
        """Do the stores. The sums pass through an array, so that this is a loop and not dozens of copies."""
        rows, columns = self.rows, self.columns
        y, x = divmod(scope.item, columns.items)
        array = Buffer(self.type, len(sums), is_stable=False)
        scope.pointers[array] = scope.builder.local(self.type, len(sums))
        scope.write_run(array, ZERO, sums)
        lane = Accesses(body, self.at, self.grid).lane(columns.axes, columns.run)
        width = lane.extent
        with scope.loop(len(sums) // width) as number:
            i, j = divmod(number * width, columns.per_item)
            row = corner[0] + rows.run_start(y, i // rows.run) + i % rows.run
            column = corner[1] + columns.run_start(x, j // columns.run) + j % columns.run
            with scope.within(row, rows.extent) as row:
                with scope.within(column // width, columns.extent // width) as column:
                    place = locate(locate(at, rows.axes, row), columns.axes, spread(column, lane))
                    given = [{self.problem.total: x} for x in scope.read_run(array, number * width, width)]
                    scope.run_lanes(body, place, lane, given)


def schedule_product(problem: Product, grid: Grid) -> GridSchedule:
    costs = grid.costs.grid
    is_thin = min(volume(problem.rows), volume(problem.columns)) < costs.shortest_product_side
    is_small = volume([*problem.axes, *problem.reduced]) < costs.fewest_product_terms
    if not is_thin and not is_small and grid.group_size in costs.product_group_sizes:
        scheduler = _ProductScheduler(problem.widened(), grid)
        if scheduler.fits():
            return schedule_parts(problem.as_reduction(), scheduler.parts, scheduler.sweep, grid)
    return schedule_reduce(problem.as_reduction(), grid)


def schedule_convolution(problem: Convolution, grid: Grid) -> GridSchedule:
    """A DNN library's convolution, as a product over windows for each part of the result."""

    def schedule_part(part: ResultPart) -> GridSchedule:
        if part.weight is not None:
            return schedule_product(problem.product(part), grid)
        stores = problem.epilogue(part.result, zero(problem.type))
        return schedule_map(Map(axes=part.axes, stores=stores), grid)

    return functools.reduce(GridSchedule.then, map(schedule_part, parts(problem.geometry)))
