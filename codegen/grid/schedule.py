"""Picks the grid schedule for a problem, and emits its sweeps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from codegen.grid.map import schedule_map
from codegen.grid.pairwise.schedule import schedule_pairwise
from codegen.grid.products.choice import schedule_convolution, schedule_product, schedule_ragged_product
from codegen.grid.reduce import schedule_reduce
from codegen.grid.rows import schedule_row_chain
from codegen.grid.scan import schedule_scan
from codegen.grid.scatter.choice import schedule_scatter
from codegen.grid.scope import GridScope, aligned
from codegen.grid.sort import schedule_argsort
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.ir import Value
from codegen.ir.grid import GridBuilder
from codegen.targets.grid import Grid
from codegen.tensor.convolution import Convolution
from codegen.tensor.expression import Buffer
from codegen.tensor.index import volume
from codegen.tensor.pairwise import PairwiseFold
from codegen.tensor.problems import (
    Argsort,
    Map,
    Problem,
    Product,
    RaggedProduct,
    Reduce,
    RowChain,
    Scan,
    Scatter,
)

_LONGEST_OFFSET = 1 << 30
"""The most bytes by which a pointer moves at once. Any index type holds it."""

_SCHEDULES: dict[type, Callable[[Any, Grid], GridSchedule]] = {
    Argsort: schedule_argsort,
    Convolution: schedule_convolution,
    Map: schedule_map,
    PairwiseFold: schedule_pairwise,
    Product: schedule_product,
    RaggedProduct: schedule_ragged_product,
    Reduce: schedule_reduce,
    RowChain: schedule_row_chain,
    Scan: schedule_scan,
    Scatter: schedule_scatter,
}

_POINT_COUNTS: dict[type, Callable[[Any], int]] = {
    Argsort: lambda x: volume([*x.axes, x.sorted]) * x.sorted.high.bit_length() ** 2 // 4 + 1,
    Map: lambda x: volume(x.axes),
    PairwiseFold: lambda x: volume([*x.batch, x.kept, x.folded]),
    Product: lambda x: volume([*x.axes, *x.reduced]),
    RaggedProduct: lambda x: point_count(x.as_reduction()),
    Reduce: lambda x: volume([*x.axes, *x.reduced]),
    RowChain: lambda x: x.rows * x.columns,
    Scan: lambda x: volume([*x.axes, x.scanned]),
    Scatter: lambda x: volume([*x.batch, *x.ordered, *x.window]),
}


def schedule(problem: Problem | RowChain, grid: Grid) -> GridSchedule:
    return _SCHEDULES[type(problem)](problem, grid)


def point_count(problem: Problem | RowChain) -> int:
    """About how often the problem's innermost work is done."""
    return _POINT_COUNTS[type(problem)](problem)


class ScratchLayout:
    """Buffers that lie one after another in a single allocation."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.starts: dict[Buffer, int] = {}
        self.byte_count = 0
        for buffer in buffers:
            self.starts[buffer] = self.byte_count
            self.byte_count += aligned(buffer.size * buffer.type.element_bytes)

    def pointers(self, base: Value) -> dict[Buffer, Value]:
        return {buffer: _far_offset(base, start) for buffer, start in self.starts.items()}


def _far_offset(pointer: Value, byte_count: int) -> Value:
    for _ in range(byte_count // _LONGEST_OFFSET):
        pointer = pointer.builder.offset(pointer, _LONGEST_OFFSET)
    return pointer.builder.offset(pointer, byte_count % _LONGEST_OFFSET)


def emit_sweep(builder: GridBuilder, sweep: GridSweep, pointers: Mapping[Buffer, Value], grid: Grid) -> None:
    """Emit a sweep into a kernel that is launched with the sweep's groups."""
    if size := sweep.group_size:
        subgroup_size = grid.subgroup_size if size >= grid.subgroup_size else 1
        grid = dataclasses.replace(grid, group_size=size, subgroup_size=subgroup_size)
    scope = GridScope(builder, pointers, grid)
    scope.group = scope.bind(builder.group, sweep.group_count)
    sweep.emit(scope)


def emit_sweep_in_one_group(
    builder: GridBuilder, sweep: GridSweep, pointers: Mapping[Buffer, Value], grid: Grid, shared_start: int
) -> None:
    """Emit a sweep into a kernel whose only group does the work of all. Later code sees the results."""
    scope = GridScope(builder, pointers, grid, shared_start)
    with scope.loop(sweep.group_count) as scope.group:
        sweep.emit(scope)
        if scope.holds_shared_memory:
            builder.barrier()
    if not scope.holds_shared_memory:
        builder.barrier()
