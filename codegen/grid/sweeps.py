"""What a grid schedule is given, and what it produces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from codegen.targets.costs import GPU_COSTS, Costs
from codegen.tensor.expression import Buffer
from codegen.tensor.index import Index

if TYPE_CHECKING:
    from codegen.grid.scope import GridScope


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The machine that a schedule is made for. With the problem, it alone decides the order of a sum."""

    group_size: int
    """A power of two. Every sweep has groups of this size."""
    shared_bytes: int
    subgroup_size: int
    """How many neighbouring items can shuffle values; a power of two, and 1 if none can."""
    parallel_items: int
    """About how many work items keep the machine busy."""
    has_cheap_barriers: bool = True
    costs: Costs = GPU_COSTS


@dataclass(frozen=True, eq=False)
class GridSweep:
    """Groups that may run in any order, at the same time. `emit` builds the code of one work item."""

    group_count: int
    emit: Callable[[GridScope], None]


@dataclass(frozen=True)
class GridSchedule:
    """Sweeps that run one after another, some perhaps several times, and their scratch in global memory."""

    sweeps: Sequence[GridSweep]
    scratch: Sequence[Buffer] = ()

    def then(self, later: GridSchedule) -> GridSchedule:
        return GridSchedule([*self.sweeps, *later.sweeps], [*self.scratch, *later.scratch])


def for_each(count: int, emit: Callable[[GridScope, Index], None], grid: Grid) -> GridSweep:
    """A sweep with an item for each position below `count`. Its code may have no barrier or shuffle."""

    def emit_item(scope: GridScope) -> None:
        with scope.within(scope.thread, count) as position:
            emit(scope, position)

    return GridSweep(ceil_divide(count, grid.group_size), emit_item)


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_above(number: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << max(number - 1, 0).bit_length()


def power_below(number: int) -> int:
    """The greatest power of two that is no larger, and 1 if there is none."""
    return 1 << max(number, 1).bit_length() - 1
