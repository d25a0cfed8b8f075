"""Picks the schedule of a product: in place, thin, a reduction, or tiles."""

from __future__ import annotations

from dataclasses import replace

from codegen.simd.products.in_place.schedule import runs_in_place, schedule_in_place
from codegen.simd.products.operands import packed_rhs
from codegen.simd.products.thin.schedule import is_thin, schedule_thin_product
from codegen.simd.products.tiled import ProductScheduler
from codegen.simd.products.unit_choice import choose_unit
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule
from codegen.targets.target import Target
from codegen.targets.units import UnitUse
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.index import by_stride, volume
from codegen.tensor.problems import Product


def suits_tiles(rows: int, columns: int, depth: int, target: Target) -> bool:
    """Whether a product is neither a vector's nor tiny. Those are reductions, which read in place."""
    costs = target.costs.simd
    results = rows * columns
    is_tiny = results <= costs.tiny_product_results or results * depth <= costs.tiny_product_terms
    return min(rows, columns, depth) > 1 and not is_tiny


def _oriented(problem: Product, target: Target) -> Product:
    """The product with the result's contiguous side as its columns, along which vectors run."""
    offset = problem.stores[0].offset
    lanes = target.lanes(problem.total.type.element_bytes)
    has_enough_rows = 2 * volume(problem.rows) > min(lanes, volume(problem.columns))
    if has_enough_rows and any(offset.stride(axis) == 1 for axis in problem.rows):
        return problem.transposed()
    return problem


def unit_for(problem: Product, target: Target) -> UnitUse:
    """The fastest unit for a product."""
    rows, columns, terms = map(volume, (problem.rows, problem.columns, problem.reduced))
    runs = [terms]
    if len(problem.reduced) > 1 and not packed_rhs(problem):
        indices = Body(values=[problem.lhs, problem.rhs]).indices({})
        runs = [axis.extent for axis in simplify_axes([problem.reduced], indices)[0][0]]
    return choose_unit(
        rows, columns, runs, problem.total.type, problem.formats, problem.keeps_subnormals, target
    )


def schedule_product(problem: Product, target: Target) -> SimdSchedule:
    if runs_in_place(problem.total.type, target):
        return schedule_in_place([problem], target)
    for thin in () if packed_rhs(problem) else (problem, problem.transposed()):
        if is_thin(thin, target):
            return schedule_thin_product(thin, target)
    rows, columns, depth = map(volume, (problem.rows, problem.columns, problem.reduced))
    if target.saves_memory or not suits_tiles(rows, columns, depth, target):
        in_memory_order = by_stride(problem.axes, problem.stores[0].offset)
        return schedule_reduce(replace(problem.as_reduction(), axes=in_memory_order), target)
    if not packed_rhs(problem):
        problem = _oriented(problem, target)
    return ProductScheduler(problem, unit_for(problem, target), target).schedule()
