"""The schedule of matrix products and of convolutions as implicit products.

A task packs a block of the right operand into L2, then walks strips of rows: it packs the strip of the
left operand, multiplies tile by tile, and runs the epilogue while the strip's sums are in cache. An operand
or result that already lies well in memory is used where it is. Packing evaluates any expression, so
transposes, padding and conversions cost no pass of their own.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from codegen.ir import I32, Value
from codegen.simd.loops import Span, share
from codegen.simd.microkernel import microkernel
from codegen.simd.product_blocking import ProductBlocking, StridedMatrix
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence
from codegen.simd.thin_product import is_thin, schedule_thin_product
from codegen.targets.target import Target
from codegen.tensor.index import ZERO, Place, by_stride, compose, delinearize, volume
from codegen.tensor.problems import Product
from codegen.tensor.scope import Scope


class _Operand(NamedTuple):
    """A block of an operand, as the microkernel reads it."""

    address: Value
    pitch: int
    """The elements between rows of the left operand; for the right, between tiles, per column of a tile."""
    step: int
    """The elements between terms of the sum."""


class _ProductScheduler(ProductBlocking):
    """Emits the loops over the blocks that its base class chooses."""

    def _corner(self, scope: Scope, matrix: StridedMatrix, place: Place, row: Value, column: Value) -> Value:
        """The address of an element of a matrix that is used in place."""
        problem = self.problem
        origin = dict.fromkeys([*problem.rows, *problem.columns, *problem.reduced], ZERO)
        first = scope.address(matrix.buffer, matrix.offset, compose(self.at, {**origin, **place}))
        return scope.builder.offset(first, row * matrix.row_stride + column * matrix.column_stride, self.type)

    def emit(self, scope: Scope, task: Value) -> None:
        builder = scope.builder
        batch = self.problem.batch
        with builder.loop(*share(scope, task, self.tasks, self.units), runs=True) as unit:
            extents = [self.splits, *(axis.extent for axis in batch), self.groups, self.panels.count]
            *outer, group, panel = delinearize(scope.bind(unit, self.units), extents)
            place = dict(zip([self.split, *batch], outer, strict=True))
            columns = self.panels.span(scope, scope.value(panel))
            strips = share(scope, scope.value(group), self.groups, self.strips.count)
            first, stop = share(scope, scope.value(outer[0]), self.splits, self.depths.count)
            with builder.loop(first, stop, runs=True) as depth:
                terms = self.depths.span(scope, depth)
                rhs = self._right_block(scope, place, terms, columns)
                with builder.loop(*strips, runs=True) as strip:
                    rows = self.strips.span(scope, strip)
                    top = self.strips.bounds(scope, strips[0])[0] if self.depths.count > 1 else rows.start
                    lhs = self._left_strip(scope, place, rows, terms)
                    sums = self._sums(scope, place, rows, columns, top)
                    accumulate = (depth > first).convert(I32)
                    self._multiply(scope, lhs, rhs, sums, (rows, columns, terms), accumulate)
                    if self.result is None:
                        with builder.if_(depth.eq(stop - 1)):
                            self.epilogue.emit(scope, {**rows.box, **columns.box}, place)

    def _right_block(self, scope: Scope, place: Place, terms: Span, columns: Span) -> _Operand:
        """A block of the right operand, packed first if it has to be."""
        if self.rhs:
            corner = self._corner(scope, self.rhs, place, terms.start, columns.start)
            return _Operand(corner, 1, self.rhs.row_stride)
        packed = scope.move(self.rhs_view, terms.start * self.rhs_step + columns.start * self.rhs_panel_step)
        self.pack_rhs.emit(scope, {**terms.box, **columns.box}, place)
        return _Operand(packed, self.rhs_panel_step, self.rhs_step)

    def _left_strip(self, scope: Scope, place: Place, rows: Span, terms: Span) -> _Operand:
        """A strip of the left operand, packed first if it has to be."""
        if self.lhs:
            corner = self._corner(scope, self.lhs, place, rows.start, terms.start)
            return _Operand(corner, self.lhs.row_stride, self.lhs.column_stride)
        packed = scope.move(self.lhs_view, rows.start * self.lhs_pitch + terms.start)
        self.pack_lhs.emit(scope, {**rows.box, **terms.box}, place)
        return _Operand(packed, self.lhs_pitch, 1)

    def _sums(self, scope: Scope, place: Place, rows: Span, columns: Span, top: Value) -> tuple[Value, int]:
        """Where the strip's sums go, and the stride between their rows."""
        if self.result:
            return self._corner(scope, self.result, place, rows.start, columns.start), self.result.row_stride
        scratch = scope.move(self.sums_view, top * self.sums_pitch + columns.start)
        return scope.builder.offset(scratch, (rows.start - top) * self.sums_pitch, self.type), self.sums_pitch

    def _multiply(
        self,
        scope: Scope,
        lhs: _Operand,
        rhs: _Operand,
        sums: tuple[Value, int],
        spans: tuple[Span, Span, Span],
        accumulate: Value,
    ) -> None:
        builder = scope.builder
        rows, columns, terms = spans
        whole = self.tile_columns

        def multiply(first: Value | int, width: int, tiles: Value | int) -> None:
            form = self.type, self.tile_rows, width, lhs.step, rhs.step, self.problem.is_paired
            builder.call(
                builder.module.once(microkernel, *form),
                *(lhs.address, lhs.pitch),
                *(builder.offset(rhs.address, first * rhs.pitch, self.type), whole * rhs.pitch),
                *(builder.offset(sums[0], first, self.type), sums[1]),
                *(rows.size, tiles, terms.size, accumulate),
            )

        if self.panels.size >= whole:
            with builder.if_(columns.size >= whole):
                multiply(0, whole, columns.size // whole)
        for rest in sorted({self.panels.size % whole, self.panels.last_size % whole} - {0}):
            with builder.if_((columns.size % whole).eq(rest)):
                multiply(columns.size - rest, rest, 1)


def _suits_tiles(problem: Product, target: Target) -> bool:
    """Whether a product is neither thin nor tiny. Those are reductions, which read operands in place."""
    costs = target.costs.simd
    rows, columns, depth = map(volume, (problem.rows, problem.columns, problem.reduced))
    results = rows * columns
    is_tiny = results <= costs.tiny_product_results or results * depth <= costs.tiny_product_terms
    return min(rows, columns, depth) > 1 and not is_tiny


def _oriented(problem: Product, target: Target) -> Product:
    """The product with the result's contiguous side as its columns, along which vectors run."""
    offset = problem.stores[0].offset
    lanes = target.lanes(problem.total.type.element_bytes)
    has_enough_rows = 2 * volume(problem.rows) > min(lanes, volume(problem.columns))
    if has_enough_rows and any(offset.stride(axis) == 1 for axis in problem.rows):
        return problem.transposed()
    return problem


def schedule_product(problem: Product, target: Target) -> SimdSchedule:
    if target.saves_memory or not _suits_tiles(problem, target):
        in_memory_order = by_stride(problem.axes, problem.stores[0].offset)
        return schedule_reduce(dataclasses.replace(problem.as_reduction(), axes=in_memory_order), target)
    for thin in (problem, problem.transposed()):
        if is_thin(thin, target):
            return schedule_thin_product(thin, target)
    if problem.in_pairs and target.has_pair_products and target.vector_bytes:
        problem = problem.in_pairs
    scheduler = _ProductScheduler(_oriented(problem, target), target)
    sweep = TaskSweep(scheduler.tasks, scheduler.emit)
    return in_sequence(SimdSchedule([sweep], private=scheduler.private), scheduler.combination)
