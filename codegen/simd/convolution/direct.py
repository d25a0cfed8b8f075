"""Direct convolution: each input element is read where it lies, and no patch is ever packed.

Vectors run along the result's channels. A unit of work is a block of rows by one panel of columns; its
sums stay in the cache over all blocks of terms, and then go through the epilogue.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from codegen.ir import I32, Data, KernelModule, Value
from codegen.simd.convolution import staging
from codegen.simd.loops import Blocking, Box, MovingView, share
from codegen.simd.map import MapLoops
from codegen.simd.products.microkernel import panel_function, panel_width
from codegen.simd.reduce import schedule_reduce, split_product
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, splits_for, tasks_for
from codegen.targets.costs.simd import SimdCosts
from codegen.targets.target import Target
from codegen.tensor.convolution import Convolution, ResultPart
from codegen.tensor.expression import Expression, Read, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, Place, delinearize, flatten, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Product
from codegen.tensor.scope import Scope


def _offsets(blocking: Blocking, operand: Expression) -> np.ndarray:
    """How far each point of a block lies from the first. A short block's points are a prefix of these."""
    offsets = np.zeros((), np.int64)
    for axis in (blocking.split, *blocking.inner):
        length = blocking.length if axis is blocking.split else axis.extent
        offsets = np.add.outer(offsets, np.arange(length) * operand.indices[0].terms.get(axis, 0))
    return offsets.ravel()


def _table_data(module: KernelModule, offsets: tuple[int, ...]) -> Data:
    return module.add_data(np.array(offsets).astype(f"i{module.index_type.element_bytes}"))


def _table(scope: Scope, offsets: np.ndarray) -> Value:
    return scope.builder.address_of(scope.builder.module.once(_table_data, tuple(offsets.ravel().tolist())))


def _corner(scope: Scope, box: Box) -> dict[Axis, Index]:
    return {axis: scope.bind(start, axis.extent) for axis, (start, _) in box.items()}


def _address(scope: Scope, operand: Expression, place: Place) -> Value:
    """Where a read's element is. Axes that `place` leaves out are at zero."""
    assert isinstance(operand, Read)
    origin = dict.fromkeys(operand.offset.axes(), ZERO)
    return scope.address(operand.buffer, operand.offset, {**origin, **place})


class _DirectScheduler:
    """The loops of a product of strided reads. The right one is contiguous along the only column axis."""

    def __init__(self, problem: Product, target: Target) -> None:
        costs = target.costs.simd
        self.problem = problem
        self.type = problem.total.type
        size = self.type.element_bytes
        (column,) = problem.columns
        self.width = panel_width(column.extent, self.type, target)
        self.panels = Blocking([column], self.width, {column: self.width})
        self.depths = Blocking(problem.reduced, costs.direct_block_terms)
        rows, depth = volume(problem.rows), volume(problem.reduced)
        strips = volume(problem.batch) * self.panels.count
        work = strips * rows * depth * ceil_divide(self.width, target.lanes(size))
        self.splits = 1
        if max(rows // costs.direct_block_rows, strips) < costs.enough_direct_blocks:
            self.splits = splits_for(work, strips * rows * self.width, self.depths.count, target)
        tasks = tasks_for(work / costs.multiply_adds_per_cycle, target)
        wanted = ceil_divide(min(tasks, costs.units_per_thread * target.thread_count), strips * self.splits)
        most = costs.direct_block_rows
        if self.depths.count == 1:
            # With few terms the epilogue weighs more, and gains from finding the sums in L1.
            most = target.l1_bytes // costs.direct_blocks_in_l1 // (self.width * size)
        limit = max(costs.fewest_direct_block_rows, min(most, ceil_divide(rows, wanted)))
        self.blocks = Blocking(problem.rows, limit, {problem.rows[-1]: target.lanes(size)})
        self.units = self.splits * strips * self.blocks.count
        self.tasks = min(tasks, self.units)
        self.has_large_weights = column.extent * depth * size > target.l2_bytes // costs.blocks_in_l2

        self.sums = MovingView(scratch_for(self.type, (self.blocks.size + costs.most_tile_rows) * self.width))
        first, self.split, self.combination = split_product(problem, self.splits, target)
        first.total.define(Read(self.sums, flatten(problem.rows) * self.width + column.index))
        granules = self.blocks.granules | self.panels.granules
        self.epilogue = MapLoops([*problem.rows, column], first.stores, target, {}, granules)

    def _unit(self, scope: Scope, unit: Value) -> tuple[Place, Value, Value]:
        """A unit's split and batch position, block and panel. Neighbours share the larger operand."""
        outer = [self.split, *self.problem.batch]
        counts = [self.blocks.count, self.panels.count]
        order = -1 if self.has_large_weights else 1
        extents = [*(axis.extent for axis in outer), *counts[::order]]
        *position, slow, fast = delinearize(scope.bind(unit, self.units), extents)
        block, panel = map(scope.value, (slow, fast)[::order])
        return dict(zip(outer, position, strict=True)), block, panel

    def emit(self, scope: Scope, task: Value) -> None:
        with scope.builder.loop(*share(scope, task, self.tasks, self.units)) as unit:
            place, block, panel = self._unit(scope, unit)
            box = {**self.blocks.box(scope, block), **self.panels.box(scope, panel)}
            first_row, rows = self.blocks.bounds(scope, block)
            may_flush = self.type.is_float and not self.problem.keeps_subnormals
            with scope.builder.flushing_subnormals(may_flush):
                self._sum(scope, {**place, **_corner(scope, box)}, rows, panel)
            self.sums.move(scope, first_row * self.width + panel * self.width)
            self.epilogue.emit(scope, box, place)

    def _sum(self, scope: Scope, corner: Place, rows: Value, panel: Value) -> None:
        """Leave one unit's sums in scratch."""
        builder = scope.builder
        lhs, rhs = self.problem.lhs, self.problem.rhs
        row_offsets = _table(scope, _offsets(self.blocks, lhs))
        term_offsets = _table(scope, np.stack([_offsets(self.depths, x) for x in (lhs, rhs)], axis=1))
        first, stop = share(scope, scope.value(corner[self.split]), self.splits, self.depths.count)
        with builder.loop(first, stop) as depth:
            following = builder.select((depth + 1).eq(stop), first, depth + 1)
            here = {**corner, **_corner(scope, self.depths.box(scope, depth))}
            upcoming = {**corner, **_corner(scope, self.depths.box(scope, following))}
            arguments = (
                _address(scope, lhs, here),
                row_offsets,
                rows,
                _address(scope, rhs, here),
                term_offsets,
                self.depths.bounds(scope, depth)[1],
                _address(scope, rhs, upcoming),
                scope.pointers[self.sums.scratch],
                (depth > first).convert(I32),
            )
            whole = builder.module.once(panel_function, self.type, self.width, self.width)
            last = builder.module.once(panel_function, self.type, self.panels.last_size, self.width)
            if whole is last:
                builder.call(whole, *arguments)
                return
            with builder.if_(panel < self.panels.count - 1):
                builder.call(whole, *arguments)
            with builder.else_():
                builder.call(last, *arguments)


def schedule_strided(problem: Product, target: Target) -> SimdSchedule:
    """A product whose left operand is a strided read. The right one is copied first if it has to be."""
    *outer, column = problem.columns
    batch = [*problem.batch, *outer]
    rhs, packing = staging.contiguous_along(column, [*batch, *problem.reduced], problem.rhs, target)
    scheduler = _DirectScheduler(dataclasses.replace(problem, batch=batch, columns=[column], rhs=rhs), target)
    sums = SimdSchedule([TaskSweep(scheduler.tasks, scheduler.emit)], private=[scheduler.sums.scratch])
    return in_sequence(packing, sums, scheduler.combination)


def vectorizes_terms(columns: int, channels: int, costs: SimdCosts) -> bool:
    """Whether vectors run along the channels that are summed, because the result has too few of its own."""
    return columns <= costs.few_columns and channels >= costs.many_summed_channels


def _schedule_part(problem: Product, target: Target) -> SimdSchedule:
    *taps, channel = problem.reduced
    has_few_columns = vectorizes_terms(problem.columns[-1].extent, channel.extent, target.costs.simd)
    if not has_few_columns or problem.lhs.indices[0].stride(channel) != 1:
        return schedule_strided(problem, target)
    others = [*problem.batch, *problem.columns, *taps]
    rhs, packing = staging.contiguous_along(channel, others, problem.rhs, target)
    return in_sequence(packing, schedule_reduce(dataclasses.replace(problem, rhs=rhs).as_reduction(), target))


def schedule_direct(problem: Convolution, parts: Sequence[ResultPart], target: Target) -> SimdSchedule:
    source, padding = staging.source_of_parts(problem, parts, target)
    return in_sequence(padding, *(_schedule_part(problem.product(part, source), target) for part in parts))
