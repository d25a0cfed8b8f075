"""The schedule of matrix products and of convolutions as implicit products, on any matrix unit.

A task packs a block of the right operand into L2, then walks strips of rows: it packs the strip of the
left operand, multiplies tile by tile, and runs the epilogue while the strip's sums are in cache. An operand
or result that already lies well in memory is used where it is.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from codegen.ir import I32, U8, Value
from codegen.simd.fetching import CACHE_LINE
from codegen.simd.in_place.schedule import runs_in_place, schedule_in_place
from codegen.simd.loops import Blocking, MovingView, Span, share
from codegen.simd.map import MapLoops
from codegen.simd.microkernel import TileForm, choose_tile, microkernel, odd_pitch
from codegen.simd.product_operands import FLIPPED_ZERO, InPlace, Operands, Staged, as_matrix, packed_rhs
from codegen.simd.reduce import schedule_reduce, split_product
from codegen.simd.register_tiles import unit_ready
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, splits_for, tasks_for
from codegen.simd.thin_product import is_thin, schedule_thin_product
from codegen.simd.unit_choice import choose_unit, cycles_on
from codegen.targets.target import Target
from codegen.targets.units import UnitUse
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Read, scratch_for
from codegen.tensor.index import Axis, Place, by_stride, delinearize, flatten, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Product
from codegen.tensor.scope import Scope


class _Share(NamedTuple):
    """A panel by a group of strips, for one split of the depth and one batch position."""

    place: Place
    columns: Span
    strips: tuple[Value, Value]
    depths: tuple[Value, Value]


class ProductScheduler:
    """A product in blocks: `m` rows in `strips`, by `n` columns in `panels`, over `k` terms in `depths`."""

    def __init__(self, problem: Product, use: UnitUse, target: Target, fixed: Collection[Axis] = ()) -> None:
        self.target = target
        self.costs = target.costs.simd
        self.use = use
        self.unit = use.unit
        self.operands = Operands(problem, use, target, fixed)
        self.problem = self.operands.problem
        self.type = problem.total.type
        self.m, self.n, self.k = self._sizes()
        self.term_bytes = self.problem.rhs.type.element_bytes
        self.work = volume(problem.batch) * self._cycles() * self.costs.multiply_adds_per_cycle
        self.fetches = self._waits_for_memory()
        self._fetch: Value | int = 0
        """The record of the fetch in progress, in the code being built."""
        self._choose_blocks()
        self._choose_shares()
        self.preparation = SimdSchedule()
        if self._repacks_lhs():
            self.preparation = self.operands.pack_whole_lhs(self.tile_rows if self.unit.tiles else 0)
            self._choose_shares()
        first, self.split, self.combination = split_product(problem, self.splits, target)
        self.operands.choose_blocks(
            self.strips, self.depths, self.panels, (self.tile_rows, self.tile_columns)
        )
        self.sums = self._sums_in_place(first) or self._staged_sums(first)
        self.excess = scratch_for(self.type, self.panels.size if use.flips_sign else 0)
        """For each column of a panel, what flipping the left operand's sign adds to its sums."""
        self.private = [*self.operands.scratch]
        if use.flips_sign:
            self.private.append(self.excess)
        if isinstance(self.sums, Staged):
            self.private.append(self.sums.view.scratch)

    def _sizes(self) -> list[int]:
        """The rows, columns and terms of one matrix, for which blocks are chosen."""
        return list(map(volume, (self.problem.rows, self.problem.columns, self.problem.reduced)))

    def _cycles(self) -> float:
        """About how long one matrix takes, be it to multiply or to pass through the cache."""
        m, n, k = self.m, self.n, self.k
        moved_bytes = (m + n) * k * self.term_bytes + m * n * self.type.element_bytes
        moving = (
            moved_bytes / max(self.target.vector_bytes, self.type.element_bytes) * self.costs.l2_vector_cycles
        )
        return max(cycles_on(self.unit, m, n, k), moving)

    def _waits_for_memory(self) -> bool:
        """Whether the right operand is large, and each of its lines so little work that fetching counts."""
        source, costs = self.operands.rhs_source, self.costs
        if source is None or (self.operands.rhs_in_place and not self.operands.prepacked):
            return False
        byte_count = self.n * self.k * self.operands.source_bytes
        line_cycles = cycles_on(self.unit, self.m, self.n, self.k) * CACHE_LINE / byte_count
        is_large = byte_count * costs.blocks_in_l2 > self.target.l2_bytes
        return is_large and line_cycles < costs.most_fetched_line_cycles

    # Blocks

    def _choose_blocks(self) -> None:
        problem, costs, unit = self.problem, self.costs, self.unit
        depth_bytes = (2 if self.operands.lhs_in_place else 1) * costs.depth_bytes
        source = self.operands.rhs_source
        if self.fetches and source and source.column_stride == 1 and not unit.tiles:
            # Shallow blocks are wide, and so are long runs of memory. Each costs a pass over the sums.
            depth_bytes = min(
                depth_bytes, max(costs.shallowest_fetched_cells, self.m) * self.term_bytes * unit.group
            )
        deepest = int(depth_bytes // self.term_bytes * costs.depth_slack)
        granule = round_up(costs.depth_granule * unit.group, unit.terms)
        self.depths = Blocking(problem.reduced, deepest, {problem.reduced[-1]: granule})
        self.splits = splits_for(self.work, volume(problem.axes), self.depths.count, self.target)
        is_deep = self.depths.size * self.term_bytes > costs.shallow_block_bytes and len(problem.rows) == 1
        strip_rows = round_up(costs.strip_rows, 2 * unit.rows)
        highest = strip_rows * (1 if is_deep else 2)
        self.strips = Blocking(problem.rows, highest, {problem.rows[-1]: strip_rows})
        strips = [(self.strips.pieces - 1, self.strips.size), (1, self.strips.last_size)]
        self.tile_rows, self.tile_columns = choose_tile(strips, self.n, unit, self.target)

    def _panels(self, width: int) -> Blocking:
        """Panels of about this width. Those of an operand that was packed before must begin at a fragment."""
        first, *inner = columns = self.problem.columns
        steps = {columns[-1]: self.tile_columns}
        if self.operands.prepacked and inner and inner[-1].extent % self.unit.columns:
            steps = {first: self.unit.columns // math.gcd(self.unit.columns, volume(inner))}
        return Blocking(columns, width, steps)

    def _choose_shares(self) -> None:
        """Choose the share of the work: a panel by a group of strips, for one split and batch position."""
        problem, costs = self.problem, self.costs
        block_bytes = self.target.l2_bytes // (
            costs.fetched_blocks_in_l2 if self.fetches else costs.blocks_in_l2
        )
        widest = max(self.tile_columns, block_bytes // (self.depths.size * self.term_bytes))
        self.tasks = tasks_for(self.work / costs.multiply_adds_per_cycle, self.target)
        threads = min(self.tasks, self.target.thread_count)

        def panels(count: int) -> Blocking:
            return self._panels(min(widest, round_up(ceil_divide(self.n, count), self.tile_columns)))

        panel_counts = {ceil_divide(self.n, widest) + extra for extra in (0, 1, threads - 1, 2 * threads - 1)}
        if self.fetches and self.depths.count == 1:
            panel_counts |= {round_up(count, threads) * factor for count in panel_counts for factor in (1, 2)}
        group_counts = {1, threads, 2 * threads, costs.units_per_thread * threads}
        options = itertools.product(map(panels, panel_counts), group_counts)
        self.panels, groups = min(options, key=lambda option: self._estimate(option[0], option[1], threads))
        if self.depths.count > 1:
            # The sums of a whole group wait in scratch between the blocks of the depth.
            fewest = ceil_divide(self.m * self.panels.size * self.type.element_bytes, self.target.l2_bytes)
            groups = round_up(fewest, groups)
        self.groups = min(groups, self.strips.count)
        self.shares = self.splits * volume(problem.batch) * self.panels.count * self.groups
        self.tasks = min(self.tasks, self.shares)

    def _repacks_lhs(self) -> bool:
        """Whether many panels would each pack the left operand, all of which would stay in the cache."""
        costs = self.costs
        byte_count = volume(self.problem.batch) * self.m * self.k * self.term_bytes
        is_repeated = not self.operands.lhs_in_place and self.panels.count > costs.most_lhs_packings
        return is_repeated and byte_count * costs.blocks_in_l2 <= self.target.l2_bytes

    def _estimate(self, panels: Blocking, groups: int, threads: int) -> float:
        """The time until all threads finish, in multiply-adds of vectors' lanes per cell of the sum."""
        costs, operands, unit = self.costs, self.operands, self.unit
        groups = min(groups, self.strips.count)
        rows = min(self.m, ceil_divide(self.strips.count, groups) * self.strips.size)
        lhs_cost = costs.in_place_cost if operands.lhs_in_place else costs.packing_cost
        rhs_cost = costs.in_place_cost if operands.rhs_in_place else costs.packing_cost
        plain_speed = costs.multiply_adds_per_cycle * self.target.lanes(operands.cell.element_bytes)
        multiplying = rows * panels.size * min(1, plain_speed * unit.group / unit.speed)
        each = multiplying + lhs_cost * rows + rhs_cost * panels.size
        shares = self.splits * volume(self.problem.batch) * panels.count * groups
        first_fetch = costs.fetching_cost * panels.size if self.fetches and self.depths.count == 1 else 0
        return first_fetch + each * (
            ceil_divide(shares, threads) + (costs.late_thread_units if threads > 1 else 0)
        )

    # The sums

    def _sums_in_place(self, product: Product) -> InPlace | None:
        store, *others = product.stores
        if others or store.value is not product.total or self.unit.tiles:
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
        following = self._share(
            scope, builder.minimum(number + is_last.convert(number.type), self.shares - 1)
        )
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
            self._fetch = (
                self._start_fetching(scope, number, depth, depth.eq(stop - 1)) if self.fetches else 0
            )
            rhs = self.operands.rhs_block(scope, place, terms, columns)
            if self.use.flips_sign:
                self._find_excess(scope, rhs, columns, terms)
            with builder.loop(*strips, runs=True) as strip:
                rows = self.strips.span(scope, strip)
                lhs = self.operands.lhs_block(scope, place, rows, terms)
                sums = self._strip_of_sums(scope, place, rows, columns, strip - strips[0])
                self._multiply(scope, lhs, rhs, sums, rows, columns, terms, (depth > first).convert(I32))
                if isinstance(self.sums, Staged):
                    with builder.if_(depth.eq(stop - 1)):
                        self.sums.loops.emit(scope, {**rows.box, **columns.box}, place)

    def _runs_of_tiles(self, columns: Span) -> Iterator[tuple[Value | int, int, Value | int]]:
        """Yield, in a branch each, the first column, width and count of whole tiles, and of a last one."""
        builder = columns.size.builder
        whole = self.tile_columns
        if self.panels.size >= whole:
            with builder.if_(columns.size >= whole):
                yield 0, whole, columns.size // whole
        for rest in sorted({self.panels.size % whole, self.panels.last_size % whole} - {0}):
            with builder.if_((columns.size % whole).eq(rest)):
                yield columns.size - rest, rest, 1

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
        may_flush = self.type.is_float and self.unit.keeps_subnormals and not self.problem.keeps_subnormals
        with builder.flushing_subnormals() if may_flush else contextlib.nullcontext():
            for first, width, tiles in self._runs_of_tiles(columns):
                builder.call(
                    builder.module.once(microkernel, self._form(width)),
                    *(lhs, operands.lhs.row_stride // group),
                    *self._tiles_from(rhs, first),
                    *(builder.offset(sums, first, self.type), self.sums.row_stride),
                    *(rows.size, tiles, terms.size // group, accumulate),
                    builder.offset(scope.pointers[self.excess], first, self.type) if self.excess.size else 0,
                    self._fetch,
                )

    def _form(self, width: int) -> TileForm:
        operands = self.operands
        steps = operands.lhs.column_stride, operands.rhs.row_stride, operands.fragment_pitch
        return TileForm(
            self.use, self.type, self.tile_rows, width, *steps, self._fetch_interval() if self.fetches else 0
        )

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
        for first, width, tiles in self._runs_of_tiles(columns):
            form = self._form(width)._replace(use=use, height=self.unit.rows, lhs_step=0, fetch_interval=0)
            builder.call(
                builder.module.once(microkernel, form),
                *(zeros, 0),
                *self._tiles_from(rhs, first),
                *(builder.offset(scope.pointers[self.excess], first, self.type), 0),
                *(1, tiles, terms.size // group, 0, 0, 0),
            )


def suits_tiles(rows: int, columns: int, depth: int, target: Target) -> bool:
    """Whether a product is neither a vector's nor tiny. Those are reductions, which read in place."""
    costs = target.costs.simd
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


def unit_for(problem: Product, target: Target) -> UnitUse:
    """The fastest unit for a product."""
    rows, columns, terms = map(volume, (problem.rows, problem.columns, problem.reduced))
    runs = [terms]
    if len(problem.reduced) > 1 and not packed_rhs(problem):
        indices = Body(values=[problem.lhs, problem.rhs]).indices({})
        runs = [axis.extent for axis in simplify_axes([problem.reduced], indices)[0][0]]
    return choose_unit(
        rows, columns, runs, problem.total.type, problem.formats, problem.keeps_subnormals, target
    )


def schedule_product(problem: Product, target: Target) -> SimdSchedule:
    if runs_in_place(problem.total.type, target):
        return schedule_in_place([problem], target)
    for thin in () if packed_rhs(problem) else (problem, problem.transposed()):
        if is_thin(thin, target):
            return schedule_thin_product(thin, target)
    rows, columns, depth = map(volume, (problem.rows, problem.columns, problem.reduced))
    if target.saves_memory or not suits_tiles(rows, columns, depth, target):
        in_memory_order = by_stride(problem.axes, problem.stores[0].offset)
        return schedule_reduce(replace(problem.as_reduction(), axes=in_memory_order), target)
    if not packed_rhs(problem):
        problem = _oriented(problem, target)
    return ProductScheduler(problem, unit_for(problem, target), target).schedule()
