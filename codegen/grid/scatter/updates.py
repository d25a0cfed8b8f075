"""A scatter's updates, arranged by whether they can meet."""

from __future__ import annotations

import math
from collections.abc import Sequence

from codegen.grid.access import Accesses, most_lanes, spread
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, for_each
from codegen.ir import Value
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Read
from codegen.tensor.index import ZERO, Index, Place, delinearize, locate, volume
from codegen.tensor.integers import power_below
from codegen.tensor.problems import Scatter


class Updates:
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
        self.point_count = self.independent * self.updates
        first = offset.substitute(dict.fromkeys([*problem.batch, *self.parallel], ZERO))
        self.target = first // (math.gcd(*first.terms.values()) or 1)
        """A number that two updates of a row share if they write the same elements."""
        self.target_count = self.target.high + 1
        self.most_runs = min(self.target_count, self.updates)
        lanes = most_lanes(self.independent * self.most_runs, grid)
        self.lane = Accesses(self.body, {}, grid).lane(self.parallel, lanes)

    def place(self, row: Index, column: Index, update: Index) -> Place:
        return locate(locate(locate({}, self.problem.batch, row), self.parallel, column), self.serial, update)

    def place_of(self, point: Index) -> Place:
        """Of all `point_count` points, those that meet are numbered in the order of their updates."""
        row, update, column = delinearize(point, [self.rows, self.updates, volume(self.parallel)])
        return self.place(row, column, update)

    def update_at(self, scope: GridScope, point: Index) -> Value:
        """What is joined with the first result there."""
        assert self.problem.joining
        return scope.evaluate(self.problem.joining.updates[:1], self.place_of(point))[0]

    def batch_for(self, reads: Sequence[Read], cost: int) -> int:
        """How many updates an item loads before it needs the first, given the reads and cost of each."""
        costs = self.grid.costs.grid
        # Sorted updates are read through their order, whose registers are free again once they are.
        loads = len(reads) - self.problem.is_sorted
        return power_below(
            min(costs.most_batch_cost // max(cost, 1), costs.most_batch_loads // max(loads, 1))
        )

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
