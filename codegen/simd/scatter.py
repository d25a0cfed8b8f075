"""The schedule of scatters. Updates stay in order wherever that matters, so threads change no result."""

from __future__ import annotations

from collections.abc import Iterator

from codegen.ir import Value
from codegen.simd.loops import Blocking, Box, nest, share, walk
from codegen.simd.map import MapLoops, schedule_stores
from codegen.simd.products.fetching import CACHE_LINE
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Apply, Position, read_as, scratch_for
from codegen.tensor.index import Axis, Place, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Scatter, Store
from codegen.tensor.scope import Scope

_IDEMPOTENT = frozenset({"and", "maximum", "minimum", "or"})


def _copy_count(problem: Scatter, tasks: int, target: Target) -> int:
    """How many copies of a small target should each take some of the updates."""
    joining = problem.joining
    if joining is None or not joining.is_exact or len(problem.stores) > 1 or target.saves_memory:
        return 1
    costs = target.costs.simd
    updates = volume(problem.ordered) * volume(problem.window) * volume(problem.batch)
    affordable = updates // (costs.updates_per_copied_element * problem.stores[0].buffer.size)
    return max(1, min(tasks, target.thread_count, costs.most_target_copies, affordable))


def _on_copies(problem: Scatter, window: MapLoops, count: int, work: float, target: Target) -> SimdSchedule:
    """Each task updates a copy of its own, and a last sweep joins them. No order of updates must matter."""
    (store,), joining = problem.stores, problem.joining
    assert joining
    result, type = store.buffer, store.value.type
    blocks = Blocking(problem.ordered, ceil_divide(volume(problem.ordered), count))
    # No two copies share a line of the cache.
    stride = round_up(result.size, CACHE_LINE)
    copies = scratch_for(type, blocks.count * stride)
    element, copy = Axis(result.size), Axis(blocks.count)
    old = read_as(type, result, element.index)
    (op,) = joining.ops
    start = (
        old if op in _IDEMPOTENT else Apply(type, lambda builder, _: builder.constant(op == "multiply", type))
    )
    fill = MapLoops([element], [Store(copies, copy.index * stride + element.index, start)], target)

    def emit(scope: Scope, task: Value) -> None:
        number = scope.bind(task, blocks.count)
        fill.emit(scope, outer={copy: number})
        scope.pointers[result] = scope.address(copies, number * stride, {})
        for at, applies in _updates(scope, problem, blocks.box(scope, task)):
            with scope.builder.if_(applies):
                window.emit(scope, outer=at)

    total = old
    for number in range(blocks.count):
        pair = [total, read_as(type, copies, element.index + number * stride)]
        total = Apply(type, lambda _, values: joining.combine(values[:1], values[1:])[0], pair)
    join = schedule_stores([element], [Store(result, element.index, total)], target, [copies])
    return in_sequence(SimdSchedule([TaskSweep(blocks.count, emit, work)]), join)


def _updates(scope: Scope, problem: Scatter, box: Box) -> Iterator[tuple[Place, Value]]:
    """Yield, inside their loops, where each update in a box is and whether it applies."""
    loops = nest([*problem.batch, *problem.ordered], None)
    for point in walk(scope, loops, Body(problem.stores, [problem.guard]), {}, box, unroll=False):
        yield point.at, scope.evaluate([problem.guard], point.at)[0]


def schedule_scatter(problem: Scatter, target: Target) -> SimdSchedule:
    """Tasks divide the batches, or else copy the target, own a part of it, or divide the only window."""
    costs = target.costs.simd
    window = MapLoops(problem.window, problem.stores, target)
    window_work = window.element_cost * volume(problem.window)
    work = (window_work + costs.scatter_update_work) * volume(problem.batch) * volume(problem.ordered)
    tasks = tasks_for(work, target)
    batches = Blocking(problem.batch, ceil_divide(volume(problem.batch), tasks))
    if batches.count == 1 and (copies := _copy_count(problem, tasks, target)) > 1:
        return _on_copies(problem, window, copies, work, target)
    owner = problem.owner
    # Every owner computes the indices. For single elements, a mispredicted owner costs more than the rest.
    shared_work = window_work - Body(values=[problem.guard]).cost({}) if volume(problem.window) > 1 else 0
    owners = slices = 1
    if batches.count == 1 and owner is not None and shared_work >= costs.owned_window_work:
        owners = min(tasks, target.thread_count, owner.high + 1)
    elif volume(problem.ordered) * volume(problem.batch) == 1:
        slices = tasks
    window_blocks = window.blocking(slices)

    def emit(scope: Scope, task: Value) -> None:
        builder = scope.builder
        for at, applies in _updates(scope, problem, batches.box(scope, task)):
            if owner is not None and owners > 1:
                start, stop = share(scope, task, owners, owner.high + 1)
                position = builder.index(scope.evaluate([Position(owner)], at)[0])
                applies &= (position >= start) & (position < stop)
            with builder.if_(applies):
                window.emit(scope, window_blocks.box(scope, task), at)

    return SimdSchedule([TaskSweep(batches.count * owners * window_blocks.count, emit, work)])
