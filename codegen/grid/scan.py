"""The schedule of prefix scans, in which a team walks each row.

Few, long rows are cut into chunks, whose totals are scanned first.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from codegen.grid import teams
from codegen.grid.access import Accesses, most_lanes, spread
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.ir import Value
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Buffer, read_as, scratch_for
from codegen.tensor.index import Axis, compose, locate, volume
from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.problems import Scan, Store
from codegen.tensor.totals import Prefix, Total, choose


class _ScanScheduler:
    """A team of `size` items takes one of a row's `chunks`, in `trips` steps for each."""

    def __init__(self, problem: Scan, grid: Grid) -> None:
        self.problem = problem
        self.grid = grid
        self.types = [total.type for total in problem.totals]
        costs = grid.costs.grid
        scanned = problem.scanned
        body = Body(problem.stores, problem.inputs)
        (axes,), self.at = simplify_axes([problem.axes], body.indices({}))
        accesses = Accesses(body, self.at, grid)
        self.axes = accesses.ordered(axes)
        self.rows = volume(axes)
        self.lane = accesses.lane([scanned], most_lanes(self.rows * scanned.extent, grid))
        self.steps = scanned.extent // self.lane.extent
        self.size = 1
        is_long = scanned.extent > costs.longest_serial_scan
        if is_long and accesses.prefers([scanned], self.axes) and teams.can_exchange(self.types, grid):
            self.size = min(grid.group_size, costs.largest_scan_team, power_above(self.steps))
        trips = ceil_divide(self.steps, self.size)
        chunks = min(grid.parallel_items // (self.rows * self.size), trips // costs.fewest_chunk_trips)
        self.trips = ceil_divide(trips, chunks if chunks >= costs.fewest_chunks else 1)
        self.chunks = ceil_divide(trips, self.trips)

    def _join_team(
        self, scope: GridScope, own: Sequence[Value], block: Total
    ) -> tuple[Sequence[Value], Value, Sequence[Value]]:
        """The total before this item's points, whether there is one, and the total after the whole team's."""
        item = scope.builder.item
        carry, has_carry = block.values, ~block.is_empty.value
        if self.size == 1:
            return carry, has_carry, block.followed_by(own)
        upto = block.followed_by(teams.scan(scope, self.size, own, self.problem.combine))
        is_first = (item & (self.size - 1)).eq(0)
        before = teams.exchange(scope, upto, scope.builder.select(is_first, item, item - 1), self.size)
        after = teams.exchange(scope, upto, item | (self.size - 1), self.size)
        return choose(is_first, carry, before), has_carry | ~is_first, after

    def sweep(self, starts: Sequence[Buffer] = (), ends: Sequence[Buffer] = ()) -> GridSweep:
        """Do the stores, going on from the totals in `starts`; or only leave each chunk's in `ends`."""
        problem, lane = self.problem, self.lane
        count = self.rows * self.chunks

        def emit(scope: GridScope) -> None:
            builder = scope.builder
            team, member = divmod(scope.thread, self.size)
            is_real = scope.is_below(team, count)
            chunk, row = divmod(scope.clamp(team, count), self.rows)
            at = locate(self.at, self.axes, row)
            prefix = Prefix(builder, self.types, problem.combine, self.trips if problem.rounds else 1)
            if starts:
                prefix.block.set(scope.read_each(self.types, starts, row * self.chunks + chunk - 1))
                prefix.block.is_empty.set(scope.value(chunk).eq(0))
            with scope.loop(self.trips) as trip:
                prefix.begin_trip()
                # Points past the end repeat the last ones, and come after all that are stored.
                step = (chunk * self.trips + trip) * self.size + member
                place = compose(at, {problem.scanned: spread(scope.clamp(step, self.steps), lane)})
                inputs: Sequence[Sequence[Value]] = scope.run_lanes(Body(values=problem.inputs), place, lane)
                own = list(itertools.accumulate(inputs, problem.combine))
                before, has_before, after = self._join_team(scope, own[-1], prefix.block)
                prefix.block.set(after)
                if not ends:
                    in_block = [choose(has_before, problem.combine(before, values), values) for values in own]
                    given = [dict(zip(problem.totals, prefix.whole(x), strict=True)) for x in in_block]
                    with scope.when(is_real & scope.is_below(step, self.steps)):
                        scope.run_lanes(Body(problem.stores), place, lane, given)
            if ends:
                with scope.when(is_real & scope.is_below(member, 1)):
                    scope.write_each(ends, row * self.chunks + chunk, prefix.whole(prefix.block.values))

        return GridSweep(ceil_divide(count * self.size, self.grid.group_size), emit)


def schedule_scan(problem: Scan, grid: Grid) -> GridSchedule:
    scheduler = _ScanScheduler(problem, grid)
    if scheduler.chunks == 1:
        return GridSchedule([scheduler.sweep()])
    row, chunk = Axis(scheduler.rows), Axis(scheduler.chunks)
    offset = row.index * scheduler.chunks + chunk.index
    ends, starts = ([scratch_for(type, offset.high + 1) for type in scheduler.types] for _ in range(2))
    inputs = [read_as(type, buffer, offset) for type, buffer in zip(scheduler.types, ends, strict=True)]
    stores = [Store(buffer, offset, total) for buffer, total in zip(starts, problem.totals, strict=True)]
    across_chunks = dataclasses.replace(problem, axes=[row], scanned=chunk, inputs=inputs, stores=stores)
    first = GridSchedule([scheduler.sweep(ends=ends)], [*ends, *starts])
    return first.then(schedule_scan(across_chunks, grid)).then(GridSchedule([scheduler.sweep(starts=starts)]))
