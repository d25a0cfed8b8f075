"""The schedule of prefix scans, in linear time: within vectors along the scan, or with vectors across it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from codegen.ir import BOOL, Value
from codegen.simd import vectorize
from codegen.simd.loops import AxisLoop, block_loops, nest, walk
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.index import volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Combine, Scan
from codegen.tensor.scope import Scope
from codegen.tensor.totals import Prefix


def _scan_lanes(values: Sequence[Value], combine: Combine) -> Sequence[Value]:
    builder, lanes = values[0].builder, values[0].type.lanes
    distance = 1
    while distance < lanes:
        earlier = [
            builder.shuffle(value, [max(lane - distance, 0) for lane in range(lanes)]) for value in values
        ]
        has_earlier = builder.constant_vector([lane >= distance for lane in range(lanes)], BOOL)
        pairs = zip(combine(earlier, values), values, strict=True)
        values = [builder.select(has_earlier, joined, value) for joined, value in pairs]
        distance *= 2
    return values


def schedule_scan(problem: Scan, target: Target) -> SimdSchedule:
    body, scanned = Body(problem.stores, problem.inputs), problem.scanned
    (axes,), at = simplify_axes([problem.axes], body.indices({}))
    width = body.natural_lanes(target)
    along = AxisLoop(scanned, min(width, scanned.extent), is_vector=True)
    costs = {
        loop: vectorize.element_cost(body, at, loop, width)
        for loop in vectorize.candidates(axes, width, axes)
    }
    costs[along] = vectorize.element_cost(body, at, along, width) + 3 * math.log2(along.step) / along.step
    vector = min(costs, key=costs.__getitem__)
    loops = nest(axes, None if vector is along else vectorize.widened(vector, body, at, target))
    work = costs[vector] * volume(axes) * scanned.extent
    tasks = tasks_for(work, target)
    blocks = block_loops(loops, ceil_divide(volume(axes), tasks))
    step = along if vector is along else AxisLoop(scanned)
    trips = ceil_divide(scanned.extent, step.step)

    def emit(scope: Scope, task: Value) -> None:
        builder = scope.builder
        for row in walk(scope, loops, body, at, blocks.box(scope, task), unroll=False):
            types = [total.type.with_lanes(row.lanes) for total in problem.totals]
            prefix = Prefix(builder, types, problem.combine, trips if problem.rounds else 1)
            for point in walk(scope, [step], body, row.at):
                prefix.begin_trip()
                lanes = max(row.lanes, point.lanes)
                values: Sequence[Value] = [
                    builder.splat(x, lanes) for x in scope.evaluate(problem.inputs, point.at)
                ]
                if vector is along:
                    values = _scan_lanes(values, problem.combine)
                values = prefix.block.followed_by(values)
                prefix.block.set(
                    [builder.extract(x, lanes - 1) for x in values] if vector is along else values
                )
                totals = dict(zip(problem.totals, prefix.whole(values), strict=True))
                scope.perform(problem.stores, point.at, totals)

    return SimdSchedule([TaskSweep(blocks.count, emit, work)])
