"""What a CPU schedule produces."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from codegen.ir import Value
from codegen.targets.target import Target
from codegen.tensor.expression import Buffer
from codegen.tensor.scope import Scope

TASK_WORK = 1 << 13
"""The least work, in vector instructions, that is worth a task of its own."""

_MOST_TASKS = 256
_TASKS_PER_THREAD = 8
_LARGEST_SPLIT_RESULT = 1 << 15
"""In elements. A larger result has enough tasks of its own."""
_MOST_SPLITS = 8


def parts_for(work: float) -> int:
    """How many parts to cut work into where the cuts affect the result, so that threads must not.

    It is a power of two that grows more slowly than the work, so that the parts grow too.
    """
    if work < 4 * TASK_WORK:
        return 1
    return min(_MOST_TASKS, 1 << int(math.log2(work / TASK_WORK) * 0.7 + 0.5))


def splits_for(work: float, result_size: int, depth_blocks: int) -> int:
    """How many partial sums to cut a product into, each of at least two blocks of its terms."""
    if result_size > _LARGEST_SPLIT_RESULT:
        return 1
    return max(1, min(depth_blocks // 2, parts_for(work), _MOST_SPLITS))


def tasks_for(work: float, target: Target) -> int:
    """How many tasks to cut work into where any cut gives the same result."""
    threads = target.thread_count
    parts = min(parts_for(work), 1 if threads == 1 else _TASKS_PER_THREAD * threads)
    return parts if parts < threads else parts // threads * threads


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

    sweeps: Sequence[TaskSweep]
    shared: Sequence[Buffer] = ()
    private: Sequence[Buffer] = ()
    """Scratch of which each worker has its own, and which keeps nothing between tasks."""
