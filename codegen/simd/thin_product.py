"""The schedule of products with a few rows or columns, which are bound by reading the large operand.

That operand is read once, in the order in which it lies, by a reduction with one total for each of the few.
"""

from __future__ import annotations

from codegen.simd.map import schedule_stores
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, in_sequence
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Placeholder, Read, scratch_for, zero
from codegen.tensor.index import flatten, volume
from codegen.tensor.problems import Product, Reduce, Store, add


def is_thin(problem: Product, target: Target) -> bool:
    """Whether the rows are few, and the right operand too large for the cache."""
    costs = target.costs.simd
    size = problem.total.type.element_bytes
    rows, columns, depth = map(volume, (problem.rows, problem.columns, problem.reduced))
    is_large = depth * columns * size >= target.l2_bytes // costs.blocks_in_l2
    if rows > target.vector_registers // costs.registers_per_thin_row or not is_large:
        return False
    offsets = [offset for _, offset in Body(values=[problem.rhs]).reads({})]
    if len(offsets) != 1:
        return False
    if offsets[0].stride(problem.reduced[-1]) == 1:
        # Every column then crosses all the rows, which have to stay close.
        rows_fit = rows * depth * size <= target.l1_bytes
        return rows_fit and depth >= costs.shortest_thin_vectors * target.lanes(size)
    return offsets[0].stride(problem.columns[-1]) == 1


def schedule_thin_product(problem: Product, target: Target) -> SimdSchedule:
    type = problem.total.type
    count = volume(problem.rows)
    inner, outer = [*problem.batch, *problem.reduced], [*problem.batch, *problem.columns]
    packed, sums = (scratch_for(type, count * volume(axes)) for axes in (inner, outer))
    lhs_axes = [*problem.rows, *inner]
    pack = Store(packed, flatten(lhs_axes), problem.lhs)
    packing = schedule_stores(lhs_axes, [pack], target, [packed, sums])
    totals = [Placeholder(type) for _ in range(count)]
    reduction = Reduce(
        axes=outer,
        reduced=problem.reduced,
        inputs=[problem.rhs, *(Read(packed, flatten(inner) + row * volume(inner)) for row in range(count))],
        initial=[zero(type)] * count,
        accumulate=lambda sums, inputs: [
            total.builder.multiply_add(inputs[0], factor, total)
            for total, factor in zip(sums, inputs[1:], strict=True)
        ],
        combine=add,
        totals=totals,
        stores=[Store(sums, flatten(outer) + row * volume(outer), total) for row, total in enumerate(totals)],
        join_cost=count,
    )
    problem.total.define(Read(sums, flatten([*problem.rows, *outer])))
    epilogue = schedule_stores(problem.axes, problem.stores, target)
    return in_sequence(packing, schedule_reduce(reduction, target), epilogue)
