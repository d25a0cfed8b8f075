"""The schedule of matrix products and of convolutions as implicit products.

A task packs a block of the right operand into L2, then walks strips of rows: it packs the strip of the
left operand, multiplies tile by tile, and runs the epilogue while the strip's sums are in cache. An operand
or result that already lies well in memory is used where it is. Packing evaluates any expression, so
transposes, padding and conversions cost no pass of their own.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from codegen.ir import I32, Value
from codegen.simd.loops import Blocking, Box, share
from codegen.simd.microkernel import Microkernel
from codegen.simd.product_blocking import ProductBlocking, StridedMatrix
from codegen.simd.reduce import combining_sweep, schedule_reduce
from codegen.simd.sweeps import SimdSchedule, TaskSweep
from codegen.simd.thin_product import is_thin, schedule_thin_product
from codegen.targets.target import Target
from codegen.tensor.analysis import Body, compose, simplify_axes
from codegen.tensor.expression import zero
from codegen.tensor.index import ZERO, by_stride, delinearize, volume
from codegen.tensor.problems import Product, Reduce
from codegen.tensor.scope import Place, Scope


@dataclass(frozen=True)
class Span:
    """One block of a `Blocking`, at run time."""

    box: Box
    start: Value
    size: Value

    @staticmethod
    def of(blocking: Blocking, scope: Scope, block: Value) -> Span:
        return Span(blocking.box(scope, block), *blocking.bounds(scope, block))


class _Operand(NamedTuple):
    address: Value
    pitch: int
    """The elements between rows of the left operand; for the right, between tiles, per column of a tile."""
    step: int
    """The elements between terms of the sum."""


@dataclass(frozen=True)
class _ProductEmitter:
    plan: ProductBlocking

    def _corner(self, scope: Scope, matrix: StridedMatrix, place: Place, row: Value, column: Value) -> Value:
        plan = self.plan
        problem = plan.problem
        origin = dict.fromkeys([*problem.rows, *problem.columns, *problem.reduced], ZERO)
        first = scope.address(matrix.buffer, matrix.offset, compose(plan.at, {**origin, **place}))
        return scope.builder.offset(first, row * matrix.row_stride + column * matrix.column_stride, plan.type)

    def _move_view(self, scope: Scope, name: str, first: Value) -> Value:
        """Make the element at offset `first` the first one of the scratch, and return the scratch."""
        plan = self.plan
        view, scratch = plan.views[name]
        scope.pointers[view] = scope.builder.offset(scope.pointers[scratch], -first, plan.type)
        return scope.pointers[scratch]

    def emit(self, scope: Scope, task: Value) -> None:
        plan = self.plan
        builder, batch = scope.builder, plan.problem.batch
        with builder.loop(*share(scope, task, plan.tasks, plan.units), runs=True) as unit:
            extents = [plan.splits, *(axis.extent for axis in batch), plan.groups, plan.panels.count]
            *outer, group, panel = delinearize(scope.bind(unit, plan.units), extents)
            place = dict(zip([plan.split, *batch], outer, strict=True))
            columns = Span.of(plan.panels, scope, scope.value(panel))
            strips = share(scope, scope.value(group), plan.groups, plan.strips.count)
            first, stop = share(scope, scope.value(outer[0]), plan.splits, plan.depths.count)
            with builder.loop(first, stop, runs=True) as depth:
                terms = Span.of(plan.depths, scope, depth)
                rhs = self._right_block(scope, place, terms, columns)
                with builder.loop(*strips, runs=True) as strip:
                    rows = Span.of(plan.strips, scope, strip)
                    top = plan.strips.bounds(scope, strips[0])[0] if plan.depths.count > 1 else rows.start
                    lhs = self._left_strip(scope, place, rows, terms)
                    sums = self._sums(scope, place, rows, columns, top)
                    accumulate = (depth > first).convert(I32)
                    self._multiply(scope, lhs, rhs, sums, (rows, columns, terms), accumulate)
                    if plan.result is None:
                        with builder.if_(depth.eq(stop - 1)):
                            plan.epilogue.emit(scope, {**rows.box, **columns.box}, place)

    def _right_block(self, scope: Scope, place: Place, terms: Span, columns: Span) -> _Operand:
        plan = self.plan
        if plan.rhs:
            corner = self._corner(scope, plan.rhs, place, terms.start, columns.start)
            return _Operand(corner, 1, plan.rhs.row_stride)
        packed = self._move_view(
            scope, "rhs", terms.start * plan.rhs_step + columns.start * plan.rhs_panel_step
        )
        plan.pack_rhs.emit(scope, {**terms.box, **columns.box}, place)
        return _Operand(packed, plan.rhs_panel_step, plan.rhs_step)

    def _left_strip(self, scope: Scope, place: Place, rows: Span, terms: Span) -> _Operand:
        plan = self.plan
        if plan.lhs:
            corner = self._corner(scope, plan.lhs, place, rows.start, terms.start)
            return _Operand(corner, plan.lhs.row_stride, plan.lhs.column_stride)
        packed = self._move_view(scope, "lhs", rows.start * plan.lhs_pitch + terms.start)
        plan.pack_lhs.emit(scope, {**rows.box, **terms.box}, place)
        return _Operand(packed, plan.lhs_pitch, 1)

    def _sums(self, scope: Scope, place: Place, rows: Span, columns: Span, top: Value) -> tuple[Value, int]:
        """Where the strip's sums go, and the stride between their rows."""
        plan = self.plan
        if plan.result:
            return self._corner(scope, plan.result, place, rows.start, columns.start), plan.result.row_stride
        scratch = self._move_view(scope, "sums", top * plan.sums_pitch + columns.start)
        return scope.builder.offset(scratch, (rows.start - top) * plan.sums_pitch, plan.type), plan.sums_pitch

    def _multiply(
        self,
        scope: Scope,
        lhs: _Operand,
        rhs: _Operand,
        sums: tuple[Value, int],
        spans: tuple[Span, Span, Span],
        accumulate: Value,
    ) -> None:
        plan, builder, (rows, columns, terms) = self.plan, scope.builder, spans
        whole = plan.tile_columns

        def multiply(first: Value | int, width: int, tiles: Value | int) -> None:
            kernel = Microkernel(plan.type, plan.tile_rows, width, lhs.step, rhs.step, plan.problem.is_paired)
            builder.call(
                kernel.function(builder.module),
                *(lhs.address, lhs.pitch),
                *(builder.offset(rhs.address, first * rhs.pitch, plan.type), whole * rhs.pitch),
                *(builder.offset(sums[0], first, plan.type), sums[1]),
                *(rows.size, tiles, terms.size, accumulate),
            )

        if plan.panels.size >= whole:
            with builder.if_(columns.size >= whole):
                multiply(0, whole, columns.size // whole)
        for rest in sorted({plan.panels.size % whole, plan.panels.last_size % whole} - {0}):
            with builder.if_((columns.size % whole).eq(rest)):
                multiply(columns.size - rest, rest, 1)


def as_reduction(problem: Product) -> Reduce:
    return Reduce(
        axes=[*problem.batch, *problem.rows, *problem.columns],
        reduced=problem.reduced,
        inputs=[problem.lhs, problem.rhs],
        initial=[zero(problem.total.type)],
        accumulate=lambda totals, inputs: [totals[0].builder.multiply_add(inputs[0], inputs[1], totals[0])],
        combine=lambda left, right: [left[0] + right[0]],
        totals=[problem.total],
        stores=problem.stores,
    )


def _suits_tiles(problem: Product) -> bool:
    """Thin and tiny products are faster as reductions, which read each operand once where it is."""
    rows, columns, depth = map(volume, (problem.rows, problem.columns, problem.reduced))
    return min(rows, columns, depth) > 1 and rows * columns > 16 and rows * columns * depth > 256


def _transposed(problem: Product) -> Product:
    return dataclasses.replace(
        problem, rows=problem.columns, columns=problem.rows, lhs=problem.rhs, rhs=problem.lhs
    )


def _oriented(problem: Product, target: Target) -> Product:
    """Vectors run along the columns, so those should be the result's contiguous side."""
    offset, lanes = problem.stores[0].offset, target.lanes(problem.total.type.element_bytes)
    has_enough_rows = 2 * volume(problem.rows) > min(lanes, volume(problem.columns))
    if has_enough_rows and any(offset.stride(axis) == 1 for axis in problem.rows):
        return _transposed(problem)
    return problem


def schedule_product(problem: Product, target: Target) -> SimdSchedule:
    if target.saves_memory or not _suits_tiles(problem):
        reduction = as_reduction(problem)
        in_memory_order = by_stride(reduction.axes, problem.stores[0].offset)
        return schedule_reduce(dataclasses.replace(reduction, axes=in_memory_order), target)
    for thin in (problem, _transposed(problem)):
        if is_thin(thin, target):
            return schedule_thin_product(thin, target)
    if problem.in_pairs and target.has_pair_products and target.vector_bytes:
        problem = problem.in_pairs
    problem = _oriented(problem, target)
    indices = Body(problem.stores, [problem.lhs, problem.rhs]).indices({})
    groups = [problem.batch, problem.rows, problem.columns, problem.reduced]
    (batch, rows, columns, reduced), at = simplify_axes(groups, indices)
    simple = dataclasses.replace(problem, batch=batch, rows=rows, columns=columns, reduced=reduced)
    plan = ProductBlocking(simple, at, target)
    sweep = TaskSweep(plan.tasks, _ProductEmitter(plan).emit)
    if plan.splits == 1:
        return SimdSchedule([sweep], private=plan.private)
    final = combining_sweep(as_reduction(problem), [plan.partials], plan.splits, target)
    return SimdSchedule([sweep, final], [plan.partials], plan.private)
