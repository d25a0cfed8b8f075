"""The tiled schedule of products, on any matrix unit.

A task packs a block of the right operand into L2, then walks strips of rows: it packs the strip of the
left operand, multiplies tile by tile, and runs the epilogue while the strip's sums are in cache. An operand
or result that already lies well in memory is used where it is.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from codegen.ir import I32, U8, Value
from codegen.simd.loops import MovingView, Span, share
from codegen.simd.map import MapLoops
from codegen.simd.products.blocks import ProductBlocks
from codegen.simd.products.fetching import CACHE_LINE
from codegen.simd.products.masking import mask_of
from codegen.simd.products.microkernel import TileForm, microkernel, odd_pitch
from codegen.simd.products.operands import FLIPPED_ZERO, InPlace, Staged, as_matrix, runs_of_tiles
from codegen.simd.products.register_tiles import unit_ready
from codegen.simd.products.unit_choice import cycles_on
from codegen.simd.reduce import split_product
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence
from codegen.targets.target import Target
from codegen.targets.units import UnitUse
from codegen.tensor.expression import Read, scratch_for
from codegen.tensor.index import Axis, Place, compose, delinearize, flatten
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Product
from codegen.tensor.scope import Scope


class _Share(NamedTuple):
    """A panel by a group of strips, for one split of the depth and one batch position."""

    place: Place
    columns: Span
    strips: tuple[Value, Value]
    depths: tuple[Value, Value]


class ProductScheduler(ProductBlocks):
    """Builds the sweeps that go through a product's blocks."""

    def __init__(self, problem: Product, use: UnitUse, target: Target, fixed: Collection[Axis] = ()) -> None:
        super().__init__(problem, use, target, fixed)
        self._fetch: Value | int = 0
        """The record of the fetch in progress, in the code being built."""
        first, self.split, self.combination = split_product(problem, self.splits, target)
        self.operands.choose_blocks(
            self.strips, self.depths, self.panels, (self.tile_rows, self.tile_columns)
        )
        # The mask is walked in boxes of the simplified axes.
        walked = replace(first, rows=self.problem.rows, columns=self.problem.columns)
        self._mask = mask_of(walked) if self.depths.size >= self.costs.fewest_masked_terms else None
        self.sums = self._sums_in_place(first) or self._staged_sums(first)
        self.excess = scratch_for(self.type, self.panels.size if use.flips_sign else 0)
        """For each column of a panel, what flipping the left operand's sign adds to its sums."""
        self.private = [*self.operands.scratch]
        if use.flips_sign:
            self.private.append(self.excess)
        if isinstance(self.sums, Staged):
            self.private.append(self.sums.view.scratch)

    # The sums

    def _sums_in_place(self, product: Product) -> InPlace | None:
        store, *others = product.stores
        if others or store.value is not product.total or self.unit.tiles:
            return None
        # Threads that go again and again over neighbouring columns take each other's lines.
        is_revisited = (
            self.panels.count > 1 and self.depths.count > self.costs.most_passes_in_place * self.splits
        )
        if is_revisited and self.m * self.panels.size * self.type.element_bytes <= self.block_bytes:
            return None
        result = Read(store.buffer, store.offset)
        sums = as_matrix(result, self.problem.rows, self.problem.columns, self.operands.at)
        return sums if sums and sums.column_stride == 1 else None

    def _staged_sums(self, product: Product) -> Staged:
        rows, columns = self.problem.rows, self.problem.columns
        pitch = odd_pitch(self.panels.size, self.target.lanes(self.type.element_bytes))
        height = round_up(self.strips.size, self.tile_rows) if self.unit.tiles else self.strips.size
        self._strip_size = height * pitch
        strips = ceil_divide(self.strips.count, self.groups) if self.depths.count > 1 else 1
        view = MovingView(scratch_for(self.type, strips * self._strip_size))
        product.total.define(Read(view, flatten(rows) * pitch + flatten(columns)))
        granules = self.strips.granules | self.panels.granules
        epilogue = MapLoops([*rows, *columns], product.stores, self.target, self.operands.at, granules)
        return Staged(view, epilogue, pitch, 1)

    def _strip_of_sums(self, scope: Scope, at: Place, rows: Span, columns: Span, number: Value) -> Value:
        """Where the sums of a group's strip go."""
        if isinstance(self.sums, InPlace):
            return self.operands.block(scope, self.sums, at, rows, columns, self.type)
        skipped = number * (self._strip_size if self.depths.count > 1 else 0)
        scratch = self.sums.view.move(scope, rows.start * self.sums.row_stride + columns.start - skipped)
        return scope.builder.offset(scratch, skipped, self.type)

    # Code

    def schedule(self) -> SimdSchedule:
        products = SimdSchedule([TaskSweep(self.tasks, self._emit)], private=self.private, unit=self.unit)
        return in_sequence(self.preparation, products, self.combination)

    def _emit(self, scope: Scope, task: Value) -> None:
        builder = scope.builder
        with unit_ready(builder, self.unit):
            with builder.loop(*share(scope, task, self.tasks, self.shares), runs=True) as number:
                self._emit_share(scope, number)

    def _share(self, scope: Scope, number: Value) -> _Share:
        batch = self.problem.batch
        extents = [self.splits, *(axis.extent for axis in batch), self.groups, self.panels.count]
        *outer, group, panel = delinearize(scope.bind(number, self.shares), extents)
        return _Share(
            place=dict(zip([self.split, *batch], outer, strict=True)),
            columns=self.panels.span(scope, scope.value(panel)),
            strips=share(scope, scope.value(group), self.groups, self.strips.count),
            depths=share(scope, scope.value(outer[0]), self.splits, self.depths.count),
        )

    def _start_fetching(self, scope: Scope, number: Value, depth: Value, is_last: Value) -> Value:
        """Begin to fetch the block after this one. A thread mostly takes consecutive shares."""
        builder = scope.builder
        next_number = builder.minimum(number + is_last.convert(number.type), self.shares - 1)
        following = self._share(scope, next_number)
        terms = self.depths.span(scope, builder.select(is_last, following.depths[0], depth + 1))
        burst = self._fetch_burst(ceil_divide(self.m, self.groups))
        return self.operands.start_fetching(scope, following.place, terms, following.columns, burst)

    def _fetch_burst(self, rows: int) -> int:
        """The lines to fetch at a time, so that a block arrives while so many rows are multiplied by one."""
        tiles = ceil_divide(rows, self.tile_rows) * ceil_divide(self.panels.size, self.tile_columns)
        bursts = tiles * ceil_divide(self.depths.size // self.unit.group, self._fetch_interval())
        lines = ceil_divide(self.depths.size * self.panels.size * self.operands.source_bytes, CACHE_LINE)
        return min(ceil_divide(lines, bursts), self.costs.longest_fetch_burst)

    def _fetch_interval(self) -> int:
        unit = self.unit
        step_cycles = cycles_on(unit, self.tile_rows, self.tile_columns, unit.terms)
        return math.ceil(self.costs.fetch_interval_cycles / step_cycles) * (unit.terms // unit.group)

    def _emit_share(self, scope: Scope, number: Value) -> None:
        builder = scope.builder
        place, columns, strips, (first, stop) = self._share(scope, number)
        with builder.loop(first, stop, runs=True) as depth:
            terms = self.depths.span(scope, depth)
            if self.fetches:
                self._fetch = self._start_fetching(scope, number, depth, depth.eq(stop - 1))
            rhs = self.operands.rhs_block(scope, place, terms, columns)
            if self.use.flips_sign:
                self._find_excess(scope, rhs, columns, terms)
            with builder.loop(*strips, runs=True) as strip:
                rows = self.strips.span(scope, strip)
                sums = self._strip_of_sums(scope, place, rows, columns, strip - strips[0])
                with self._if_kept(scope, place, rows, columns):
                    lhs = self.operands.lhs_block(scope, place, rows, terms)
                    self._multiply(scope, lhs, rhs, sums, rows, columns, terms, (depth > first).convert(I32))
                if isinstance(self.sums, Staged):
                    with builder.if_(depth.eq(stop - 1)):
                        self.sums.loops.emit(scope, {**rows.box, **columns.box}, place)

    def _if_kept(self, scope: Scope, place: Place, rows: Span, columns: Span) -> AbstractContextManager[None]:
        """The code built inside is skipped if the epilogue would throw all of a strip's sums away."""
        if self._mask is None:
            return nullcontext()
        at, box = compose(self.operands.at, place), {**rows.box, **columns.box}
        return scope.builder.if_(self._mask.keeps_any(scope, at, box, self.panels.granules))

    def _multiply(
        self,
        scope: Scope,
        lhs: Value,
        rhs: Value,
        sums: Value,
        rows: Span,
        columns: Span,
        terms: Span,
        accumulate: Value,
    ) -> None:
        """Multiply a strip by a panel."""
        builder, operands, group = scope.builder, self.operands, self.unit.group
        with builder.flushing_subnormals(self._flushes()):
            for first, width, tiles in runs_of_tiles(self.panels, self.tile_columns, columns):
                builder.call(
                    builder.module.once(microkernel, self._form(width)),
                    *(lhs, operands.lhs.row_stride // group),
                    *self._tiles_from(rhs, first),
                    *(builder.offset(sums, first, self.type), self.sums.row_stride),
                    *(rows.size, tiles, terms.size // group, accumulate),
                    builder.offset(scope.pointers[self.excess], first, self.type) if self.excess.size else 0,
                    self._fetch,
                    *operands.lhs_tables(scope),
                )

    def _flushes(self) -> bool:
        """Whether the thread flushes subnormals. Switching would take as long as a tiny matrix does."""
        is_brief = self.m * self.n * self.k < self.costs.fewest_flushed_terms
        may_flush = self.type.is_float and not self.problem.keeps_subnormals
        return may_flush and self.unit.keeps_subnormals and not is_brief

    def _form(self, width: int) -> TileForm:
        operands = self.operands
        steps = operands.lhs.column_stride, operands.rhs.row_stride, operands.fragment_pitch
        interval = self._fetch_interval() if self.fetches else 0
        return TileForm(self.use, self.type, self.tile_rows, width, *steps, interval)

    def _tiles_from(self, rhs: Value, column: Value | int) -> tuple[Value, int]:
        """Where a panel's tile at this column is, and the distance to the next."""
        pitch = self.operands.rhs.column_stride
        return rhs.builder.offset(rhs, column * pitch, self.operands.cell), self.tile_columns * pitch

    def _find_excess(self, scope: Scope, rhs: Value, columns: Span, terms: Span) -> None:
        """Multiply a row of flipped zeros by a panel."""
        builder, group = scope.builder, self.unit.group
        zeros = builder.local(U8, group)
        builder.store(builder.constant(FLIPPED_ZERO, U8.with_lanes(group)), zeros)
        use = self.use._replace(flips_sign=False)
        for first, width, tiles in runs_of_tiles(self.panels, self.tile_columns, columns):
            form = self._form(width)._replace(use=use, height=self.unit.rows, lhs_step=0, fetch_interval=0)
            builder.call(
                builder.module.once(microkernel, form),
                *(zeros, 0),
                *self._tiles_from(rhs, first),
                *(builder.offset(scope.pointers[self.excess], first, self.type), 0),
                *(1, tiles, terms.size // group, 0, 0, 0),
            )
