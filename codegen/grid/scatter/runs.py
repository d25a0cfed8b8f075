"""A stable sort by their targets makes a run of the updates of each element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from codegen.grid.scatter.updates import Updates
from codegen.grid.scope import GridScope
from codegen.grid.sort import SortRequest, schedule_sort
from codegen.grid.sweeps import GridSchedule, GridSweep, for_each
from codegen.ir import I32, U32, U64, Builder, Value
from codegen.tensor.expression import Apply, Position, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, delinearize, locate, volume
from codegen.tensor.integers import ceil_divide, power_below
from codegen.tensor.problems import Argsort


class Stretch(NamedTuple):
    """Consecutive ranks of one run, in one column."""

    row: Index
    column: Index
    start: Value
    stop: Value


class Runs:
    """Sorts each row's updates by target, and finds the runs of equal ones.

    There is a run for each target if those are few, and otherwise one for each rank in the sorted order.
    """

    def __init__(self, scatter: Updates) -> None:
        self.scatter = scatter
        self.are_by_target = scatter.most_runs == scatter.target_count
        self.order = scratch_for(I32, scatter.rows * scatter.updates)
        self.targets = scratch_for(U32 if scatter.target_count < 2**31 else U64, self.order.size)
        self.bounds = scratch_for(I32, 2 * scatter.rows * scatter.most_runs)
        self.key = Apply(self.targets.type, self._key_of, [scatter.problem.guard, Position(scatter.target)])
        """What updates are sorted by. One that is skipped comes after all targets."""

    def schedule(self) -> GridSchedule:
        scatter = self.scatter
        finding = for_each(scatter.rows * scatter.most_runs, self._find, scatter.grid)
        return self._sort().then(GridSchedule([finding], [self.bounds]))

    def _key_of(self, builder: Builder, values: Sequence[Value]) -> Value:
        applies, target = values
        return builder.select(applies, target.convert(self.targets.type), self.scatter.target_count)

    def _sort(self) -> GridSchedule:
        scatter = self.scatter
        update = Axis(scatter.updates)
        problem = Argsort(
            axes=scatter.problem.batch,
            sorted=update,
            keys=[self.key],
            precedes=None,
            count=scatter.updates,
            output=self.order,
        )
        at = locate({}, scatter.serial, update.index)
        key_bits = scatter.target_count.bit_length()
        request = SortRequest(problem=problem, at=at, key_bits=key_bits, sorted_keys=self.targets)
        return schedule_sort(request, scatter.grid).then(GridSchedule([], [self.order, self.targets]))

    def _target_at(self, scope: GridScope, row: Index, rank: Index) -> Value:
        return scope.read(self.targets, row * self.scatter.updates + rank)

    def _count_below(self, scope: GridScope, row: Index, limits: Sequence[Value]) -> list[Value]:
        """For each limit, how many of a row's sorted targets are less."""
        builder = scope.builder
        updates = self.scatter.updates
        counts = [builder.variable(0) for _ in limits]
        with builder.loop(0, updates.bit_length()) as halvings:
            for count, limit in zip(counts, limits, strict=True):
                longer = builder.minimum(count.value + (power_below(updates) >> halvings), updates)
                last = self._target_at(scope, row, scope.bind(longer - 1, updates))
                count.set(builder.select(last < limit, longer, count.value))
        return [count.value for count in counts]

    def _find(self, scope: GridScope, position: Index) -> None:
        """Write where one run starts and stops."""
        row, run = divmod(position, self.scatter.most_runs)
        if self.are_by_target:
            target = scope.value(run).convert(self.targets.type)
        else:
            target = self._target_at(scope, row, run)
        following = scope.builder.minimum(target + 1, self.scatter.target_count)
        scope.write_run(self.bounds, position * 2, self._count_below(scope, row, [target, following]))

    def ranks(self, scope: GridScope, row: Index, run: Index) -> list[Value]:
        """Where a run starts and stops. It is empty if it has no updates, or skipped ones."""
        bounds = scope.read_run(self.bounds, (row * self.scatter.most_runs + run) * 2, 2)
        return list(map(scope.builder.index, bounds))

    def run_at(self, scope: GridScope, row: Index, rank: Index) -> Index:
        """The run that holds a rank, if one does."""
        if not self.are_by_target:
            return rank
        target = self._target_at(scope, row, rank)
        return scope.bind(scope.builder.minimum(target, self.scatter.most_runs - 1), self.scatter.most_runs)

    def update_at(self, scope: GridScope, row: Index, rank: Value) -> Index:
        updates = self.scatter.updates
        return scope.bind(scope.read(self.order, row * updates + scope.bind(rank, updates)), updates)

    def for_marks(self, spacing: int, emit: Callable[[GridScope, Stretch, Value], None]) -> GridSweep:
        """A sweep with an item for each column of every `spacing`th rank, given its run and that rank."""
        scatter = self.scatter
        extents = [scatter.rows, ceil_divide(scatter.updates, spacing), volume(scatter.parallel)]

        def emit_item(scope: GridScope, position: Index) -> None:
            row, mark, column = delinearize(position, extents)
            start, stop = self.ranks(scope, row, self.run_at(scope, row, mark * spacing))
            rank = scope.value(mark * spacing)
            with scope.builder.if_((rank < stop) & (stop - start >= spacing)):
                emit(scope, Stretch(row, column, start, stop), rank)

        return for_each(math.prod(extents), emit_item, scatter.grid)

    def for_long_runs(self, emit: Callable[[GridScope, Stretch], None]) -> GridSweep:
        """A sweep with an item for each column of each long run: that of the first mark in it."""
        spacing = self.scatter.grid.costs.grid.long_run

        def emit_first(scope: GridScope, run: Stretch, rank: Value) -> None:
            with scope.builder.if_(rank - run.start < spacing):
                emit(scope, run)

        return self.for_marks(spacing, emit_first)


class GivenRuns(Runs):
    """The runs of updates that are sorted already."""

    def _sort(self) -> GridSchedule:
        return GridSchedule([])

    def _target_at(self, scope: GridScope, row: Index, rank: Index) -> Value:
        return scope.evaluate([self.key], self.scatter.place(row, ZERO, rank))[0]

    def update_at(self, scope: GridScope, row: Index, rank: Value) -> Index:
        return scope.bind(rank, self.scatter.updates)
