"""The schedule of prefix scans, in linear time: within vectors along the scan, or with vectors across it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from codegen.ir import BOOL, Value
from codegen.simd.loops import AxisLoop, block_loops, nest, walk
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.simd.vectorize import Vectorizer
from codegen.targets.target import Target
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.index import volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Combine, Scan
from codegen.tensor.scope import Scope
from codegen.tensor.totals import Prefix, choose


def _scan_lanes(values: Sequence[Value], combine: Combine) -> Sequence[Value]:
    """Combine each lane with all before it."""
    builder = values[0].builder
    lanes = values[0].type.lanes
    distance = 1
    while distance < lanes:
        picks = [max(lane - distance, 0) for lane in range(lanes)]
        earlier = [builder.shuffle(value, picks) for value in values]
        has_earlier = builder.constant_vector([lane >= distance for lane in range(lanes)], BOOL)
        values = choose(has_earlier, combine(earlier, values), values)
        distance *= 2
    return values


def schedule_scan(problem: Scan, target: Target) -> SimdSchedule:
    body = Body(problem.stores, problem.inputs)
    (axes,), at = simplify_axes([problem.axes], body.indices({}))
    vectorizer = Vectorizer(body, at, target)
    along = vectorizer.along(problem.scanned)
    costs = {loop: vectorizer.element_cost(loop) for loop in (*vectorizer.candidates(axes), along)}
    costs[along] += target.costs.simd.scan_round_cost * math.log2(along.step) / along.step
    vector = min(costs, key=costs.__getitem__)
    is_along = vector is along
    loops = nest(axes, None if is_along else vectorizer.widened(vector))
    work = costs[vector] * volume(axes) * problem.scanned.extent
    blocks = block_loops(loops, ceil_divide(volume(axes), tasks_for(work, target)))
    step = along if is_along else AxisLoop(problem.scanned)
    trips = ceil_divide(problem.scanned.extent, step.step)

    def emit(scope: Scope, task: Value) -> None:
        builder = scope.builder
        for row in walk(scope, loops, body, at, blocks.box(scope, task), unroll=False):
            types = [total.type.with_lanes(row.lanes) for total in problem.totals]
            prefix = Prefix(builder, types, problem.combine, trips if problem.rounds else 1)
            for point in walk(scope, [step], body, row.at):
                prefix.begin_trip()
                lanes = max(row.lanes, point.lanes)
                inputs = [builder.splat(x, lanes) for x in scope.evaluate(problem.inputs, point.at)]
                own = _scan_lanes(inputs, problem.combine) if is_along else inputs
                values = prefix.block.followed_by(own)
                prefix.block.set([builder.extract(x, lanes - 1) for x in values] if is_along else values)
                totals = dict(zip(problem.totals, prefix.whole(values), strict=True))
                scope.perform(problem.stores, point.at, totals)

    return SimdSchedule([TaskSweep(blocks.count, emit, work)])
