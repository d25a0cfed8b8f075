"""Matrices that lie in the registers of a subgroup, in the fragments that a matrix unit takes and gives.

A product does not care which of a tile's rows a unit takes for its first, nor which terms come first if both
operands agree. So an `Order` deals them out in a way that gives each item runs of neighbours. An item then
loads its fragments straight from memory, in wide accesses, whichever way the operand lies there.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from codegen.ir import U32, Builder, Type, Value
from codegen.targets.units import FragmentLayout, FragmentLayouts, MatrixUnit, UnitUse
from codegen.tensor.index import ZERO, Index

Pair = tuple[int, int]
"""A number for each dimension of a matrix. Those of an operand are its lines, and then its terms."""


def powers(first: int, count: int) -> list[int]:
    """The steps of the bits of a number below `count`, if the lowest has the step `first`."""
    return [first << bit for bit in range(count.bit_length() - 1)]


def weigh_bits(number: Index, weights: Sequence[int]) -> Index:
    """The sum of the weights of a number's set bits, lowest first. Doubling weights share one term."""
    total = ZERO
    start = 0
    for end in range(1, len(weights) + 1):
        if end == len(weights) or weights[end] != 2 * weights[end - 1]:
            total += number // (1 << start) % (1 << end - start) * weights[start]
            start = end
    return total


def layouts_of(unit: MatrixUnit) -> FragmentLayouts:
    assert unit.fragments, f"{unit.name} is no unit of a grid"
    return unit.fragments


def subgroup_size(unit: MatrixUnit) -> int:
    """How many items drive the unit together."""
    return 1 << len(layouts_of(unit).sums.items)


def own_count(layout: FragmentLayout, dimension: int) -> int:
    """How many positions of a dimension one item holds in a fragment."""
    return 1 << sum(1 for step in layout.elements if step[dimension])


class Order:
    """Which positions along one dimension of a tile go where in its fragments."""

    def __init__(self, layout: FragmentLayout, dimension: int, run: int | None) -> None:
        """Each item of that layout gets runs of `run` neighbours, or all that it holds of one fragment.

        Without a run, the tile's order is the unit's.
        """
        own = sorted(step[dimension] for step in layout.elements if step[dimension])
        of_items = sorted(step[dimension] for step in layout.items if step[dimension])
        self.extent = 1 << len(own) + len(of_items)
        """That of one fragment."""
        self._steps = [*own, *powers(self.extent, max(run >> len(own), 1)), *of_items] if run else []

    def moved(self, step: int) -> int:
        """What a step in the unit's matrix, or from one such matrix to a later one, is in the tile."""
        return 1 << self._steps.index(step) if step in self._steps else step


@dataclass(frozen=True)
class Block:
    """The fragments that a subgroup holds of a tile, `counts` of them along each dimension."""

    layout: FragmentLayout
    orders: tuple[Order, Order]
    counts: Pair

    @property
    def fragments(self) -> list[Pair]:
        return list(itertools.product(range(self.counts[0]), range(self.counts[1])))

    def origin(self, dimension: int, item: Index, number: Index) -> Index:
        """Where in the tile an item's elements start, in the block of that number along the dimension."""
        order = self.orders[dimension]
        of_item = [order.moved(step[dimension]) for step in self.layout.items]
        of_block = powers(order.extent * self.counts[dimension], 1 << number.high.bit_length())
        return weigh_bits(item, of_item) + weigh_bits(number, list(map(order.moved, of_block)))

    def offsets(self, fragment: Pair) -> list[Pair]:
        """Where each of an item's elements of a fragment lies, from the item's origin."""
        lines, terms = (self._offsets(dimension, fragment[dimension]) for dimension in (0, 1))
        return list(zip(lines, terms, strict=True))

    def _offsets(self, dimension: int, fragment: int) -> list[int]:
        order = self.orders[dimension]
        steps = powers(order.extent, 1 << fragment.bit_length())
        offsets = [sum(order.moved(step) for bit, step in enumerate(steps) if fragment >> bit & 1)]
        for step in self.layout.elements:
            offsets += [offset + order.moved(step[dimension]) for offset in offsets]
        return offsets

    def row_major(self, elements: Sequence[Value]) -> list[Value]:
        """An item's elements, which are given fragment by fragment."""
        offsets = [offset for fragment in self.fragments for offset in self.offsets(fragment)]
        placed = dict(zip(offsets, elements, strict=True))
        return [placed[offset] for offset in sorted(placed)]

    def positions(self, dimension: int) -> list[int]:
        """All of an item's offsets along a dimension, in ascending order."""
        return sorted(
            {x for number in range(self.counts[dimension]) for x in self._offsets(dimension, number)}
        )


def longest_run(positions: Sequence[int]) -> int:
    """How many of an item's ascending offsets are neighbours."""
    return sum(number == position for number, position in enumerate(positions))


def _before_rounding(code: Value) -> Value | None:
    """The f32 from which an instruction has just made this bf16, if one has."""
    if code.op == "convert" and (shifted := code.operands[0]).op == "shift_right":
        rounded, count = shifted.operands
        if rounded.op == "round_to_bfloat" and len(rounded.operands) == 1 and count.attribute == 16:
            return rounded.operands[0]
    return None


def as_word(codes: Sequence[Value]) -> Value:
    """Narrow elements as one word, the first in its lowest bits. A lone element stays as it is."""
    builder = codes[0].builder
    if len(codes) == 1:
        return codes[0]
    if all(code.op == "select" and code.operands[0] is codes[0].operands[0] for code in codes):
        on_true, on_false = (as_word([code.operands[arm] for code in codes]) for arm in (1, 2))
        return builder.select(codes[0].operands[0], on_true, on_false)
    unrounded = [x for code in reversed(codes) if (x := _before_rounding(code)) is not None]
    if len(unrounded) == len(codes) == 2:
        return builder.pure("round_to_bfloat", U32, tuple(unrounded))
    text = f"%result = bitcast <{len(codes)} x i{codes[0].type.bits}> %codes to i32"
    return builder.spelled(text, U32, codes=builder.pack(codes))


class Sums:
    """The sums of a block, which start from zero."""

    def __init__(self, builder: Builder, use: UnitUse, type: Type, block: Block) -> None:
        self.block = block
        self._builder = builder
        self._instruction = use.instruction
        self._type = type.with_lanes(1 << len(block.layout.elements))
        self._variables = {fragment: builder.variable(0, self._type) for fragment in block.fragments}

    def add_product(self, lhs: Sequence[Sequence[Value]], rhs: Sequence[Sequence[Value]]) -> None:
        """Multiply and add. The operands have the words of a fragment for each row, and for each column."""
        for (row, column), total in self._variables.items():
            left, right = self._builder.pack(lhs[row]), self._builder.pack(rhs[column])
            if self._instruction:
                total.set(
                    self._builder.spelled(
                        self._instruction, self._type, sums=total.value, lhs=left, rhs=right
                    )
                )
            else:
                total.set(self._builder.multiply_add(left, right, total.value))

    def scale_rows(self, factors: Sequence[Value]) -> None:
        """Multiply each of the item's rows, in ascending order, by a factor."""
        by_row = dict(zip(self.block.positions(0), factors, strict=True))
        for fragment, total in self._variables.items():
            sums, offsets = total.value, enumerate(self.block.offsets(fragment))
            total.set(
                self._builder.pack([self._builder.extract(sums, n) * by_row[x] for n, (x, _) in offsets])
            )

    def values(self) -> list[Value]:
        """The item's sums in row-major order."""
        totals = (total.value for total in self._variables.values())
        return self.block.row_major(
            [self._builder.extract(x, n) for x in totals for n in range(x.type.lanes)]
        )
