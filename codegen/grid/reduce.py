"""The schedule of reductions. A team of items makes each result, or each of its parts if results are few."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from codegen.grid import teams
from codegen.grid.access import Accesses, most_lanes, spread
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.grid.teams import Teams
from codegen.ir import Value
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.index import ZERO, Axis, Index, Place, flatten, locate, volume
from codegen.tensor.integers import ceil_divide, power_above, power_below
from codegen.tensor.problems import MOST_RUNNING_TERMS, Reduce, Store
from codegen.tensor.totals import Partials, Variables

_MOST_PARTIAL_TOTALS = 1 << 26


def bounded_parts(parts: int, results: int) -> int:
    """As many of the parts as scratch should hold, which may else outgrow all arrays, and the index type."""
    return max(1, min(parts, _MOST_PARTIAL_TOTALS // results))


class _ReduceScheduler:
    """Divides a reduction among teams.

    Along rows, a team's members and an item's lanes walk the reduced axes. Down columns, the teams and the
    lanes walk the kept ones.
    """

    def __init__(self, problem: Reduce, grid: Grid) -> None:
        self.problem = problem
        self.grid = grid
        self.costs = grid.costs.grid
        self.body = Body(problem.inner_stores, problem.inputs)
        whole = Body([*problem.inner_stores, *problem.stores], problem.inputs)
        indices = [*whole.indices({}), flatten(problem.axes)]
        (kept, reduced), self.at = simplify_axes([problem.axes, problem.reduced], indices)
        accesses = Accesses(self.body, self.at, grid)
        types = [total.type for total in problem.totals]
        self.has_teams = problem.combine is not None and teams.can_exchange(types, grid)
        self.kept = accesses.ordered(kept)
        self.reduced = accesses.ordered(reduced) if self.has_teams and not problem.is_ordered else reduced
        is_long = self.has_teams and volume(reduced) >= self.costs.shortest_team_row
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
        enough = self.costs.contiguity_tolerance * accesses.contiguity(self.reduced[-1])
        return accesses.contiguity(self.kept[-1]) > enough

    def _split(self) -> tuple[int, int]:
        """A team's size, and the number of teams that share one result."""
        costs, steps = self.costs, self.steps
        group_size = self.grid.group_size
        wanted = max(self.grid.parallel_items // self.columns, ceil_divide(steps, MOST_RUNNING_TERMS))
        if not self.has_teams:
            size = 1
        elif self.along_rows:
            wanted_size = power_above(max(wanted, costs.coalesced_items))
            size = min(group_size, wanted_size, power_below(steps // costs.fewest_row_steps))
        else:
            widest = group_size // min(group_size, costs.coalesced_items, power_above(self.columns))
            size = min(widest, power_above(wanted), power_below(steps // costs.fewest_column_steps))
        parts = max(1, min(ceil_divide(wanted, size), steps // (size * costs.fewest_part_trips)))
        return size, bounded_parts(parts if parts >= costs.fewest_parts else 1, volume(self.kept))

    def _combine_lanes(self, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        assert self.problem.combine
        pairs = zip(self._by_lane(earlier), self._by_lane(later), strict=True)
        return [value for pair in pairs for value in self.problem.combine(*pair)]

    def _by_lane(self, values: Sequence[Value]) -> list[Sequence[Value]]:
        """Cut a list of every lane's totals into one for each lane."""
        count = len(self.problem.totals)
        return [values[start : start + count] for start in range(0, len(values), count)]

    def _steps(self, scope: GridScope, part: Index, member: Index, trips: int) -> Iterator[Index]:
        """Loop over an item's steps, which are a team's size apart, or consecutive if the fold is ordered.

        The loop has no branch, so its loads can overlap. A large array's short windows are unrolled, which
        turns their offsets and bounds into constants.
        """
        builder = scope.builder
        size = self.teams.size
        stride = 1 if self.problem.is_ordered else size
        first = part * (trips * size) + (member * trips if self.problem.is_ordered else member)
        is_short = self.kept_lane.extent > 1 and self.steps == trips <= self.costs.most_unrolled_trips
        if is_short and trips * self.lane.extent * self.body.cost(self.at) <= self.costs.most_unrolled_cost:
            yield from (ZERO + trip for trip in range(trips))
        elif first.high + (trips - 1) * stride < self.steps:
            with scope.loop(trips) as trip:
                yield first + trip * stride
        else:
            start = scope.value(first)
            with builder.loop(start, builder.minimum(start + trips * stride, self.steps), stride) as step:
                yield scope.bind(step, self.steps)

    def _accumulate(self, scope: GridScope, at: Place, step: Index, totals: Variables) -> None:
        position = spread(step, self.lane) if self.along_rows else step
        inputs = scope.run_lanes(self.body, locate(at, self.reduced, position), self.lane)
        sums = self._by_lane(totals.values)
        for number, values in enumerate(inputs):
            sums[number % len(sums)] = self.problem.accumulate(sums[number % len(sums)], values)
        totals.set(value for values in sums for value in values)

    def sweep(self, stores: Sequence[Store], part_axis: Axis) -> GridSweep:
        """The sweep whose stores read the totals of the part that `part_axis` names."""
        problem, kept_lane = self.problem, self.kept_lane
        blocks = ceil_divide(self.columns, self.teams.count)
        trips = ceil_divide(self.steps, self.teams.size * self.parts)

        def emit(scope: GridScope) -> None:
            team, member = self.teams.split(scope.item)
            part, block = divmod(scope.group, blocks)
            column = block * self.teams.count + team
            is_real = scope.is_below(column, self.columns)
            at = locate(self.at, self.kept, spread(scope.clamp(column, self.columns), kept_lane))
            totals = Variables(scope.evaluate(problem.initial, {}) * kept_lane.extent)
            with scope.when(is_real):
                for step in self._steps(scope, part, member, trips):
                    self._accumulate(scope, at, step, totals)
            folded = teams.fold(scope, self.teams, totals.values, self._combine_lanes)
            given = [dict(zip(problem.totals, values, strict=True)) for values in self._by_lane(folded)]
            with scope.when(is_real & scope.is_below(member, 1)):
                scope.run_lanes(Body(stores), at | {part_axis: part}, kept_lane, given)

        return GridSweep(blocks * self.parts, emit)


def schedule_parts(
    problem: Reduce, parts: int, sweep: Callable[[Sequence[Store], Axis], GridSweep], grid: Grid
) -> GridSchedule:
    """`sweep(stores, part_axis)`, which makes a reduction's parts, and then whatever must combine them."""
    if parts == 1:
        return GridSchedule([sweep(problem.stores, Axis(1))])
    partials = Partials(problem, parts)
    first = GridSchedule([sweep(partials.stores, partials.part)], partials.buffers)
    return first.then(schedule_reduce(partials.combination(), grid))


def schedule_reduce(problem: Reduce, grid: Grid) -> GridSchedule:
    scheduler = _ReduceScheduler(problem, grid)
    return schedule_parts(problem, scheduler.parts, scheduler.sweep, grid)
