"""The schedule of products with a few rows, which are bound by reading their large right operand.

That operand is read once, in about the order in which it lies, and is decoded in registers. A first sweep
packs the rows. In the second, each task takes a panel of columns through a part of the terms, a block at a
time, and adds each block's sums to scratch. The last sweep joins the parts and runs the epilogue.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

from codegen.ir import U8, U32, Value
from codegen.math import narrow_floats
from codegen.simd import flushing
from codegen.simd.loops import AxisLoop, Box, Point, block_loops, nest, share, walk
from codegen.simd.map import schedule_stores
from codegen.simd.microkernel import CACHE_LINE, odd_pitch
from codegen.simd.product_operands import FLIPPED_ZERO
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, parts_for, tasks_for
from codegen.simd.thin_stream import Side, Stream, stream_of
from codegen.simd.thin_tile import ThinTile, cells_across, cells_along
from codegen.targets.target import Target
from codegen.targets.units import UnitUse, uses_of
from codegen.tensor import factors
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Apply, Expression, Read, scratch_for, zero
from codegen.tensor.index import (
    ZERO,
    Axis,
    Index,
    Place,
    by_stride,
    compose,
    delinearize,
    flatten,
    lane_axis,
    volume,
)
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import MOST_RUNNING_TERMS, Product, Reduce, Store, add
from codegen.tensor.scope import Scope
from codegen.tensor.totals import Variables

_NO_BODY = Body()
"""No choice is left in a stream, so there is nothing to cut its loops at."""


def _uses(problem: Product, target: Target) -> list[UnitUse]:
    sums = factors.sums_name(problem.total.type)
    return uses_of(target.matrix_units, sums, problem.formats, problem.keeps_subnormals)


def _most_rows(problem: Product, stream: Stream, target: Target) -> int:
    """With more rows it is better to pack the operand once than to decode it for each group of them."""
    costs = target.costs.simd
    if any(use.unit.tiles or not stream.is_along_terms for use in _uses(problem, target)):
        return costs.most_thin_rows_beside_units
    is_costly = Body(values=[problem.rhs]).cost({}) > costs.costly_decoding
    return costs.most_costly_thin_rows if is_costly else target.vector_registers


def is_thin(problem: Product, target: Target) -> bool:
    """Whether the rows are so few that streaming the right operand beats both tiles and a reduction."""
    costs = target.costs.simd
    lanes = target.lanes(problem.total.type.element_bytes)
    rows, columns, depth = map(volume, (problem.rows, problem.columns, problem.reduced))
    if lanes == 1 or target.saves_memory or rows > min(target.vector_registers, columns):
        return False
    if depth < costs.thin_terms_per_row * (rows + 1) or depth * columns < costs.smallest_thin_operand:
        return False
    stream = stream_of(problem)
    if stream is None or volume(stream.along.axes) < lanes or rows > _most_rows(problem, stream, target):
        return False
    is_plain = isinstance(problem.rhs, Read) and problem.rhs.type is problem.total.type
    if rows == 1 or stream.is_along_terms or not is_plain:
        return True
    # Tiles use such an operand in place too, which is quicker while it stays in the cache.
    return depth * columns * stream.bytes_per_element >= target.l2_bytes // costs.blocks_in_l2


def _vector_loop(side: Side, offset: Index, lanes: int, vectors: int) -> AxisLoop:
    """A loop over so many vectors of the innermost axis, or of the last two if that one fills none."""
    *outer, last = side.axes
    if outer and last.extent < lanes and offset.stride(outer[-1]) == last.extent:
        step = min(outer[-1].extent, vectors * lanes // last.extent)
        return AxisLoop(outer[-1], step, is_vector=True, inner=[last])
    return AxisLoop(last, min(last.extent, vectors * lanes), is_vector=True)


def _steps(point: Point, loop: AxisLoop) -> list[Place]:
    """The positions in one trip of a loop that is no vector loop, to be substituted into its point."""
    offset = point.offsets[loop.axis]
    return [{offset: ZERO + number} for number in range(offset.extent)]


class _ThinScheduler:
    """Tiles of `height` rows, by `width` vectors of columns or, if vectors run along terms, columns."""

    def __init__(self, problem: Product, stream: Stream, target: Target) -> None:
        self.problem = problem
        self.stream = stream
        self.target = target
        self.costs = target.costs.simd
        self.type = problem.total.type
        self.lanes = target.lanes(self.type.element_bytes)
        self.row = Axis(volume(problem.rows))
        self.is_computed = flushing.computes_on_floats(Body(values=[problem.rhs]), target)
        self.use = self._choose_use()
        self.group = self.use.unit.group if self.use else 1
        if self._splits_words():
            self.stream = stream.in_pairs()
        self.lhs, self.rhs, self.flushes = self._factors()
        self.height, self.width = self._choose_tile()
        self._choose_loops()
        self._choose_blocks()
        self._lay_out_scratch()

    def _choose_use(self) -> UnitUse | None:
        """The fastest unit that works lane by lane. Computed floats would have to be narrowed for one."""
        if self.is_computed and self.type.is_float:
            return None
        uses = _uses(self.problem, self.target)
        fitting = [use for use in uses if use.unit.is_lanewise and use.unit.columns == self.lanes]
        return max(fitting, key=lambda use: use.unit.speed, default=None)

    def _splits_words(self) -> bool:
        """Whether to load bfloats two to a word. Each then widens in one instruction, rather than two."""
        columns = self.stream.columns
        if self.use or self.stream.is_along_terms or columns.phases or self.target.byte_order != "little":
            return False
        is_plain = self.problem.formats[1] == "bf16" and isinstance(self.problem.rhs, Read)
        length = columns.axes[-1].extent
        return is_plain and length % 2 == 0 and length >= 2 * self.lanes

    def _factors(self) -> tuple[Expression, Expression, bool]:
        """Both operands as they are multiplied, and whether the thread flushes subnormals meanwhile."""
        problem = self.problem
        if self.use:
            lhs, rhs = (
                factors.widened(operand, given, factors.held_as(taken, self.type))
                for operand, given, taken in zip(
                    (problem.lhs, problem.rhs), problem.formats, self.use.formats, strict=True
                )
            )
            if self.use.flips_sign:
                lhs = Apply(lhs.type, lambda _, codes: codes[0] ^ FLIPPED_ZERO, [lhs])
            return lhs, rhs, False
        wide = problem.widened()
        may_flush = not problem.keeps_subnormals and flushing.is_at_risk(self.type, self.target)
        if not self.is_computed:
            return wide.lhs, wide.rhs, may_flush
        rhs = Apply(self.type, lambda _, values: narrow_floats.as_factor(*values), [wide.rhs], cost=0)
        if not may_flush:
            return wide.lhs, rhs, False
        # Quantised weights are subnormal only if their scales are, which does not repay a test of each.
        is_quantised = self.stream.bytes_per_element <= 1
        return flushing.flushed(wide.lhs), rhs if is_quantised else flushing.flushed(rhs), False

    # Blocks

    def _choose_tile(self) -> tuple[int, int]:
        """The tile that takes the fewest instructions. Each group of rows decodes the operand anew."""
        costs, stream, rows = self.costs, self.stream, self.row.extent
        decoding = min(Body(values=[self.rhs]).cost({}) - 1, costs.most_thin_decoding)
        registers = self.target.vector_registers - costs.spare_thin_registers
        extra_rows = 2 if self.use and self.use.flips_sign else 1
        phases = volume(stream.columns.phases)
        tiles = {}
        for width in range(min(costs.most_tile_vectors, self.lanes), 0, -1):
            if stream.is_along_terms or width.bit_count() == 1:
                groups = ceil_divide(rows, max(1, registers // (width * phases) - extra_rows))
                loads = (rows + groups * costs.thin_trip_cost) / (width * phases)
                tiles[ceil_divide(rows, groups), width] = groups * decoding + loads
        return min(tiles, key=tiles.__getitem__)

    def _choose_loops(self) -> None:
        stream = self.stream
        columns, terms = stream.columns, stream.terms
        if stream.is_along_terms:
            lanes = self.lanes * self.group
            in_line = CACHE_LINE // (lanes * stream.step_bytes)
            vectors = max(1, min(in_line, self.costs.most_tile_vectors // volume(terms.phases)))
            column_loop = AxisLoop(columns.axes[-1], min(self.width, columns.axes[-1].extent))
            term_loop = _vector_loop(terms, stream.offset, lanes, vectors)
        else:
            column_loop = _vector_loop(columns, stream.offset, self.lanes, self.width)
            term_loop = AxisLoop(terms.axes[-1], min(self.group, terms.axes[-1].extent))
        self.column_loops = nest(columns.axes, column_loop)
        self.term_loops = nest(terms.axes, term_loop)

    def _choose_blocks(self) -> None:
        """Cut the terms into `blocks` and those into `parts`, and the columns into `panels`."""
        costs, stream, rows = self.costs, self.stream, self.row.extent
        columns, terms = volume(stream.columns.axes), volume(stream.terms.axes)
        batch, phases = volume(self.problem.batch), volume(stream.terms.phases)
        element_bytes = stream.step_bytes
        vectors = batch * stream.columns.size * stream.terms.size / self.lanes
        self.work = vectors * (rows / self.group + costs.thin_vector_work)
        wanted = ceil_divide(parts_for(self.work, self.target), batch)
        if stream.is_along_terms:
            widest, narrowest = columns, self.width
            in_cache = self.target.l1_bytes // (2 * rows * phases * self.lhs.type.element_bytes)
            depth = min(
                max(in_cache, costs.fewest_thin_vectors * self.lanes),
                MOST_RUNNING_TERMS * self.lanes // phases,
            )
        else:
            widest, narrowest = costs.widest_thin_panel, costs.shortest_thin_run // element_bytes
            run = min(columns, widest) * element_bytes
            streams = min(costs.most_thin_streams, costs.thin_streams_per_row * rows)
            depth = max(costs.fewest_thin_streams, streams, costs.thin_prefetch_bytes // run)
            depth = min(depth, MOST_RUNNING_TERMS // phases)
        self.blocks = block_loops(self.term_loops, depth)
        most_parts = min(self.blocks.count, terms // (costs.fewest_part_trips * rows))
        parts = min(most_parts, wanted // max(1, columns // max(narrowest, 1)))
        self.part = Axis(max(1, parts, ceil_divide(self.blocks.count, MOST_RUNNING_TERMS)))
        panels = max(ceil_divide(columns, widest), ceil_divide(wanted, self.part.extent))
        self.panels = block_loops(self.column_loops, ceil_divide(columns, 1 << (panels - 1).bit_length()))
        self.units = batch * self.part.extent * self.panels.count
        self.tasks = min(self.units, tasks_for(self.work, self.target))

    def _lay_out_scratch(self) -> None:
        problem, stream = self.problem, self.stream
        rows = volume([*problem.batch, self.row])
        self.packed_pitch = odd_pitch(stream.terms.size, CACHE_LINE // self.lhs.type.element_bytes)
        self.sums_pitch = odd_pitch(stream.columns.size, CACHE_LINE // self.type.element_bytes)
        self.packed = scratch_for(self.lhs.type, rows * self.packed_pitch)
        self.sums = scratch_for(self.type, self.part.extent * rows * self.sums_pitch)

    def _packed_offset(self, rows: Sequence[Axis]) -> Index:
        return flatten([*self.problem.batch, *rows]) * self.packed_pitch + self.stream.terms.position

    def _sums_offset(self, rows: Sequence[Axis]) -> Index:
        row = flatten([self.part, *self.problem.batch, *rows])
        return row * self.sums_pitch + self.stream.columns.position

    # The sweeps

    def schedule(self) -> SimdSchedule:
        unit = self.use.unit if self.use else None
        products = SimdSchedule([TaskSweep(self.tasks, self._emit)], unit=unit)
        return in_sequence(self._packing(), products, self._epilogue())

    def _packing(self) -> SimdSchedule:
        problem = self.problem
        offset = self._packed_offset(problem.rows).substitute(self.stream.terms.original)
        axes = [*problem.batch, *problem.rows, *problem.reduced]
        return schedule_stores(
            axes, [Store(self.packed, offset, self.lhs)], self.target, [self.packed, self.sums]
        )

    def _epilogue(self) -> SimdSchedule:
        problem = self.problem
        sums = Read(self.sums, self._sums_offset(problem.rows).substitute(self.stream.columns.original))
        axes = by_stride(problem.axes, problem.stores[0].offset)
        if self.part.extent == 1:
            problem.total.define(sums)
            return schedule_stores(axes, problem.stores, self.target)
        joining = Reduce(
            axes=axes,
            reduced=[self.part],
            inputs=[sums],
            initial=[zero(self.type)],
            accumulate=add,
            combine=add,
            totals=[problem.total],
            stores=problem.stores,
        )
        return schedule_reduce(joining, self.target)

    def _emit(self, scope: Scope, task: Value) -> None:
        builder = scope.builder
        outer = [*self.problem.batch, self.part]
        row_loop = AxisLoop(self.row, self.height)
        mode = builder.flushing_subnormals() if self.flushes else contextlib.nullcontext()
        with mode, builder.loop(*share(scope, task, self.tasks, self.units), runs=True) as unit:
            extents = [*(axis.extent for axis in outer), self.panels.count]
            *position, panel = delinearize(scope.bind(unit, self.units), extents)
            at = dict(zip(outer, position, strict=True))
            columns = self.panels.box(scope, scope.value(panel))
            first, stop = share(scope, scope.value(position[-1]), self.part.extent, self.blocks.count)
            with builder.loop(first, stop, runs=True) as block:
                terms = self.blocks.box(scope, block)
                for column in walk(scope, self.column_loops, _NO_BODY, at, columns, unroll=False):
                    for row in walk(scope, [row_loop], _NO_BODY, column.at, unroll=False):
                        corner = replace(column, at=row.at)
                        self._tile(scope, corner, _steps(row, row_loop), terms, block > first)

    # One tile

    def _tile(self, scope: Scope, corner: Point, rows: Sequence[Place], terms: Box, is_later: Value) -> None:
        """Sum a block of terms, and put the sums in scratch, or add them there if it `is_later`."""
        stream = self.stream
        steps = _steps(corner, self.column_loops[-1]) if stream.is_along_terms else [{}]
        columns = [{**phase, **step} for phase in stream.columns.phase_places for step in steps]
        width = len(columns) * ceil_divide(corner.lanes, self.lanes)
        tile = ThinTile(scope.builder, self.type.with_lanes(self.lanes), self.use, len(rows), width)
        for point in walk(scope, self.term_loops, _NO_BODY, corner.at, terms, unroll=False):
            if stream.is_along_terms:
                self._step_along_terms(scope, tile, point, rows, columns)
            else:
                self._step_across_columns(scope, tile, replace(point, lanes=corner.lanes), rows, columns)
        length = len(steps) * corner.lanes
        offset = self._sums_offset([self.row]).substitute(corner.at)
        starts = [{**row, **phase, **steps[0]} for row in rows for phase in stream.columns.phase_places]
        vectors = list(itertools.chain(*tile.rows()))
        if stream.is_along_terms:
            runs = lane_ops.sum_runs(vectors, length)
        else:
            per_run = ceil_divide(length, self.lanes)
            runs = [
                lane_ops.join(vectors[first : first + per_run], length)
                for first in range(0, len(vectors), per_run)
            ]
        first_lane = {lane_axis(corner.lanes): ZERO}
        addresses = [scope.address(self.sums, offset, {**start, **first_lane}) for start in starts]
        self._keep(runs, addresses, is_later)

    def _keep(self, runs: Sequence[Value], addresses: Sequence[Value], is_later: Value) -> None:
        builder = is_later.builder
        totals = Variables(runs)
        if self.blocks.count > self.part.extent:
            with builder.if_(is_later):
                totals.set(builder.load(run.type, x) + run for run, x in zip(runs, addresses, strict=True))
        for total, address in zip(totals.values, addresses, strict=True):
            builder.store(total, address)

    def _right(self, scope: Scope, at: Place, lanes: int) -> Value:
        half = self.stream.half
        if half is None:
            (value,) = scope.evaluate([self.rhs], compose(self.stream.at, at))
            return scope.builder.splat(value, lanes)
        pair, member = divmod(lane_axis(2 * lanes).index, 2)
        both = {**compose(at, {lane_axis(lanes): pair}), half: member}
        (codes,) = scope.evaluate([self.problem.rhs], compose(self.stream.at, both))
        return narrow_floats.bfloat_in(scope.builder.regroup(codes, U32), at[half].constant).convert(
            self.type
        )

    def _left(self, scope: Scope, at: Place, terms: int) -> Value:
        """So many packed terms of a row, from the one at a place."""
        address = scope.address(self.packed, self._packed_offset([self.row]), at)
        return scope.builder.load(self.lhs.type.with_lanes(terms), address)

    def _step_along_terms(
        self, scope: Scope, tile: ThinTile, point: Point, rows: Sequence[Place], columns: Sequence[Place]
    ) -> None:
        first_lane = {lane_axis(point.lanes): ZERO}
        for column in columns[: len(columns) // volume(self.stream.columns.phases)]:
            self._prefetch(scope, compose(point.at, {**column, **first_lane}), point.lanes)
        size = self.lanes * self.group
        for phase in self.stream.terms.phase_places:
            values = [self._right(scope, compose(point.at, {**phase, **x}), point.lanes) for x in columns]
            pieces = zip(*(cells_along(value, self.group, self.lanes) for value in values), strict=True)
            for start, rights in zip(range(0, point.lanes, size), pieces, strict=True):
                for number, row in enumerate(rows):
                    at = compose(point.at, {**phase, **row, lane_axis(point.lanes): ZERO + start})
                    left = self._left(scope, at, min(size, point.lanes - start))
                    (cells,) = cells_along(left, self.group, self.lanes)
                    tile.add_products(number, cells, rights)
                tile.note_factors(rights)

    def _step_across_columns(
        self, scope: Scope, tile: ThinTile, point: Point, rows: Sequence[Place], columns: Sequence[Place]
    ) -> None:
        terms = _steps(point, self.term_loops[-1])
        for term in terms:
            self._prefetch(scope, compose(point.at, {**term, lane_axis(point.lanes): ZERO}), point.lanes)
        for phase in self.stream.terms.phase_places:
            rights = []
            for column in columns:
                places = [compose(point.at, {**phase, **column, **term}) for term in terms]
                values = [self._right(scope, place, point.lanes) for place in places]
                rights += cells_across(values, self.group, self.lanes)
            for number, row in enumerate(rows):
                left = self._left(scope, compose(point.at, {**phase, **row, **terms[0]}), len(terms))
                (cell,) = cells_along(left, self.group, 1)
                tile.add_products(number, cell, rights)
            tile.note_factors(rights)

    def _prefetch(self, scope: Scope, at: Place, count: int) -> None:
        """Fetch what lies as far beyond so many elements as the next block, or the next few tiles, do."""
        stream = self.stream
        if stream.is_along_terms:
            loop = self.column_loops[-1]
            tiles = ceil_divide(
                self.costs.thin_prefetch_bytes, loop.step * self.blocks.size * stream.step_bytes
            )
            axis, distance = loop.axis, tiles * loop.step
        else:
            axis, distance = self.blocks.split, self.blocks.length
        ahead = stream.offset + distance * (stream.offset.stride(axis) or 0)
        address = scope.address(stream.buffer, ahead, at)
        for start in range(0, count * stream.step_bytes, CACHE_LINE):
            scope.builder.prefetch(address, start, U8)


def schedule_thin_product(problem: Product, target: Target) -> SimdSchedule:
    """The schedule of a product that `is_thin`."""
    stream = stream_of(problem)
    assert stream
    return _ThinScheduler(problem, stream, target).schedule()
