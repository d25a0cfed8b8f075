"""The schedule of scatters. Updates of one element stay in order, so threads never change the result."""

from __future__ import annotations

from codegen.ir import Value
from codegen.simd.loops import Blocking, nest, share, walk
from codegen.simd.map import MapLoops
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Position
from codegen.tensor.index import volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Scatter
from codegen.tensor.scope import Scope


def schedule_scatter(problem: Scatter, target: Target) -> SimdSchedule:
    """Tasks divide the batches, or else own some targets each, or else divide the only window."""
    costs = target.costs.simd
    window = MapLoops(problem.window, problem.stores, target)
    window_work = window.element_cost * volume(problem.window)
    work = (window_work + costs.scatter_update_work) * volume(problem.batch) * volume(problem.ordered)
    tasks = tasks_for(work, target)
    batches = Blocking(problem.batch, ceil_divide(volume(problem.batch), tasks))
    owner = problem.owner
    # Every owner computes the indices. For single elements, a mispredicted owner costs more than the rest.
    shared_work = window_work - Body(values=[problem.guard]).cost({}) if volume(problem.window) > 1 else 0
    owners = slices = 1
    if batches.count == 1 and owner is not None and shared_work >= costs.owned_window_work:
        owners = min(tasks, target.thread_count, owner.high + 1)
    elif volume(problem.ordered) * volume(problem.batch) == 1:
        slices = tasks
    window_blocks = window.blocking(slices)
    loops = nest([*problem.batch, *problem.ordered], None)
    body = Body(problem.stores, [problem.guard])

    def emit(scope: Scope, task: Value) -> None:
        builder = scope.builder
        for point in walk(scope, loops, body, {}, batches.box(scope, task), unroll=False):
            (applies,) = scope.evaluate([problem.guard], point.at)
            if owner is not None and owners > 1:
                start, stop = share(scope, task, owners, owner.high + 1)
                position = builder.index(scope.evaluate([Position(owner)], point.at)[0])
                applies &= (position >= start) & (position < stop)
            with builder.if_(applies):
                window.emit(scope, window_blocks.box(scope, task), point.at)

    return SimdSchedule([TaskSweep(batches.count * owners * window_blocks.count, emit, work)])
