"""The schedule of products with a few rows or columns, which are bound by reading the large operand.

That operand is read once, in the order in which it lies, by a reduction with one total for each of the few.
"""

from __future__ import annotations

from codegen.simd.map import map_sweep
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule
from codegen.targets.target import Target
from codegen.tensor.analysis import Body, reads
from codegen.tensor.expression import Placeholder, Read, scratch_for, zero
from codegen.tensor.index import flatten, volume
from codegen.tensor.problems import Map, Product, Reduce, Store


def is_thin(problem: Product, target: Target) -> bool:
    """Whether the rows are few, and the right operand too large for the cache."""
    rows, depth, size = volume(problem.rows), volume(problem.reduced), problem.total.type.element_bytes
    if rows > target.vector_registers // 4 or depth * volume(problem.columns) * size < target.l2_bytes // 2:
        return False
    offsets = [offset for _, offset in reads(Body((), [problem.rhs]).steps({}))]
    if len(offsets) != 1:
        return False
    if offsets[0].stride(problem.reduced[-1]) == 1:
        # Every column then crosses all the rows, which have to stay close.
        return depth >= 16 * target.lanes(size) and rows * depth * size <= target.l1_bytes
    return offsets[0].stride(problem.columns[-1]) == 1


def schedule_thin_product(problem: Product, target: Target) -> SimdSchedule:
    type, count = problem.total.type, volume(problem.rows)
    inner, outer = [*problem.batch, *problem.reduced], [*problem.batch, *problem.columns]
    packed, sums = (scratch_for(type, count * volume(axes)) for axes in (inner, outer))
    lhs_axes = [*problem.rows, *inner]
    pack = Map(axes=lhs_axes, stores=[Store(packed, flatten(lhs_axes), problem.lhs)])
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
        combine=lambda left, right: [x + y for x, y in zip(left, right, strict=True)],
        totals=totals,
        stores=[Store(sums, flatten(outer) + row * volume(outer), total) for row, total in enumerate(totals)],
        join_cost=count,
    )
    middle = schedule_reduce(reduction, target)
    problem.total.define(Read(sums, flatten([*problem.rows, *outer])))
    epilogue = Map(axes=[*problem.batch, *problem.rows, *problem.columns], stores=problem.stores)
    sweeps = [map_sweep(pack, target), *middle.sweeps, map_sweep(epilogue, target)]
    return SimdSchedule(sweeps, shared=[packed, sums, *middle.shared])
