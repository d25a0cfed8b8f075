"""A tile of sums in registers, which a matrix unit adds to a step at a time.

A tile is made of fragments, each of which is what one instruction takes. Operands are addressed in cells.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from codegen.ir import I8, I32, I64, VOID, Builder, Data, KernelModule, Type, Value
from codegen.simd.products.unit_choice import cell_type
from codegen.targets.units import MatrixUnit, UnitUse
from codegen.tensor import lanes as lane_ops
from codegen.tensor.integers import ceil_divide

Row = tuple[Value, int]
"""A pointer, and an offset from it."""


def _added(sums: Value, earlier: Value, scales: Value | None, column: int) -> Value:
    """The sums plus earlier ones, times those of the row at `scales` if there is one."""
    builder = sums.builder
    if scales is None:
        return earlier + sums
    return builder.multiply_add(earlier, builder.load(sums.type, scales, column), sums)


class VectorTile:
    """`height` by `width` sums in ordinary vectors, which start at zero.

    Only the plain multiply-add keeps to `width`. Other units read whole fragments of the right operand.
    """

    def __init__(self, builder: Builder, use: UnitUse, type: Type, height: int, width: int) -> None:
        self._builder = builder
        self._use = use
        self._type = type
        self._cell = cell_type(use, type)
        unit = use.unit
        self._widths = [min(unit.columns, width - left) for left in range(0, width, unit.columns)]
        lanes = [unit.rows * unit.columns if use.instruction else count for count in self._widths]
        self._sums = [
            [builder.variable(0, type.with_lanes(count)) for count in lanes]
            for _ in range(0, height, unit.rows)
        ]

    def _cells(self, pointer: Value, offset: Value, count: int) -> Value:
        builder = self._builder
        if not self._use.instruction:
            return builder.load(self._type.with_lanes(count), pointer, offset)
        words = I32.with_lanes(count * self._cell.bits // 32)
        return builder.load(words, builder.offset(pointer, offset, self._cell))

    def add_products(
        self, rows: Sequence[Value], row_offset: Value, right: Value, right_offset: Value, right_pitch: int
    ) -> None:
        """Add one cell of terms to each sum. The fragments at `right` are `right_pitch` apart."""
        builder, unit, instruction = self._builder, self._use.unit, self._use.instruction
        factors = [
            self._cells(right, right_offset + number * right_pitch, unit.columns if instruction else count)
            for number, count in enumerate(self._widths)
        ]
        for top, sums in zip(range(0, len(rows), unit.rows), self._sums, strict=True):
            cells = [self._cells(row, row_offset, 1) for row in rows[top : top + unit.rows]]
            left = lane_ops.join(cells, len(cells) * cells[0].type.lanes)
            for factor, total in zip(factors, sums, strict=True):
                if instruction:
                    lhs = builder.splat(left, factor.type.lanes)
                    total.set(builder.spelled(instruction, total.type, sums=total.value, lhs=lhs, rhs=factor))
                else:
                    total.set(builder.multiply_add(left, factor, total.value))

    def store(
        self, rows: Sequence[Row], accumulate: Value, excess: Value | None = None, scales: Value | None = None
    ) -> None:
        """Write each row, less the row at `excess`, and plus what is there if `accumulate` is not zero."""
        builder, unit = self._builder, self._use.unit
        places = []
        for number, (pointer, offset) in enumerate(rows):
            fragments = self._sums[number // unit.rows]
            first = number % unit.rows * unit.columns
            for left, count, total in zip(itertools.count(0, unit.columns), self._widths, fragments):
                sums = builder.shuffle(total.value, range(first, first + count))
                if excess is not None:
                    sums -= builder.load(sums.type, excess, left)
                places.append((builder.variable(sums), pointer, offset + left, left))
        with builder.if_(accumulate.ne(0)):
            for piece, pointer, offset, left in places:
                piece.set(_added(piece.value, builder.load(piece.type, pointer, offset), scales, left))
        for piece, pointer, offset, _ in places:
            builder.store(piece.value, pointer, offset)


class NumberedTile:
    """`height` by `width` sums in a unit's own registers, which start at zero.

    It reads and writes whole fragments, so every matrix must have room for those.
    """

    def __init__(self, builder: Builder, use: UnitUse, type: Type, height: int, width: int) -> None:
        assert use.unit.tiles
        self._builder = builder
        self._use = use
        self._tiles = use.unit.tiles
        self._type = type
        self._cell = cell_type(use, type)
        down, across = ceil_divide(height, use.unit.rows), ceil_divide(width, use.unit.columns)
        numbers = (builder.constant(number, I8) for number in range(self._tiles.registers))
        self._sums = {place: next(numbers) for place in itertools.product(range(down), range(across))}
        self._lefts = [next(numbers) for _ in range(down)]
        self._rights = [next(numbers) for _ in range(across)]
        for tile in self._sums.values():
            builder.spelled(self._tiles.clear, VOID, tile=tile)

    def _move(self, text: str, tile: Value, pointer: Value, offset: Value, pitch: Value, type: Type) -> None:
        builder = self._builder
        address = builder.offset(pointer, offset, type)
        builder.spelled(text, VOID, tile=tile, address=address, pitch=pitch.convert(I64) * type.element_bytes)

    def add_products(
        self, left: Value, left_pitch: Value, right: Value, right_step: int, right_pitch: int
    ) -> None:
        """Add one instruction's terms to each sum.

        The rows at `left` are `left_pitch` apart. At `right`, cells of terms are `right_step` apart, and
        fragments `right_pitch`.
        """
        builder, tiles = self._builder, self._tiles
        for (row, column), sums in self._sums.items():
            lhs, rhs = self._lefts[row], self._rights[column]
            if column == 0:
                top = left_pitch * (row * self._use.unit.rows)
                self._move(tiles.load, lhs, left, top, left_pitch, self._cell)
            if row == 0:
                start, step = builder.index(column * right_pitch), builder.index(right_step)
                self._move(tiles.stream, rhs, right, start, step, self._cell)
            builder.spelled(self._use.instruction, VOID, sums=sums, lhs=lhs, rhs=rhs)

    def _write(self, corner: Value, pitch: Value) -> None:
        unit = self._use.unit
        for (row, column), sums in self._sums.items():
            offset = pitch * (row * unit.rows) + column * unit.columns
            self._move(self._tiles.store, sums, corner, offset, pitch, self._type)

    def store(self, corner: Value, pitch: Value, accumulate: Value, scales: Value | None = None) -> None:
        """Write the rows, plus what is there if `accumulate` is not zero.

        Starting from those earlier sums instead would make one running total, whose error grows.
        """
        builder, unit = self._builder, self._use.unit
        height, width = len(self._lefts) * unit.rows, len(self._rights) * unit.columns
        with builder.if_(accumulate.eq(0)):
            self._write(corner, pitch)
        with builder.else_():
            latest = builder.local(self._type, height * width)
            self._write(latest, builder.index(width))
            vector = self._type.with_lanes(unit.columns)
            with builder.loop(0, height) as row:
                for left in range(0, width, unit.columns):
                    earlier = builder.load(vector, corner, row * pitch + left)
                    total = _added(builder.load(vector, latest, row * width + left), earlier, scales, left)
                    builder.store(total, corner, row * pitch + left)


def _configuration(module: KernelModule, content: bytes) -> Data:
    return module.add_data(np.frombuffer(content, np.uint8))


@contextmanager
def unit_ready(builder: Builder, unit: MatrixUnit) -> Iterator[None]:
    """The code built inside may use the unit, on this thread."""
    if unit.tiles is None:
        yield
        return
    configuration = builder.module.once(_configuration, unit.tiles.configuration)
    builder.spelled(unit.tiles.set_up, VOID, address=builder.address_of(configuration))
    yield
    builder.spelled(unit.tiles.release, VOID)
