"""The schedule of matrix products and of convolutions as implicit products.

A task packs a block of the right operand into L2, then walks strips of rows: it packs the strip of the
left operand, multiplies tile by tile, and runs the epilogue while the strip's sums are in cache. An operand
or result that already lies well in memory is used where it is. Packing evaluates any expression, so
transposes, padding and conversions cost no pass of their own.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from codegen.ir import I32, Value
from codegen.simd.loops import Blocking, MovingView, Span, share
from codegen.simd.map import MapLoops
from codegen.simd.microkernel import choose_tile, microkernel, odd_pitch
from codegen.simd.reduce import schedule_reduce, split_product
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, splits_for, tasks_for
from codegen.simd.thin_product import is_thin, schedule_thin_product
from codegen.targets.target import Target
from codegen.tensor.analysis import Body, simplify_axes, steering_indices
from codegen.tensor.expression import Buffer, Expression, Read, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, Place, by_stride, compose, delinearize, flatten, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Product, Store
from codegen.tensor.scope import Scope


class _InPlace(NamedTuple):
    """A matrix that is used where it lies in a buffer."""

    buffer: Buffer
    offset: Index
    row_stride: int
    column_stride: int


class _Staged(NamedTuple):
    """A matrix that passes through scratch a block at a time. `loops` pack it, or are the epilogue."""

    view: MovingView
    loops: MapLoops
    row_stride: int
    column_stride: int
    """If columns are packed tile by tile, this is the distance between tiles, per column of a tile."""


class _ProductScheduler:
    """A product in blocks: `m` rows in `strips`, by `n` columns in `panels`, over `k` terms in `depths`."""

    def __init__(self, problem: Product, target: Target) -> None:
        self.target = target
        self.costs = target.costs.simd
        indices = Body(problem.stores, [problem.lhs, problem.rhs]).indices({})
        groups = [problem.batch, problem.rows, problem.columns, problem.reduced]
        (batch, rows, columns, reduced), self.at = simplify_axes(groups, indices)
        self.problem = replace(problem, batch=batch, rows=rows, columns=columns, reduced=reduced)
        self.type = problem.total.type
        self.lanes = target.lanes(self.type.element_bytes)
        self.m, self.n, self.k = map(volume, (rows, columns, reduced))
        self.work = volume(batch) * self.m * round_up(self.n, self.lanes) * self.k / self.lanes
        self.lhs_in_place = self._lhs_in_place()
        self.rhs_in_place = self._rhs_in_place()
        self._choose_blocks()
        self._choose_units()
        first, self.split, self.combination = split_product(problem, self.splits, target)
        self.lhs = self.lhs_in_place or self._packed_lhs()
        self.rhs = self.rhs_in_place or self._packed_rhs()
        self.sums = self._sums_in_place(first) or self._staged_sums(first)
        self.private = [x.view.scratch for x in (self.lhs, self.rhs, self.sums) if isinstance(x, _Staged)]

    # What is used in place

    def _as_matrix(self, node: Expression, rows: Sequence[Axis], columns: Sequence[Axis]) -> _InPlace | None:
        """A node as a matrix, if it is a read that stays in its buffer and has constant strides."""
        if not isinstance(node, Read):
            return None
        placed = node.offset.substitute(self.at)
        steering = steering_indices([placed], self.at)
        strides = []
        for axes in (rows, columns):
            stride = placed.stride(axes[-1])
            if stride is None or any(index.stride(axis) != 0 for index in steering for axis in axes):
                return None
            position = flatten(axes)
            if any(placed.stride(axis) != stride * position.terms[axis] for axis in position.axes()):
                return None
            strides.append(stride)
        return _InPlace(node.buffer, placed, *strides) if node.buffer.holds(placed) else None

    def _fits_cache(self, term_stride: int) -> bool:
        return abs(term_stride) * self.k * self.type.element_bytes <= self.target.l1_bytes

    def _lhs_in_place(self) -> _InPlace | None:
        lhs = self._as_matrix(self.problem.lhs, self.problem.rows, self.problem.reduced)
        return lhs if lhs and (lhs.column_stride == 1 or self._fits_cache(lhs.column_stride)) else None

    def _rhs_in_place(self) -> _InPlace | None:
        rhs = self._as_matrix(self.problem.rhs, self.problem.reduced, self.problem.columns)
        if not rhs or rhs.column_stride != 1:
            return None
        is_compact = 0 < rhs.row_stride <= self.costs.compact_row_vectors * self.lanes
        has_few_rows = self.m <= self.costs.few_product_rows
        return rhs if is_compact or has_few_rows or self._fits_cache(rhs.row_stride) else None

    def _sums_in_place(self, product: Product) -> _InPlace | None:
        store, *others = product.stores
        if others or store.value is not product.total:
            return None
        sums = self._as_matrix(Read(store.buffer, store.offset), self.problem.rows, self.problem.columns)
        return sums if sums and sums.column_stride == 1 else None

    # Blocks

    def _choose_blocks(self) -> None:
        problem, costs = self.problem, self.costs
        size = self.type.element_bytes
        deepest = int((2 if self.lhs_in_place else 1) * costs.depth_bytes // size * costs.depth_slack)
        self.depths = Blocking(problem.reduced, deepest, {problem.reduced[-1]: costs.depth_granule})
        self.splits = splits_for(self.work, volume(problem.axes), self.depths.count, self.target)
        is_deep = self.depths.size * size > costs.shallow_block_bytes and len(problem.rows) == 1
        highest = costs.strip_rows * (1 if is_deep else 2)
        self.strips = Blocking(problem.rows, highest, {problem.rows[-1]: costs.strip_rows})
        strips = [(self.strips.pieces - 1, self.strips.size), (1, self.strips.last_size)]
        self.tile_rows, self.tile_columns = choose_tile(strips, self.n, self.type, self.target)

    def _choose_units(self) -> None:
        """Choose the unit of work: a panel by a group of strips, for one split and batch position."""
        problem, costs = self.problem, self.costs
        size = self.type.element_bytes
        block_bytes = self.target.l2_bytes // costs.blocks_in_l2
        widest = max(self.tile_columns, block_bytes // (self.depths.size * size))
        self.tasks = tasks_for(self.work / costs.multiply_adds_per_cycle, self.target)
        threads = min(self.tasks, self.target.thread_count)

        def panels(count: int) -> Blocking:
            width = min(widest, round_up(ceil_divide(self.n, count), self.tile_columns))
            return Blocking(problem.columns, width, {problem.columns[-1]: self.tile_columns})

        panel_counts = {ceil_divide(self.n, widest) + extra for extra in (0, 1, threads - 1, 2 * threads - 1)}
        group_counts = {1, threads, 2 * threads, costs.units_per_thread * threads}
        options = itertools.product(map(panels, panel_counts), group_counts)
        self.panels, groups = min(options, key=lambda option: self._estimate(option[0], option[1], threads))
        if self.depths.count > 1:
            # The sums of a whole group wait in scratch between the blocks of the depth.
            fewest = ceil_divide(self.m * self.panels.size * size, self.target.l2_bytes)
            groups = round_up(fewest, groups)
        self.groups = min(groups, self.strips.count)
        self.units = self.splits * volume(problem.batch) * self.panels.count * self.groups
        self.tasks = min(self.tasks, self.units)

    def _estimate(self, panels: Blocking, groups: int, threads: int) -> float:
        """The time until all threads finish, in multiply-adds per term of the sum."""
        costs = self.costs
        groups = min(groups, self.strips.count)
        rows = min(self.m, ceil_divide(self.strips.count, groups) * self.strips.size)
        lhs_cost = costs.in_place_cost if self.lhs_in_place else costs.packing_cost
        rhs_cost = costs.in_place_cost if self.rhs_in_place else costs.packing_cost
        unit = rows * panels.size + lhs_cost * rows + rhs_cost * panels.size
        units = self.splits * volume(self.problem.batch) * panels.count * groups
        return unit * (ceil_divide(units, threads) + (costs.late_thread_units if threads > 1 else 0))

    # What goes through scratch

    def _loops(self, rows: Blocking, columns: Blocking, stores: Sequence[Store]) -> MapLoops:
        """The loops that do some stores over one block of a matrix."""
        granules = rows.granules | columns.granules
        return MapLoops([*rows.axes, *columns.axes], stores, self.target, self.at, granules)

    def _packed_lhs(self) -> _Staged:
        problem = self.problem
        pitch = odd_pitch(self.depths.size, self.lanes)
        view = MovingView(scratch_for(self.type, self.strips.size * pitch))
        store = Store(view, flatten(problem.rows) * pitch + flatten(problem.reduced), problem.lhs)
        return _Staged(view, self._loops(self.strips, self.depths, [store]), pitch, 1)

    def _packed_rhs(self) -> _Staged:
        term, column = flatten(self.problem.reduced), flatten(self.problem.columns)
        depth, width = self.depths.size, self.tile_columns
        if len(self.problem.columns) == 1:
            strides = width, depth
            offset = (column // width * depth + term) * width + column % width
        else:
            strides = odd_pitch(self.panels.size, self.lanes), 1
            offset = term * strides[0] + column
        view = MovingView(scratch_for(self.type, depth * max(strides[0], round_up(self.panels.size, width))))
        store = Store(view, offset, self.problem.rhs)
        return _Staged(view, self._loops(self.depths, self.panels, [store]), *strides)

    def _staged_sums(self, product: Product) -> _Staged:
        pitch = odd_pitch(self.panels.size, self.lanes)
        strips = ceil_divide(self.strips.count, self.groups) if self.depths.count > 1 else 1
        view = MovingView(scratch_for(self.type, strips * self.strips.size * pitch))
        product.total.define(Read(view, flatten(self.problem.rows) * pitch + flatten(self.problem.columns)))
        return _Staged(view, self._loops(self.strips, self.panels, product.stores), pitch, 1)

    # Code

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
                rhs = self._block(scope, self.rhs, place, terms, columns)
                with builder.loop(*strips, runs=True) as strip:
                    rows = self.strips.span(scope, strip)
                    top = self.strips.bounds(scope, strips[0])[0] if self.depths.count > 1 else rows.start
                    lhs = self._block(scope, self.lhs, place, rows, terms)
                    sums = self._strip_of_sums(scope, place, rows, columns, top)
                    self._multiply(lhs, rhs, sums, rows, columns, terms, (depth > first).convert(I32))
                    if isinstance(self.sums, _Staged):
                        with builder.if_(depth.eq(stop - 1)):
                            self.sums.loops.emit(scope, {**rows.box, **columns.box}, place)

    def _block(self, scope: Scope, matrix: _InPlace | _Staged, at: Place, rows: Span, columns: Span) -> Value:
        """The address of a block of a matrix, which is packed first if it has to be."""

        def corner() -> Value:
            return rows.start * matrix.row_stride + columns.start * matrix.column_stride

        if isinstance(matrix, _Staged):
            packed = matrix.view.move(scope, corner())
            matrix.loops.emit(scope, {**rows.box, **columns.box}, at)
            return packed
        origin = dict.fromkeys([*self.problem.rows, *self.problem.columns, *self.problem.reduced], ZERO)
        first = scope.address(matrix.buffer, matrix.offset, compose(self.at, {**origin, **at}))
        return scope.builder.offset(first, corner(), self.type)

    def _strip_of_sums(self, scope: Scope, at: Place, rows: Span, columns: Span, top: Value) -> Value:
        """Where a strip's sums go. Scratch holds those from the row `top` on."""
        if isinstance(self.sums, _InPlace):
            return self._block(scope, self.sums, at, rows, columns)
        scratch = self.sums.view.move(scope, top * self.sums.row_stride + columns.start)
        return scope.builder.offset(scratch, (rows.start - top) * self.sums.row_stride, self.type)

    def _multiply(
        self, lhs: Value, rhs: Value, sums: Value, rows: Span, columns: Span, terms: Span, accumulate: Value
    ) -> None:
        """Call the microkernel on a strip's whole tiles, and on the narrower one that may follow them."""
        builder = lhs.builder
        whole = self.tile_columns
        steps = self.lhs.column_stride, self.rhs.row_stride
        rhs_pitch = self.rhs.column_stride

        def multiply(first: Value | int, width: int, tiles: Value | int) -> None:
            form = self.type, self.tile_rows, width, *steps, False
            builder.call(
                builder.module.once(microkernel, *form),
                *(lhs, self.lhs.row_stride),
                *(builder.offset(rhs, first * rhs_pitch, self.type), whole * rhs_pitch),
                *(builder.offset(sums, first, self.type), self.sums.row_stride),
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
    problem = problem.widened()
    if target.saves_memory or not _suits_tiles(problem, target):
        in_memory_order = by_stride(problem.axes, problem.stores[0].offset)
        return schedule_reduce(replace(problem.as_reduction(), axes=in_memory_order), target)
    for thin in (problem, problem.transposed()):
        if is_thin(thin, target):
            return schedule_thin_product(thin, target)
    scheduler = _ProductScheduler(_oriented(problem, target), target)
    sweep = TaskSweep(scheduler.tasks, scheduler.emit)
    return in_sequence(SimdSchedule([sweep], private=scheduler.private), scheduler.combination)
