"""Direct convolution: each input element is read where it lies, and no patch is ever packed.

Vectors run along the result's channels. A unit of work is a block of rows by one panel of columns; its
sums stay in the cache over all blocks of terms, and then go through the epilogue.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from codegen.ir import I32, Value
from codegen.simd.convolution import staging
from codegen.simd.convolution.microkernel import PanelFunction, panel_width
from codegen.simd.loops import Blocking, Box, share
from codegen.simd.map import MapLoops
from codegen.simd.product import as_reduction
from codegen.simd.reduce import combining_sweep, schedule_reduce
from codegen.simd.sweeps import SimdSchedule, TaskSweep, splits_for, tasks_for
from codegen.targets.target import Target
from codegen.tensor.convolution import Convolution, ResultPart
from codegen.tensor.expression import Expression, Placeholder, Read, moving_view, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, delinearize, flatten, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Product, Store
from codegen.tensor.scope import Place, Scope

_BLOCK_TERMS = 384
_BLOCK_ROWS = 256
_FEWEST_ROWS = 48
"""Below this, fetching a block of weights takes longer than using it."""


def _offsets(blocking: Blocking, operand: Expression) -> np.ndarray:
    """How far each point of a block lies from the first. A short block's points are a prefix of these."""
    offsets = np.zeros((), np.int64)
    for axis in (blocking.split, *blocking.inner):
        length = blocking.length if axis is blocking.split else axis.extent
        offsets = np.add.outer(offsets, np.arange(length) * operand.indices[0].terms.get(axis, 0))
    return offsets.ravel()


def _table(scope: Scope, offsets: np.ndarray) -> Value:
    module = scope.builder.module
    content = offsets.astype(f"i{module.index_type.element_bytes}").ravel()
    key = "offsets", content.tobytes()
    if key not in module.shared:
        module.shared[key] = module.add_data(content)
    return scope.builder.address_of(module.shared[key])


def _corner(scope: Scope, box: Box) -> dict[Axis, Index]:
    return {axis: scope.bind(start, axis.extent) for axis, (start, _) in box.items()}


def _address(scope: Scope, operand: Expression, place: Place) -> Value:
    """Axes that `place` leaves out are at zero."""
    assert isinstance(operand, Read)
    (offset,) = operand.indices
    return scope.address(operand.buffer, offset, {**dict.fromkeys(offset.axes(), ZERO), **place})


class _DirectLoops:
    """For a product of strided reads, with one column axis along which the right one is contiguous."""

    def __init__(self, problem: Product, target: Target) -> None:
        self.problem, self.type = problem, problem.total.type
        (self.column,), size = problem.columns, self.type.element_bytes
        self.width = panel_width(self.column.extent, self.type, target)
        self.panels = Blocking([self.column], self.width, {self.column: self.width})
        self.depths = Blocking(problem.reduced, _BLOCK_TERMS)
        rows, depth = volume(problem.rows), volume(problem.reduced)
        strips = volume(problem.batch) * self.panels.count
        work = strips * rows * depth * ceil_divide(self.width, target.lanes(size))
        has_few_units = rows < 4 * _BLOCK_ROWS and strips < 4
        self.splits = splits_for(work, strips * rows * self.width, self.depths.count) if has_few_units else 1
        tasks = tasks_for(work / 2, target)
        wanted = ceil_divide(min(tasks, 4 * target.thread_count), strips * self.splits)
        # With few terms the epilogue weighs more, and gains from finding the sums in L1.
        most = _BLOCK_ROWS if self.depths.count > 1 else target.l1_bytes // 3 // (self.width * size)
        limit = max(_FEWEST_ROWS, min(most, ceil_divide(rows, wanted)))
        self.blocks = Blocking(problem.rows, limit, {problem.rows[-1]: target.lanes(size)})
        self.units = self.splits * strips * self.blocks.count
        self.tasks = min(tasks, self.units)
        self.has_large_weights = self.column.extent * depth * size > target.l2_bytes // 2
        self._plan_epilogue(target)

    def _plan_epilogue(self, target: Target) -> None:
        problem = self.problem
        self.sums = scratch_for(self.type, (self.blocks.size + PanelFunction.SPARE_ROWS) * self.width)
        self.view, self.split = moving_view(self.type), Axis(self.splits)
        stores, total = problem.stores, problem.total
        if self.splits > 1:
            axes = [self.split, *problem.batch, *problem.rows, self.column]
            self.partials, total = scratch_for(self.type, volume(axes)), Placeholder(self.type)
            stores = [Store(self.partials, flatten(axes), total)]
        total.define(Read(self.view, flatten(problem.rows) * self.width + self.column.index))
        granules = self.blocks.granules | self.panels.granules
        self.epilogue = MapLoops([*problem.rows, self.column], stores, target, {}, granules)

    def _unit(self, scope: Scope, unit: Value) -> tuple[Place, Value, Value]:
        """A unit's split and batch position, block and panel. Neighbours share the larger operand."""
        outer, counts = [self.split, *self.problem.batch], [self.blocks.count, self.panels.count]
        order = -1 if self.has_large_weights else 1
        extents = [*(axis.extent for axis in outer), *counts[::order]]
        *position, slow, fast = delinearize(scope.bind(unit, self.units), extents)
        block, panel = map(scope.value, (slow, fast)[::order])
        return dict(zip(outer, position, strict=True)), block, panel

    def emit(self, scope: Scope, task: Value) -> None:
        builder = scope.builder
        with builder.loop(*share(scope, task, self.tasks, self.units)) as unit:
            place, block, panel = self._unit(scope, unit)
            box = {**self.blocks.box(scope, block), **self.panels.box(scope, panel)}
            first_row, rows = self.blocks.bounds(scope, block)
            self._sum(scope, {**place, **_corner(scope, box)}, rows, panel)
            first = first_row * self.width + panel * self.width
            scope.pointers[self.view] = builder.offset(scope.pointers[self.sums], -first, self.type)
            self.epilogue.emit(scope, box, place)

    def _sum(self, scope: Scope, corner: Place, rows: Value, panel: Value) -> None:
        builder, lhs, rhs = scope.builder, self.problem.lhs, self.problem.rhs
        row_offsets = _table(scope, _offsets(self.blocks, lhs))
        term_offsets = _table(scope, np.stack([_offsets(self.depths, x) for x in (lhs, rhs)], axis=1))
        first, stop = share(scope, scope.value(corner[self.split]), self.splits, self.depths.count)
        with builder.loop(first, stop) as depth:
            following = builder.select((depth + 1).eq(stop), first, depth + 1)
            here, upcoming = (
                {**corner, **_corner(scope, self.depths.box(scope, x))} for x in (depth, following)
            )
            arguments = (
                _address(scope, lhs, here),
                row_offsets,
                rows,
                _address(scope, rhs, here),
                term_offsets,
                self.depths.bounds(scope, depth)[1],
                _address(scope, rhs, upcoming),
                scope.pointers[self.sums],
                (depth > first).convert(I32),
            )
            whole, last = (
                PanelFunction(self.type, width, self.width).function(builder.module)
                for width in (self.width, self.panels.last_size)
            )
            if whole is last:
                builder.call(whole, *arguments)
                return
            with builder.if_(panel < self.panels.count - 1):
                builder.call(whole, *arguments)
            with builder.else_():
                builder.call(last, *arguments)


def schedule_in_place(problem: Product, target: Target) -> SimdSchedule:
    """A product whose left operand is a strided read. The right one is copied first if it has to be."""
    *outer, column = problem.columns
    batch = [*problem.batch, *outer]
    rhs, packing = staging.contiguous_along(column, [*batch, *problem.reduced], problem.rhs, target)
    problem = dataclasses.replace(problem, batch=batch, columns=[column], rhs=rhs)
    plan = _DirectLoops(problem, target)
    sweeps, shared = [TaskSweep(plan.tasks, plan.emit)], []
    if plan.splits > 1:
        shared.append(plan.partials)
        sweeps.append(combining_sweep(as_reduction(problem), shared, plan.splits, target))
    return staging.in_sequence([packing, SimdSchedule(sweeps, shared, [plan.sums])])


def vectorizes_terms(columns: int, channels: int) -> bool:
    """Whether vectors run along the channels that are summed, because the result has too few of its own."""
    return columns <= 4 and channels >= 16


def _schedule_part(problem: Product, target: Target) -> SimdSchedule:
    *taps, channel = problem.reduced
    is_contiguous = problem.lhs.indices[0].stride(channel) == 1
    if not (is_contiguous and vectorizes_terms(problem.columns[-1].extent, channel.extent)):
        return schedule_in_place(problem, target)
    others = [*problem.batch, *problem.columns, *taps]
    rhs, packing = staging.contiguous_along(channel, others, problem.rhs, target)
    reduction = as_reduction(dataclasses.replace(problem, rhs=rhs))
    return staging.in_sequence([packing, schedule_reduce(reduction, target)])


def schedule_direct(problem: Convolution, parts: Sequence[ResultPart], target: Target) -> SimdSchedule:
    places = zip(*(part.source[2:] for part in parts), strict=True)
    ranges = [range(min(x.low for x in used), max(x.high for x in used) + 1) for used in places]
    source, padding = staging.padded_source(problem, ranges, target)
    products = [problem.product(part, source(part.source)) for part in parts]
    return staging.in_sequence([padding, *(_schedule_part(product, target) for product in products)])
