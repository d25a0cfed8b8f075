"""A pairwise fold's products and mixes on an asynchronous unit. Each is started, and finished after a wait.

Kept factors and terms are in registers, as on an ordinary unit. The other operand comes from its ring.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from codegen.grid.fragments import Block, Order, layouts_of, longest_run, subgroup_size
from codegen.grid.pairwise.on_unit import kept_fragments, term_words
from codegen.grid.pairwise.rings import PANEL_WIDTH, Rings, StoredRows
from codegen.grid.pairwise.tile import Rows, as_rows
from codegen.ir import U32, Value
from codegen.targets.units import Format, UnitUse
from codegen.tensor.index import ZERO
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import Mix, PairProduct
from codegen.tensor.totals import Variables


class _OnUnit:
    """What products and mixes share. An item's sums are listed fragment by fragment."""

    def __init__(self, rings: Rings, rows: StoredRows, format: Format) -> None:
        self._rings = rings
        self._rows = rows
        self._tile = rings.tile
        self._builder = rings.tile.scope.builder
        self._unit = rings.unit.unit
        self._use = UnitUse(self._unit, (format, format))
        self._layouts = layouts_of(self._unit)
        self._line_order = Order(self._layouts.lhs, 0, rings.tile.layout.item_lines)

    def _sum_count(self, columns: int) -> int:
        layout = self._tile.layout
        return layout.item_lines * columns // layout.members

    def _sum_block(self, order: Order, columns: int) -> Block:
        return Block(self._layouts.sums, (self._line_order, order), (1, columns // self._unit.columns))

    def _multiply(self, lhs: Sequence[Value], place: Value, columns: int, sums: Value | None) -> Value:
        is_transposed = isinstance(self, AsyncMix)
        text = self._rings.unit.multiply(self._use.formats[0], columns, is_transposed, sums is not None)
        operands = {"lhs": self._builder.pack(lhs), "tiles": self._rings.panels, "place": place}
        if sums is not None:
            operands["sums"] = sums
        return self._builder.spelled(
            text, self._tile.problem.type.with_lanes(self._sum_count(columns)), **operands
        )

    def _settled(self, sums: Value) -> list[Value]:
        count = sums.type.lanes
        result = self._builder.spelled(self._rings.unit.settle(count), sums.type, sums=sums)
        return [self._builder.extract(result, number) for number in range(count)]


class AsyncProduct(_OnUnit):
    """It loads the kept factor when it is made."""

    def __init__(self, rings: Rings, rows: StoredRows, product: PairProduct) -> None:
        super().__init__(rings, rows, product.format)
        block = Block(self._layouts.lhs, (self._line_order, Order(self._layouts.lhs, 1, None)), (1, 1))
        count = ceil_divide(product.depth.extent, self._unit.terms)
        self._kept = [words for ((words,),) in kept_fragments(self._tile, product, self._use, block, count)]
        self._started: Value | None = None

    def start(self, step: Value) -> None:
        self._started = None
        for number, lhs in enumerate(self._kept):
            place = self._rings.place(self._rows, step, 0, number * self._unit.terms)
            self._started = self._multiply(lhs, place, self._tile.layout.columns, self._started)

    def finish(self) -> Rows:
        assert self._started is not None
        layout = self._tile.layout
        block = self._sum_block(self._rings.order, layout.columns)
        return as_rows(block.row_major(self._settled(self._started)), layout.item_columns)


class AsyncMix(_OnUnit):
    """It holds a step's terms, rounded to the matrix's format, until the next step starts their product."""

    def __init__(self, rings: Rings, rows: StoredRows, mix: Mix) -> None:
        super().__init__(rings, rows, mix.format)
        self._mix = mix
        layout, lhs = self._tile.layout, self._layouts.lhs
        counts = 1, layout.columns // self._unit.terms
        self._term_block = Block(lhs, (self._line_order, Order(lhs, 1, layout.run)), counts)
        self._block = self._sum_block(Order(self._layouts.sums, 1, None), mix.width.extent)
        zero = self._builder.constant(0, self._tile.problem.type)
        self._sums = Variables([zero] * self._sum_count(mix.width.extent))
        self._terms: list[Variables] = []
        self._started: list[Value] = []

    def clear_terms(self) -> None:
        count = (1 << len(self._layouts.lhs.elements)) // self._unit.group
        self._terms = [
            Variables([self._builder.constant(0, U32)] * count) for _ in self._term_block.fragments
        ]

    def start(self, step: Value) -> None:
        """Multiply the terms that it holds, which are those of this step, panel by panel."""
        panels = as_rows(self._sums.values, self._sum_count(PANEL_WIDTH))
        self._started = list(map(self._builder.pack, panels))
        for (number, terms), panel in itertools.product(enumerate(self._terms), range(len(panels))):
            place = self._rings.place(self._rows, step, number * self._unit.terms, panel * PANEL_WIDTH)
            width = min(self._rows.length - panel * PANEL_WIDTH, PANEL_WIDTH)
            self._started[panel] = self._multiply(terms.values, place, width, self._started[panel])

    def finish(self) -> None:
        self._sums.set(itertools.chain(*map(self._settled, self._started)))

    def hold(self, terms: Rows, factors: Sequence[Value]) -> None:
        """Take the next terms, and any factors by which each line's sums shrink first."""
        for words, fragment in zip(self._terms, self._term_block.fragments, strict=True):
            words.set(term_words(self._use, self._term_block, terms, fragment))
        if factors:
            lines = [line for x in self._block.fragments for line, _ in self._block.offsets(x)]
            self._sums.set([x * factors[line] for x, line in zip(self._sums.values, lines, strict=True)])

    def store(self) -> None:
        own = self._block.positions(1)
        origin = self._block.origin(1, self._tile.scope.item % subgroup_size(self._unit), ZERO)
        totals = as_rows(self._block.row_major(self._sums.values), len(own))
        self._tile.store_mix(self._mix, origin, own, longest_run(own), totals)
