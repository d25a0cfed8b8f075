"""What a CPU schedule is, and how many tasks its work is cut into.

A schedule is one way to run a problem: a list of sweeps. A sweep is a parallel loop, which ends before the
next begins. A task is one trip of that loop, and is what the thread pool hands to a thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from codegen.ir import Value
from codegen.targets.target import Target
from codegen.targets.units import MatrixUnit
from codegen.tensor.expression import Buffer
from codegen.tensor.scope import Scope


@dataclass(frozen=True)
class TaskSweep:
    """Tasks that may run in any order, at the same time. `emit(scope, task)` builds the code of one."""

    task_count: int
    emit: Callable[[Scope, Value], None]
    work: float = math.inf
    """About the vector instructions that all tasks take, where that is known."""


@dataclass(frozen=True)
class SimdSchedule:
    """Sweeps that run one after another, and the scratch memory that they use."""

    sweeps: Sequence[TaskSweep] = ()
    shared: Sequence[Buffer] = ()
    private: Sequence[Buffer] = ()
    """Scratch of which each worker has its own, and which keeps nothing between tasks."""
    unit: MatrixUnit | None = None
    """What it multiplies on, if it is a product in tiles."""


def in_sequence(*schedules: SimdSchedule) -> SimdSchedule:
    return SimdSchedule(
        [sweep for schedule in schedules for sweep in schedule.sweeps],
        [buffer for schedule in schedules for buffer in schedule.shared],
        [buffer for schedule in schedules for buffer in schedule.private],
        next((schedule.unit for schedule in schedules if schedule.unit), None),
    )


def _growing_count(work: float, target: Target) -> int:
    """A number of pieces that grows more slowly than the work, so that the pieces grow too."""
    costs = target.costs.simd
    if work < costs.fewest_tasks * costs.task_work:
        return 1
    return 1 << int(math.log2(work / costs.task_work) * costs.task_growth + 0.5)


def parts_for(work: float, target: Target) -> int:
    """How many parts to cut work into where the cuts affect the result, so that the thread count must not."""
    return min(target.costs.simd.most_tasks, _growing_count(work, target))


def splits_for(work: float, result_size: int, depth_blocks: int, target: Target) -> int:
    """How many partial sums to cut a product into."""
    costs = target.costs.simd
    if result_size > costs.largest_split_result:
        return 1
    return max(1, min(depth_blocks // costs.fewest_split_blocks, parts_for(work, target), costs.most_splits))


def tasks_for(work: float, target: Target) -> int:
    """How many tasks to cut work into where any cut gives the same result: several for each thread."""
    costs = target.costs.simd
    threads = target.thread_count
    tasks = _growing_count(work, target)
    if threads == 1 or tasks == 1:
        return 1
    wanted = min(int(work / costs.task_work), costs.fewest_tasks * (threads - 1))
    tasks = min(max(tasks, wanted), costs.tasks_per_thread * threads)
    return tasks if tasks < threads else tasks // threads * threads
