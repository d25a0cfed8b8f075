"""The schedule of a DNN library's convolutions: a product over windows for each part of the result."""

from __future__ import annotations

import functools

from codegen.grid.map import schedule_map
from codegen.grid.product import schedule_product
from codegen.grid.sweeps import GridSchedule
from codegen.targets.grid import Grid
from codegen.tensor.convolution import Convolution, ResultPart, parts
from codegen.tensor.problems import Map


def schedule_convolution(problem: Convolution, grid: Grid) -> GridSchedule:
    def schedule_part(part: ResultPart) -> GridSchedule:
        if part.weight is not None:
            return schedule_product(problem.product(part), grid)
        return schedule_map(Map(axes=part.axes, stores=problem.epilogue(part.result, problem.zero())), grid)

    return functools.reduce(GridSchedule.then, map(schedule_part, parts(problem.geometry)))
