"""Picks the schedule for a scatter."""

from __future__ import annotations

from codegen.grid.scatter.atomic import can_be_atomic, can_update_atomically, schedule_atomic
from codegen.grid.scatter.fixed_point import FixedPointSums
from codegen.grid.scatter.last_wins import schedule_last_wins
from codegen.grid.scatter.runs import GivenRuns, Runs
from codegen.grid.scatter.stretches import Stretches
from codegen.grid.scatter.updates import Updates
from codegen.grid.scatter.walk import Walk
from codegen.grid.sweeps import GridSchedule
from codegen.ir import F32
from codegen.targets.grid import Grid
from codegen.tensor.index import Axis, volume
from codegen.tensor.problems import Scatter


def needs_sorting(updates: int, rows: int, width: int, grid: Grid) -> bool:
    """For `rows` sequences of updates, each so wide: whether an item for each column would be too slow."""
    costs = grid.costs.grid
    items = max(grid.parallel_items, costs.least_parallel_items)
    # All columns of a row share its sort, so for a long sequence they have to fill the machine many times.
    share = 1 if updates <= costs.most_brief_updates else costs.columns_per_row
    busy = max(rows, rows * width // share)
    return updates > costs.most_unsorted_updates and costs.unsorted_item_weight * busy < items


def schedule_scatter(problem: Scatter, grid: Grid) -> GridSchedule:
    scatter = Updates(problem, grid)
    if not needs_sorting(scatter.updates, scatter.rows, volume(scatter.parallel), grid):
        return scatter.in_order()
    if scatter.updates >= 2**31:
        raise OverflowError("2^31 updates or more cannot be sorted by their targets")
    if unsorted := _with_atomics(scatter):
        return unsorted
    runs = GivenRuns(scatter) if problem.is_sorted else Runs(scatter)
    return runs.schedule().then(_along(runs, problem, grid))


def _with_atomics(scatter: Updates) -> GridSchedule | None:
    """A schedule that needs no sort, if there is one and it is the faster."""
    costs, result = scatter.grid.costs.grid, scatter.problem.stores[0].buffer
    width = volume(scatter.parallel)
    if can_update_atomically(scatter) and width <= costs.widest_atomic_window:
        return schedule_atomic(scatter)
    fewest = max(costs.fewest_tallied_updates, result.size // costs.most_elements_per_update)
    if width > costs.widest_tallied_window or scatter.point_count < fewest:
        return None
    if can_be_atomic(scatter, ["replace"]):
        return schedule_last_wins(scatter)
    if can_be_atomic(scatter, ["add"]) and result.type is F32:
        return FixedPointSums(scatter).schedule()
    return None


def _along(runs: Runs, problem: Scatter, grid: Grid) -> GridSchedule:
    """The sweeps that make the updates of all runs."""
    scatter, costs = runs.scatter, grid.costs.grid
    walk = Walk(runs, scatter.lane)
    if scatter.updates < costs.fewest_updates_for_long_runs:
        return GridSchedule([walk.short_runs(scatter.updates + 1)])
    if problem.joining:
        long_runs = Stretches(runs, problem.joining).schedule()
    else:
        long_runs = GridSchedule([Walk(runs, Axis(1)).long_runs()])
    return GridSchedule([walk.short_runs(costs.long_run)]).then(long_runs)
