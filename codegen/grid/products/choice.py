"""Picks the schedule of a product: on the grid's best matrix unit if it has one, and thin or in tiles."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from codegen.grid.fragments import subgroup_size
from codegen.grid.map import schedule_map
from codegen.grid.products.matrices import Matrices
from codegen.grid.products.on_unit import UnitScheduler
from codegen.grid.products.plain import PlainScheduler
from codegen.grid.products.ragged import RaggedRows, RaggedTerms
from codegen.grid.products.thin import MULTIPLY_ADD, ThinScheduler
from codegen.grid.products.tiling import Tiling
from codegen.grid.reduce import schedule_parts, schedule_reduce
from codegen.grid.sweeps import GridSchedule
from codegen.targets.grid import Grid
from codegen.targets.units import MatrixUnit, UnitUse, uses_of
from codegen.tensor import factors
from codegen.tensor.analysis import Body
from codegen.tensor.convolution import Convolution, ResultPart, parts
from codegen.tensor.expression import Buffer, zero
from codegen.tensor.index import volume
from codegen.tensor.problems import Map, Product, RaggedProduct, Reduce


def _best_use(problem: Product, grid: Grid) -> UnitUse | None:
    """The fastest of the grid's units that takes the operands as they are."""
    sums = factors.sums_name(problem.total.type)
    uses = uses_of(grid.matrix_units, sums, problem.formats, problem.keeps_subnormals)
    fitting = (x for x in uses if x.formats == problem.formats and subgroup_size(x.unit) <= grid.group_size)
    return max(fitting, key=lambda use: use.unit.speed, default=None)


def _is_small(reduction: Reduce, grid: Grid) -> bool:
    return volume([*reduction.axes, *reduction.reduced]) < grid.costs.grid.fewest_product_terms


def _with_few_columns(problem: Product) -> Product:
    return problem.transposed() if volume(problem.rows) < volume(problem.columns) else problem


def _in_parts(
    problem: Product,
    scheduler: ThinScheduler | UnitScheduler | PlainScheduler,
    unit: MatrixUnit | None = None,
) -> GridSchedule:
    schedule = schedule_parts(problem.as_reduction(), scheduler.parts, scheduler.sweep, scheduler.grid)
    return dataclasses.replace(schedule, unit=unit)


def _thin(problem: Product, grid: Grid) -> GridSchedule | None:
    """A schedule that reads the large operand once, if the product has a short side and suits that."""
    costs, problem = grid.costs.grid, _with_few_columns(problem)
    rows, columns, terms = map(volume, (problem.rows, problem.columns, problem.reduced))
    if columns > costs.most_thin_columns or min(rows, terms) < costs.shortest_thin_side:
        return None
    matrices = Matrices(problem, grid)
    suits_reduction = matrices.lhs.along_terms or matrices.lhs_bytes > costs.largest_thin_vector_product
    if not matrices.is_read_by_matrices or (columns == 1 and suits_reduction):
        return None
    if columns > 1 and (use := _best_use(problem, grid)) and (thin := ThinScheduler(matrices, use)).fits:
        return _in_parts(problem, thin, use.unit)
    if columns > costs.most_plain_columns:
        return None
    thin = ThinScheduler(Matrices(problem.widened(), grid), MULTIPLY_ADD)
    return _in_parts(problem, thin) if thin.fits else None


def _in_tiles(problem: Product, grid: Grid, tiling: Callable[[Product], Tiling]) -> GridSchedule | None:
    """A schedule that passes tiles of both operands through shared memory, if the grid has room for one."""
    tiles: UnitScheduler | PlainScheduler
    if (use := _best_use(problem, grid)) and (tiles := UnitScheduler(tiling(problem), use)).fits:
        return tiles.tiling.preparation(tiles.tile_sides).then(_in_parts(problem, tiles, use.unit))
    if grid.group_size not in grid.costs.grid.product_group_sizes:
        return None
    tiles = PlainScheduler(tiling(problem.widened()))
    return tiles.tiling.preparation(tiles.tile_sides).then(_in_parts(problem, tiles)) if tiles.fits else None


def _dense_tiles(problem: Product, grid: Grid) -> GridSchedule | None:
    if min(volume(problem.rows), volume(problem.columns)) < grid.costs.grid.shortest_product_side:
        return None
    oriented = problem if Matrices(problem, grid).stores_along_columns else problem.transposed()
    return _in_tiles(oriented, grid, lambda product: Tiling(Matrices(product, grid)))


def _streamed(problem: Product, grid: Grid) -> list[Buffer]:
    """The large arrays that a product with a short side reads whole."""
    costs, problem = grid.costs.grid, _with_few_columns(problem)
    if volume(problem.columns) > costs.most_streaming_columns:
        return []
    elements = volume([*problem.batch, *problem.rows, *problem.reduced])
    buffers = dict.fromkeys(node.buffer for node, _ in Body(values=[problem.lhs]).reads({}))
    return [x for x in buffers if costs.fewest_prefetched_bytes // x.type.element_bytes <= x.size <= elements]


def schedule_product(problem: Product, grid: Grid) -> GridSchedule:
    reduction = problem.as_reduction()
    if _is_small(reduction, grid):
        return schedule_reduce(reduction, grid)
    schedule = _thin(problem, grid) or _dense_tiles(problem, grid) or schedule_reduce(reduction, grid)
    first, *later = schedule.sweeps
    first = dataclasses.replace(first, streamed=_streamed(problem, grid))
    return dataclasses.replace(schedule, sweeps=[first, *later])


def schedule_ragged_product(problem: RaggedProduct, grid: Grid) -> GridSchedule:
    reduction, groups = problem.as_reduction(), problem.groups
    kind = RaggedRows if problem.has_ragged_rows else RaggedTerms

    def tiling(product: Product) -> Tiling:
        return kind(Matrices(product, grid, [groups.start, groups.stop]), groups)

    tiles = None if _is_small(reduction, grid) else _in_tiles(problem.product, grid, tiling)
    return tiles or schedule_reduce(reduction, grid)


def schedule_convolution(problem: Convolution, grid: Grid) -> GridSchedule:
    """A DNN library's convolution, as a product over windows for each part of the result."""

    def schedule_part(part: ResultPart) -> GridSchedule:
        if part.weight is not None:
            return schedule_product(problem.product(part), grid)
        stores = problem.epilogue(part.result, zero(problem.type))
        return schedule_map(Map(axes=part.axes, stores=stores), grid)

    return functools.reduce(GridSchedule.then, map(schedule_part, parts(problem.geometry)))
