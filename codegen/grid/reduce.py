"""The schedule of reductions. A team of items makes each result, or each of its parts if results are few."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from codegen.grid import teams
from codegen.grid.access import MOST_UNROLLED_COST, Accesses, locate, most_lanes
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.grid.teams import Teams
from codegen.ir import Value, Variable
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Buffer, Expression, Placeholder, read_as, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, flatten, volume
from codegen.tensor.integers import ceil_divide, power_above, power_below
from codegen.tensor.problems import MOST_RUNNING_TERMS, Combine, Reduce, Store
from codegen.tensor.scope import Place

_FEWEST_TRIPS = 16
"""A part with fewer steps for each item is not worth another sweep."""
_MOST_UNROLLED_TRIPS = 9
_RUN = 32
"""How many neighbouring items should read neighbouring memory."""
_MOST_PARTIAL_TOTALS = 1 << 26
_NEARLY_ALL = 0.9


def bounded_parts(parts: int, results: int) -> int:
    """As many of the parts as scratch should hold, which may else outgrow all arrays, and the index type."""
    return max(1, min(parts, _MOST_PARTIAL_TOTALS // results))


class ReduceScheduler:
    """Along rows, a team's members and an item's lanes walk the reduced axes; down columns, the teams and
    the lanes walk the kept ones."""

    def __init__(self, problem: Reduce, grid: Grid) -> None:
        self.problem, self.grid = problem, grid
        self.body = Body(problem.inner_stores, problem.inputs)
        whole = Body([*problem.inner_stores, *problem.stores], problem.inputs)
        indices = [*whole.indices({}), flatten(problem.axes)]
        (kept, reduced), self.at = simplify_axes([problem.axes, problem.reduced], indices)
        accesses = Accesses(self.body, self.at)
        types = [total.type for total in problem.totals]
        self.has_teams = problem.combine is not None and teams.can_exchange(types, grid)
        self.kept = accesses.ordered(kept)
        self.reduced = accesses.ordered(reduced) if self.has_teams and not problem.is_ordered else reduced
        is_long = self.has_teams and volume(reduced) >= 16
        self.along_rows = is_long and accesses.prefers(self.reduced, self.kept) and not self._slides(accesses)
        lanes = most_lanes(volume(kept) * volume(reduced), grid)
        if self.along_rows:
            self.lane = accesses.lane(self.reduced, lanes)
        else:
            self.lane = accesses.lane(self.kept, lanes if teams.can_exchange(types * lanes, grid) else 1)
        self.kept_lane = Axis(1) if self.along_rows else self.lane
        self.columns = volume(kept) // self.kept_lane.extent
        self.steps = volume(reduced) * self.kept_lane.extent // self.lane.extent
        size, self.parts = self._split() if problem.combine else (1, 1)
        self.teams = Teams(grid.group_size // size, size, are_interleaved=not self.along_rows)

    def _slides(self, accesses: Accesses) -> bool:
        """Whether many windows overlap, so that neighbours read neighbouring memory with no need of teams."""
        if volume(self.kept) < max(self.grid.parallel_items, 2):
            return False
        return accesses.contiguity(self.kept[-1]) > _NEARLY_ALL * accesses.contiguity(self.reduced[-1])

    def _split(self) -> tuple[int, int]:
        """A team's size, and the number of teams that share one result."""
        group_size, steps = self.grid.group_size, self.steps
        wanted = max(self.grid.parallel_items // self.columns, ceil_divide(steps, MOST_RUNNING_TERMS))
        if not self.has_teams:
            size = 1
        elif self.along_rows:
            size = min(group_size, power_above(max(wanted, _RUN)), power_below(steps // 2))
        else:
            widest = group_size // min(group_size, _RUN, power_above(self.columns))
            size = min(widest, power_above(wanted), power_below(steps // 4))
        parts = max(1, min(ceil_divide(wanted, size), steps // (size * _FEWEST_TRIPS)))
        return size, bounded_parts(parts if parts > 2 else 1, volume(self.kept))

    def _combine_lanes(self, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        assert self.problem.combine
        pairs = zip(self._by_lane(earlier), self._by_lane(later), strict=True)
        return [value for pair in pairs for value in self.problem.combine(*pair)]

    def _by_lane(self, values: Sequence[Value]) -> list[Sequence[Value]]:
        count = len(self.problem.totals)
        return [values[start : start + count] for start in range(0, len(values), count)]

    def _steps(self, scope: GridScope, part: Index, member: Index, trips: int) -> Iterator[Index]:
        """An item's steps: a team's size apart, or consecutive if the fold is ordered. The loop has no
        branch, so its loads can overlap.

        A large array's short windows are unrolled, which turns their offsets and bounds into constants.
        """
        builder, size = scope.builder, self.teams.size
        stride = 1 if self.problem.is_ordered else size
        first = part * (trips * size) + (member * trips if self.problem.is_ordered else member)
        is_short = self.kept_lane.extent > 1 and self.steps == trips <= _MOST_UNROLLED_TRIPS
        if is_short and trips * self.lane.extent * self.body.cost(self.at) <= MOST_UNROLLED_COST:
            yield from (ZERO + trip for trip in range(trips))
        elif first.high + (trips - 1) * stride < self.steps:
            with scope.loop(trips) as trip:
                yield first + trip * stride
        else:
            start = scope.value(first)
            with builder.loop(start, builder.minimum(start + trips * stride, self.steps), stride) as step:
                yield scope.bind(step, self.steps)

    def _accumulate(self, scope: GridScope, at: Place, step: Index, totals: Sequence[Variable]) -> None:
        position = step * self.lane.extent + self.lane.index if self.along_rows else step
        inputs = scope.run_lanes(self.body, locate(at, self.reduced, position), self.lane)
        sums = self._by_lane([total.value for total in totals])
        for number, values in enumerate(inputs):
            sums[number % len(sums)] = self.problem.accumulate(sums[number % len(sums)], values)
        for total, value in zip(totals, (x for values in sums for x in values), strict=True):
            total.set(value)

    def sweep(self, stores: Sequence[Store], part_axis: Axis) -> GridSweep:
        """The stores read the totals of the part that `part_axis` names."""
        problem, kept_lane, size = self.problem, self.kept_lane, self.teams.size
        blocks, trips = (
            ceil_divide(self.columns, self.teams.count),
            ceil_divide(self.steps, size * self.parts),
        )

        def emit(scope: GridScope) -> None:
            team, member = self.teams.split(scope.item)
            part, block = divmod(scope.group, blocks)
            column = block * self.teams.count + team
            is_real = scope.is_below(column, self.columns)
            position = scope.clamp(column, self.columns) * kept_lane.extent + kept_lane.index
            at = locate(self.at, self.kept, position)
            initial = scope.evaluate(problem.initial, {}) * kept_lane.extent
            totals = [scope.builder.variable(value) for value in initial]
            with scope.when(is_real):
                for step in self._steps(scope, part, member, trips):
                    self._accumulate(scope, at, step, totals)
            folded = teams.fold(scope, self.teams, [total.value for total in totals], self._combine_lanes)
            given = [dict(zip(problem.totals, values, strict=True)) for values in self._by_lane(folded)]
            with scope.when(is_real & scope.is_below(member, 1)):
                scope.run_lanes(Body(stores), at | {part_axis: part}, kept_lane, given)

        return GridSweep(blocks * self.parts, emit)


class Partials:
    """Scratch for the totals of each part of a reduction, and the stores that fill it."""

    def __init__(self, axes: Sequence[Axis], totals: Sequence[Placeholder], count: int) -> None:
        self.axes, self.totals, self.part = axes, totals, Axis(count)
        self.offset: Index = self.part.index * volume(axes) + flatten(axes)
        self.buffers: list[Buffer] = [scratch_for(total.type, count * volume(axes)) for total in totals]
        self.stores = [Store(buffer, self.offset, x) for buffer, x in zip(self.buffers, totals, strict=True)]

    def finish(
        self,
        first: GridSweep,
        initial: Sequence[Expression],
        combine: Combine,
        stores: Sequence[Store],
        grid: Grid,
        is_ordered: bool = False,
    ) -> GridSchedule:
        """The sweep that makes the parts, and then those that combine them for the stores."""
        pairs = zip(self.totals, self.buffers, strict=True)
        rest = Reduce(
            axes=self.axes,
            reduced=[self.part],
            inputs=[read_as(total.type, buffer, self.offset) for total, buffer in pairs],
            initial=initial,
            accumulate=combine,
            combine=combine,
            totals=self.totals,
            stores=stores,
            is_ordered=is_ordered,
        )
        return GridSchedule([first], self.buffers).then(schedule_reduce(rest, grid))


def schedule_reduce(problem: Reduce, grid: Grid) -> GridSchedule:
    plan = ReduceScheduler(problem, grid)
    if plan.parts == 1:
        return GridSchedule([plan.sweep(problem.stores, Axis(1))])
    assert problem.combine
    partials = Partials(problem.axes, problem.totals, plan.parts)
    first = plan.sweep(partials.stores, partials.part)
    return partials.finish(first, problem.initial, problem.combine, problem.stores, grid, problem.is_ordered)
