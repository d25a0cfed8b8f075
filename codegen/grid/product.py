"""The schedule of products: tiles of both operands in shared memory, and a tile of sums in each item.

Operands are expressions, so a convolution gathers its windows as it fills a tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from codegen.grid.access import Accesses, locate
from codegen.grid.reduce import Partials, bounded_parts, schedule_reduce
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.grid.teams import add
from codegen.ir import Value, Variable
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Buffer, Expression, zero
from codegen.tensor.index import ZERO, Axis, Index, flatten, volume
from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.problems import Product, Reduce, Store
from codegen.tensor.scope import Place

_SHORTEST_SIDE = 8
_FEWEST_TERMS = 1 << 16
"""Smaller and thinner products are plain reductions."""
_RUN = 4
"""An item's rows, and its columns, come in runs of this many neighbours. Tiles are padded by one run."""
_SHALLOWEST_PART = 128
_DEEPEST_PART = 1 << 14
"""It bounds the terms of one accumulator, and so its rounding error."""


def _as_reduction(problem: Product) -> Reduce:
    return Reduce(
        axes=[*problem.batch, *problem.rows, *problem.columns],
        reduced=problem.reduced,
        inputs=[problem.lhs, problem.rhs],
        initial=[zero(problem.total.type)],
        accumulate=lambda totals, factors: [totals[0].builder.multiply_add(*factors, *totals)],
        combine=add,
        totals=[problem.total],
        stores=problem.stores,
    )


class _Side:
    """One operand, and how its free axes are divided among groups and items."""

    def __init__(self, operand: Expression, axes: Sequence[Axis], at: Place, items: int) -> None:
        self.body, self.axes, self.items = Body((), [operand]), axes, items
        self.accesses = Accesses(self.body, at)
        self.extent = volume(axes)
        most = 32 // max(operand.type.element_bytes, 4)
        self.per_item = min(most, power_above(ceil_divide(self.extent, items)))

    @property
    def tile(self) -> int:
        return self.items * self.per_item

    @property
    def tile_count(self) -> int:
        return ceil_divide(self.extent, self.tile)

    @property
    def pitch(self) -> int:
        return self.tile + _RUN

    @property
    def run(self) -> int:
        return min(self.per_item, _RUN)

    def run_start(self, item: Index, number: Index) -> Index:
        """Where in the tile one of an item's runs starts."""
        return (number * self.items + item) * self.run

    def read(self, scope: GridScope, tile: Buffer, depth: Index, item: Index) -> list[Value]:
        starts = [self.run_start(item, ZERO + number) for number in range(self.per_item // self.run)]
        return [x for start in starts for x in scope.read_run(tile, depth * self.pitch + start, self.run)]


class _TileLoader:
    """Moves one operand's tiles to shared memory, by way of registers, a tile ahead of their use."""

    def __init__(
        self, scope: GridScope, plan: _ProductScheduler, side: _Side, at: Place, block: Index
    ) -> None:
        self.scope, self.plan, self.side, self.at, self.block = scope, plan, side, at, block
        self.tile = scope.shared(plan.type, plan.depth * side.pitch)
        self.along_depth = side.accesses.prefers(plan.reduced, side.axes)
        per_item = plan.depth * side.tile // scope.grid.group_size
        self.lane = side.accesses.lane(plan.reduced if self.along_depth else side.axes, min(per_item, _RUN))
        width = self.lane.extent
        self.cells = []
        """For each run that this item loads, its depth and its free position, one of them in runs."""
        for number in range(per_item // width):
            cell = scope.item + number * scope.grid.group_size
            if self.along_depth:
                self.cells.append(divmod(cell, plan.depth // width)[::-1])
            else:
                self.cells.append(divmod(cell, side.tile // width))
        self.pending: list[Variable] = [scope.builder.variable(0, plan.type) for _ in range(per_item)]

    def fetch(self, step: Index) -> None:
        """Terms past the end are zero. Rows past the end repeat the last, and are never stored."""
        scope, plan, side, lane = self.scope, self.plan, self.side, self.lane
        depth_lane, free_lane = (lane, Axis(1)) if self.along_depth else (Axis(1), lane)
        pending = iter(self.pending)
        for depth, free in self.cells:
            term, terms = step * (plan.depth // depth_lane.extent) + depth, plan.terms // depth_lane.extent
            row = self.block * (side.tile // free_lane.extent) + free
            row = scope.clamp(row, side.extent // free_lane.extent) * free_lane.extent + free_lane.index
            at = locate(
                self.at, plan.reduced, scope.clamp(term, terms) * depth_lane.extent + depth_lane.index
            )
            for (value,) in scope.run_lanes(side.body, locate(at, side.axes, row), lane):
                next(pending).set(scope.builder.select(scope.is_below(term, terms), value, 0))

    def publish(self) -> None:
        width, pitch = self.lane.extent, self.side.pitch
        for number, (depth, free) in enumerate(self.cells):
            values = [x.value for x in self.pending[number * width : (number + 1) * width]]
            if not self.along_depth:
                self.scope.write_run(self.tile, depth * pitch + free * width, values)
                continue
            for lane, value in enumerate(values):
                self.scope.write(self.tile, (depth * width + lane) * pitch + free, value)


class _ProductScheduler:
    def __init__(self, problem: Product, grid: Grid) -> None:
        self.problem, self.grid, self.type = problem, grid, problem.total.type
        self.axes = [*problem.batch, *problem.rows, *problem.columns]
        indices = [*Body(problem.stores, [problem.lhs, problem.rhs]).indices({}), flatten(self.axes)]
        groups = [problem.batch, problem.rows, problem.columns, problem.reduced]
        (self.batch, rows, columns, self.reduced), self.at = simplify_axes(groups, indices)
        self.terms = volume(self.reduced)
        operands = [(problem.lhs, rows), (problem.rhs, columns)]
        if not Accesses(Body(problem.stores), self.at).prefers(columns, rows):
            operands.reverse()
        across = 1 << grid.group_size.bit_length() // 2
        self.rows = _Side(*operands[0], self.at, grid.group_size // across)
        self.columns = _Side(*operands[1], self.at, across)
        self._fill_machine()

    @property
    def tile_count(self) -> int:
        return volume(self.batch) * self.rows.tile_count * self.columns.tile_count

    def _shrink(self, wanted: int, smallest: int) -> None:
        while self.tile_count < wanted:
            side = max(self.rows, self.columns, key=lambda side: side.per_item)
            if side.per_item <= smallest:
                return
            side.per_item //= 2

    def _fill_machine(self) -> None:
        """Too few tiles become smaller ones, and then share out their terms."""
        wanted = self.grid.parallel_items // (4 * self.grid.group_size)
        self._shrink(wanted, smallest=4)
        parts = min(2 * wanted // self.tile_count, self.terms // _SHALLOWEST_PART)
        parts = max(parts if parts > 2 else 1, ceil_divide(self.terms, _DEEPEST_PART))
        self.parts = bounded_parts(parts, volume(self.axes))
        self._shrink(wanted // self.parts, smallest=2)
        self.depth = 8 if min(self.rows.per_item, self.columns.per_item) == 8 else 16
        """The terms in one tile."""

    def fits(self) -> bool:
        tiles = self.depth * (self.rows.pitch + self.columns.pitch) * self.type.element_bytes
        return tiles <= self.grid.shared_bytes

    def sweep(self, stores: Sequence[Store], part_axis: Axis) -> GridSweep:
        rows, columns = self.rows, self.columns
        steps = ceil_divide(self.terms, self.depth * self.parts)

        def emit(scope: GridScope) -> None:
            builder = scope.builder
            rest, column_block = divmod(scope.group, columns.tile_count)
            rest, row_block = divmod(rest, rows.tile_count)
            batch, part = divmod(rest, self.parts)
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
        """The sums pass through an array, so that the epilogue is a loop and not dozens of copies."""
        rows, columns = self.rows, self.columns
        y, x = divmod(scope.item, columns.items)
        array = Buffer(self.type, len(sums), is_stable=False)
        scope.pointers[array] = scope.builder.local(self.type, len(sums))
        scope.write_run(array, ZERO, sums)
        lane = Accesses(body, self.at).lane(columns.axes, columns.run)
        width = lane.extent
        with scope.loop(len(sums) // width) as number:
            i, j = divmod(number * width, columns.per_item)
            row = corner[0] + rows.run_start(y, i // rows.run) + i % rows.run
            column = corner[1] + columns.run_start(x, j // columns.run) + j % columns.run
            with scope.within(row, rows.extent) as row:
                with scope.within(column // width, columns.extent // width) as column:
                    place = locate(locate(at, rows.axes, row), columns.axes, column * width + lane.index)
                    given = [{self.problem.total: x} for x in scope.read_run(array, number * width, width)]
                    scope.run_lanes(body, place, lane, given)


def schedule_product(problem: Product, grid: Grid) -> GridSchedule:
    sides = volume(problem.rows), volume(problem.columns)
    terms = volume([*problem.batch, *problem.rows, *problem.columns, *problem.reduced])
    if min(sides) < _SHORTEST_SIDE or terms < _FEWEST_TERMS or not 64 <= grid.group_size <= 256:
        return schedule_reduce(_as_reduction(problem), grid)
    plan = _ProductScheduler(problem, grid)
    if not plan.fits():
        return schedule_reduce(_as_reduction(problem), grid)
    if plan.parts == 1:
        return GridSchedule([plan.sweep(problem.stores, Axis(1))])
    partials = Partials(plan.axes, [problem.total], plan.parts)
    first = plan.sweep(partials.stores, partials.part)
    return partials.finish(first, [zero(problem.total.type)], add, problem.stores, grid)
