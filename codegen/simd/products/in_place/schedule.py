"""The loops over a product's blocks. Each block's sums wait in scratch until the epilogue has run on them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from codegen.ir import U8, Type, Value
from codegen.simd.loops import AxisLoop, share, walk
from codegen.simd.map import MapLoops
from codegen.simd.products.in_place.operands import Operand
from codegen.simd.products.in_place.panels import fill_panel
from codegen.simd.products.in_place.plan import Plan, choose_plan, epilogue_lanes
from codegen.simd.products.in_place.tiles import BlockForm, block_multiplier
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer, Read, scratch_for, zero
from codegen.tensor.index import ZERO, Axis, Index, Place, by_stride, compose, locate, volume
from codegen.tensor.problems import Product, Store
from codegen.tensor.scope import Scope


class _Stretch(NamedTuple):
    """The rows or the columns of a block. Those before `fresh` belong to the block before it too."""

    start: Index
    fresh: Value
    stop: Value


def _stretch(scope: Scope, number: Index, length: int, extent: int) -> _Stretch:
    start = number * length
    fresh = scope.value(start)
    if extent % length:
        start = scope.bind(scope.builder.minimum(fresh, extent - length), extent - length + 1)
    return _Stretch(start, fresh, scope.value(start + length))


class _Scheduler:
    """Emits the loops of a plan. `row` and `column` count within a block."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self.problem = plan.roles.problem
        self.plan = plan
        self.roles = plan.roles
        self.target = target
        self.row, self.column = Axis(plan.block.rows), Axis(plan.block.columns)
        self.sums = scratch_for(plan.type, plan.block.rows * plan.block.columns)
        copied = (operand for operand in plan.operands if not operand.strides)
        self.panels = {x: scratch_for(x.value.type, x.panel_size(plan.block)) for x in copied}

    def sweep(self, scratch: Buffer) -> TaskSweep:
        """The loops, whose sums and panels lie one after another in `scratch`."""
        plan = self.plan
        down, across, _ = plan.counts
        outer_count, inner_count = (across, down) if plan.has_columns_outside else (down, across)
        strips = volume(self.roles.outer) * outer_count
        work = plan.cost(self.target)
        tasks = min(strips, tasks_for(work, self.target))

        def emit(scope: Scope, task: Value) -> None:
            pointer = scope.pointers[scratch]
            for buffer in sorted([self.sums, *self.panels.values()], key=lambda x: -x.type.element_bytes):
                scope.pointers[buffer] = pointer
                pointer = scope.builder.offset(pointer, buffer.size, buffer.type)
            with scope.builder.loop(*share(scope, task, tasks, strips)) as strip:
                position, number = divmod(scope.bind(strip, strips), outer_count)
                at = locate(self.roles.at, self.roles.outer, position)
                self._emit_strip(scope, at, number, inner_count)

        return TaskSweep(tasks, emit, work)

    def _stretches(self, scope: Scope, outer: Index, inner: Index) -> tuple[_Stretch, _Stretch]:
        """The rows and columns of the block with these numbers in the outer and the inner loop."""
        down, across = (inner, outer) if self.plan.has_columns_outside else (outer, inner)
        block, extents = self.plan.block, self.roles.extents
        rows = _stretch(scope, down, block.rows, extents.rows)
        return rows, _stretch(scope, across, block.columns, extents.columns)

    def _within(self, at: Place, rows: _Stretch, columns: _Stretch) -> Place:
        at = locate(at, self.roles.rows, rows.start + self.row.index)
        return compose(at, {self.roles.column: columns.start + self.column.index})

    def _emit_strip(self, scope: Scope, at: Place, number: Index, count: int) -> None:
        """Emit the inner loop of blocks."""
        plan = self.plan
        first = self._within(at, *self._stretches(scope, number, ZERO))
        for operand in filter(plan.keeps_panel, self.panels):
            self._fill(scope, operand, first, [*self.roles.reduced])
        with scope.builder.loop(0, count) as counter:
            rows, columns = self._stretches(scope, number, scope.bind(counter, count))
            if plan.depth.count > 1:
                cell = Axis(self.sums.size)
                MapLoops([cell], [Store(self.sums, cell.index, zero(plan.type))], self.target).emit(scope)
            for inner, terms in self._depth_blocks(scope, self._within(at, rows, columns)):
                self._multiply(scope, inner, terms)
            self._finish(scope, at, rows, columns)

    def _depth_blocks(self, scope: Scope, at: Place) -> Iterator[tuple[Place, list[Axis]]]:
        """Yield the place of each kind of block of terms inside its loop, with the axes that count those."""
        depth = self.plan.depth
        loops = [*map(AxisLoop, depth.outer), AxisLoop(depth.split, depth.length)]
        for point in walk(scope, loops, Body(), at, unroll=False):
            yield point.at, [point.offsets[depth.split], *depth.inner]

    def _fill(self, scope: Scope, operand: Operand, at: Place, terms: list[Axis]) -> None:
        rows = [self.row] if operand.has_rows else []
        columns = [self.column] if operand.has_columns else []
        sides, axes = (rows, terms + columns) if operand.has_columns_last else (rows + columns, terms)
        fill_panel(scope, self.panels[operand], sides, axes, operand.value, at)

    def _multiply(self, scope: Scope, at: Place, terms: list[Axis]) -> None:
        plan = self.plan
        corner = compose(at, dict.fromkeys([self.row, self.column, *terms], ZERO))
        pointers = []
        for operand in plan.operands:
            if operand.strides:
                assert isinstance(operand.value, Read)
                pointers.append(scope.address(operand.value.buffer, operand.value.offset, corner))
                continue
            if not plan.keeps_panel(operand):
                self._fill(scope, operand, at, terms)
            pointers.append(scope.pointers[self.panels[operand]])
        block = plan.block._replace(terms=volume(terms))
        lhs, rhs = (operand.block_strides(block) for operand in plan.operands)
        accumulates = plan.depth.count > 1
        form = BlockForm(plan.use, plan.type, self.problem.formats, (lhs, rhs), block, plan.tile, accumulates)
        builder = scope.builder
        builder.call(builder.module.once(block_multiplier, form), *pointers, scope.pointers[self.sums])

    def _finish(self, scope: Scope, at: Place, rows: _Stretch, columns: _Stretch) -> None:
        """Run the epilogue, down the columns, so that what it needs of each stays in registers."""
        builder, column = scope.builder, self.roles.column
        sums = scope.pointers[self.sums]
        lanes = min(epilogue_lanes(self.target), column.extent)
        across = AxisLoop(column, lanes, is_vector=lanes > 1, is_aligned=True)
        box = {column: (columns.fresh, columns.stop)} if self.plan.counts.columns > 1 else {}
        for point in walk(scope, [across], Body(), {}, box, unroll=False):
            with builder.loop(rows.fresh, rows.stop, runs=True) as counter:
                row = scope.bind(counter, self.roles.extents.rows)
                first = point.at[column].substitute({point.offsets[column]: ZERO})
                offset = scope.value((row - rows.start) * self.column.extent + first - columns.start)
                total = builder.load(self.sums.type.with_lanes(point.lanes), sums, offset)
                place = compose(locate(at, self.roles.rows, row), point.at)
                scope.perform(self.problem.stores, place, {self.problem.total: total})


def runs_in_place(sums: Type, target: Target) -> bool:
    """Whether products with such sums take this schedule. Floats gain too little for its code."""
    return target.saves_memory and not (sums.is_float and target.saves_code)


def schedule_in_place(problems: Sequence[Product], target: Target) -> SimdSchedule:
    """Products that share their scratch: in tiles, or as plain reductions where tiles gain nothing."""
    tiled, reductions = [], []
    for problem in problems:
        if plan := choose_plan(problem, target):
            tiled.append(_Scheduler(plan, target))
        else:
            in_memory_order = by_stride(problem.axes, problem.stores[0].offset)
            reductions.append(schedule_reduce(replace(problem.as_reduction(), axes=in_memory_order), target))
    if not tiled:
        return in_sequence(*reductions)
    scratch = scratch_for(U8, max(scheduler.plan.scratch_bytes for scheduler in tiled))
    sweeps = [scheduler.sweep(scratch) for scheduler in tiled]
    return in_sequence(SimdSchedule(sweeps, private=[scratch], unit=tiled[0].plan.use.unit), *reductions)
