"""Brings blocks of a product's operands into the form that its matrix unit reads.

The left operand is rows of terms. The right one is rows of cells, a cell being one column's group of terms.
An operand that already lies so is used where it is. Packing evaluates any expression, so transposes,
padding and conversions cost no pass of their own.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from codegen.ir import I64, Builder, Type, Value
from codegen.simd.loops import Blocking, MovingView, Span
from codegen.simd.map import MapLoops, schedule_stores
from codegen.simd.products import packers
from codegen.simd.products.fetching import start_fetch
from codegen.simd.products.microkernel import odd_pitch
from codegen.simd.products.unit_choice import cell_type
from codegen.simd.sweeps import SimdSchedule
from codegen.targets.target import Target
from codegen.targets.units import UnitUse
from codegen.tensor import factors
from codegen.tensor.analysis import Body, simplify_axes, steering_indices
from codegen.tensor.expression import (
    Apply,
    Buffer,
    Choose,
    Expression,
    PackedRead,
    Read,
    scratch_for,
    substituted,
    zero,
)
from codegen.tensor.index import ZERO, Axis, Index, Place, by_stride, compose, flatten, locate, volume
from codegen.tensor.integers import round_up
from codegen.tensor.problems import Product, Store
from codegen.tensor.scope import Scope

FLIPPED_ZERO = 0x80
"""A byte's sign bit, and so what a zero becomes in the other signedness."""


class InPlace(NamedTuple):
    """A matrix that is used where it lies in a buffer."""

    buffer: Buffer
    offset: Index
    row_stride: int
    column_stride: int


class Staged(NamedTuple):
    """A matrix that passes through scratch a block at a time. `loops` pack it, or are the epilogue."""

    view: MovingView
    loops: MapLoops
    row_stride: int
    column_stride: int
    """If columns are packed tile by tile, this is the distance between tiles, per column of a tile."""


class Copied(NamedTuple):
    """A matrix whose blocks `pack(first, packed, rows, columns)` copies from `source`, as for `Staged`."""

    scratch: Buffer
    source: InPlace
    pack: Callable[[Value, Value, Span, Span], None]
    row_stride: int
    column_stride: int


def as_matrix(node: Expression, rows: Sequence[Axis], columns: Sequence[Axis], at: Place) -> InPlace | None:
    """A node as a matrix, if it is a read that stays in its buffer and has constant strides."""
    if not isinstance(node, Read):
        return None
    placed = node.offset.substitute(at)
    steering = steering_indices([placed], at)
    strides = []
    for axes in (rows, columns):
        stride = placed.stride(axes[-1])
        if stride is None or any(index.stride(axis) != 0 for index in steering for axis in axes):
            return None
        position = flatten(axes)
        if any(placed.stride(axis) != stride * position.terms[axis] for axis in position.axes()):
            return None
        strides.append(stride)
    return InPlace(node.buffer, placed, *strides) if node.buffer.holds(placed) else None


def in_memory_order(axes: Sequence[Axis], expression: Expression, at: Place) -> list[Axis]:
    """The axes in the order in which the expression's first read walks them."""
    found = Body(values=[expression]).reads(at)
    return by_stride(axes, found[0][1]) if found else list(axes)


def runs_of_tiles(
    panels: Blocking, width: int, columns: Span
) -> Iterator[tuple[Value | int, int, Value | int]]:
    """Yield, in a branch each, the first column, width and count of a panel's whole tiles, and of a last."""
    builder = columns.size.builder
    if panels.size >= width:
        with builder.if_(columns.size >= width):
            yield 0, width, columns.size // width
    for rest in sorted({panels.size % width, panels.last_size % width} - {0}):
        with builder.if_((columns.size % width).eq(rest)):
            yield columns.size - rest, rest, 1


def packed_rhs(problem: Product) -> PackedRead | None:
    """The right operand, if it was packed beforehand for just these terms and columns."""
    rhs = problem.rhs
    whole = flatten(problem.reduced), flatten(problem.columns)
    return rhs if isinstance(rhs, PackedRead) and (rhs.term, rhs.column) == whole else None


def join_cell(cell: Type, _: Builder, codes: Sequence[Value]) -> Value:
    """The first code is the lowest, as in the memory of every processor that has a unit."""
    unsigned = [code.convert(code.type.with_kind("unsigned")) for code in codes]
    parts = (code.convert(cell) << number * code.type.bits for number, code in enumerate(unsigned))
    return functools.reduce(operator.or_, parts)


class Operands:
    """A `problem` with simple axes, whose terms and operands are as a unit takes them.

    Each run of terms is padded with zeros to whole instructions. The stores and operands are to be read `at`.
    The `fixed` axes are neither split nor merged.
    """

    def __init__(self, problem: Product, use: UnitUse, target: Target, fixed: Collection[Axis] = ()) -> None:
        self.use = use
        self.target = target
        self.cell = cell_type(use, problem.total.type)
        self.prepacked = packed_rhs(problem)
        if self.prepacked and not self._suits(self.prepacked):
            self.prepacked = None
        self._given = problem = self._simplified(problem, fixed)
        self.rhs_source = self._rhs_source(problem)
        self.source_bytes = self.rhs_source.buffer.type.element_bytes if self.rhs_source else 0
        """The size of its elements."""
        *outer, last = problem.reduced
        terms = last if last.extent % use.unit.terms == 0 else Axis(round_up(last.extent, use.unit.terms))
        self.at: Place = self.at if terms is last else compose(self.at, {last: terms.index})

        def prepared(side: int) -> Expression:
            type = factors.held_as(use.formats[side], problem.total.type)
            factor = factors.widened((problem.lhs, problem.rhs)[side], problem.formats[side], type)
            return factor if terms is last else Choose([last.high - terms.index], factor, zero(type))

        lhs = prepared(0)
        if use.flips_sign:
            lhs = Apply(lhs.type, lambda _, codes: codes[0] ^ FLIPPED_ZERO, [lhs])
        self.problem = replace(
            problem, reduced=[*outer, terms], lhs=lhs, rhs=prepared(1), formats=use.formats
        )
        self._cells = terms if use.unit.group == 1 else Axis(terms.extent // use.unit.group)
        self._aliases: dict[Buffer, Buffer] = {}
        """The buffer of which each view in cells is one."""
        self._rhs_by_column: Staged | None = None
        self.lhs_in_place = self._lhs_in_place()
        self.rhs_in_place = self._rhs_in_place()

    def _suits(self, read: PackedRead) -> bool:
        unit = self.use.unit
        _, cells, columns, group = read.dimensions
        has_layout = (columns, group) == (unit.columns, unit.group) and cells * group % unit.terms == 0
        return has_layout and read.type.bits * group == self.cell.bits

    def _simplified(self, problem: Product, fixed: Collection[Axis]) -> Product:
        operands = [problem.lhs] if self.prepacked else [problem.lhs, problem.rhs]
        indices = Body(problem.stores, operands).indices({})
        indices += [self.prepacked.start] if self.prepacked else []
        groups = [problem.batch, problem.rows, problem.columns, problem.reduced]
        (batch, rows, columns, reduced), self.at = simplify_axes(groups, indices, fixed)
        rows, columns, reduced = (axes or [Axis(1)] for axes in (rows, columns, reduced))
        if self.prepacked and len(reduced) > 1 and reduced[-1].extent % self.use.unit.terms:
            # Its terms are padded at their end alone, so they must be one run.
            run = Axis(volume(problem.reduced))
            at = locate({}, problem.reduced, run.index)
            groups[-1] = [run]
            indices = [index.substitute(at) for index in indices]
            (batch, rows, columns, reduced), then = simplify_axes(groups, indices, [run])
            self.at = compose(at, then)
        return self._reordered(replace(problem, batch=batch, rows=rows, columns=columns, reduced=reduced))

    def _reordered(self, problem: Product) -> Product:
        """The product with its rows and terms in the order that makes the most of its arrays matrices."""
        result = Read(problem.stores[0].buffer, problem.stores[0].offset)

        def matrices(x: Product) -> int:
            arrays = (result, x.rows, x.columns), (x.lhs, x.rows, x.reduced), (x.rhs, x.reduced, x.columns)
            return sum(as_matrix(*array, self.at) is not None for array in arrays)

        for array in (result, problem.lhs) if len(problem.rows) > 1 else ():
            rows = in_memory_order(problem.rows, array, self.at)
            problem = max(problem, replace(problem, rows=rows), key=matrices)
        if len(problem.reduced) == 1 or self.prepacked or self.use.instruction:
            return problem
        reduced = in_memory_order(problem.reduced, problem.lhs, self.at)
        return max(problem, replace(problem, reduced=reduced), key=matrices)

    def _rhs_source(self, problem: Product) -> InPlace | None:
        """The array that the right operand mostly comes from, if its terms or its columns are contiguous."""
        if self.prepacked:
            _, cells, columns, group = self.prepacked.dimensions
            return InPlace(self.prepacked.buffer, self.prepacked.start, columns, cells * group)
        reads = [read for read, _ in Body(values=[problem.rhs]).reads(self.at)]
        if not reads:
            return None
        largest = max(reads, key=lambda read: read.buffer.size)
        matrix = as_matrix(largest, problem.reduced, problem.columns, self.at)
        return matrix if matrix and min(matrix.row_stride, matrix.column_stride) == 1 else None

    # What is used in place

    def _fits_cache(self, term_stride: int) -> bool:
        byte_count = abs(term_stride) * volume(self.problem.reduced) * self.cell.element_bytes
        return byte_count <= self.target.l1_bytes

    def _lhs_in_place(self) -> InPlace | None:
        unit = self.use.unit
        lhs = as_matrix(self.problem.lhs, self.problem.rows, self.problem.reduced, self.at)
        if not lhs or unit.tiles or lhs.row_stride % unit.group:
            return None
        is_close = unit.group == 1 and self._fits_cache(lhs.column_stride)
        return lhs if lhs.column_stride == 1 or is_close else None

    def _rhs_in_place(self) -> InPlace | None:
        """Its strides count cells."""
        problem, costs, unit = self.problem, self.target.costs.simd, self.use.unit
        if self.prepacked:
            _, cells, columns, _ = self.prepacked.dimensions
            return InPlace(self.prepacked.buffer, self.prepacked.start, columns, cells)
        rhs = as_matrix(problem.rhs, problem.reduced, problem.columns, self.at)
        if not rhs or rhs.column_stride != 1 or self.use.instruction:
            return None
        is_compact = 0 < rhs.row_stride <= costs.compact_row_vectors * unit.columns
        byte_count = volume([*problem.reduced, *problem.columns]) * problem.rhs.type.element_bytes
        is_large = byte_count * costs.blocks_in_l2 > self.target.l2_bytes
        most_rows = costs.most_plain_thin_rows if is_large else costs.few_product_rows
        has_few_rows = volume(problem.rows) <= most_rows
        return rhs if is_compact or has_few_rows or self._fits_cache(rhs.row_stride) else None

    # What goes through scratch

    def choose_blocks(
        self, strips: Blocking, depths: Blocking, panels: Blocking, tile: tuple[int, int]
    ) -> None:
        """Settle `lhs`, `rhs` and their `scratch`, for such blocks and register tiles."""
        self._depths = depths
        problem = self.problem
        height = round_up(strips.size, tile[0]) if self.use.unit.tiles else strips.size
        lhs = self.lhs_in_place or self._copied_lhs(strips)
        self.lhs = lhs or self._in_rows(problem.lhs, problem.rows, strips, height)
        self.rhs = self.rhs_in_place or self._copied_rhs(panels, tile[1]) or self._in_panels(panels, tile[1])
        matrices = self.lhs, self._rhs_by_column, self.rhs
        self.scratch = [x.view.scratch for x in matrices if isinstance(x, Staged)]
        self.scratch += [x.scratch for x in matrices if isinstance(x, Copied)]
        self.fragment_pitch = self.use.unit.columns * (self.rhs.column_stride if self.prepacked else 1)
        """The cells between the right operand's fragments along a row of a tile."""

    def pack_whole_lhs(self, spare_rows: int) -> SimdSchedule:
        """A sweep that packs all of the left operand, which is from then on used in place."""
        problem = self.problem
        rows, pitch = [*problem.batch, *problem.rows], self._pitch(volume(problem.reduced), problem.lhs.type)
        packed = scratch_for(problem.lhs.type, (volume(rows) + spare_rows) * pitch)
        offset = flatten(rows) * pitch + flatten(problem.reduced)
        store = Store(packed, offset, substituted(problem.lhs, self.at))
        self.lhs_in_place = InPlace(packed, offset, pitch, 1)
        return schedule_stores([*rows, *problem.reduced], [store], self.target, [packed])

    def _pitch(self, terms: int, type: Type) -> int:
        return odd_pitch(terms, max(self.target.lanes(type.element_bytes), self.use.unit.group))

    def _transposes(self, *sizes: int) -> bool:
        """Whether the shared function takes blocks of these sizes."""
        side = packers.square_side(self.cell, self.target)
        return self.target.costs.simd.shortest_transposed_side <= side <= min(sizes)

    def _copied_lhs(self, strips: Blocking) -> Copied | None:
        """A plain left operand whose rows are contiguous."""
        given, type = self._given, self.cell
        source = as_matrix(given.lhs, given.rows, given.reduced, self.at)
        if not source or source.row_stride != 1 or self.use.instruction:
            return None
        if not self._transposes(strips.last_size, self._depths.last_size):
            return None
        pitch = self._pitch(self._depths.size, type)

        def pack(first: Value, packed: Value, rows: Span, terms: Span) -> None:
            transposer = first.builder.module.once(packers.transposer, given.formats[0], type)
            first.builder.call(transposer, first, source.column_stride, packed, pitch, terms.size, rows.size)

        return Copied(scratch_for(type, strips.size * pitch), source, pack, pitch, 1)

    def _copied_rhs(self, panels: Blocking, width: int) -> Copied | None:
        """A plain right operand, which is packed tile by tile."""
        source, type, format = self.rhs_source, self.cell, self._given.formats[1]
        if not source or self.prepacked or not isinstance(self._given.rhs, Read) or self.use.instruction:
            return None
        rests = [size % width or width for size in (panels.size, panels.last_size)]
        if source.column_stride != 1 and not self._transposes(self._depths.last_size, *rests):
            return None
        depth = self._depths.size | 1  # So that the tiles of a line fall into different cache sets.

        def copy(first: Value, packed: Value, terms: Span, columns: Span) -> None:
            builder = first.builder
            for left, used, tiles in runs_of_tiles(panels, width, columns):
                builder.call(
                    builder.module.once(packers.tile_copier, format, type, width, used),
                    *(builder.offset(first, left, source.buffer.type), source.row_stride),
                    *(builder.offset(packed, left * depth, type), depth * width, terms.size, tiles),
                )

        def transpose(first: Value, packed: Value, terms: Span, columns: Span) -> None:
            builder, pitch = first.builder, source.column_stride
            with builder.loop(0, columns.size, width, runs=True) as left:
                builder.call(
                    builder.module.once(packers.transposer, format, type),
                    *(builder.offset(first, left * pitch, source.buffer.type), pitch),
                    *(builder.offset(packed, left * depth, type), width),
                    *(builder.minimum(columns.size - left, width), terms.size),
                )

        scratch = scratch_for(type, depth * round_up(panels.size, width))
        return Copied(scratch, source, copy if source.column_stride == 1 else transpose, width, depth)

    def _in_rows(self, operand: Expression, rows: Sequence[Axis], blocks: Blocking, height: int) -> Staged:
        """An operand packed as rows of terms."""
        depths = self._depths
        pitch = self._pitch(depths.size, operand.type)
        view = MovingView(scratch_for(operand.type, height * pitch))
        store = Store(view, flatten(rows) * pitch + flatten(depths.axes), operand)
        granules = blocks.granules | depths.granules
        loops = MapLoops([*rows, *depths.axes], [store], self.target, self.at, granules, is_packing=True)
        return Staged(view, loops, pitch, 1)

    def _term(self, member: int) -> Place:
        """Where one of a cell's terms is."""
        last = self.problem.reduced[-1]
        return compose(self.at, {last: self._cells.index * self.use.unit.group + member})

    def _as_cells(self, node: Expression) -> Expression | None:
        """A read of whole cells, if the node is a read whose cells are aligned runs."""
        group = self.use.unit.group
        if not isinstance(node, Read) or node.offset.sources():
            return None
        first = node.offset.substitute(self._term(0))
        is_run = node.offset.substitute(self.at).stride(self.problem.reduced[-1]) == 1
        if not is_run or first % group != ZERO or not node.buffer.holds(first + (group - 1)):
            return None
        view = Buffer(self.cell, node.buffer.size // group, node.buffer.is_stable)
        self._aliases[view] = node.buffer
        return Read(view, first // group)

    def _rhs_cell(self, panels: Blocking) -> Expression:
        """A cell of the right operand."""
        problem, group = self.problem, self.use.unit.group
        if group == 1:
            return problem.rhs
        if whole := self._as_cells(problem.rhs):
            return whole
        offsets = [offset for _, offset in Body(values=[problem.rhs]).reads(self.at)]
        if offsets and offsets[0].stride(problem.columns[-1]) not in (0, 1):
            # Vectors along the columns would gather, so the terms are first laid out for a transpose.
            self._rhs_by_column = self._in_rows(problem.rhs, problem.columns, panels, panels.size)
            view, _, pitch, _ = self._rhs_by_column
            whole = self._as_cells(Read(view, flatten(problem.columns) * pitch + flatten(problem.reduced)))
            assert whole
            return whole
        members = [substituted(problem.rhs, self._term(member)) for member in range(group)]
        return Apply(self.cell, functools.partial(join_cell, self.cell), members, cost=2 * group)

    def _in_panels(self, panels: Blocking, width: int) -> Staged:
        """The right operand packed as rows of cells, tile by tile if its columns allow."""
        problem, unit = self.problem, self.use.unit
        cells = [*problem.reduced[:-1], self._cells]
        cell, column = flatten(cells), flatten(problem.columns)
        depth = self._depths.size // unit.group
        if len(problem.columns) == 1:
            strides = width, depth
            offset = (column // width * depth + cell) * width + column % width
        else:
            strides = odd_pitch(panels.size, unit.columns), 1
            offset = cell * strides[0] + column
        view = MovingView(scratch_for(self.cell, depth * max(strides[0], round_up(panels.size, width))))
        store = Store(view, offset, self._rhs_cell(panels))
        granules = self._depths.granules | panels.granules
        if problem.reduced[-1] in granules:
            granules[self._cells] = granules.pop(problem.reduced[-1]) // unit.group
        loops = MapLoops([*cells, *problem.columns], [store], self.target, self.at, granules, is_packing=True)
        return Staged(view, loops, *strides)

    # Code

    def block(
        self,
        scope: Scope,
        matrix: InPlace | Staged | Copied,
        at: Place,
        rows: Span,
        columns: Span,
        type: Type,
    ) -> Value:
        """The address of a block of a matrix whose strides count `type`. It is packed first if need be."""
        if isinstance(matrix, Copied):
            first = self.block(scope, matrix.source, at, rows, columns, matrix.source.buffer.type)
            matrix.pack(first, scope.pointers[matrix.scratch], rows, columns)
            return scope.pointers[matrix.scratch]
        corner = rows.start * matrix.row_stride + columns.start * matrix.column_stride
        if isinstance(matrix, Staged):
            packed = matrix.view.move(scope, corner)
            matrix.loops.emit(scope, {**rows.box, **columns.box}, at)
            return packed
        return self._address(scope, matrix, at, corner, type)

    def _address(self, scope: Scope, matrix: InPlace, at: Place, corner: Value, type: Type) -> Value:
        origin = dict.fromkeys([*self.problem.rows, *self.problem.columns, *self.problem.reduced], ZERO)
        first = scope.address(matrix.buffer, matrix.offset, compose(self.at, {**origin, **at}))
        return scope.builder.offset(first, corner, type)

    def start_fetching(self, scope: Scope, at: Place, terms: Span, columns: Span, burst: int) -> Value:
        """Begin to fetch the memory that a block of the right operand comes from."""
        source = self.rhs_source
        assert source
        size = self.source_bytes
        corner = terms.start * source.row_stride + columns.start * source.column_stride
        first = self._address(scope, source, at, corner, source.buffer.type)
        if self.prepacked:
            width = self.use.unit.columns
            run, pitch = terms.size * width, source.column_stride * width
            runs = (columns.size + width - 1) // width
        elif source.column_stride == 1:
            run, pitch, runs = columns.size, source.row_stride, terms.size
        else:
            run, pitch, runs = terms.size, source.column_stride, columns.size
        return start_fetch(first, (run * size).convert(I64), pitch * size, runs.convert(I64), burst)

    def lhs_tables(self, scope: Scope) -> list[Value]:
        """The microkernel's tables of the left operand's rows and terms, if it takes any."""
        return []

    def lhs_block(self, scope: Scope, at: Place, rows: Span, terms: Span) -> Value:
        return self.block(scope, self.lhs, at, rows, terms, self.problem.lhs.type)

    def rhs_block(self, scope: Scope, at: Place, terms: Span, columns: Span) -> Value:
        if self._rhs_by_column:
            self.block(scope, self._rhs_by_column, at, columns, terms, self.problem.rhs.type)
        scope.pointers.update({view: scope.pointers[buffer] for view, buffer in self._aliases.items()})
        return self.block(scope, self.rhs, at, self._in_cells(terms), columns, self.cell)

    def _in_cells(self, terms: Span) -> Span:
        group, last = self.use.unit.group, self.problem.reduced[-1]
        box = dict(terms.box)
        if last in box:
            start, stop = box.pop(last)
            box[self._cells] = start // group, None if stop is None else stop // group
        return Span(box, terms.start // group, terms.size // group)
