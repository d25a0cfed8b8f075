"""The products of a pairwise fold, on tiles whose vectors run along the kept side.

A tile of pairs has a row for each position of the folded side. So it is the result of a short product as the
microkernel makes it, and the right operand of a mix as the microkernel takes it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from codegen.ir import Type, Value
from codegen.simd.loops import MovingView
from codegen.simd.map import MapLoops, schedule_stores
from codegen.simd.pairwise.walk import Stretch, fill
from codegen.simd.products.microkernel import TileForm, choose_tile, microkernel
from codegen.simd.products.operands import join_cell
from codegen.simd.products.unit_choice import cell_type, choose_unit
from codegen.simd.sweeps import SimdSchedule
from codegen.targets.target import Target
from codegen.targets.units import Format
from codegen.tensor import factors
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Apply, Buffer, Choose, Expression, Read, scratch_for, substituted, zero
from codegen.tensor.index import ZERO, Axis, Index, Place, flatten, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.pairwise import Mix, PairProduct, PairwiseFold
from codegen.tensor.problems import Store
from codegen.tensor.scope import Scope


def axes_of(expression: Expression) -> set[Axis]:
    """Those on which it depends."""
    return {axis for index in Body(values=[expression]).indices({}) for axis in index.axes()}


class TileSizes:
    """A tile has so many `lines` of the kept side, and `steps` positions of the folded one."""

    def __init__(self, problem: PairwiseFold, target: Target) -> None:
        self.problem = problem
        self.target = target
        costs = target.costs.simd
        self.steps = min(problem.block, costs.pair_tile_steps)
        self.lanes = target.lanes(problem.type.element_bytes)
        all_lines = round_up(problem.kept.extent, self.lanes)
        self.lines = min(problem.block, costs.pair_tile_lines, all_lines)
        self.count = ceil_divide(all_lines, self.lines)
        """How many tiles the kept side has."""
        self.last_lines = all_lines - (self.count - 1) * self.lines
        factors_size = problem.folded.extent * sum(
            axis.extent * x.type.element_bytes
            for axis, x in (
                *((x.depth, x.folded) for x in problem.products),
                *((x.width, x.matrix) for x in problem.mixes),
            )
        )
        has_enough_tasks = volume(problem.batch) >= costs.tasks_per_thread * target.thread_count
        takes_all = problem.part.extent == 1 and (has_enough_tasks or bool(problem.crosses))
        self.packs_in_task = takes_all and 2 * factors_size <= target.l2_bytes
        """Whether a task takes all tiles at a position of the batch, and packs their folded side itself."""

    def lines_of(self, scope: Scope, tile: Index) -> Value:
        """How many lines of a tile are worked on. They fill whole vectors."""
        builder = scope.builder
        return builder.select(
            scope.value(tile).eq(self.count - 1), builder.index(self.last_lines), self.lines
        )


def _padded(matrix: Expression, padded: Place) -> Expression:
    """The matrix at a place that may go past the ends of its axes, where it is zero."""
    inside = [axis.high - index for axis, index in padded.items() if index.high > axis.high]
    value = substituted(matrix, padded)
    return Choose(inside, value, zero(matrix.type)) if inside else value


def _runs_of_tiles(columns: int, width: int) -> list[tuple[int, int, int]]:
    """The first column, width and count of whole tiles in registers, and of a narrower last one."""
    whole, rest = divmod(columns, width)
    return [run for run in ((0, width, whole), (columns - rest, rest, 1)) if run[1] and run[2]]


class PackedSide:
    """A matrix of the folded side, in the order of `layout`. It is packed by tasks, or else by a sweep."""

    def __init__(self, sizes: TileSizes, matrix: Expression, layout: Sequence[Axis]) -> None:
        self._sizes = sizes
        batch = [] if sizes.packs_in_task else [x for x in sizes.problem.batch if x in axes_of(matrix)]
        self._axes = [*batch, *layout]
        self._start = flatten(batch) * volume(layout)
        self._buffer = scratch_for(matrix.type, volume(self._axes))
        self._stores = [Store(self._buffer, flatten(self._axes), matrix)]

    def preparation(self) -> SimdSchedule:
        if self._sizes.packs_in_task:
            return SimdSchedule(private=[self._buffer])
        return schedule_stores(self._axes, self._stores, self._sizes.target, [self._buffer])

    def start_task(self, scope: Scope, at: Place) -> None:
        if self._sizes.packs_in_task:
            MapLoops(self._axes, self._stores, self._sizes.target, is_packing=True).emit(scope, outer=at)

    def address(self, scope: Scope, at: Place, offset: Index) -> Value:
        return scope.address(self._buffer, self._start + offset, at)


class TileProduct:
    """Multiplies rows of a `packed` matrix by a `panel` of cells, into `sums`. Both have a tile's lines."""

    packed: PackedSide
    _lhs_strides: tuple[int, int]
    """The cells between its rows, and between the cells of a row."""
    _accumulates = False
    _scales: Buffer | None = None

    def __init__(self, sizes: TileSizes, format: Format, rows: int, terms: int) -> None:
        self.sizes = sizes
        problem, target = sizes.problem, sizes.target
        self.type: Type = problem.type
        # The unit must not depend on the sides, so that all passes make the same bits.
        columns = target.costs.simd.pair_tile_lines
        self.use = use = choose_unit(
            rows, columns, [terms], self.type, (format, format), problem.keeps_subnormals, target
        )
        self.cell = cell_type(use, self.type)
        self.terms = round_up(terms, use.unit.terms)
        self._format = format
        self._tiles = {
            x: choose_tile([(1, rows)], x, use.unit, target) for x in (sizes.lines, sizes.last_lines)
        }
        """The rows and columns in registers, by the number of lines."""
        self.rows = max(round_up(rows, x) for x, _ in self._tiles.values()) if use.unit.tiles else rows
        """With room for what a unit's own registers read and write."""
        self.panel = scratch_for(self.cell, self.terms // use.unit.group * sizes.lines)
        self.sums = scratch_for(self.type, self.rows * sizes.lines)
        self.scratch = [self.panel, self.sums]

    def _held(self, factor: Expression) -> Expression:
        return factors.widened(factor, self._format, factors.held_as(self.use.formats[0], self.type))

    def _runs(self, lines: Value) -> Iterator[tuple[int, int, int, int]]:
        """Yield, in a branch for each number of lines, the height of the tiles and each run of them."""
        for count, (height, width) in self._tiles.items():
            with lines.builder.if_(lines.eq(count)):
                yield from ((height, *run) for run in _runs_of_tiles(count, width))

    def _multiply(
        self, scope: Scope, lhs: Value, lines: Value, rows: Value | int, cells: Value | int
    ) -> None:
        builder = scope.builder
        for height, first, width, count in self._runs(lines):
            form = TileForm(
                self.use,
                self.type,
                height,
                width,
                self._lhs_strides[1],
                self.sizes.lines,
                self.use.unit.columns,
            )
            builder.call(
                builder.module.once(microkernel, form._replace(rescales=self._scales is not None)),
                *(lhs, self._lhs_strides[0]),
                *(builder.offset(scope.pointers[self.panel], first, self.cell), width),
                *(builder.offset(scope.pointers[self.sums], first, self.type), self.sizes.lines),
                *(rows, count, cells, int(self._accumulates)),
                builder.offset(scope.pointers[self._scales], first, self.type) if self._scales else 0,
                0,
            )


class ShortProductTiles(TileProduct):
    """Makes the tiles of a short product in `sums`."""

    def __init__(self, sizes: TileSizes, product: PairProduct) -> None:
        super().__init__(sizes, product.format, sizes.steps, product.depth.extent)
        problem, target = sizes.problem, sizes.target
        self.value = product.value
        self._cells = self.terms // self.use.unit.group
        self._lhs_strides = self._cells, 1
        step = Axis(round_up(problem.folded.extent, sizes.steps) + self.rows - sizes.steps)
        term = Axis(self.terms)
        folded = _padded(self._held(product.folded), {problem.folded: step.index, product.depth: term.index})
        self.packed = PackedSide(sizes, folded, [step, term])
        # The kept factor is first laid out in rows, whose cells are then transposed.
        kept = _padded(self._held(product.kept), {product.depth: term.index})
        self._rows = MovingView(scratch_for(kept.type, sizes.lines * self.terms))
        self._row_cells = Buffer(self.cell, sizes.lines * self._cells, is_stable=False)
        self.scratch.append(self._rows.scratch)
        store = Store(self._rows, flatten([problem.kept, term]), kept)
        self._laying_out = MapLoops(
            [problem.kept, term], [store], target, granules={problem.kept: sizes.lines}, is_packing=True
        )
        cell, line = Axis(self._cells), Axis(sizes.lines)
        store = Store(self.panel, flatten([cell, line]), Read(self._row_cells, flatten([line, cell])))
        self._transposing = MapLoops([cell, line], [store], target, is_packing=True)

    def start_tile(self, scope: Scope, at: Place, first_line: Value) -> None:
        scope.pointers[self._row_cells] = self._rows.move(scope, first_line * self.terms)
        self._laying_out.emit(
            scope, {self.sizes.problem.kept: (first_line, first_line + self.sizes.lines)}, at
        )
        self._transposing.emit(scope)

    def make(self, scope: Scope, at: Place, lines: Value, stretch: Stretch) -> None:
        lhs = self.packed.address(scope, at, stretch.number * (self.sizes.steps * self.terms))
        self._multiply(scope, lhs, lines, stretch.size, self._cells)


class MixTiles(TileProduct):
    """Adds tiles of terms times a mix's matrix to `sums`, which has a row for each point of the width.

    The earlier sums are first multiplied by the lines' `scales`, if there are any.
    """

    _accumulates = True

    def __init__(self, sizes: TileSizes, mix: Mix, scales: Buffer | None) -> None:
        super().__init__(sizes, mix.format, mix.width.extent, sizes.steps)
        self.mix = mix
        self._scales = scales
        folded, group = sizes.problem.folded, self.use.unit.group
        stretch, row, term = Axis(ceil_divide(folded.extent, sizes.steps)), Axis(self.rows), Axis(self.terms)
        matrix = _padded(
            self._held(mix.matrix), {folded: stretch.index * sizes.steps + term.index, mix.width: row.index}
        )
        # Only the terms of a cell have to be neighbours.
        self._lhs_strides = (self.terms // group, 1) if group > 1 else (1, self.rows)
        self.packed = PackedSide(sizes, matrix, [stretch, row, term] if group > 1 else [stretch, term, row])

    def write_terms(self, scope: Scope, step: Value, line: Value, terms: Sequence[Value]) -> None:
        """Put the terms of some steps, which fill whole cells, into the panel."""
        builder, group = scope.builder, self.use.unit.group
        codes = [factors.narrow(x, self.use.formats[1]) for x in terms]
        corner = builder.offset(
            scope.pointers[self.panel], step * (self.sizes.lines // group) + line, self.cell
        )
        for number in range(0, len(codes), group):
            cells = (
                join_cell(self.cell, builder, codes[number : number + group]) if group > 1 else codes[number]
            )
            builder.store(cells, corner, number // group * self.sizes.lines)

    def add(self, scope: Scope, at: Place, lines: Value, stretch: Stretch) -> None:
        """Add the panel's terms. The last cell that the stretch reaches has been written whole."""
        builder, unit, sizes = scope.builder, self.use.unit, self.sizes
        written = (stretch.size + (unit.group - 1)) // unit.group
        together = unit.terms // unit.group
        cells = (written + (together - 1)) // together * together
        if together > 1:
            zeros = builder.constant(0, self.cell.with_lanes(sizes.lanes))
            with builder.loop(written * sizes.lines, cells * sizes.lines, sizes.lanes) as offset:
                builder.store(zeros, scope.pointers[self.panel], offset)
        lhs = self.packed.address(scope, at, stretch.number * (self.rows * self.terms))
        self._multiply(scope, lhs, lines, self.mix.width.extent, cells)


class CrossTiles:
    """Adds tiles of terms times a cross's matrix to `sums`, which has the whole folded side as its rows.

    Here the terms are the left operand. The right one is the matrix's rows for the tile's lines.
    """

    def __init__(self, sizes: TileSizes, mix: Mix) -> None:
        self.sizes = sizes
        self.mix = mix
        problem, target = sizes.problem, sizes.target
        formats, width = (mix.format, mix.format), mix.width.extent
        self.use = use = choose_unit(
            sizes.steps, width, [sizes.lines], problem.type, formats, problem.keeps_subnormals, target
        )
        self.cell = cell_type(use, problem.type)
        self.pitch = round_up(width, sizes.lanes)
        self._lines = round_up(sizes.lines, use.unit.terms)
        self._height, self._width = choose_tile([(1, sizes.steps)], self.pitch, use.unit, target)
        spare = self._height if use.unit.tiles else 0
        code = factors.held_as(use.formats[0], problem.type)
        self.terms = scratch_for(code, (sizes.steps + spare) * self._lines)
        self.sums = scratch_for(problem.type, (problem.folded.extent + spare) * self.pitch)
        self._panel = scratch_for(self.cell, self._lines // use.unit.group * self.pitch)
        self.scratch = [self.terms, self._panel]
        self._packing = self._plan_packing(factors.widened(mix.matrix, mix.format, code))
        self._result = None if spare else self._as_result()
        if self._result is None:
            self.scratch.append(self.sums)
            mix.total.define(Read(self.sums, problem.folded.index * self.pitch + mix.width.index))

    def _as_result(self) -> Read | None:
        """The first element of the result, if the sums can be made there."""
        folded, width = self.sizes.problem.folded, self.mix.width
        store, *others = self.mix.stores
        strides = store.offset.stride(folded), store.offset.stride(width)
        if (
            others
            or store.value is not self.mix.total
            or strides != (self.pitch, 1)
            or width.extent < self.pitch
        ):
            return None
        return Read(store.buffer, store.offset).at({folded: ZERO, width: ZERO})

    def start_task(self, scope: Scope, at: Place) -> None:
        if self._result:
            scope.pointers[self.sums] = scope.address(self._result.buffer, self._result.offset, at)
        fill(scope, self.sums, 0)

    def finish_task(self, scope: Scope, at: Place) -> None:
        if self._result is None:
            axes = [self.sizes.problem.folded, self.mix.width]
            MapLoops(axes, self.mix.stores, self.sizes.target).emit(scope, outer=at)

    def _plan_packing(self, matrix: Expression) -> MapLoops:
        sizes, group = self.sizes, self.use.unit.group
        self._tile = Axis(sizes.count)
        cell, column = Axis(self._lines // group), Axis(self.pitch)
        lines = (self._tile.index * sizes.lines + cell.index * group + member for member in range(group))
        codes = [_padded(matrix, {sizes.problem.kept: line, self.mix.width: column.index}) for line in lines]
        value = Apply(self.cell, functools.partial(join_cell, self.cell), codes) if group > 1 else codes[0]
        store = Store(self._panel, flatten([cell, column]), value)
        return MapLoops([cell, column], [store], sizes.target, is_packing=True)

    def start_tile(self, scope: Scope, at: Place, number: Index) -> None:
        self._packing.emit(scope, outer={**at, self._tile: number})

    def write_terms(self, scope: Scope, step: Value, line: Value, terms: Sequence[Value]) -> None:
        corner = scope.builder.offset(scope.pointers[self.terms], step * self._lines + line, self.terms.type)
        for number, term in enumerate(terms):
            scope.builder.store(factors.narrow(term, self.use.formats[0]), corner, number * self._lines)

    def add(self, scope: Scope, lines: Value, stretch: Stretch) -> None:
        builder, unit, type = scope.builder, self.use.unit, self.sums.type
        cells = (lines + (unit.terms - 1)) // unit.terms * (unit.terms // unit.group)
        corner = builder.offset(scope.pointers[self.sums], stretch.first * self.pitch, type)
        for first, width, count in _runs_of_tiles(self.pitch, self._width):
            form = TileForm(self.use, type, self._height, width, 1, self.pitch, unit.columns)
            builder.call(
                builder.module.once(microkernel, form),
                *(scope.pointers[self.terms], self._lines // unit.group),
                *(builder.offset(scope.pointers[self._panel], first, self.cell), width),
                *(builder.offset(corner, first, type), self.pitch),
                *(stretch.size, count, cells, 1, 0, 0),
            )
