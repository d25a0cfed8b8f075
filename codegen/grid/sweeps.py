"""What a grid schedule is: one way to run a problem, as a list of sweeps.

A sweep is one launch of many groups of work items, which ends before the next begins. The items of a group
share memory and meet at barriers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from codegen.grid.scope import GridScope
from codegen.targets.grid import Grid
from codegen.targets.units import MatrixUnit
from codegen.tensor.expression import Buffer
from codegen.tensor.index import Index
from codegen.tensor.integers import ceil_divide


@dataclass(frozen=True, eq=False)
class GridSweep:
    """Groups that may run in any order, at the same time. `emit` builds the code of one work item."""

    group_count: int
    emit: Callable[[GridScope], None]
    streamed: Sequence[Buffer] = ()
    """The arrays that it reads whole, if its time goes into that."""
    group_size: int | None = None
    """The items in a group, if not the grid's usual number. Such a sweep needs a kernel of its own."""


@dataclass(frozen=True)
class GridSchedule:
    """Sweeps that run one after another, some perhaps several times, and their scratch in global memory."""

    sweeps: Sequence[GridSweep]
    scratch: Sequence[Buffer] = ()
    unit: MatrixUnit | None = None
    """What it multiplies on, unless with plain multiply-adds."""

    def then(self, later: GridSchedule) -> GridSchedule:
        return GridSchedule(
            [*self.sweeps, *later.sweeps], [*self.scratch, *later.scratch], self.unit or later.unit
        )


def for_each(count: int, emit: Callable[[GridScope, Index], None], grid: Grid) -> GridSweep:
    """A sweep with an item for each position below `count`. Its code may have no barrier or shuffle."""

    def emit_item(scope: GridScope) -> None:
        with scope.within(scope.thread, count) as position:
            emit(scope, position)

    return GridSweep(ceil_divide(count, grid.group_size), emit_item)
