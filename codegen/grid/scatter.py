"""The schedule of scatters. One item makes all the updates of an element, in order, so none is atomic.

Where there are many updates, a stable sort by their targets makes a run of those of each element.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from codegen.grid.access import Accesses, most_lanes, spread
from codegen.grid.scope import GridScope
from codegen.grid.sort import SortRequest, schedule_sort
from codegen.grid.sweeps import GridSchedule, GridSweep, for_each
from codegen.ir import I32, U32, U64, Builder, Value, Variable
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, reads, total_cost
from codegen.tensor.expression import Apply, Buffer, Placeholder, Position, scratch_for, specialize
from codegen.tensor.index import ZERO, Axis, Index, Place, delinearize, locate, volume
from codegen.tensor.integers import ceil_divide, power_below
from codegen.tensor.problems import Argsort, Scatter, Store

_Held = Sequence[Mapping[Buffer, Variable]]
"""For each of an item's lanes, its element of each result."""


class _ScatterScheduler:
    """A scatter as `rows` of updates, which may meet along the `serial` axes but not the `parallel` ones."""

    def __init__(self, problem: Scatter, grid: Grid) -> None:
        self.problem = problem
        self.grid = grid
        self.body = Body(problem.stores)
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
        self.lane = Accesses(self.body, {}, grid).lane(self.parallel, lanes)

    def place(self, row: Index, column: Index, update: Index) -> Place:
        return locate(locate(locate({}, self.problem.batch, row), self.parallel, column), self.serial, update)

    def in_order(self) -> GridSchedule:
        """The schedule with no sort: an item goes through all of a row's updates in its column."""
        lane = self.lane
        width = volume(self.parallel) // lane.extent

        def emit(scope: GridScope, position: Index) -> None:
            row, column = divmod(position, width)
            with scope.loop(self.updates) as update:
                at = self.place(row, spread(column, lane), update)
                with scope.when(*scope.evaluate([self.problem.guard], at)):
                    scope.run_lanes(self.body, at, lane)

        return GridSchedule([for_each(self.rows * width, emit, self.grid)])


class _Runs:
    """Sorts each row's updates by target, and finds the runs of equal ones.

    There is a run for each target if those are few, and otherwise one for each rank in the sorted order.
    """

    def __init__(self, scatter: _ScatterScheduler) -> None:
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


class _GivenRuns(_Runs):
    """The runs of updates that are sorted already."""

    def _sort(self) -> GridSchedule:
        return GridSchedule([])

    def _target_at(self, scope: GridScope, row: Index, rank: Index) -> Value:
        return scope.evaluate([self.key], self.scatter.place(row, ZERO, rank))[0]

    def update_at(self, scope: GridScope, row: Index, rank: Value) -> Index:
        return scope.bind(rank, self.scatter.updates)


class _Walk:
    """An item makes a run's updates in one column. Its elements stay in registers meanwhile."""

    def __init__(self, runs: _Runs, lane: Axis) -> None:
        self.runs = runs
        self.scatter = runs.scatter
        self.lane = lane
        self.stores = runs.scatter.problem.stores
        self.width = volume(self.scatter.parallel) // lane.extent
        self.body = Body(values=[store.value for store in self.stores])
        written = {store.buffer for store in self.stores}
        self.old_reads = [node for node, _ in self.body.reads({}) if node.buffer in written]
        steps = specialize(self.body.values, {}, dict.fromkeys(self.old_reads))
        self.other_reads = [node for node, _ in reads(steps)]
        self.cost = total_cost(steps)

    def short_runs(self, limit: int) -> GridSweep:
        """The sweep for runs below the limit. Lean code lets the device hold many items at once."""
        scatter = self.scatter

        def emit(scope: GridScope, position: Index) -> None:
            row, run, column = delinearize(position, [scatter.rows, scatter.most_runs, self.width])
            start, stop = self.runs.ranks(scope, row, run)
            is_own = start < stop if self.runs.are_by_target else start.eq(scope.value(run)) & (start < stop)
            with scope.builder.if_(is_own & (stop - start < limit)):
                self._run(scope, row, column, start, stop, batch=1)

        return for_each(scatter.rows * scatter.most_runs * self.width, emit, scatter.grid)

    def long_runs(self) -> GridSweep:
        """The sweep for long runs. Every `long_run`th rank has items, and a run goes to the first in it."""
        scatter = self.scatter
        costs = scatter.grid.costs.grid
        length = costs.long_run
        marks = ceil_divide(scatter.updates, length)
        affordable = costs.most_batch_cost // max(self.cost, 1)
        # Sorted updates are read through their order, whose registers are free again once they are.
        loads = len(self.other_reads) - scatter.problem.is_sorted
        batch = power_below(min(affordable, costs.most_batch_loads // max(loads, 1)))

        def emit(scope: GridScope, position: Index) -> None:
            row, mark, column = delinearize(position, [scatter.rows, marks, self.width])
            start, stop = self.runs.ranks(scope, row, self.runs.run_at(scope, row, mark * length))
            rank = scope.value(mark * length)
            with scope.builder.if_((rank - start < length) & (rank < stop) & (stop - start >= length)):
                self._run(scope, row, column, start, stop, batch)

        return for_each(scatter.rows * marks * self.width, emit, scatter.grid)

    def _run(
        self, scope: GridScope, row: Index, column: Index, start: Value, stop: Value, batch: int
    ) -> None:
        def place(rank: Value) -> Place:
            update = self.runs.update_at(scope, row, rank)
            return self.scatter.place(row, spread(column, self.lane), update)

        first = place(start)
        held = self._load(scope, first)
        for length in dict.fromkeys([batch, 1]):
            with scope.builder.loop(start, stop - (length - 1), length) as rank:
                self._update(scope, [place(rank + number) for number in range(length)], held)
            start = stop - ((stop - start) & (length - 1))
        self._store(scope, first, held)

    def _load(self, scope: GridScope, at: Place) -> _Held:
        held = []
        for values in scope.run_lanes(Body(values=self.old_reads), at, self.lane):
            old = {node.buffer: value for node, value in zip(self.old_reads, values, strict=True)}
            buffers = [store.buffer for store in self.stores]
            held.append({x: scope.builder.variable(old.get(x, 0), x.type) for x in buffers})
        return held

    def _update(self, scope: GridScope, batch: Sequence[Place], held: _Held) -> None:
        """Make some updates. Loads come first, as drivers do not move them across a division's branches."""
        for at in batch:
            scope.run_lanes(Body(values=self.other_reads), at, self.lane)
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
    costs = grid.costs.grid
    is_idle = costs.unsorted_item_weight * independent < max(grid.parallel_items, costs.least_parallel_items)
    return updates > costs.most_unsorted_updates and is_idle


def schedule_scatter(problem: Scatter, grid: Grid) -> GridSchedule:
    scatter = _ScatterScheduler(problem, grid)
    if not needs_sorting(scatter.updates, scatter.independent, grid):
        return scatter.in_order()
    if scatter.updates >= 2**31:
        raise OverflowError("2^31 updates or more cannot be sorted by their targets")
    costs = grid.costs.grid
    runs = _GivenRuns(scatter) if problem.is_sorted else _Runs(scatter)
    has_long_runs = scatter.updates >= costs.fewest_updates_for_long_runs
    sweeps = [_Walk(runs, scatter.lane).short_runs(costs.long_run if has_long_runs else scatter.updates + 1)]
    if has_long_runs:
        sweeps.append(_Walk(runs, Axis(1)).long_runs())
    return runs.schedule().then(GridSchedule(sweeps))
