"""The schedules of stable sorts: by digits for long rows of integer keys, and otherwise by a network."""

from __future__ import annotations

from codegen.grid.sort.bitonic import schedule_bitonic
from codegen.grid.sort.radix import schedule_radix
from codegen.grid.sort.request import SortRequest
from codegen.grid.sweeps import GridSchedule
from codegen.targets.grid import Grid
from codegen.tensor.problems import Argsort


def schedule_sort(request: SortRequest, grid: Grid) -> GridSchedule:
    return schedule_radix(request, grid) or schedule_bitonic(request, grid)


def schedule_argsort(problem: Argsort, grid: Grid) -> GridSchedule:
    return schedule_sort(SortRequest(problem=problem), grid)
