"""The schedule of products with a few rows, which are bound by reading their large right operand.

That operand is read once, in about the order in which it lies, and is decoded in registers. A first sweep
packs the rows. In the second, each task takes a panel of columns through a part of the terms, a block at a
time, and adds each block's sums to scratch. The last sweep joins the parts and runs the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from codegen.ir import U8, U32, Value
from codegen.math import narrow_floats
from codegen.simd.loops import AxisLoop, Box, Point, share, walk
from codegen.simd.map import schedule_stores
from codegen.simd.products.microkernel import CACHE_LINE, odd_pitch
from codegen.simd.products.thin.plan import ThinPlan, unit_uses
from codegen.simd.products.thin.stream import Stream, stream_of
from codegen.simd.products.thin.tile import ThinTile, cells_across, cells_along
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Read, scratch_for, zero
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
from codegen.tensor.problems import Product, Reduce, Store, add
from codegen.tensor.scope import Scope
from codegen.tensor.totals import Variables

_NO_BODY = Body()
"""No choice is left in a stream, so there is nothing to cut its loops at."""


def _is_costly(problem: Product, target: Target) -> bool:
    return Body(values=[problem.rhs]).cost({}) > target.costs.simd.costly_decoding


def _most_rows(problem: Product, stream: Stream, target: Target) -> int:
    """With more rows it is better to pack the operand once than to decode it for each group of them."""
    costs = target.costs.simd
    if any(use.unit.tiles or not stream.is_along_terms for use in unit_uses(problem, target)):
        return costs.most_thin_rows_beside_units
    return costs.most_costly_thin_rows if _is_costly(problem, target) else target.vector_registers


def usable_stream(problem: Product, target: Target) -> Stream | None:
    """The stream of the right operand, if that is long enough for this schedule and the rows few enough."""
    costs = target.costs.simd
    lanes = target.lanes(problem.total.type.element_bytes)
    rows, columns, depth = map(volume, (problem.rows, problem.columns, problem.reduced))
    if lanes == 1 or target.saves_memory or rows > min(target.vector_registers, columns):
        return None
    if depth < costs.thin_terms_per_row * (rows + 1) or depth * columns < costs.smallest_thin_operand:
        return None
    stream = stream_of(problem)
    if stream is None or volume(stream.along.axes) < lanes or rows > _most_rows(problem, stream, target):
        return None
    return stream


def is_thin(problem: Product, target: Target) -> bool:
    """Whether the rows are so few that streaming the right operand beats both tiles and a reduction."""
    costs = target.costs.simd
    lanes = target.lanes(problem.total.type.element_bytes)
    rows, columns, depth = map(volume, (problem.rows, problem.columns, problem.reduced))
    if (stream := usable_stream(problem, target)) is None:
        return False
    if rows > costs.most_plain_thin_rows and not stream.is_along_terms and not _is_costly(problem, target):
        return False
    if not isinstance(problem.rhs, Read) or problem.rhs.type is not problem.total.type:
        return True
    # The other schedules can read an operand that needs no decoding in place too, and start sooner.
    matrices = volume(problem.batch) if rows == 1 and stream.is_along_terms else 1
    is_large = matrices * depth * columns * stream.bytes_per_element >= target.l2_bytes // costs.blocks_in_l2
    if rows == 1 and not is_large:
        return stream.is_along_terms and depth <= costs.most_folded_vectors * lanes
    if rows == 1 and stream.terms.axes[-1].extent % costs.thin_runs:
        return stream.is_along_terms
    return stream.is_along_terms or is_large


def _steps(point: Point, loop: AxisLoop) -> list[Place]:
    """The positions in one trip of a loop that is no vector loop, to be substituted into its point."""
    offset = point.offsets[loop.axis]
    return [{offset: ZERO + number} for number in range(offset.extent)]


class ThinScheduler:
    """Builds a plan's sweeps, around scratch for the `packed` rows and for each part's `sums`."""

    def __init__(self, problem: Product, plan: ThinPlan) -> None:
        self.plan = plan
        self.problem = problem
        self.stream = plan.stream
        self.target = plan.target
        self.row = Axis(volume(problem.rows))
        self.adds_to_sums = plan.blocks.count > plan.part.extent
        self.units = volume([*plan.problem.batch, plan.part]) * plan.panels.count
        self.tasks = min(self.units, tasks_for(plan.work, self.target))
        rows = volume([*self.problem.batch, self.row])
        self.packed_pitch = odd_pitch(self.stream.terms.size, CACHE_LINE // plan.lhs.type.element_bytes)
        self.sums_pitch = odd_pitch(self.stream.columns.size, CACHE_LINE // plan.type.element_bytes)
        self.packed = scratch_for(plan.lhs.type, rows * self.packed_pitch)
        self.sums = scratch_for(plan.type, plan.part.extent * rows * self.sums_pitch)

    def _packed_offset(self, rows: Sequence[Axis]) -> Index:
        return flatten([*self.problem.batch, *rows]) * self.packed_pitch + self.stream.terms.position

    def _sums_offset(self, rows: Sequence[Axis]) -> Index:
        row = flatten([self.plan.part, *self.problem.batch, *rows])
        return row * self.sums_pitch + self.stream.columns.position

    # The sweeps

    def schedule(self) -> SimdSchedule:
        unit = self.plan.use.unit if self.plan.use else None
        products = SimdSchedule([TaskSweep(self.tasks, self._emit)], unit=unit)
        return in_sequence(self._packing(), products, self._epilogue())

    def _packing(self) -> SimdSchedule:
        problem = self.problem
        offset = self._packed_offset(problem.rows).substitute(self.stream.terms.original)
        axes = [*problem.batch, *problem.rows, *problem.reduced]
        store = Store(self.packed, offset, self.plan.lhs)
        return schedule_stores(axes, [store], self.target, [self.packed, self.sums])

    def _epilogue(self) -> SimdSchedule:
        problem = self.problem
        sums = Read(self.sums, self._sums_offset(problem.rows).substitute(self.stream.columns.original))
        axes = by_stride(problem.axes, problem.stores[0].offset)
        if self.plan.part.extent == 1:
            problem.total.define(sums)
            return schedule_stores(axes, problem.stores, self.target)
        joining = Reduce(
            axes=axes,
            reduced=[self.plan.part],
            inputs=[sums],
            initial=[zero(self.plan.type)],
            accumulate=add,
            combine=add,
            totals=[problem.total],
            stores=problem.stores,
        )
        return schedule_reduce(joining, self.target)

    def _emit(self, scope: Scope, task: Value) -> None:
        builder, plan = scope.builder, self.plan
        outer = [*self.problem.batch, plan.part]
        row_loop = AxisLoop(self.row, plan.height)
        mode = builder.flushing_subnormals(plan.thread_flushes)
        with mode, builder.loop(*share(scope, task, self.tasks, self.units), runs=True) as unit:
            extents = [*(axis.extent for axis in outer), plan.panels.count]
            *position, panel = delinearize(scope.bind(unit, self.units), extents)
            at = dict(zip(outer, position, strict=True))
            columns = plan.panels.box(scope, scope.value(panel))
            first, stop = share(scope, scope.value(at[plan.part]), plan.part.extent, plan.blocks.count)
            with builder.loop(first, stop, runs=True) as block:
                terms = plan.blocks.box(scope, block)
                for column in walk(scope, plan.column_loops, _NO_BODY, at, columns, unroll=False):
                    for row in walk(scope, [row_loop], _NO_BODY, column.at, unroll=False):
                        corner = replace(column, at=row.at)
                        self._tile(scope, corner, _steps(row, row_loop), terms, block > first)

    # One tile

    def _tile(self, scope: Scope, corner: Point, rows: Sequence[Place], terms: Box, is_later: Value) -> None:
        """Sum a block of terms, and put the sums in scratch, or add them there if it `is_later`."""
        plan, stream = self.plan, self.stream
        columns = _steps(corner, plan.column_loops[-1]) if stream.is_along_terms else [{}]
        phases = stream.columns.phase_places
        width = len(phases) * len(columns) * ceil_divide(corner.lanes, plan.lanes)
        tile = ThinTile(scope.builder, plan.type.with_lanes(plan.lanes), plan.use, len(rows), width)
        for point in walk(scope, plan.term_loops, _NO_BODY, corner.at, terms, unroll=False):
            if stream.is_along_terms:
                self._step_along_terms(scope, tile, point, rows, columns)
            else:
                self._step_across_columns(scope, tile, replace(point, lanes=corner.lanes), rows)
        runs = tile.folded_runs(len(columns)) if stream.is_along_terms else tile.runs(corner.lanes)
        offset = self._sums_offset([self.row]).substitute(corner.at)
        first = {**columns[0], lane_axis(corner.lanes): ZERO}
        addresses = [scope.address(self.sums, offset, {**first, **x, **y}) for x in rows for y in phases]
        self._keep(runs, addresses, is_later)

    def _keep(self, runs: Sequence[Value], addresses: Sequence[Value], is_later: Value) -> None:
        builder = is_later.builder
        totals = Variables(runs)
        if self.adds_to_sums:
            with builder.if_(is_later):
                totals.set(builder.load(run.type, x) + run for run, x in zip(runs, addresses, strict=True))
        for total, address in zip(totals.values, addresses, strict=True):
            builder.store(total, address)

    def _step_along_terms(
        self, scope: Scope, tile: ThinTile, point: Point, rows: Sequence[Place], columns: Sequence[Place]
    ) -> None:
        """Add a run of terms to the sums of a few columns."""
        group, lanes = self.plan.group, self.plan.lanes
        for column in columns:
            self._prefetch(scope, compose(point.at, column), point.lanes)
        places = [{**phase, **column} for phase in self.stream.columns.phase_places for column in columns]
        for phase in self.stream.terms.phase_places:
            at = compose(point.at, phase)
            values = [self._right(scope, compose(at, place), point.lanes) for place in places]
            pieces = zip(*(cells_along(value, group, lanes) for value in values), strict=True)
            for start, rights in zip(range(0, point.lanes, group * lanes), pieces, strict=True):
                first = compose(at, {lane_axis(point.lanes): ZERO + start})
                count = min(group * lanes, point.lanes - start)
                lefts = (self._left(scope, compose(first, row), count, lanes) for row in rows)
                tile.add_products(lefts, rights)

    def _step_across_columns(self, scope: Scope, tile: ThinTile, point: Point, rows: Sequence[Place]) -> None:
        """Add one cell of terms to the sums of a run of columns."""
        plan = self.plan
        terms = [compose(point.at, step) for step in _steps(point, plan.term_loops[-1])]
        for term in terms:
            self._prefetch(scope, term, point.lanes)
        for phase in self.stream.terms.phase_places:
            rights = []
            for column in self.stream.columns.phase_places:
                values = [self._right(scope, compose(x, {**phase, **column}), point.lanes) for x in terms]
                rights += cells_across(values, plan.group, plan.lanes)
            lefts = (self._left(scope, compose(terms[0], {**phase, **row}), len(terms), 1) for row in rows)
            tile.add_products(lefts, rights)

    def _left(self, scope: Scope, at: Place, terms: int, lanes: int) -> Value:
        """So many packed terms of a row, from the one at a place, as `lanes` cells."""
        address = scope.address(self.packed, self._packed_offset([self.row]), at)
        packed = scope.builder.load(self.packed.type.with_lanes(terms), address)
        return cells_along(packed, self.plan.group, lanes)[0]

    def _right(self, scope: Scope, at: Place, lanes: int) -> Value:
        half = self.stream.half
        if half is None:
            (value,) = scope.evaluate([self.plan.rhs], compose(self.stream.at, at))
            return scope.builder.splat(value, lanes)
        pair, member = divmod(lane_axis(2 * lanes).index, 2)
        both = {**compose(at, {lane_axis(lanes): pair}), half: member}
        (codes,) = scope.evaluate([self.problem.rhs], compose(self.stream.at, both))
        return narrow_floats.bfloat_in(scope.builder.regroup(codes, U32), at[half].constant)

    def _prefetch(self, scope: Scope, at: Place, lanes: int) -> None:
        """Fetch the lines that a later trip reads in place of those of this vector."""
        stream = self.stream
        first = dict.fromkeys([lane_axis(lanes), *stream.columns.phases, *stream.terms.phases], ZERO)
        ahead = stream.offset + self.plan.prefetch_distance
        address = scope.address(stream.buffer, ahead, compose(stream.at, compose(at, first)))
        for start in range(0, lanes * stream.step_bytes, CACHE_LINE):
            scope.builder.prefetch(address, start, U8)


def schedule_thin_product(problem: Product, target: Target) -> SimdSchedule:
    """The schedule of a product that `is_thin`."""
    stream = stream_of(problem)
    assert stream
    return ThinScheduler(problem, ThinPlan(problem, stream, target)).schedule()
