"""The function that multiplies one block of a product, with a tile of sums in registers at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from codegen.ir import BOOL, I32, POINTER, Builder, Function, KernelModule, Type, Value, Variable
from codegen.targets.units import Format, Formats, UnitUse
from codegen.tensor import factors


class Extents(NamedTuple):
    """A number for each of the three directions of a product: a size, or a stride in elements."""

    rows: int
    columns: int
    terms: int

    def offset_of(self, row: Value | int, column: Value | int, term: Value | int) -> Value | int:
        return row * self.rows + column * self.columns + term * self.terms


class BlockForm(NamedTuple):
    """All that the code for a block depends on. Its sums are dense and row-major.

    The unit takes one row, and either several terms or several columns, which are then consecutive in memory.
    """

    use: UnitUse
    type: Type
    formats: Formats
    """Those of the operands in memory."""
    strides: tuple[Extents, Extents]
    block: Extents
    tile: Extents
    """It divides the block's rows and columns. Its terms are those of one trip of the innermost loop."""
    accumulates: bool
    """Whether the block is added to the sums in memory, rather than replacing them."""


def _as_words(elements: Value) -> Value:
    type = elements.type
    words = I32.with_lanes(type.lanes * type.bits // 32)
    spelled = f"<{words.lanes} x i32>" if words.lanes > 1 else "i32"
    text = f"%result = bitcast <{type.lanes} x i{type.bits}> %elements to {spelled}"
    return elements.builder.spelled(text, words, elements=elements)


class _Tile:
    """The sums of one tile, whose first row and column the pointers are at."""

    def __init__(self, builder: Builder, form: BlockForm, pointers: list[Value]) -> None:
        self.builder = builder
        self.form = form
        self.unit = form.use.unit
        self.pointers = pointers
        places = itertools.product(range(form.tile.rows), range(0, form.tile.columns, self.unit.columns))
        type = form.type.with_lanes(self.unit.columns)
        self.sums: Mapping[tuple[int, int], Variable] = {x: builder.variable(0, type) for x in places}

    def _factor(self, side: int, offset: Value | int, terms: int) -> Value:
        """What the unit takes of one operand. Terms past the last are zeros."""
        builder, form, unit = self.builder, self.form, self.unit
        format: Format = form.formats[side]
        lanes = unit.terms * (unit.columns if form.strides[side].columns else 1)
        mask = None
        if terms < unit.terms:
            mask = builder.constant_vector([lane < terms for lane in range(lanes)], BOOL)
        type = factors.held_as(format, form.type).with_lanes(lanes)
        loaded = builder.load(type, self.pointers[side], offset, mask)
        if not form.use.instruction:
            return factors.widen(loaded, format, form.type)
        return _as_words(loaded.convert(factors.held_as(form.use.formats[side], form.type)))

    def _step(self, starts: list[Value | int], term: int, terms: int) -> None:
        """Run the unit once for each sum. What several of them share is loaded once."""
        builder, form = self.builder, self.form

        @functools.cache
        def factor(side: int, offset: int) -> Value:
            return self._factor(side, starts[side] + offset, terms)

        for place, total in self.sums.items():
            lhs, rhs = (factor(side, x.offset_of(*place, term)) for side, x in enumerate(form.strides))
            if text := form.use.instruction:
                total.set(builder.spelled(text, total.type, sums=total.value, lhs=lhs, rhs=rhs))
            else:
                total.set(builder.multiply_add(lhs, rhs, total.value))

    def _add_terms(self, first: Value | int, count: int) -> None:
        starts = [strides.terms * first for strides in self.form.strides]
        for term in range(0, count, self.unit.terms):
            self._step(starts, term, min(self.unit.terms, count - term))

    def add_all_terms(self) -> None:
        length = self.form.tile.terms
        trips, rest = divmod(self.form.block.terms, length)
        if trips:
            with self.builder.loop(0, trips) as trip:
                self._add_terms(trip * length, length)
        self._add_terms(trips * length, rest)

    def store(self, pointer: Value) -> None:
        for (row, column), total in self.sums.items():
            offset = row * self.form.block.columns + column
            value = total.value
            if self.form.accumulates:
                value = self.builder.load(value.type, pointer, offset) + value
            self.builder.store(value, pointer, offset)


def block_multiplier(module: KernelModule, form: BlockForm) -> Function:
    """`f(lhs, rhs, sums)` multiplies a block."""
    builder = Builder(module, "multiply", [POINTER] * 3)
    *operands, sums = builder.parameters
    types = [factors.held_as(format, form.type) for format in form.formats]
    block, tile = form.block, form.tile
    with (
        builder.loop(0, block.rows // tile.rows) as down,
        builder.loop(0, block.columns // tile.columns) as across,
    ):
        row, column = down * tile.rows, across * tile.columns
        pointers = [
            builder.offset(builder.offset(pointer, row * x.rows, type), column * x.columns, type)
            for pointer, x, type in zip(operands, form.strides, types, strict=True)
        ]
        registers = _Tile(builder, form, pointers)
        registers.add_all_terms()
        registers.store(builder.offset(sums, row * block.columns + column, form.type))
    return builder.function
