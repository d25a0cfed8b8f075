"""The schedule of ragged products, whose work follows the rows or terms that each group really has.

A piece of work is a block: a band of rows by a panel of columns. Its operands are packed and multiplied as
any product's are, and the epilogue runs once the block has all its terms.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from codegen.ir import I32, Value, Variable
from codegen.simd.loops import Blocking, MovingView, Span
from codegen.simd.map import MapLoops
from codegen.simd.products.microkernel import choose_tile, odd_pitch
from codegen.simd.products.operands import InPlace, Staged
from codegen.simd.products.ragged.bands import Band, Bands
from codegen.simd.products.ragged.thin import schedule_thin_groups
from codegen.simd.products.register_tiles import unit_ready
from codegen.simd.products.tiled import ProductScheduler
from codegen.simd.products.unit_choice import choose_unit
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, tasks_for
from codegen.targets.target import Target
from codegen.targets.units import UnitUse
from codegen.tensor.expression import Read, scratch_for, zero
from codegen.tensor.index import Axis, Place, flatten, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Product, RaggedProduct, Store
from codegen.tensor.scope import Scope


class _Runs(Blocking):
    """Runs of at most `size` positions along one axis, which may begin at any multiple of a granule."""

    def __init__(self, axis: Axis, size: int, granule: int) -> None:
        super().__init__([axis], size)
        self.size = min(size, axis.extent)
        self.last_size = 1
        self.granule = granule

    @property
    def granules(self) -> dict[Axis, int]:
        return {self.split: self.granule}

    def between(self, start: Value, stop: Value) -> Span:
        return Span({self.split: (start, stop)}, start, stop - start)

    def walk(self, start: Value, stop: Value) -> Iterator[Span]:
        """Yield, inside a loop, the runs that cover a range which is not empty."""
        with start.builder.loop(start, stop, self.size, runs=True) as first:
            yield self.between(first, start.builder.minimum(first + self.size, stop))


class _Block(NamedTuple):
    """A band by a panel, while its sums are being made."""

    band: Band
    panel: Value
    columns: Span
    sums: Value
    has_sums: Variable
    """Whether anything is at `sums` yet."""


def _average_sizes(problem: RaggedProduct) -> list[int]:
    """The rows, columns and terms of a group, if all are alike."""
    product, groups = problem.product, problem.groups
    sides = product.rows, product.columns, product.reduced
    return [ceil_divide(volume(axes), groups.axis.extent if groups.ragged in axes else 1) for axes in sides]


class _RaggedScheduler(ProductScheduler):
    """What ragged rows and ragged terms share.

    The groups are the last batch axis of its product, and `m`, `n` and `k` are the sizes of an average one.
    """

    strips: _Runs

    def __init__(self, problem: RaggedProduct, use: UnitUse, target: Target) -> None:
        self.ragged = problem
        self.all_rows = volume(problem.product.rows)
        product = replace(problem.product, batch=[*problem.batch, problem.groups.axis])
        super().__init__(product, use, target, fixed=[*product.batch, *product.rows, problem.groups.ragged])
        self.bands = Bands(problem, self.band_rows, self.costs.packing_cost)
        sums = self.sums
        buffer, offset = (
            (sums.buffer, sums.offset) if isinstance(sums, InPlace) else (sums.view, self._staged)
        )
        self.clearing = self._loops_over_sums([Store(buffer, offset, zero(self.type))])

    def _repacks_lhs(self) -> bool:
        """Packing it whole would do so for every group."""
        return False

    # Blocks

    def _sizes(self) -> list[int]:
        return _average_sizes(self.ragged)

    def _choose_blocks(self) -> None:
        """Tiles suit whole strips, since any group may have far more rows than the average."""
        super()._choose_blocks()
        self.splits = 1
        strip_rows = round_up(self.costs.strip_rows, 2 * self.unit.rows)
        strips = [(1, min(strip_rows, self.all_rows))]
        self.tile_rows, self.tile_columns = choose_tile(strips, self.n, self.unit, self.target)
        self.strip_rows = round_up(strip_rows, self.tile_rows)

    def _choose_shares(self) -> None:
        """Halve bands or panels until blocks fit the cache, and are enough even if one group has all work."""
        costs, target, operands = self.costs, self.target, self.operands
        self.tasks = tasks_for(self.work / costs.multiply_adds_per_cycle, target)
        threads = min(self.tasks, target.thread_count)
        wanted = ceil_divide(
            costs.units_per_thread * threads if threads > 1 else 1, volume(self.ragged.batch)
        )
        lhs_cost = costs.in_place_cost if operands.lhs_in_place else costs.packing_cost
        bands = ceil_divide(self.all_rows, 2 * self.m)
        panels = ceil_divide(self.n * self.depths.size * self.term_bytes, self.block_bytes)
        while True:
            height = self.band_rows = round_up(ceil_divide(self.all_rows, bands), self.strip_rows)
            width = round_up(ceil_divide(self.n, panels), self.tile_columns)
            fits = height * width * self.type.element_bytes <= target.l2_bytes // costs.blocks_in_l2
            is_enough = ceil_divide(self.all_rows, min(height, self.m)) * panels >= wanted
            may_lower, may_narrow = height > self.strip_rows, width > self.tile_columns
            if (fits and is_enough) or not (may_lower or may_narrow):
                break
            # Each band packs the right operand again, and each panel reads the left one again.
            is_high = height > self.m or height * lhs_cost >= width * costs.packing_cost
            if may_lower and (is_high or not may_narrow):
                bands *= 2
            else:
                panels *= 2
        self.panels = self._panels(width)

    def _loops_over_sums(self, stores: list[Store]) -> MapLoops:
        axes = [*self.problem.rows, *self.problem.columns]
        granules = self.strips.granules | self.panels.granules
        return MapLoops(axes, stores, self.target, self.operands.at, granules)

    def _staged_sums(self, product: Product) -> Staged:
        pitch = odd_pitch(self.panels.size, self.target.lanes(self.type.element_bytes))
        height = min(self.band_rows, round_up(self.all_rows, self.tile_rows))
        view = MovingView(scratch_for(self.type, height * pitch))
        self._staged = flatten(self.problem.rows) * pitch + flatten(self.problem.columns)
        product.total.define(Read(view, self._staged))
        return Staged(view, self._loops_over_sums(list(product.stores)), pitch, 1)

    # Code

    def _add_groups(self, scope: Scope, at: Place, block: _Block) -> None:
        """Add the terms of a band's groups to a block."""
        raise NotImplementedError

    def _emit(self, scope: Scope, task: Value) -> None:
        with unit_ready(scope.builder, self.unit):
            for at, band, panel in self.bands.pieces(scope, task, self.tasks, self.panels.count):
                self._emit_block(scope, at, band, panel)

    def _emit_block(self, scope: Scope, at: Place, band: Band, panel: Value) -> None:
        builder = scope.builder
        columns = self.panels.span(scope, panel)
        rows = self.strips.between(band.top, band.bottom)
        at = self.bands.in_group(scope, at, band.groups[0])
        if isinstance(self.sums, InPlace):
            sums = self.operands.block(scope, self.sums, at, rows, columns, self.type)
        else:
            sums = self.sums.view.move(scope, rows.start * self.sums.row_stride + columns.start)
        block = _Block(band, panel, columns, sums, builder.variable(0, I32))
        self._add_groups(scope, at, block)
        box = {**rows.box, **columns.box}
        with builder.if_(block.has_sums.value.eq(0)):
            self.clearing.emit(scope, box, at)
        if isinstance(self.sums, Staged):
            self.sums.loops.emit(scope, box, at)

    def _add_terms(self, scope: Scope, at: Place, block: _Block, packed: Span, used: Span) -> None:
        """Pack some terms of both operands, and add the products of those that are `used` to a block."""
        builder, operands, columns = scope.builder, self.operands, block.columns
        skipped = used.start - packed.start
        rhs = operands.rhs_block(scope, at, packed, columns)
        rhs = builder.offset(rhs, skipped // self.unit.group * operands.rhs.row_stride, operands.cell)
        if self.use.flips_sign:
            self._find_excess(scope, rhs, columns, used)
        for rows in self.strips.walk(block.band.top, block.band.bottom):
            lhs = operands.lhs_block(scope, at, rows, packed)
            lhs = builder.offset(lhs, skipped * operands.lhs.column_stride, self.problem.lhs.type)
            sums = builder.offset(block.sums, (rows.start - block.band.top) * self.sums.row_stride, self.type)
            self._multiply(scope, lhs, rhs, sums, rows, columns, used, block.has_sums.value)
        block.has_sums.set(1)


class _RaggedRows(_RaggedScheduler):
    """A band lies within one group, so a matrix is read only for the rows that it has."""

    def _choose_blocks(self) -> None:
        super()._choose_blocks()
        self.strips = _Runs(self.problem.rows[0], self.strip_rows, 1)

    def _add_groups(self, scope: Scope, at: Place, block: _Block) -> None:
        for in_group in self.bands.holders(scope, at, block.band):
            with scope.builder.loop(0, self.depths.count) as depth:
                terms = self.depths.span(scope, depth)
                self._fetch = self._fetch_following(scope, in_group, block, depth) if self.fetches else 0
                self._add_terms(scope, in_group, block, terms, terms)

    def _fetch_following(self, scope: Scope, at: Place, block: _Block, depth: Value) -> Value:
        """Begin to fetch the next terms, or else the next panel, or else the next group if that has rows."""
        builder, bands = scope.builder, self.bands
        step = (block.panel * self.depths.count + depth + 1) % (self.panels.count * self.depths.count)
        group = scope.value(at[self.ragged.groups.axis])
        start, stop = bands.bounds(scope, bands.in_group(scope, at, group + 1))
        moves_on = step.eq(0) & start.eq(block.band.bottom) & (start < stop)
        at = bands.in_group(scope, at, builder.select(moves_on, group + 1, group))
        terms = self.depths.span(scope, step % self.depths.count)
        columns = self.panels.span(scope, step // self.depths.count)
        return self.operands.start_fetching(scope, at, terms, columns, self._fetch_burst(self.m))


class _RaggedTerms(_RaggedScheduler):
    """Packing takes whole granules around a group's terms, and the microkernel whole instructions."""

    depths: _Runs

    def _waits_for_memory(self) -> bool:
        return False

    def _choose_blocks(self) -> None:
        super()._choose_blocks()
        granule = round_up(self.costs.depth_granule * self.unit.group, self.unit.terms)
        deepest = round_up(
            min(ceil_divide(self.costs.depth_bytes, self.term_bytes), 2 * self.k + granule), granule
        )
        self.strips = _Runs(self.problem.rows[0], self.strip_rows, self.strip_rows)
        self.depths = _Runs(self.problem.reduced[0], deepest, granule)

    def _add_groups(self, scope: Scope, at: Place, block: _Block) -> None:
        builder = scope.builder
        start, stop = self.bands.bounds(scope, at)

        def around(granule: int) -> tuple[Value, Value]:
            end = (stop + (granule - 1)) // granule * granule
            return start // granule * granule, builder.minimum(end, self.depths.split.extent)

        with builder.if_(start < stop):
            first, end = around(self.unit.terms)
            for packed in self.depths.walk(*around(self.depths.granule)):
                used = builder.maximum(packed.start, first), builder.minimum(packed.start + packed.size, end)
                self._add_terms(scope, at, block, packed, self.depths.between(*used))


def schedule_ragged_product(problem: RaggedProduct, target: Target) -> SimdSchedule:
    product, groups = problem.product, problem.groups
    rows, columns, terms = _average_sizes(problem)
    plain = problem.as_reduction()
    if target.saves_memory or volume([*plain.axes, *plain.reduced]) <= target.costs.simd.tiny_product_terms:
        return schedule_reduce(plain, target)
    if thin := schedule_thin_groups(problem, target):
        return thin
    numerics = product.total.type, product.formats, product.keeps_subnormals
    use = choose_unit(rows, columns, [terms], *numerics, target)
    if problem.has_ragged_rows:
        return _RaggedRows(problem, use, target).schedule()
    if use.unit.terms > 1:
        masked = replace(product, lhs=groups.masked(product.lhs), rhs=groups.masked(product.rhs))
        problem = replace(problem, product=masked)
    return _RaggedTerms(problem, use, target).schedule()
