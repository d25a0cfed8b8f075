"""The products of a pairwise fold, on tiles whose vectors run along the kept side.

A tile of pairs has a row for each position of the folded side. So it is the result of a short product as the
microkernel makes it, and the right operand of a mix as the microkernel takes it. The left operands are packed
once, by sweeps of their own.
"""

from __future__ import annotations

from collections.abc import Sequence

from codegen.ir import Type, Value
from codegen.simd.map import MapLoops, schedule_stores
from codegen.simd.products.microkernel import TileForm, choose_tile, microkernel
from codegen.simd.products.operands import join_cell
from codegen.simd.products.unit_choice import cell_type, choose_unit
from codegen.simd.sweeps import SimdSchedule
from codegen.targets.target import Target
from codegen.targets.units import Format, UnitUse
from codegen.tensor import factors
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer, Choose, Expression, Read, scratch_for, substituted, zero
from codegen.tensor.index import Axis, Index, Place, flatten, volume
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
        self.steps = min(problem.block, target.costs.simd.pair_tile_steps)
        self.lanes = target.lanes(problem.type.element_bytes)
        most_lines = min(problem.block, target.costs.simd.pair_tile_lines)
        self.lines = min(most_lines, round_up(problem.kept.extent, self.lanes))

    def unit_for(self, format: Format, rows: int, terms: int) -> UnitUse:
        """It does not depend on the lengths of the sides, so that all passes make the same bits."""
        problem, columns = self.problem, self.target.costs.simd.pair_tile_lines
        formats = format, format
        return choose_unit(
            rows, columns, [terms], problem.type, formats, problem.keeps_subnormals, self.target
        )


class _Packed:
    """A matrix, for each position of the batch that it depends on. It is zero where `padded` leaves it."""

    def __init__(self, sizes: TileSizes, matrix: Expression, padded: Place, layout: Sequence[Axis]) -> None:
        self._batch = [axis for axis in sizes.problem.batch if axis in axes_of(matrix)]
        self._size = volume(layout)
        self.buffer = scratch_for(matrix.type, volume(self._batch) * self._size)
        inside = [axis.high - index for axis, index in padded.items() if index.high > axis.high]
        value = substituted(matrix, padded)
        value = Choose(inside, value, zero(matrix.type)) if inside else value
        axes = [*self._batch, *layout]
        store = Store(self.buffer, flatten(axes), value)
        self.packing: SimdSchedule = schedule_stores(axes, [store], sizes.target, [self.buffer])

    @property
    def start(self) -> Index:
        return flatten(self._batch) * self._size


class _TileProduct:
    """Multiplies rows of a packed matrix by a `panel` of cells, into `sums`. Both have a tile's lines."""

    packings: list[SimdSchedule]

    def __init__(self, sizes: TileSizes, format: Format, rows: int, terms: int) -> None:
        self.sizes = sizes
        self.type: Type = sizes.problem.type
        self.use = use = sizes.unit_for(format, rows, terms)
        self.cell = cell_type(use, self.type)
        self.terms = round_up(terms, use.unit.terms)
        self._format = format
        self._height, self._width = choose_tile([(1, rows)], sizes.lines, use.unit, sizes.target)
        self.rows = round_up(rows, self._height) if use.unit.tiles else rows
        """With room for what a unit's own registers read and write."""
        self.panel = scratch_for(self.cell, self.terms // use.unit.group * sizes.lines)
        self.sums = scratch_for(self.type, self.rows * sizes.lines)

    def _held(self, factor: Expression) -> Expression:
        return factors.widened(factor, self._format, factors.held_as(self.use.formats[0], self.type))

    def _multiply(
        self,
        scope: Scope,
        lhs: Value,
        strides: tuple[int, int],
        rows: Value | int,
        cells: Value | int,
        adds: bool,
    ) -> None:
        """`strides` are the cells between the left operand's rows, and between its cells of terms."""
        builder, lines = scope.builder, self.sizes.lines
        whole, rest = divmod(lines, self._width)
        for first, width, count in (0, self._width, whole), (lines - rest, rest, 1):
            if width and count:
                form = TileForm(
                    self.use, self.type, self._height, width, strides[1], lines, self.use.unit.columns
                )
                builder.call(
                    builder.module.once(microkernel, form),
                    *(lhs, strides[0]),
                    *(builder.offset(scope.pointers[self.panel], first, self.cell), width),
                    *(builder.offset(scope.pointers[self.sums], first, self.type), lines),
                    *(rows, count, cells, int(adds), 0, 0),
                )


class ShortProducts(_TileProduct):
    """Makes the tiles of a short product in `sums`."""

    def __init__(self, sizes: TileSizes, product: PairProduct) -> None:
        super().__init__(sizes, product.format, sizes.steps, product.depth.extent)
        problem, group = sizes.problem, self.use.unit.group
        self.value = product.value

        def in_rows(factor: Expression, side: Axis, count: int) -> _Packed:
            row, term = Axis(count), Axis(self.terms)
            return _Packed(
                sizes, self._held(factor), {side: row.index, product.depth: term.index}, [row, term]
            )

        spare = self.rows - sizes.steps
        self._kept = in_rows(product.kept, problem.kept, round_up(problem.kept.extent, sizes.lines))
        self._folded = in_rows(
            product.folded, problem.folded, round_up(problem.folded.extent, sizes.steps) + spare
        )
        self.packings = [self._kept.packing, self._folded.packing]
        self._cells = self.terms // group
        self._tile = Buffer(self.cell, sizes.lines * self._cells)
        cell, line = Axis(self._cells), Axis(sizes.lines)
        store = Store(self.panel, flatten([cell, line]), Read(self._tile, flatten([line, cell])))
        self._tile.is_stable = False
        self._transposition = MapLoops([cell, line], [store], sizes.target, is_packing=True)

    def start(self, scope: Scope, at: Place, first_line: Index) -> None:
        """Take up a tile of lines."""
        offset = self._kept.start + first_line * self.terms
        scope.pointers[self._tile] = scope.address(self._kept.buffer, offset, at)
        self._transposition.emit(scope)

    def make(self, scope: Scope, at: Place, first: Index, count: Value) -> None:
        """The values at so many positions of the folded side."""
        lhs = scope.address(self._folded.buffer, self._folded.start + first * self.terms, at)
        self._multiply(scope, lhs, (self._cells, 1), count, self._cells, adds=False)


class Mixes(_TileProduct):
    """Adds tiles of terms times a mix's matrix to `sums`, which has a row for each point of the width."""

    def __init__(self, sizes: TileSizes, mix: Mix) -> None:
        super().__init__(sizes, mix.format, mix.width.extent, sizes.steps)
        self.mix = mix
        folded = sizes.problem.folded
        tile, row, term = Axis(ceil_divide(folded.extent, sizes.steps)), Axis(self.rows), Axis(self.terms)
        padded = {folded: tile.index * sizes.steps + term.index, mix.width: row.index}
        group = self.use.unit.group
        # Only the terms of a cell have to be neighbours.
        layout, self._strides = (
            ([row, term], (self.terms // group, 1)) if group > 1 else ([term, row], (1, self.rows))
        )
        self._matrix = _Packed(sizes, self._held(mix.matrix), padded, [tile, *layout])
        self.packings = [self._matrix.packing]

    def write_terms(self, scope: Scope, step: Value, line: Value, terms: Sequence[Value]) -> None:
        """Put the terms of some steps, which fill whole cells, into the panel."""
        builder, group = scope.builder, self.use.unit.group
        codes = [factors.narrow(builder.splat(x, self.sizes.lanes), self.use.formats[1]) for x in terms]
        for number in range(0, len(codes), group):
            cells = (
                join_cell(self.cell, builder, codes[number : number + group]) if group > 1 else codes[number]
            )
            row = step // group + number // group
            builder.store(cells, scope.pointers[self.panel], row * self.sizes.lines + line)

    def add(self, scope: Scope, at: Place, tile: Index, count: Value) -> None:
        """Add the first `count` steps of the panel, a whole number of cells."""
        builder, unit, sizes = scope.builder, self.use.unit, self.sizes
        cells = count // unit.group
        if unit.terms > unit.group:
            written, together = cells, unit.terms // unit.group
            cells = (written + (together - 1)) // together * together
            with builder.loop(written * sizes.lines, cells * sizes.lines, sizes.lanes) as offset:
                builder.store(
                    builder.constant(0, self.cell.with_lanes(sizes.lanes)), scope.pointers[self.panel], offset
                )
        lhs = scope.address(self._matrix.buffer, self._matrix.start + tile * (self.rows * self.terms), at)
        self._multiply(scope, lhs, self._strides, self.mix.width.extent, cells, adds=True)
