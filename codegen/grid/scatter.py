"""The schedule of scatters. One item makes all the updates of an element, in order, so none is atomic.

Where there are many updates, a stable sort by their targets makes a run of those of each element.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from codegen.grid.access import Accesses, locate, most_lanes
from codegen.grid.scope import GridScope
from codegen.grid.sort import schedule_sort
from codegen.grid.sort.request import SortRequest
from codegen.grid.sweeps import GridSchedule, GridSweep, for_each
from codegen.ir import I32, U32, U64, Builder, Value, Variable
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, reads
from codegen.tensor.expression import (
    Apply,
    Buffer,
    Expression,
    Placeholder,
    Position,
    scratch_for,
    specialize,
    total_cost,
)
from codegen.tensor.index import ZERO, Axis, Index, delinearize, volume
from codegen.tensor.integers import ceil_divide, power_below
from codegen.tensor.problems import Argsort, Scatter, Store
from codegen.tensor.scope import Place

_MOST_UNSORTED = 32
_LONG_RUN = 128
"""From this length on, a run's item loads a batch of updates before it needs the first."""
_FEWEST_FOR_LONG_RUNS = 2048
"""With fewer updates no run is long enough to pay for a kernel of its own."""
_MOST_BATCH_LOADS = 64
_MOST_BATCH_COST = 1000

_Held = Sequence[Mapping[Buffer, Variable]]
"""For each of an item's lanes, its element of each result."""


class _ScatterScheduler:
    """Along the `parallel` axes of the window, no two updates meet. They may along the `serial` ones."""

    def __init__(self, problem: Scatter, grid: Grid) -> None:
        self.problem, self.grid, self.body = problem, grid, Body(problem.stores)
        offset = problem.stores[0].offset
        shifted = {offset.stride(axis) for axis in offset.axes() if axis.source}
        has_rivals = volume(problem.ordered) > 1
        window = [axis for axis in problem.window if axis.extent > 1]
        overlapping = [axis for axis in window if has_rivals and offset.stride(axis) in shifted]
        self.parallel = [axis for axis in window if axis not in overlapping]
        self.serial = [*problem.ordered, *overlapping]
        self.rows, self.updates = volume(problem.batch), volume(self.serial)
        self.independent = self.rows * volume(self.parallel)
        first = offset.substitute(dict.fromkeys([*problem.batch, *self.parallel], ZERO))
        self.target = first // (math.gcd(*first.terms.values()) or 1)
        """A number that two updates of a row share if they write the same elements."""
        self.target_count = self.target.high + 1
        self.most_runs = min(self.target_count, self.updates)
        lanes = most_lanes(self.independent * self.most_runs, grid)
        self.lane = Accesses(self.body, {}).lane(self.parallel, lanes)

    def place(self, row: Index, column: Index, update: Index) -> Place:
        return locate(locate(locate({}, self.problem.batch, row), self.parallel, column), self.serial, update)

    def in_order(self) -> GridSchedule:
        lane, width = self.lane, volume(self.parallel) // self.lane.extent

        def emit(scope: GridScope, position: Index) -> None:
            row, column = divmod(position, width)
            with scope.loop(self.updates) as update:
                at = self.place(row, column * lane.extent + lane.index, update)
                with scope.when(*scope.evaluate([self.problem.guard], at)):
                    scope.run_lanes(self.body, at, lane)

        return GridSchedule([for_each(self.rows * width, emit, self.grid)])


class _Runs:
    """Sorts each row's updates by target, and finds the runs of equal ones.

    There is a run for each target if those are few, and otherwise one for each rank in the sorted order.
    """

    def __init__(self, plan: _ScatterScheduler) -> None:
        self.plan, self.are_by_target = plan, plan.most_runs == plan.target_count
        self.order = scratch_for(I32, plan.rows * plan.updates)
        self.targets = scratch_for(U32 if plan.target_count < 2**31 else U64, self.order.size)
        self.bounds = scratch_for(I32, 2 * plan.rows * plan.most_runs)

    def schedule(self) -> GridSchedule:
        plan = self.plan
        finding = for_each(plan.rows * plan.most_runs, self._find, plan.grid)
        return self._sort().then(GridSchedule([finding], [self.bounds]))

    def _key(self) -> Expression:
        """An update that is skipped comes after all targets."""
        type, nowhere = self.targets.type, self.plan.target_count

        def key(builder: Builder, values: Sequence[Value]) -> Value:
            return builder.select(values[0], values[1].convert(type), nowhere)

        return Apply(type, key, [self.plan.problem.guard, Position(self.plan.target)])

    def _sort(self) -> GridSchedule:
        plan, update = self.plan, Axis(self.plan.updates)
        problem = Argsort(
            axes=plan.problem.batch,
            sorted=update,
            keys=[self._key()],
            precedes=None,
            count=plan.updates,
            output=self.order,
        )
        point = delinearize(update.index, [axis.extent for axis in plan.serial])
        request = SortRequest(
            problem=problem,
            at=dict(zip(plan.serial, point, strict=True)),
            key_bits=plan.target_count.bit_length(),
            sorted_keys=self.targets,
        )
        return schedule_sort(request, plan.grid).then(GridSchedule([], [self.order, self.targets]))

    def _target_at(self, scope: GridScope, row: Index, rank: Index) -> Value:
        return scope.read(self.targets, row * self.plan.updates + rank)

    def _count_below(self, scope: GridScope, row: Index, limits: Sequence[Value]) -> list[Value]:
        """For each limit, how many of a row's sorted targets are less."""
        builder, updates = scope.builder, self.plan.updates
        counts = [builder.variable(0) for _ in limits]
        with builder.loop(0, updates.bit_length()) as halvings:
            for count, limit in zip(counts, limits, strict=True):
                longer = builder.minimum(count.value + (power_below(updates) >> halvings), updates)
                last = self._target_at(scope, row, scope.bind(longer - 1, updates))
                count.set(builder.select(last < limit, longer, count.value))
        return [count.value for count in counts]

    def _find(self, scope: GridScope, position: Index) -> None:
        row, run = divmod(position, self.plan.most_runs)
        if self.are_by_target:
            target = scope.value(run).convert(self.targets.type)
        else:
            target = self._target_at(scope, row, run)
        following = scope.builder.minimum(target + 1, self.plan.target_count)
        scope.write_run(self.bounds, position * 2, self._count_below(scope, row, [target, following]))

    def ranks(self, scope: GridScope, row: Index, run: Index) -> list[Value]:
        """Where a run starts and stops. It is empty if it has no updates, or skipped ones."""
        bounds = scope.read_run(self.bounds, (row * self.plan.most_runs + run) * 2, 2)
        return list(map(scope.builder.index, bounds))

    def run_at(self, scope: GridScope, row: Index, rank: Index) -> Index:
        """The run that holds a rank, if one does."""
        if not self.are_by_target:
            return rank
        target = self._target_at(scope, row, rank)
        return scope.bind(scope.builder.minimum(target, self.plan.most_runs - 1), self.plan.most_runs)

    def update_at(self, scope: GridScope, row: Index, rank: Value) -> Index:
        updates = self.plan.updates
        return scope.bind(scope.read(self.order, row * updates + scope.bind(rank, updates)), updates)


class _GivenRuns(_Runs):
    """The runs of updates that are sorted already."""

    def _sort(self) -> GridSchedule:
        return GridSchedule([])

    def _target_at(self, scope: GridScope, row: Index, rank: Index) -> Value:
        return scope.evaluate([self._key()], self.plan.place(row, ZERO, rank))[0]

    def update_at(self, scope: GridScope, row: Index, rank: Value) -> Index:
        return scope.bind(rank, self.plan.updates)


class _Walk:
    """An item makes a run's updates in one column. Its elements stay in registers meanwhile."""

    def __init__(self, runs: _Runs, lane: Axis) -> None:
        self.runs, self.plan, self.lane, self.stores = runs, runs.plan, lane, runs.plan.problem.stores
        self.width = volume(self.plan.parallel) // lane.extent
        self.body = Body((), [store.value for store in self.stores])
        written = {store.buffer for store in self.stores}
        self.old_reads = [node for node, _ in reads(self.body.steps({})) if node.buffer in written]
        steps = specialize(self.body.values, {}, dict.fromkeys(self.old_reads))
        self.other_reads, self.cost = [node for node, _ in reads(steps)], total_cost(steps)

    def short_runs(self, limit: int) -> GridSweep:
        """Those below the limit, with lean code, so that the device holds many items at once."""
        plan = self.plan

        def emit(scope: GridScope, position: Index) -> None:
            row, run, column = delinearize(position, [plan.rows, plan.most_runs, self.width])
            start, stop = self.runs.ranks(scope, row, run)
            is_own = start < stop if self.runs.are_by_target else start.eq(scope.value(run)) & (start < stop)
            with scope.builder.if_(is_own & (stop - start < limit)):
                self._run(scope, row, column, start, stop, batch=1)

        return for_each(plan.rows * plan.most_runs * self.width, emit, plan.grid)

    def long_runs(self) -> GridSweep:
        """Each holds a multiple of `_LONG_RUN`, and goes to the items of its first."""
        plan, marks = self.plan, ceil_divide(self.plan.updates, _LONG_RUN)
        affordable = _MOST_BATCH_COST // max(self.cost, 1)
        # Sorted updates are read through their order, whose registers are free again once they are.
        loads = len(self.other_reads) - plan.problem.is_sorted
        batch = power_below(min(affordable, _MOST_BATCH_LOADS // max(loads, 1)))

        def emit(scope: GridScope, position: Index) -> None:
            row, mark, column = delinearize(position, [plan.rows, marks, self.width])
            start, stop = self.runs.ranks(scope, row, self.runs.run_at(scope, row, mark * _LONG_RUN))
            rank = scope.value(mark * _LONG_RUN)
            with scope.builder.if_((rank - start < _LONG_RUN) & (rank < stop) & (stop - start >= _LONG_RUN)):
                self._run(scope, row, column, start, stop, batch)

        return for_each(plan.rows * marks * self.width, emit, plan.grid)

    def _run(
        self, scope: GridScope, row: Index, column: Index, start: Value, stop: Value, batch: int
    ) -> None:
        def place(rank: Value) -> Place:
            update = self.runs.update_at(scope, row, rank)
            return self.plan.place(row, column * self.lane.extent + self.lane.index, update)

        first = place(start)
        held = self._load(scope, first)
        for length in dict.fromkeys([batch, 1]):
            with scope.builder.loop(start, stop - (length - 1), length) as rank:
                self._update(scope, [place(rank + number) for number in range(length)], held)
            start = stop - ((stop - start) & (length - 1))
        self._store(scope, first, held)

    def _load(self, scope: GridScope, at: Place) -> _Held:
        held = []
        for values in scope.run_lanes(Body((), self.old_reads), at, self.lane):
            old = {node.buffer: value for node, value in zip(self.old_reads, values, strict=True)}
            buffers = [store.buffer for store in self.stores]
            held.append({x: scope.builder.variable(old.get(x, 0), x.type) for x in buffers})
        return held

    def _update(self, scope: GridScope, batch: Sequence[Place], held: _Held) -> None:
        """All loads come first, since a driver does not move them across the branches of a division."""
        for at in batch:
            scope.run_lanes(Body((), self.other_reads), at, self.lane)
        for at in batch:
            given = [{node: own[node.buffer].value for node in self.old_reads} for own in held]
            for own, values in zip(held, scope.run_lanes(self.body, at, self.lane, given), strict=True):
                for store, value in zip(self.stores, values, strict=True):
                    own[store.buffer].set(value.convert(store.buffer.type))

    def _store(self, scope: GridScope, at: Place, held: _Held) -> None:
        stores = [Store(store.buffer, store.offset, Placeholder(store.buffer.type)) for store in self.stores]
        given = [{store.value: own[store.buffer].value for store in stores} for own in held]
        scope.run_lanes(Body(stores), at, self.lane, given)


def needs_sorting(updates: int, independent: int, grid: Grid) -> bool:
    """For so many `independent` sequences of `updates` each: whether an item for each would be too slow."""
    return updates > _MOST_UNSORTED and 4 * independent < max(grid.parallel_items, 128)


def schedule_scatter(problem: Scatter, grid: Grid) -> GridSchedule:
    plan = _ScatterScheduler(problem, grid)
    if not needs_sorting(plan.updates, plan.independent, grid):
        return plan.in_order()
    if plan.updates >= 2**31:
        raise OverflowError("2^31 updates or more cannot be sorted by their targets")
    runs = _GivenRuns(plan) if problem.is_sorted else _Runs(plan)
    has_long_runs = plan.updates >= _FEWEST_FOR_LONG_RUNS
    sweeps = [_Walk(runs, plan.lane).short_runs(_LONG_RUN if has_long_runs else plan.updates + 1)]
    if has_long_runs:
        sweeps.append(_Walk(runs, Axis(1)).long_runs())
    return runs.schedule().then(GridSchedule(sweeps))
