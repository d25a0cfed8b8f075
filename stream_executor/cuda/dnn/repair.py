"""Keeps the groups of a convolution apart, for engines that do not.

Such an engine treats several small groups as one, with zeros in the filter between them. Zero times a NaN
or an infinity is a NaN, which so reaches groups that never read it. A result without NaNs is therefore right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from codegen.grid.schedule import schedule
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.ir import F32
from codegen.tensor.expression import Apply, Buffer, Placeholder, Read, zero
from codegen.tensor.index import ZERO, Axis
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Problem, Reduce, Store, add
from stream_executor.cuda.dnn.own_kernels import GridStatement, OwnRunner
from stream_executor.cuda.dnn.runner import Runner
from stream_executor.cuda.driver import Context
from stream_executor.cuda.limits import GRID
from stream_executor.dnn import Operation
from stream_executor.dnn.values import widen

_MOST_GROUPS = 1024
"""A repair usually has nothing to do, and its time is then that of starting its groups."""


def _unless_zero(sweep: GridSweep, count: Buffer) -> GridSweep:
    """The same sweep on few groups, which do nothing if the count is zero."""
    group_count = min(sweep.group_count, _MOST_GROUPS)

    def emit(scope: GridScope) -> None:
        first = scope.group
        with scope.when(scope.builder.load(F32, scope.pointers[count]).ne(0)):
            with scope.loop(ceil_divide(sweep.group_count, group_count)) as trip:
                with scope.within(trip * group_count + first, sweep.group_count) as scope.group:
                    sweep.emit(scope)
                    scope.builder.barrier()

    return GridSweep(group_count, emit)


class _Repair(GridStatement):
    """Counts the NaNs of a dense destination, and if it has any, computes all of it again."""

    def _convolution(self, algorithm: str) -> Problem:
        # No kernel both reads and writes the destination, so it may be read in wide runs.
        written = self.buffers[self.destination]
        self.buffers[self.destination] = Buffer(written.type, written.size)
        return super()._convolution(algorithm)

    def _count_nans(self, count: Buffer) -> Reduce:
        destination = self.buffers[self.destination]
        dtype = self.tensors[self.destination].dtype
        place = Axis(destination.size)
        total = Placeholder(F32)
        value = Apply(
            self.type, lambda _, x: widen(x[0], dtype, self.type), (Read(destination, place.index),)
        )
        return Reduce(
            axes=[],
            reduced=[place],
            inputs=[Apply(F32, lambda _, x: (~x[0].eq(x[0])).convert(F32), (value,))],
            initial=[zero(F32)],
            accumulate=add,
            combine=add,
            totals=[total],
            stores=[Store(count, ZERO, total)],
        )

    def schedule(self) -> GridSchedule:
        count = Buffer(F32, 1, is_stable=False)
        whole = super().schedule()
        again = GridSchedule([_unless_zero(sweep, count) for sweep in whole.sweeps], [count, *whole.scratch])
        return schedule(self._count_nans(count), GRID).then(again)


class RepairingRunner(OwnRunner):
    """An engine, and then the fallback if that left a NaN. Its beta is 0, as the old destination is gone."""

    form = _Repair

    def __init__(self, context: Context, operation: Operation, alpha: float, engine: Runner) -> None:
        super().__init__(context, operation, alpha, 0)
        self._engine = engine
        workspace_bytes = max(engine.entry.workspace_bytes, self.entry.workspace_bytes)
        self.entry = dataclasses.replace(engine.entry, workspace_bytes=workspace_bytes)

    def launch(self, stream: Any, addresses: Mapping[str, int], workspace: int) -> None:
        self._engine.launch(stream, addresses, workspace)
        super().launch(stream, addresses, workspace)
