"""Convolutions with one channel in each group: a sum over the taps alone, with vectors across groups."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from codegen.simd.convolution import staging
from codegen.simd.map import schedule_map
from codegen.simd.product import as_reduction
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule
from codegen.targets.target import Target
from codegen.tensor.convolution import Convolution, ResultPart
from codegen.tensor.expression import Apply, Expression, Read
from codegen.tensor.index import ZERO, by_stride, volume
from codegen.tensor.problems import Map

_MOST_UNROLLED_TAPS = 25


def _unrolled_sum(problem: Convolution, part: ResultPart, weights: Read) -> Expression:
    total = problem.zero()
    for tap in itertools.product(*(range(axis.extent) for axis in part.reduced)):
        at = {axis: ZERO + position for axis, position in zip(part.reduced, tap, strict=True)}
        source = problem.padded_source(tuple(index.substitute(at) for index in part.source))
        weight = Read(weights.buffer, weights.indices[0].substitute(at))
        total = Apply(problem.type, lambda builder, x: builder.multiply_add(*x), [source, weight, total])
    return total


def _schedule_part(problem: Convolution, part: ResultPart, target: Target) -> SimdSchedule:
    product = problem.product(part, problem.padded_source(part.source))
    axes = by_stride(part.axes, product.stores[0].offset)
    if volume(part.reduced) > _MOST_UNROLLED_TAPS:
        return schedule_reduce(dataclasses.replace(as_reduction(product), axes=axes), target)
    others = [*part.reduced, *part.columns]
    weights, packing = staging.contiguous_along(part.group, others, product.rhs, target)
    product.total.define(_unrolled_sum(problem, part, weights))
    return staging.in_sequence([packing, schedule_map(Map(axes=axes, stores=product.stores), target)])


def schedule_depthwise(problem: Convolution, parts: Sequence[ResultPart], target: Target) -> SimdSchedule:
    return staging.in_sequence(_schedule_part(problem, part, target) for part in parts)
