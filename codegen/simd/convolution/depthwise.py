"""Convolutions with one channel in each group: a sum over the taps alone, with vectors across groups."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from codegen.simd.convolution import staging
from codegen.simd.map import schedule_stores
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, in_sequence
from codegen.targets.target import Target
from codegen.tensor.convolution import Convolution, ResultPart
from codegen.tensor.expression import Apply, Expression, Read
from codegen.tensor.index import ZERO, by_stride, locate, volume


def _unrolled_sum(problem: Convolution, part: ResultPart, weights: Read) -> Expression:
    total = problem.zero()
    for tap in range(volume(part.reduced)):
        at = locate({}, part.reduced, ZERO + tap)
        source = problem.padded_source(tuple(index.substitute(at) for index in part.source))
        operands = [source, weights.at(at), total]
        total = Apply(problem.type, lambda builder, values: builder.multiply_add(*values), operands)
    return total


def _schedule_part(problem: Convolution, part: ResultPart, target: Target) -> SimdSchedule:
    product = problem.product(part)
    axes = by_stride(part.axes, product.stores[0].offset)
    if volume(part.reduced) > target.costs.simd.most_unrolled_taps:
        return schedule_reduce(dataclasses.replace(product.as_reduction(), axes=axes), target)
    others = [*part.reduced, *part.columns]
    weights, packing = staging.contiguous_along(part.group, others, product.rhs, target)
    product.total.define(_unrolled_sum(problem, part, weights))
    return in_sequence(packing, schedule_stores(axes, product.stores, target))


def schedule_depthwise(problem: Convolution, parts: Sequence[ResultPart], target: Target) -> SimdSchedule:
    return in_sequence(*(_schedule_part(problem, part, target) for part in parts))
